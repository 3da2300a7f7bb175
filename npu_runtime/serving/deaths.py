"""Says why a process died, as well as that can be known from outside."""

import contextlib
import os
import re
import shutil
import signal
import time
from collections import deque
from pathlib import Path

import psutil

# The kernel counts a kill just before the process dies, but freeing much memory takes a while.
_KILL_EXPLAINS_SECONDS = 30
_ZOMBIE_WITHIN_SECONDS = 2
# In /proc/PID/stat, counted from the field after the name.
_WAIT_STATUS_FIELD = 49
# Triton's shared memory grows in steps of this size.
_FULL_BELOW_BYTES = 1 << 20


class DeathReporter:
    def __init__(self) -> None:
        # When, and how many processes the kernel had killed for lack of memory by then.
        self._memory_kills: deque[tuple[float, int]] = deque()
        self.observe()

    def observe(self) -> None:
        """Call this every few seconds, so that an old kill is not taken for the cause of a new death."""
        now = time.monotonic()
        self._memory_kills.append((now, _count_memory_kills()))
        while len(self._memory_kills) > 1 and self._memory_kills[1][0] < now - _KILL_EXPLAINS_SECONDS:
            self._memory_kills.popleft()

    def describe(self, status: int | None) -> str:
        """Words to follow the process's name. `status` is as `Popen.returncode`, or None if it is unknown."""
        if status is None:
            ending = "ended"
        elif status >= 0:
            ending = f"exited with status {status}"
        else:
            ending = f"was killed by {describe_signal(-status)}"
        if status == -signal.SIGKILL and _count_memory_kills() > self._memory_kills[0][1]:
            ending += ", just as the kernel killed a process because it was out of memory"
        shared = shutil.disk_usage("/dev/shm")
        if shared.free < _FULL_BELOW_BYTES:
            ending += (
                f", and /dev/shm is full at {shared.total >> 20} MiB, so give it more, as with --shm-size"
            )
        return ending


def describe_signal(number: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return f"signal {number} ({names.get(number, 'a real-time signal')})"


def status_of_zombie(pid: int) -> int | None:
    """The exit status of a dying process that its parent does not reap, as Triton does not reap a backend."""
    deadline = time.monotonic() + _ZOMBIE_WITHIN_SECONDS
    with contextlib.suppress(psutil.Error, OSError):
        while time.monotonic() < deadline:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                return os.waitstatus_to_exitcode(int(fields[_WAIT_STATUS_FIELD]))
            time.sleep(0.01)
    return None


def _count_memory_kills() -> int:
    """On the whole host. A sandbox may hide the count."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
