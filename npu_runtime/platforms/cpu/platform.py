"""The CPU, on the project's own kernels."""

import logging
from collections.abc import Callable

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms import host
from npu_runtime.platforms.cpu.graph import NativeGraph
from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import LANES, CpuOperators
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.platform import Forward, ModelShape, Platform, spaced_sizes
from npu_runtime.step import Step

logger = logging.getLogger(__name__)


class CpuPlatform(Platform):
    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or LANES
        if self.block_size % LANES:
            raise ConfigError(
                f"model.json: 'block_size' cannot be {self.block_size}: a CPU needs a multiple "
                f"of {LANES}, the nearest valid value is {max(round(self.block_size / LANES), 1) * LANES}"
            )
        self._kernels = Kernels(best_instruction_set(), host.usable_threads())
        self.ops = with_fallbacks(CpuOperators, config.fallback_operators)(
            self._kernels, self.requested_dtype
        )
        if config.fallback_operators and self.captures_graphs:
            logger.warning("decoding eagerly: a CPU graph cannot hold the operators in 'fallback_operators'")
            self.captures_graphs = False

    def describe(self) -> str:
        return f"cpu ({self._kernels.instruction_set}, {self._kernels.threads} threads)"

    def cache_budget(self, profile_run: Callable[[], object]) -> int:
        torch_bytes = 0
        if self.config.fallback_operators:
            torch_bytes = host.peak_tensor_bytes(profile_run)
        else:
            # Recording allocates all that running would, without minutes of arithmetic on a large model.
            with self._kernels.recording():
                profile_run()
        step_bytes = self._kernels.activations.num_bytes + torch_bytes
        return host.cache_budget(step_bytes, self.config.gpu_memory_utilization)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        # A padding row costs as much arithmetic as a real one, so the sizes lie close together.
        return spaced_sizes(max_sequences, per_doubling=8)

    def capture(self, forward: Forward, step: Step) -> Forward:
        return NativeGraph(self._kernels, forward, step)
