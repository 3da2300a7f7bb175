"""Which steps are captured.

Decode steps are whole graphs: one for each batch size, depth of speculation and sampling variant. Piecewise
graphs, one for each token count, get the room that those leave.
"""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from npu_runtime.moe.dispatch import DispatchPlan, Strategy
from npu_runtime.platforms.traits import Traits
from npu_runtime.runner.limits import Limits
from npu_runtime.step import SamplingOptions

_DEPTHS = (0, 1, 2, 3, 5, 7, 11, 15)
# With less room than this for each depth, only zero and one other are used.
_LEAST_GRAPHS_PER_DEPTH = 8


class GraphShape(NamedTuple):
    size: int
    depth: int
    options: SamplingOptions | None  # None for a graph that leaves sampling out

    @property
    def tokens(self) -> int:
        return self.size * (1 + self.depth)


def plan_depths(traits: Traits, limits: Limits) -> list[int]:
    """The depths of speculation that steps may have, ascending from zero."""
    settings = traits.config.speculative_config
    deepest = limits.max_depth
    depths = [*(depth for depth in _DEPTHS if depth < deepest), deepest]
    has_room = traits.max_graphs // 2 >= (len(depths) - 1) * _LEAST_GRAPHS_PER_DEPTH and not traits.compiles
    if settings and settings.adaptive_depth and has_room:
        return depths
    return sorted({0, limits.head_depth or deepest})


def allowed_depths(
    depths: list[int], size: int, limits: Limits, largest_graphs: Mapping[int, int]
) -> list[int]:
    """The depths at which a decode batch may run. `largest_graphs` has the largest captured size of each."""
    fitting = [depth for depth in depths if not depth or size * (1 + depth) <= limits.max_verified_tokens]
    if largest_graphs.get(0, 0) < size:
        return fitting
    return [depth for depth in fitting if largest_graphs.get(depth, 0) >= size]


def plan_graph_shapes(traits: Traits, limits: Limits, dispatch: DispatchPlan) -> list[GraphShape]:
    """The whole graphs to capture. Those of one depth ascend by size, and then by variant."""
    depths = plan_depths(traits, limits)
    shapes: list[GraphShape] = []
    for place, depth in enumerate(depths):
        if len(shapes) >= traits.max_graphs:
            break
        tokens = min(dispatch.capacity, limits.max_verified_tokens if depth else limits.max_num_seqs)
        # Plain decoding comes first, with up to half of the room. The others share what it leaves.
        sharers = len(depths) - place if depth else min(len(depths), 2)
        room = max((traits.max_graphs - len(shapes)) // sharers, 1)
        if largest := min(limits.max_num_seqs, tokens // (depth + 1)):
            shapes += [
                GraphShape(size, depth, options)
                for size, options in product(*traits.plan_graphs(largest, room))
            ]
    return shapes


def plan_piecewise_sizes(traits: Traits, limits: Limits, dispatch: DispatchPlan) -> list[int]:
    """The token counts at which to capture pieces, ascending."""
    max_tokens = limits.max_num_batched_tokens
    if dispatch.strategy(max_tokens) is Strategy.ALL_TO_ALL:
        # No graph can hold an all-to-all, which takes over above the capacity.
        max_tokens = dispatch.capacity
    return traits.plan_piecewise_sizes(max_tokens, len(plan_graph_shapes(traits, limits, dispatch)))


def largest_of_each_depth(shapes: list[GraphShape]) -> list[GraphShape]:
    """For each depth, the largest of these shapes, in the variant that does the most sampling."""
    ascending = sorted(shapes, key=lambda shape: (shape.size, shape.options is not None))
    return list({shape.depth: shape for shape in ascending}.values())
