"""A mixture-of-experts layer as a checkpoint describes it."""

from dataclasses import dataclass
from typing import NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operands import Routing


class MoeNames(NamedTuple):
    module: str = "mlp"
    router: str = "gate"
    # The tensors that stack all experts. A checkpoint without them has separate tensors for each expert.
    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"


class SharedExpert(NamedTuple):
    name: str
    inner_size: int
    gate: str | None = None  # a projection to one number, whose sigmoid scales the output


@dataclass(frozen=True)
class MoeSpec:
    routing: Routing
    inner_size: int
    biased: bool = False
    shared: SharedExpert | None = None
    names: MoeNames = MoeNames()  # noqa: RUF009

    def __post_init__(self) -> None:
        routing = self.routing
        grouped = routing.top_groups < routing.groups
        if (
            not 1 <= routing.top_groups <= routing.groups
            or routing.experts % routing.groups
            or (grouped and routing.experts < 2 * routing.groups)
            or not 1 <= routing.top_k <= routing.experts // routing.groups * routing.top_groups
        ):
            groups = ""
            if routing.groups != 1:
                groups = f" from {routing.top_groups} of {routing.groups} equal groups"
            raise ConfigError(
                f"config.json: a token cannot take {routing.top_k} of {routing.experts} experts{groups}"
            )
