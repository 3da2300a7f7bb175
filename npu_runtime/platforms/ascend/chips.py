"""What each family of Ascend chips can do. docs/ascend.md shows this table to users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operands import Routing
from npu_runtime.platforms.traits import UNLIMITED

_MC2_MAX_EXPERTS, _MC2_MAX_TOP_K = 1024, 16


@dataclass(frozen=True)
class Mc2Limits:
    ranks: Sequence[int]
    tokens_per_rank: int
    hidden_sizes: range
    experts_per_rank: int
    # Left empty on the A2, two environment variables could choose one with other limits.
    algorithm: str = ""
    sends_weights: bool = False

    def sizes_for(self, routing: Routing, hidden_size: int) -> list[int]:
        """The expert-parallel sizes at which MC2 takes this model."""
        experts = routing.experts
        if (
            hidden_size not in self.hidden_sizes
            or experts > _MC2_MAX_EXPERTS
            or routing.top_k > _MC2_MAX_TOP_K
        ):
            return []
        return [
            size for size in self.ranks if experts % size == 0 and experts // size <= self.experts_per_rank
        ]


@dataclass(frozen=True)
class Chip:
    name: str
    # Values of `torch_npu.npu.get_soc_version()`. Names mislead: a bare "910B" is a first-generation chip.
    soc_versions: range
    operators: Literal["aclnn", "atb"]
    dtypes: tuple[torch.dtype, ...]  # the first is for checkpoints in any other
    block_sizes: tuple[int, ...]  # in order of preference
    max_block_elements: int  # block size times head size
    max_head_size: int
    max_context: int
    default_max_num_seqs: int
    graph_streams: int
    graphs_from_cann: tuple[int, int]
    # The 310P's operators take large workspaces that the profile run does not see.
    cache_share: float
    usual_memory: int
    graphs_with_collectives: int
    has_all_to_all: bool
    mc2: Mc2Limits | None


def _aclnn_chip(name: str, soc_versions: range, has_all_to_all: bool, mc2: Mc2Limits) -> Chip:
    return Chip(
        name=name,
        soc_versions=soc_versions,
        operators="aclnn",
        dtypes=(torch.bfloat16, torch.float16),
        block_sizes=(128, 256, 384, 512),
        max_block_elements=512 * 512,
        max_head_size=512,
        max_context=262144,
        default_max_num_seqs=256,
        # Of 2048, with the rest left to the runtime.
        graph_streams=1800,
        graphs_from_cann=(0, 0),
        cache_share=1,
        usual_memory=64 << 30,
        graphs_with_collectives=UNLIMITED,
        has_all_to_all=has_all_to_all,
        mc2=mc2,
    )


CHIPS = (
    # Within one server of eight, the A2 gains nothing from MC2.
    _aclnn_chip(
        "ascend_a2",
        range(220, 226),
        False,
        Mc2Limits((16, 32, 64, 128, 256), 256, range(32, 7169, 32), 24, "fullmesh", sends_weights=True),
    ),
    _aclnn_chip(
        "ascend_a3", range(250, 257), True, Mc2Limits(range(2, 769), 512, range(1024, 8193), UNLIMITED)
    ),
    Chip(
        name="ascend_310p",
        soc_versions=range(200, 206),
        operators="atb",
        dtypes=(torch.float16,),
        block_sizes=(128, 64),
        max_block_elements=16384,
        max_head_size=256,
        max_context=262144,
        default_max_num_seqs=32,
        # Assumed: Ascend's earlier inference chips have 1024.
        graph_streams=900,
        graphs_from_cann=(9, 0),
        cache_share=0.5,
        usual_memory=48 << 30,
        # It runs out of event ids.
        graphs_with_collectives=2,
        has_all_to_all=False,
        mc2=None,
    ),
)


def chip_for(soc_version: int) -> Chip:
    for chip in CHIPS:
        if soc_version in chip.soc_versions:
            return chip
    known = ", ".join(f"{chip.name} ({chip.soc_versions[0]} to {chip.soc_versions[-1]})" for chip in CHIPS)
    raise ConfigError(
        f"this NPU has SoC version {soc_version}, which is none of {known}; "
        "to try it as one of them, set 'platform' in model.json"
    )
