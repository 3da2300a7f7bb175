"""Runs tritonserver as a child process, and leaves nothing behind however it ends."""

import contextlib
import ctypes
import logging
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from npu_runtime.errors import NpuError
from npu_runtime.triton.deadline import ADDRESS_VARIABLE
from npu_runtime.triton.endpoints import Endpoints
from npu_runtime.triton.installation import Installation
from npu_runtime.triton.lifeline import DRAIN_SECONDS, BackendDiedError, LifelineListener

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Triton waits for gRPC streams that are merely open, and crashes if it reaches its own exit timeout.
_KILL_AFTER_SECONDS = DRAIN_SECONDS + 3
# After a backend's death Triton would only sit out its exit timeout.
_KILL_AFTER_CRASH_SECONDS = 1
_START_POLL_SECONDS = 0.1
_REAPED_WITHIN_SECONDS = 5
_BACKEND_DIED = "the backend's process died, so the server was stopped"

# What a CUDA build of Triton says on a machine that has no NVIDIA driver.
_CUDA_NOISE = re.compile(
    rb"^[WE]\d{4} \S+ \d+ "
    rb"(pinned_memory_manager|cuda_memory_manager|server|metrics|cuda_utils|ensemble_scheduler)\.cc:\d+\] "
    rb".*(CUDA|Cuda|NVML|DCGM|[Pp]inned)"
)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Server:
    """Takes over this process's signals and children, so it belongs to the `serve` command alone."""

    def __init__(self, installation: Installation, endpoints: Endpoints, run_folder: Path) -> None:
        self._installation = installation
        self._endpoints = endpoints
        self._backends = run_folder / "backends"
        self._name = f"triton_npu_{uuid.uuid4().hex}"
        self._dead_since: dict[int, float] = {}

    def run(
        self, repository: Path, triton_arguments: list[str], on_ready: Callable[[list[str]], None]
    ) -> None:
        """Serves until a stop signal. Raises NpuError if Triton or a backend ends first.

        `on_ready` gets the names of the models that this backend has loaded.
        """
        self._installation.write_backends(self._backends)
        with (
            _signals_as_bytes() as signals,
            contextlib.closing(LifelineListener(self._name)) as lifelines,
        ):
            process = self._start(repository, triton_arguments, lifelines.environment)
            relay = threading.Thread(target=_relay_output, args=(process.stdout,), daemon=True)
            relay.start()
            patience: float = _KILL_AFTER_CRASH_SECONDS
            try:
                if self._supervise(process, signals, lifelines, on_ready):
                    patience = _KILL_AFTER_SECONDS
                    logger.info(
                        "Stopping. Requests have %d s to finish; Ctrl-C again stops at once.", DRAIN_SECONDS
                    )
            finally:
                lifelines.close()
                self._stop(process, signals, patience)
                relay.join(_KILL_AFTER_CRASH_SECONDS)

    def _start(
        self, repository: Path, triton_arguments: list[str], environment: dict[str, str]
    ) -> "subprocess.Popen[bytes]":
        command = [
            str(self._installation.executable),
            f"--model-repository={repository}",
            f"--backend-directory={self._backends}",
            f"--backend-config=python,shm-region-prefix-name={self._name}",
            "--log-info=false",
            "--allow-gpu-metrics=false",
            "--pinned-memory-pool-byte-size=0",
            *self._endpoints.triton_arguments(),
            *triton_arguments,
        ]
        http = self._endpoints.address("http") if "http" in self._endpoints.ports else ""
        prctl = ctypes.CDLL(None).prctl
        # The backend processes of a crashed Triton become this process's children, where `_stop` finds them.
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        return subprocess.Popen(
            command,
            env=self._installation.environment() | environment | {ADDRESS_VARIABLE: http},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C reaches only this process, and Triton stops even if this process is killed.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )

    def _supervise(
        self,
        process: "subprocess.Popen[bytes]",
        signals: socket.socket,
        lifelines: LifelineListener,
        on_ready: Callable[[list[str]], None],
    ) -> bool:
        """Returns at a stop signal, with whether the server had started to take requests."""
        ready = False
        while True:
            readable, _, _ = select.select(
                [signals, *lifelines.sockets], [], [], None if ready else _START_POLL_SECONDS
            )
            if signals in readable and _holds_stop_signal(signals):
                return ready
            try:
                for each in set(readable) - {signals}:
                    lifelines.read(each)
            except BackendDiedError:
                status = process.poll()
                raise NpuError(_BACKEND_DIED if status is None else _describe_exit(status)) from None
            if (status := process.poll()) is not None and not select.select(lifelines.sockets, [], [], 0)[0]:
                failures = [] if ready else lifelines.reports["failed"]
                raise NpuError("\n".join(failures) or _describe_exit(status))
            if not ready and not readable and self._has_started(process.pid):
                ready = True
                on_ready(sorted(lifelines.reports["loaded"]))

    def _has_started(self, pid: int) -> bool:
        """Triton opens its ports once its models are loaded."""
        with contextlib.suppress(psutil.Error):
            triton, now = psutil.Process(pid), time.monotonic()
            # A backend that dies before it holds a lifeline is never reaped, and Triton waits for it forever.
            dead = [child.pid for child in triton.children() if child.status() == psutil.STATUS_ZOMBIE]
            self._dead_since = {child: self._dead_since.get(child, now) for child in dead}
            if any(now - since > _REAPED_WITHIN_SECONDS for since in self._dead_since.values()):
                raise NpuError(_BACKEND_DIED)
            connections = triton.net_connections("tcp")
            listening = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
            return listening.issuperset(self._endpoints.ports.values())
        return False

    def _stop(self, process: "subprocess.Popen[bytes]", signals: socket.socket, patience: float) -> None:
        process.terminate()
        deadline = time.monotonic() + patience
        while process.poll() is None and (left := deadline - time.monotonic()) > 0:
            if select.select([signals], [], [], left)[0] and _holds_stop_signal(signals):
                break
        process.kill()
        process.wait()
        while orphans := psutil.Process().children():
            for orphan in orphans:
                with contextlib.suppress(psutil.NoSuchProcess):
                    orphan.kill()
            psutil.wait_procs(orphans)
        for region in Path("/dev/shm").glob(f"{self._name}*"):
            region.unlink(missing_ok=True)


@contextlib.contextmanager
def _signals_as_bytes() -> Iterator[socket.socket]:
    """Stop signals and the end of a child interrupt nothing; their numbers arrive on the socket."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in (*_STOP_SIGNALS, signal.SIGCHLD):
            # A signal that is ignored, as under nohup, stays so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, frame: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)


def _describe_exit(status: int) -> str:
    ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"tritonserver {ending}; any reason that it gave is above"


def _holds_stop_signal(signals: socket.socket) -> bool:
    return any(number in _STOP_SIGNALS for number in signals.recv(4096))


def _relay_output(lines: IO[bytes]) -> None:
    last_cause = b""
    for line in lines:
        # Triton logs why a model failed twice, and again for each ensemble that needs it.
        cause = line.partition(b"TritonModelException: ")[2].rstrip(b'";\n')
        is_repeat, last_cause = bool(cause) and cause == last_cause, cause
        # Triton would block on a full pipe, so reading goes on even if the terminal is gone.
        with contextlib.suppress(OSError):
            if not (is_repeat or _CUDA_NOISE.match(line)):
                sys.stderr.buffer.write(line)
                sys.stderr.buffer.flush()
