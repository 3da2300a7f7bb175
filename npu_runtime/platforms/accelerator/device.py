"""The little that the engine needs from an accelerator's runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.platform import Result
from npu_runtime.platforms.traits import Memory


class Device(ABC):
    """`runtime` is `torch.cuda`, or a module modelled on it."""

    collective_backend: str

    def __init__(self, runtime: Any, torch_device: torch.device) -> None:
        self.runtime = runtime
        self.torch_device = torch_device

    @property
    def name(self) -> str:
        return str(self.runtime.get_device_name(self.torch_device.index))

    @abstractmethod
    def new_graph(self) -> Any: ...

    @contextmanager
    def recording(self) -> Iterator[Any]:
        """Captures the calls inside into `graph_pool`. Yields the runtime's graph."""
        graph = self.new_graph()
        with self.runtime.graph(graph, pool=self.graph_pool):
            yield graph

    def record(self, run: Callable[[], Result]) -> tuple[Any, Result]:
        """Returns the graph of `run`, and the result that each replay rewrites."""
        with self.recording() as graph:
            return graph, run()

    @cached_property
    def graph_pool(self) -> Any:
        return self.runtime.graph_pool_handle()

    def activate(self) -> AbstractContextManager[object]:
        # Not restored afterwards: going back to device 0 would open a context on it.
        self.runtime.set_device(self.torch_device)
        return nullcontext()

    def pinned_zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, pin_memory=True)

    def memory(self) -> Memory:
        self.runtime.empty_cache()
        free, total = self.runtime.mem_get_info()
        return Memory(total, free, self.runtime.memory_reserved())

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """The most memory that `run` holds at one time."""
        before = self.memory().own
        self.runtime.reset_peak_memory_stats()
        run()
        self.runtime.synchronize()
        return int(self.runtime.max_memory_reserved() - before)


def choose_index(config: EngineConfig, runtime: Any, variable: str) -> int:
    """The device that this rank runs on, counted among the visible ones."""
    visible = runtime.device_count()
    current: int | None = runtime.current_device() if runtime.is_initialized() else None
    index = config.device_ids[0] if config.device_ids else current or 0
    if index >= visible:
        raise ConfigError(
            f"there is no device {index}: this process sees {visible}, numbered from 0 within {variable}; "
            "change that, the instance count, or 'device_ids' or the parallel sizes in model.json"
        )
    # torch keeps its streams for graphs once per process, on the first device to use them.
    if current not in (None, index):
        raise ConfigError(
            f"this process uses device {current} already; give device {index} a process of its own"
        )
    return index
