"""Bounds the processor time that one request may take from a preparer, which other requests wait for.

Some chat templates take quadratic time over the messages, and a short schema can stand for a huge grammar.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from npu_runtime.errors import InvalidRequestError

_LEAST_SECONDS = 5
_SECONDS_PER_MIB = 4


class _OutOfTime(BaseException):
    """No `except Exception` on the way, such as the one around a template, may catch it."""


def seconds_for(body_bytes: int) -> float:
    return _LEAST_SECONDS + _SECONDS_PER_MIB * body_bytes / (1 << 20)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Works only on the main thread. Time spent waiting for a processor does not count."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        raise InvalidRequestError(
            f"the request takes over {seconds:.0f} s to prepare, which is the limit for its size; "
            "send fewer messages or tools, or simpler schemas"
        ) from None


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime
