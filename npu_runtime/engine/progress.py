"""The progress bar of a call that waits for many answers."""

import sys
import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from npu_runtime.engine.request import Request

# True or False, None for a bar only on a terminal, or a function that makes the bar, as `tqdm` does.
UseTqdm = bool | Callable[..., Any] | None

# Counting looks at every request, so it is not done after each step.
_SECONDS_BETWEEN_COUNTS = 0.1


def create_bar(use_tqdm: UseTqdm, total: int, unit: str) -> Any:
    """Returns None if no bar is wanted."""
    if use_tqdm is None:
        use_tqdm = sys.stderr is not None and sys.stderr.isatty()
    if not use_tqdm:
        return None
    create = use_tqdm if callable(use_tqdm) else tqdm
    return create(total=total, desc=unit, dynamic_ncols=True)


class ProgressBar:
    """Counts the finished answers on standard error."""

    def __init__(self, requests: list[Request], use_tqdm: UseTqdm) -> None:
        self._requests = requests
        self._started = time.perf_counter()
        self._counted_at = self._started
        self._finished = 0
        self._bar = create_bar(use_tqdm, len(requests), "Answers")

    def update(self) -> None:
        if self._bar is not None and time.perf_counter() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._count(self._bar)

    def close(self) -> None:
        if self._bar is not None:
            self._count(self._bar)
            self._bar.close()

    def _count(self, bar: Any) -> None:
        self._counted_at = time.perf_counter()
        finished = sum(request.finish_reason is not None for request in self._requests)
        tokens = sum(request.sequence.num_generated for request in self._requests)
        bar.postfix = f"{tokens / (self._counted_at - self._started):.1f} output tokens/s"
        bar.update(finished - self._finished)
        self._finished = finished
