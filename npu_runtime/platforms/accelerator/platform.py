"""What platforms with memory of their own share: staging, the memory budget and graph capture."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from npu_runtime.platforms.accelerator.device import Device
from npu_runtime.platforms.accelerator.piecewise_graph import DevicePiecewiseGraph
from npu_runtime.platforms.pieces import rehearse
from npu_runtime.platforms.platform import Platform, Result, Run
from npu_runtime.platforms.traits import Memory, StepMemory, Traits, spaced_sizes
from npu_runtime.step import GREEDY, Cut, SamplingOptions, Step

_DEFAULT_UTILIZATION = 0.9
# Left free even if other processes fill the rest, for what the runtime allocates by itself.
_SPARE_SHARE = 0.03


class AcceleratorTraits(Traits):
    # A device cannot skip work by a row's values, so no graph holds an option that its batches lack.
    graph_variants: tuple[SamplingOptions | None, ...] = (
        GREEDY,
        SamplingOptions(random=True),
        SamplingOptions(random=True, top_p=True),
        None,
    )
    # Up to about 200 tokens, reading the weights bounds a step, so padding is nearly free. Above that it
    # costs arithmetic, so the sizes lie closer, and they end where a device outlasts the host's launches.
    default_piecewise_sizes = (128, 256, 64, 192, 32, 320, 384)
    default_max_num_batched_tokens = 2048
    default_pooling_tokens = 8192

    def cache_budget(self, memory: Memory, step: StepMemory, collective_bytes: int = 0) -> int:
        total, free, own = memory
        utilization = self.config.gpu_memory_utilization or _DEFAULT_UTILIZATION
        usable = min(total * utilization - own - collective_bytes, free - total * _SPARE_SHARE)
        # Graphs keep their intermediate tensors in a pool that eager steps cannot use.
        return int(usable - step.largest - (step.decode if self.captures_graphs else 0))

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        return spaced_sizes(max_sequences, per_doubling=2)


class AcceleratorPlatform(Platform):
    is_asynchronous = True
    _mc2_tokens_per_rank = 0

    def __init__(self, traits: Traits, device: Device) -> None:
        self.traits, self.device = traits, device
        self.collective_backend = device.collective_backend

    def activate(self) -> AbstractContextManager[object]:
        return self.device.activate()

    def staging_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.device.pinned_zeros(count, dtype)

    def mirror(self, staging: Tensor) -> Tensor:
        return self.ops.zeros(staging.shape, staging.dtype)

    def fence(self) -> Callable[[], object]:
        event = self.device.runtime.Event()
        event.record()
        wait: Callable[[], object] = event.synchronize
        return wait

    def measure(self, largest_steps: Run, decode_steps: Run) -> StepMemory:
        return StepMemory(self.device.peak_bytes(largest_steps), self.device.peak_bytes(decode_steps))

    def cache_budget(self, step: StepMemory) -> int:
        buffers = self.traits.collective_bytes(self._mc2_tokens_per_rank)
        return self.traits.cache_budget(self.device.memory(), step, buffers)

    def capture(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        # Kernels load and allocate on their first call, which a capture does not allow.
        forward(step)
        graph, result = self.record(forward, step)

        def replay(step: Step) -> Result:
            self.launch(graph, step)
            return result

        return replay

    def capture_pieces(self, forward: Callable[[Cut], Result]) -> Callable[[Step], Result]:
        rehearse(forward)
        return DevicePiecewiseGraph(self.device, forward)

    def rehearse_pieces(self, forwards: list[Callable[[Cut], object]]) -> None:
        # On a device, each size keeps its handover buffers and its result, so all are held at one time.
        _kept = [rehearse(forward) for forward in forwards]

    def record(self, forward: Callable[[Step], Result], step: Step) -> tuple[Any, Result]:
        return self.device.record(lambda: forward(step))

    def launch(self, graph: Any, step: Step) -> None:
        graph.replay()

    def release_unused_memory(self) -> None:
        self.device.runtime.empty_cache()

    def survey(self) -> dict[str, str]:
        total, free, _ = self.device.memory()
        return {
            "device": self.device.name,
            "device memory": f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free",
        }
