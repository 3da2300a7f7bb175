"""Plain PyTorch on the host: slow, and easy to trust."""

from collections.abc import Callable

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.platforms import host
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Forward, ModelShape, Platform, spaced_sizes
from npu_runtime.platforms.reference.graph import RecordedGraph
from npu_runtime.step import Step

# A captured step reads `max_model_len` of cache for every row, and gains no speed here.
_LARGEST_GRAPH = 8


class ReferencePlatform(Platform):
    default_max_num_seqs = 16

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or 16
        self.ops = with_fallbacks(Operators, config.fallback_operators)(
            torch.device("cpu"), self.requested_dtype
        )

    def describe(self) -> str:
        return "reference"

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        return host.cache_budget(host.peak_tensor_bytes(profile_run), self.config.gpu_memory_utilization)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        return spaced_sizes(min(max_sequences, _LARGEST_GRAPH), per_doubling=1)

    def capture(self, forward: Forward, step: Step) -> Forward:
        return RecordedGraph(forward, step)
