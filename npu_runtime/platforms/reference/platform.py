"""Plain PyTorch on the host: slow, and easy to trust."""

from collections.abc import Callable

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.platforms import host
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Forward, Platform
from npu_runtime.platforms.reference.graph import RecordedGraph
from npu_runtime.platforms.traits import ModelShape, spaced_sizes
from npu_runtime.step import Step

# A captured step reads `max_model_len` of cache for every row, and gains no speed here.
_LARGEST_GRAPH = 8


class ReferenceTraits(host.HostTraits):
    default_max_num_seqs = 16

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or 16

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        return spaced_sizes(min(max_sequences, _LARGEST_GRAPH), per_doubling=1)


class ReferencePlatform(Platform):
    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.traits = ReferenceTraits(config, model)
        self.ops = with_fallbacks(Operators, config.fallback_operators)(
            torch.device("cpu"), self.traits.dtype
        )

    def describe(self) -> str:
        return "reference"

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        step_bytes = host.peak_tensor_bytes(profile_run)
        return self.traits.cache_budget(host.memory(self.traits.config.ranks_per_node), step_bytes)

    def capture(self, forward: Forward, step: Step) -> Forward:
        return RecordedGraph(forward, step)
