"""One run of tritonserver as a child process, which leaves nothing behind however it ends."""

import contextlib
import ctypes
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

import psutil

_REAPED_WITHIN_SECONDS = 5
_LAST_OUTPUT_SECONDS = 1

# What a CUDA build of Triton says on a machine that has no NVIDIA driver.
_CUDA_NOISE = re.compile(
    rb"^[WE]\d{4} \S+ \d+ "
    rb"(pinned_memory_manager|cuda_memory_manager|server|metrics|cuda_utils|ensemble_scheduler)\.cc:\d+\] "
    rb".*(CUDA|Cuda|NVML|DCGM|[Pp]inned)"
)
# What its HTTP server says of a Unix socket.
_SOCKET_NOISE = b"NODELAY NOT SUPPORTED"
# Triton may crash while it stops, as just after a client's hang-up. The engines have drained by then.
_STOP_NOISE = re.compile(rb"Signal \(\d+\) received\.|\s*\d+# |\s*$|I\d{4} .* Non-graceful termination")

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class TritonProcess:
    def __init__(self, command: list[str], environment: dict[str, str], region_prefix: str) -> None:
        """`region_prefix` begins the names of its files in /dev/shm."""
        self._region_prefix = region_prefix
        # Such as the gateway, which outlives a restart of Triton.
        self._other_children = set(psutil.Process().children())
        self._dead_since: dict[int, float] = {}
        self._is_stopping = threading.Event()
        prctl = ctypes.CDLL(None).prctl
        # The backend processes of a crashed Triton become this process's children, where `close` finds them.
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C reaches only this process, and Triton stops even if this process is killed.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
        self._relay = threading.Thread(
            target=_relay_output, args=(self._process.stdout, self._is_stopping), daemon=True
        )
        self._relay.start()

    @property
    def status(self) -> int | None:
        """None while it runs, and minus the number of the signal that killed it."""
        return self._process.poll()

    def find_dead_backend(self) -> int | None:
        """A backend that dies before it holds a lifeline is never reaped, and Triton waits for it forever."""
        now = time.monotonic()
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children()
            dead = [child.pid for child in children if child.status() == psutil.STATUS_ZOMBIE]
            self._dead_since = {pid: self._dead_since.get(pid, now) for pid in dead}
        overdue = (pid for pid, since in self._dead_since.items() if now - since > _REAPED_WITHIN_SECONDS)
        return next(overdue, None)

    def terminate(self) -> None:
        if self.status is None:
            self._is_stopping.set()
            self._process.terminate()

    def close(self) -> None:
        """Kills what still runs."""
        self._process.kill()
        self._process.wait()
        while orphans := set(psutil.Process().children()) - self._other_children:
            for orphan in orphans:
                with contextlib.suppress(psutil.NoSuchProcess):
                    orphan.kill()
            psutil.wait_procs(orphans)
        for region in Path("/dev/shm").glob(f"{self._region_prefix}*"):
            region.unlink(missing_ok=True)
        self._relay.join(_LAST_OUTPUT_SECONDS)


def _relay_output(lines: IO[bytes], is_stopping: threading.Event) -> None:
    last_cause = b""
    with lines:
        for line in lines:
            # Triton logs why a model failed twice, and again for each ensemble that needs it.
            cause = line.partition(b"TritonModelException: ")[2].rstrip(b'";\n')
            is_repeat = bool(cause) and cause == last_cause
            last_cause = cause
            if is_stopping.is_set() and _STOP_NOISE.match(line):
                continue
            # Triton would block on a full pipe, so reading goes on even if the terminal is gone.
            with contextlib.suppress(OSError):
                if not (is_repeat or _SOCKET_NOISE in line or _CUDA_NOISE.match(line)):
                    sys.stderr.buffer.write(line)
                    sys.stderr.buffer.flush()
