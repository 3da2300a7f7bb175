"""Holds Ctrl-C back while the main thread is inside the engine."""

# The wrappers in `signal` convert to enums, which would cost each streamed token 14 µs instead of 1.
import _signal  # type: ignore[import-not-found]
import inspect
import signal
import threading
from collections.abc import Callable
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class HeldInterrupt:
    """A context that passes SIGINT on to the program's handler only when it ends.

    A KeyboardInterrupt can be raised at any bytecode, and would leave the engine half updated. The code
    inside should watch `has_arrived` and leave at its next safe point. A second SIGINT is not held back, so
    that it gets out of a step that is stuck.
    """

    def __init__(self, on_arrival: Callable[[], None]) -> None:
        """`on_arrival` runs inside the signal handler."""
        self.has_arrived = False
        self._on_arrival = on_arrival
        # The handler that is to be put back, or None while this context has none installed.
        self._program_handler: _Handler | None = None

    def __enter__(self) -> "HeldInterrupt":
        # Python runs handlers only on the main thread. SIG_IGN and SIG_DFL raise nothing, so they stay.
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._program_handler = handler
                _signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self.has_arrived:
            self._release()
            signal.raise_signal(signal.SIGINT)
        else:
            self.has_arrived = True
            self._on_arrival()

    def _release(self) -> None:
        """Puts the program's handler back, and calls it if a signal was held."""
        handler = self._program_handler
        if handler is None:
            return
        _signal.signal(signal.SIGINT, handler)
        self._program_handler = None
        if self.has_arrived:
            # A direct call, since raising the signal again would also wake an asyncio loop a second time.
            handler(signal.SIGINT, inspect.currentframe())
