"""The CPU, on the project's own kernels."""

from collections.abc import Callable

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms import host
from npu_runtime.platforms.cpu.graph import NativeGraph
from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import LANES, CpuOperators
from npu_runtime.platforms.platform import Forward, Platform, spaced_sizes
from npu_runtime.step import Step


class CpuPlatform(Platform):
    def __init__(self, config: EngineConfig, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        self._kernels = Kernels(best_instruction_set(), host.usable_threads())
        self.ops = CpuOperators(self._kernels, dtype)

    def describe(self) -> str:
        return f"cpu ({self._kernels.instruction_set}, {self._kernels.threads} threads)"

    def block_size(self, head_size: int) -> int:
        size = self.config.block_size or LANES
        if size % LANES:
            raise ConfigError(
                f"model.json: 'block_size' cannot be {size}: on a CPU it is a multiple of {LANES}, "
                f"the nearest valid value is {max(round(size / LANES), 1) * LANES}"
            )
        return size

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        # Recording allocates all that running would, without minutes of arithmetic on a large model.
        with self._kernels.recording():
            profile_run()
        return host.cache_budget(self._kernels.activations.num_bytes, self.config.gpu_memory_utilization)

    def graph_sizes(self, max_sequences: int) -> list[int]:
        # A padding row costs as much arithmetic as a real one, so the sizes lie close together.
        return spaced_sizes(max_sequences, per_doubling=8)

    def capture(self, forward: Forward, step: Step) -> Forward:
        return NativeGraph(self._kernels, forward, step)
