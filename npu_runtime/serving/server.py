"""Supervises tritonserver: starts it, stops it at a signal, and acts when it or an engine fails."""

import contextlib
import logging
import math
import selectors
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from npu_runtime.errors import NpuError
from npu_runtime.serving.deaths import DeathReporter, status_of_zombie
from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.installation import Installation
from npu_runtime.serving.process import TritonProcess
from npu_runtime.serving.reloading import Backoff, ModelControl, Reloader
from npu_runtime.triton.deadline import ADDRESS_VARIABLE
from npu_runtime.triton.lifeline import DEFAULT_DRAIN_SECONDS, Backend, LifelineListener
from npu_runtime.triton.loaded import LoadedEngines, RecordFolder

logger = logging.getLogger(__name__)

FailurePolicy = Literal["stay", "reload", "exit"]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Triton waits for gRPC streams that are merely open, so it is killed this long after the time to drain.
_KILL_AFTER_DRAIN_SECONDS = 3
# Or earlier, this long after the last request has ended. Slow clients are still reading until then.
_LINGER_SECONDS = 8
# After a failure, if no engine had requests to finish. Triton would only sit out its exit timeout.
_LINGER_AFTER_FAILURE_SECONDS = 1
# Triton crashes if it reaches its own exit timeout, so that comes well after the kill.
_EXIT_TIMEOUT_AFTER_DRAIN_SECONDS = 25
_START_POLL_SECONDS = 0.1
_POLL_SECONDS = 2


