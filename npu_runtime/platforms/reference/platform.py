"""Plain PyTorch on the host: slow, and easy to trust."""

from collections.abc import Callable

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.platforms import host
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.platform import Platform, Result, Run
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.reference.graph import RecordedGraph
from npu_runtime.platforms.traits import ModelShape, StepMemory, spaced_sizes
from npu_runtime.step import Cut, Step

# A captured step reads `max_model_len` of cache for every row, and gains no speed here.
_LARGEST_GRAPH = 8


class ReferenceTraits(host.HostTraits):
    default_max_num_seqs = 16
    # Pieces gain no speed here either. One size is enough to show a mistake in their capture.
    default_piecewise_sizes = (32,)

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or 16

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        return spaced_sizes(min(max_sequences, _LARGEST_GRAPH), per_doubling=1)


class ReferencePlatform(Platform):
    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.traits = ReferenceTraits(config, model)
        self.ops = with_fallbacks(TorchOperators, config.fallback_operators)(
            torch.device("cpu"), self.traits.dtype
        )

    def describe(self) -> str:
        return "reference"

    def measure(self, largest_steps: Run, decode_steps: Run) -> StepMemory:
        return StepMemory(host.peak_tensor_bytes(largest_steps))

    def cache_budget(self, step: StepMemory) -> int:
        return self.traits.cache_budget(host.memory(self.traits.config.ranks_per_node), step)

    def capture(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        return RecordedGraph(lambda _: forward(step))

    def capture_pieces(self, forward: Callable[[Cut], Result]) -> Callable[[Step], Result]:
        return RecordedGraph(forward)
