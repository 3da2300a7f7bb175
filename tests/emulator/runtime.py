"""The part of `torch.cuda` and `torch.npu` that the platforms use, over emulated memory."""

from contextlib import contextmanager
from itertools import count

import torch

from tests.emulator.memory import DEVICE, EmulatedMemory, Tag, expect, tensors_in


class Graph:
    """Repeats the recorded calls on the recorded tensors, with the recorded host arguments."""

    _places = count()

    def __init__(self, memory):
        self.memory = memory
        self.calls = []
        self.place = next(self._places)

    def add(self, operator, args, kwargs, output):
        self.calls.append((operator, args, dict(kwargs), output))

    def replay(self):
        # Graphs share their memory, and an ACL graph's update would reach the replay before.
        # Only the pieces of one step, which were captured one after another, follow each other at once.
        running = self.memory.replaying
        is_in_turn = running is None or running.place + 1 == self.place
        expect(is_in_turn, "a replay began before the last one's result was read")
        self.memory.replaying = self
        self.memory.counts["launches"] += 1
        self.run()

    def run(self):
        with self.memory.on_the_device():
            for operator, args, kwargs, output in self.calls:
                result = self.memory.compute(operator, args, kwargs)
                if operator.namespace == "_c10d_functional":
                    torch.ops._c10d_functional.wait_tensor(result)
                for recorded, fresh in zip(tensors_in(output), tensors_in(result), strict=True):
                    recorded.copy_(fresh)


class Event:
    def __init__(self, memory):
        self._memory, self._uploads = memory, []

    def record(self):
        self._uploads = list(self._memory.uploads)

    def synchronize(self):
        self._memory.finish_uploads(self._uploads)


class Runtime:
    def __init__(self, memory, total_bytes=2 << 30):
        self.memory = memory
        self.total_bytes = total_bytes

    def CUDAGraph(self):  # noqa: N802
        return Graph(self.memory)

    def Event(self):  # noqa: N802
        return Event(self.memory)

    @contextmanager
    def graph(self, graph, pool=None):
        expect(pool is self, "graphs should share one memory pool")
        expect(self.memory.capture is None, "only one capture may be under way")
        self.memory.capture = graph
        try:
            yield
        finally:
            self.memory.capture = None

    def graph_pool_handle(self):
        return self

    def get_device_name(self, device_name=None):
        return "emulated"

    def get_device_capability(self, device=None):
        return 9, 0

    def empty_cache(self):
        pass

    def synchronize(self, device=None):
        self.memory.synchronise("synchronize")

    def mem_get_info(self, device=None):
        return self.total_bytes - self.memory.allocated, self.total_bytes

    def memory_reserved(self, device=None):
        return self.memory.allocated

    def reset_peak_memory_stats(self, device=None):
        self.memory.peak = self.memory.allocated

    def max_memory_reserved(self, device=None):
        peak, self.memory.peak = self.memory.peak, None
        return peak


class EmulatedDevice:
    """Mixed into a real Device class, of which it replaces only what does not go through the runtime."""

    collective_backend = "gloo"

    def __init__(self, runtime):
        super().__init__(runtime, DEVICE)

    def activate(self):
        return self.runtime.memory.active()

    def pinned_zeros(self, count, dtype):
        return EmulatedMemory.current().tag(torch.zeros(count, dtype=dtype), Tag.PINNED)
