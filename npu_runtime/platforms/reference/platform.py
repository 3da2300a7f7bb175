"""Plain PyTorch on the host: slow, and easy to trust."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from npu_runtime.config import EngineConfig
from npu_runtime.platforms import host
from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.platform import Forward, Platform, spaced_sizes
from npu_runtime.platforms.reference.graph import RecordedGraph
from npu_runtime.step import Step

# A captured step reads `max_model_len` of cache for every row, and gains no speed here.
_LARGEST_GRAPH = 8


class ReferencePlatform(Platform):
    default_max_num_seqs = 16

    def __init__(self, config: EngineConfig, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        self.ops = Operators(torch.device("cpu"), dtype)

    def describe(self) -> str:
        return "reference"

    def block_size(self, head_size: int) -> int:
        return self.config.block_size or 16

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        return host.cache_budget(peak_tensor_bytes(profile_run), self.config.gpu_memory_utilization)

    def graph_sizes(self, max_sequences: int) -> list[int]:
        return spaced_sizes(min(max_sequences, _LARGEST_GRAPH), per_doubling=1)

    def capture(self, forward: Forward, step: Step) -> Forward:
        return RecordedGraph(forward, step)


def peak_tensor_bytes(run: Callable[[], object]) -> int:
    """The most memory that tensors made by `run` hold at one time."""
    live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    peak = 0

    def measure(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal peak
        output = operator(*args, **kwargs)
        live.update(_storages(output) - _storages((args, kwargs)))
        peak = max(peak, sum(storage.nbytes() for storage in live))
        return output

    with OperatorInterceptor(measure):
        run()
    return peak


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
