"""What the threads that drive an engine need of it, whether it generates or pools."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from npu_runtime.errors import NpuError, UnavailableError


class Work(Protocol):
    """A request of either kind."""

    error: NpuError | None
    ended: bool

    def take_output(self) -> Any: ...


class SteppingEngine(Protocol):
    @property
    def has_work(self) -> bool: ...

    @property
    def loss(self) -> UnavailableError | None:
        """Why no further step can run. Any thread may ask."""

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        """Calls `action` when that happens, from any thread, even while a step is blocked."""

    def add(self, request: Any) -> None: ...

    def remove(self, request: Any) -> None: ...

    def step(self) -> Sequence[Work]: ...

    def collect_expert_load(self) -> None: ...
