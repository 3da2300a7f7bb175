"""A mixture-of-experts layer as a checkpoint describes it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import ClampedSwiglu, Routing


class MoeNames(NamedTuple):
    module: str = "mlp"
    router: str = "gate"
    # The tensors that stack all experts. A checkpoint without them has separate tensors for each expert.
    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    # Whether a stack's gate and up rows alternate. Otherwise all gate rows come first.
    interleaved: bool = False
    # Whether a stack of floats is [experts, inputs, outputs]. A quantised one never is.
    transposed: bool = False
    # Whether such stacks may also be the usual way round, which their shapes then show.
    may_be_untransposed: bool = False
    # The gate, up and down projections of a separate expert.
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    choice_bias: str = "gate.e_score_correction_bias"


class SharedExpert(NamedTuple):
    name: str
    inner_size: int
    gate: str | None = None  # a projection to one number, whose sigmoid scales the output


@dataclass(frozen=True)
class MoeSpec:
    routing: Routing
    inner_size: int
    biased: bool = False  # whether a bias shifts the choice of experts, and not their weights
    shared: SharedExpert | None = None
    names: MoeNames = MoeNames()  # noqa: RUF009
    linear_biases: bool = False  # whether the router and the experts' projections add a bias
    float32_router: bool = False  # whether the router's weight and scores are float32 in every dtype
    clamp: ClampedSwiglu | None = None
    # Ranks that slice each expert cut it at multiples of this many inner features, if there are enough.
    slice_step: int = 1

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

    def slice_of(self, group: Group) -> range:
        """A rank's inner features of each expert. Rank 0, which `plan` counts, has no fewer than another."""
        step = self.slice_step
        if self.inner_size % step or self.inner_size < step * group.size:
            step = 1
        steps = self.inner_size // step
        start, stop = (math.ceil(steps * rank / group.size) for rank in (group.rank, group.rank + 1))
        return range(start * step, stop * step)

    def slice_divisor(self, ranks: int) -> int:
        """The largest number that divides the size of each rank's slice."""
        return math.gcd(*(len(self.slice_of(Group(ranks, rank))) for rank in range(ranks)))