class Server:
    """Takes over this process's signals and children, so it belongs to the `serve` command alone."""

    def __init__(
        self,
        installation: Installation,
        endpoints: Endpoints,
        run_folder: Path,
        on_engine_failure: FailurePolicy = "stay",
        drain_seconds: float = DEFAULT_DRAIN_SECONDS,
    ) -> None:
        self._installation = installation
        self._endpoints = endpoints
        self._policy = on_engine_failure
        self._drain_seconds = drain_seconds
        self._backends = run_folder / "backends"
        self._records = RecordFolder(run_folder / "engines")
        self._engines = LoadedEngines(run_folder / "engines")
        self._name = f"triton_npu_{uuid.uuid4().hex}"
        self._deaths = DeathReporter()
        self._restarts = Backoff()
        self._control: ModelControl | None = None
        self._models_to_restore: set[str] = set()
        self._has_served = False
        self._was_signalled = False
        # Other children of `serve`, by name. If one ends, the server stops.
        self.companions: dict[str, subprocess.Popen[bytes]] = {}

    def run(
        self, repository: Path, triton_arguments: list[str], on_ready: Callable[[list[str]], None]
    ) -> None:
        """Serves until a stop signal. Raises NpuError at a failure that the policy does not recover from.

        `on_ready` is called once, with the names of the models that this backend has loaded.
        """
        self._installation.write_backends(self._backends)
        if self._policy == "reload":
            self._control = ModelControl.of(self._endpoints.triton_address("grpc"), triton_arguments)
        command = self._command(repository, triton_arguments)
        with _signals_as_bytes() as signals:
            while not self._was_signalled:
                try:
                    self._run_triton(command, signals, on_ready)
                except NpuError as failure:
                    # What keeps the first start from working is a mistake that trying again will not correct.
                    if self._policy != "reload" or not self._has_served or self._describe_dead_companion():
                        raise
                    self._pause_before_restart(failure, signals)

    def _command(self, repository: Path, triton_arguments: list[str]) -> list[str]:
        return [
            str(self._installation.executable),
            f"--model-repository={repository}",
            f"--backend-directory={self._backends}",
            f"--backend-config=python,shm-region-prefix-name={self._name}",
            f"--exit-timeout-secs={math.ceil(self._drain_seconds) + _EXIT_TIMEOUT_AFTER_DRAIN_SECONDS}",
            "--log-info=false",
            "--allow-gpu-metrics=false",
            "--pinned-memory-pool-byte-size=0",
            *self._endpoints.triton_arguments(),
            *(self._control.triton_arguments if self._control else []),
            *triton_arguments,
        ]

    def _environment(self, lifelines: LifelineListener) -> dict[str, str]:
        http = self._endpoints.triton_address("http") if "http" in self._endpoints.ports else ""
        return {
            **self._installation.environment(),
            **self._records.environment,
            **lifelines.environment,
            ADDRESS_VARIABLE: http,
        }

    def _run_triton(
        self, command: list[str], signals: socket.socket, on_ready: Callable[[list[str]], None]
    ) -> None:
        """One life of the tritonserver process."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._records.forget_processes)
            cleanup.callback(self._endpoints.remove_triton_sockets)
            lifelines = LifelineListener(self._name, self._drain_seconds)
            cleanup.callback(lifelines.close)
            triton = TritonProcess(command, self._environment(lifelines), self._name)
            cleanup.callback(triton.close)
            linger = _LINGER_AFTER_FAILURE_SECONDS
            try:
                if self._await_start(triton, signals, lifelines):
                    self._announce(lifelines, on_ready)
                    self._supervise(triton, signals, lifelines)
                    linger = _LINGER_SECONDS
                    logger.info(
                        "Stopping. Requests have %g s to finish; Ctrl-C again stops at once.",
                        self._drain_seconds,
                    )
            finally:
                self._records.set_serving(False)
                self._drain(triton, signals, lifelines, linger)

    def _await_start(
        self, triton: TritonProcess, signals: socket.socket, lifelines: LifelineListener
    ) -> bool:
        """False at a stop signal."""
        while not self._was_signalled:
            if self._watch(triton, signals, lifelines, _START_POLL_SECONDS):
                continue
            if triton.status is not None:
                raise NpuError("\n".join(lifelines.load_failures) or self._describe_triton_exit(triton))
            if pid := triton.find_dead_backend():
                raise NpuError(
                    f"the backend's process died: it {self._deaths.describe(status_of_zombie(pid))}"
                )
            if self._endpoints.is_triton_listening():
                return True
        return False

    def _announce(self, lifelines: LifelineListener, on_ready: Callable[[list[str]], None]) -> None:
        self._records.release_failures()
        self._records.set_serving(True)
        self._restarts.note_recovery()
        if self._has_served:
            logger.info("Triton is serving again")
        else:
            self._has_served = True
            on_ready(sorted(each.model for each in lifelines.backends if each.is_engine))

    def _supervise(self, triton: TritonProcess, signals: socket.socket, lifelines: LifelineListener) -> None:
        """Returns at a stop signal."""
        reloader = Reloader(self._control, lifelines, self._records) if self._control else None
        if reloader:
            reloader.restore(self._models_to_restore)
        handled: set[Backend] = set()
        try:
            while not self._was_signalled:
                broken = {each for each in lifelines.backends if each.failure}
                for backend in broken - handled:
                    self._handle_broken_engine(backend, reloader)
                handled = broken
                if reloader and reloader.defeat:
                    raise NpuError(reloader.defeat)
                if triton.status is not None:
                    raise NpuError(self._describe_triton_exit(triton))
                self._watch(triton, signals, lifelines, _POLL_SECONDS)
        except NpuError:
            self._records.set_serving(False)
            self._note_models_to_restore()
            raise
        finally:
            if reloader:
                reloader.close()

    def _watch(
        self, triton: TritonProcess, signals: socket.socket, lifelines: LifelineListener, seconds: float
    ) -> bool:
        """Waits for a signal or a backend's message, and says whether one came. Raises if a backend died."""
        readable = _await_readable([signals, *lifelines.sockets], seconds)
        self._deaths.observe()
        if signals in readable and self._take_stop_signal(signals):
            return True
        if death := self._describe_dead_companion():
            raise NpuError(death)
        for connection in set(readable) - {signals}:
            match lifelines.read(connection):
                case "died", backend if not backend.is_retired:
                    raise self._explain_death(backend, triton)
        return bool(readable)

    def _handle_broken_engine(self, backend: Backend, reloader: Reloader | None) -> None:
        engine = self._engines.current().get(backend.model)
        # An engine that a reload has replaced no longer matters.
        if self._policy == "stay" or not (engine and engine.failure):
            return
        if reloader:
            reloader.reload(backend)
            return
        cause = " ".join(str(backend.failure).split())
        self._records.hold_failure(backend.pid, cause)
        raise NpuError(f"model {backend.model!r} failed: {cause}")

    def _explain_death(self, backend: Backend, triton: TritonProcess) -> NpuError:
        """Triton cannot end the requests of a dead process, so only its own end frees their clients."""
        if triton.status is not None:
            return NpuError(self._describe_triton_exit(triton))
        ending = self._deaths.describe(status_of_zombie(backend.pid))
        cause = f"the backend's process died: that of model {backend.model!r} {ending}"
        self._records.hold_failure(backend.pid, cause)
        return NpuError(cause)

    def _describe_dead_companion(self) -> str | None:
        for name, process in self.companions.items():
            if process.poll() is not None:
                return f"{name} {self._deaths.describe(process.returncode)}; any reason that it gave is above"
        return None

    def _describe_triton_exit(self, triton: TritonProcess) -> str:
        return f"tritonserver {self._deaths.describe(triton.status)}; any reason that it gave is above"

    def _note_models_to_restore(self) -> None:
        if self._control:
            self._models_to_restore = set(self._engines.current())
            # A dead Triton cannot say which ensembles were loaded.
            with contextlib.suppress(NpuError):
                self._models_to_restore |= self._control.ready_models()

    def _drain(
        self, triton: TritonProcess, signals: socket.socket, lifelines: LifelineListener, linger: float
    ) -> None:
        """Lets running requests finish, and Triton end by itself, unless a further stop signal comes.

        Triton is told last, since a stopping Triton no longer runs the steps of ensembles.
        """
        deadline = time.monotonic() + self._drain_seconds + _KILL_AFTER_DRAIN_SECONDS

        def wait_until(is_done: Callable[[], bool], seconds: float = math.inf) -> None:
            nonlocal deadline
            end = time.monotonic() + seconds
            while triton.status is None and not is_done():
                if (left := min(end, deadline) - time.monotonic()) <= 0:
                    return
                readable = _await_readable([signals, *lifelines.sockets], left)
                if signals in readable and self._take_stop_signal(signals):
                    deadline = -math.inf
                for connection in set(readable) - {signals}:
                    # An engine may finish loading only now.
                    if (news := lifelines.read(connection)) and news[1].is_engine:
                        news[1].drain()

        for backend in lifelines.backends:
            if backend.is_engine:
                backend.drain()
        wait_until(lambda: not any(each.may_have_requests for each in lifelines.backends))
        if lifelines.has_drained_requests:
            linger = _LINGER_SECONDS
            # The engines' last responses are still on their way through the steps.
            for backend in lifelines.backends:
                backend.drain()
            wait_until(lambda: all(each.has_drained for each in lifelines.backends), linger)
        triton.terminate()
        wait_until(lambda: False, linger)

    def _pause_before_restart(self, failure: NpuError, signals: socket.socket) -> None:
        if self._was_signalled:
            return
        seconds = self._restarts.next_pause()
        logger.warning("%s\nStarting Triton again in %d s.", failure, seconds)
        deadline = time.monotonic() + seconds
        while not self._was_signalled and (left := deadline - time.monotonic()) > 0:
            if _await_readable([signals], left):
                self._take_stop_signal(signals)

    def _take_stop_signal(self, signals: socket.socket) -> bool:
        has_come = any(number in _STOP_SIGNALS for number in signals.recv(4096))
        self._was_signalled |= has_come
        return has_come


def _await_readable(sockets: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    # Not select(), which fails at a descriptor above 1,023. The guard's clients can take all lower ones.
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ, each)
        return [key.data for key, _ in selector.select(seconds)]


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
