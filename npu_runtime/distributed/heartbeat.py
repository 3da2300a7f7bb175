"""Notices that a rank is gone, even while the engine's thread waits for it inside a device's collective."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from npu_runtime.platforms.platform import COLLECTIVE_TIMEOUT

_INTERVAL_SECONDS = 0.5
LONGEST_SILENCE = timedelta(seconds=10)


class Heartbeat:
    """The ranks repeat an all-reduce. It fails at once if a process ends, and times out if one hangs."""

    def __init__(self, on_loss: Callable[[Exception], object]) -> None:
        self._on_loss = on_loss
        self._group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        # Loading a vendor's library can hold the interpreter for a long time.
        self._patience = COLLECTIVE_TIMEOUT
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="npu-heartbeat", daemon=True)
        self._thread.start()

    def mark_loaded(self) -> None:
        self._patience = LONGEST_SILENCE

    def stop(self) -> None:
        """Ends every rank's heartbeat in the same round, so that none takes the others' exit for a loss."""
        self._stopping.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(LONGEST_SILENCE.total_seconds())

    def _beat(self) -> None:
        # Rank 0 sets the pace. The others wait inside the collective.
        pause = _INTERVAL_SECONDS if dist.get_rank() == 0 else 0
        last = torch.zeros(1, dtype=torch.int32)
        try:
            while not last.item():
                last.fill_(self._stopping.wait(pause))
                beat: Any = dist.all_reduce(last, dist.ReduceOp.MAX, self._group, async_op=True)
                beat.wait(self._patience)
        except Exception as cause:  # torch raises several types, by what went first
            self._on_loss(cause)
        finally:
            del self._group
