"""Replaces the processes of a model whose engine has broken, while Triton's other models serve on."""

import contextlib
import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any

import psutil

from npu_runtime.errors import NpuError
from npu_runtime.triton.lifeline import Backend, LifelineListener
from npu_runtime.triton.loaded import RecordFolder

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_HEALTHY_AFTER_SECONDS = 600
# Triton checks a process's health for a second before it lets it end.
_UNLOAD_SECONDS = 3
_INDEX_SECONDS = 2
_POLL_SECONDS = 0.05
_KEY_HEADER = "npu-control"


class Backoff:
    """Pauses that double for as long as a failure follows soon after each recovery."""

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE_SECONDS
        self._recovered_at: float | None = None

    def next_pause(self) -> int:
        if self._recovered_at is not None and time.monotonic() - self._recovered_at > _HEALTHY_AFTER_SECONDS:
            self._pause = _FIRST_PAUSE_SECONDS
        self._recovered_at = None
        pause = self._pause
        self._pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return pause

    def note_recovery(self) -> None:
        self._recovered_at = time.monotonic()


class ModelControl:
    """Triton's calls that load and unload models. They raise NpuError."""

    def __init__(self, grpc_address: str, key: str | None) -> None:
        self._address = grpc_address
        self._headers = {f"triton-grpc-protocol-{_KEY_HEADER}": key} if key else {}
        # Triton takes these calls only in its explicit mode. The key keeps clients from gaining them too.
        self.triton_arguments = (
            [
                "--model-control-mode=explicit",
                "--load-model=*",
                f"--grpc-restricted-protocol=model-repository:{_KEY_HEADER}={key}",
                f"--http-restricted-api=model-repository:{_KEY_HEADER}={key}",
            ]
            if key
            else []
        )

    @classmethod
    def of(cls, grpc_address: str, triton_arguments: list[str]) -> "ModelControl | None":
        """None if the user's own arguments to Triton rule the calls out."""
        words = [word.lower() for argument in triton_arguments for word in argument.split("=", 1)]
        modes = [value for flag, value in pairwise(words) if flag == "--model-control-mode"]
        if any("model-repository:" in word or "model-repository," in word for word in words):
            return None
        if not modes:
            return cls(grpc_address, secrets.token_hex(16))
        return cls(grpc_address, None) if modes[-1] == "explicit" else None

    def ready_models(self) -> set[str]:
        with self._client() as client:
            index = client.get_model_repository_index(self._headers, client_timeout=_INDEX_SECONDS)
        return {model.name for model in index.models if model.state == "READY"}

    def load(self, model: str) -> None:
        with self._client() as client:
            client.load_model(model, self._headers)

    def unload(self, model: str) -> None:
        with self._client() as client:
            client.unload_model(model, self._headers)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        # Imported here, since most servers never need it.
        from tritonclient.grpc import InferenceServerClient, InferenceServerException

        try:
            with InferenceServerClient(self._address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
                yield client
        except InferenceServerException as cause:
            raise NpuError(cause.message()) from None


class Reloader:
    """Belongs to one run of Triton. It works on threads of its own, since a load may take minutes."""

    def __init__(self, control: ModelControl, lifelines: LifelineListener, records: RecordFolder) -> None:
        self._control = control
        self._lifelines = lifelines
        self._records = records
        self._backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._closed = threading.Event()
        # Set when a model could not be unloaded, so that only a restart of Triton can help.
        self.defeat: str | None = None

    def reload(self, broken: Backend) -> None:
        lock = self._locks[broken.model]
        threading.Thread(target=self._reload, args=(broken, lock), daemon=True).start()

    def restore(self, models: Collection[str]) -> None:
        """Loads those that clients had loaded into the Triton before this one."""
        threading.Thread(target=self._load_missing, args=(models,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _reload(self, broken: Backend, lock: threading.Lock) -> None:
        model = broken.model
        with lock:
            # Another instance may have broken at the same time, or a client may have reloaded the model.
            if broken.is_retired or not self._pause(model, f"model {model!r} failed") or broken.has_ended:
                return
            self._records.hold_failure(broken.pid, str(broken.failure))
            try:
                were_ready = self._control.ready_models()
            except NpuError:
                # The call waits behind the load of another model.
                were_ready = set()
            try:
                self._unload(model)
            except NpuError as cause:
                self.defeat = f"model {model!r} failed, and could not be unloaded: {cause}"
                return
            if self._load(model):
                self._records.release_failure(model)
                self._backoffs[model].note_recovery()
                # Its ensembles were unloaded with it.
                self._load_missing(were_ready)
                logger.info("model %r is serving again", model)

    def _pause(self, model: str, why: str) -> bool:
        """False if Triton is stopping."""
        if self._closed.is_set():
            return False
        seconds = self._backoffs[model].next_pause()
        logger.warning("%s; loading it again in %d s", why, seconds)
        return not self._closed.wait(seconds)

    def _unload(self, model: str) -> None:
        instances = [each for each in self._lifelines.backends if each.model == model]
        processes = _with_descendants([each.pid for each in instances])
        for instance in instances:
            instance.is_retired = True
            instance.drain()
        self._wait_until(lambda: not any(each.may_have_requests for each in instances))
        self._control.unload(model)
        # Triton keeps the processes, and their devices' memory, while a gRPC stream that used them is open.
        deadline = time.monotonic() + _UNLOAD_SECONDS
        self._wait_until(lambda: time.monotonic() > deadline or not any(map(_is_alive, processes)))
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._wait_until(lambda: not any(map(_is_alive, processes)))
        # This reaps the ranks, which have become children of `serve`.
        psutil.wait_procs(processes, timeout=_POLL_SECONDS)
        for instance in instances:
            self._records.forget(instance.pid)

    def _load(self, model: str) -> bool:
        """Tries until it succeeds, or Triton stops."""
        while not self._closed.is_set():
            try:
                self._control.load(model)
            except NpuError:
                # Triton has logged the cause.
                self._pause(model, f"model {model!r} failed to load")
            else:
                return True
        return False

    def _load_missing(self, models: Collection[str]) -> None:
        for model in sorted(models):
            try:
                if model not in self._control.ready_models():
                    self._control.load(model)
            except NpuError as cause:
                if not self._closed.is_set():
                    logger.warning("model %r could not be loaded again: %s", model, cause)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._closed.wait(_POLL_SECONDS)):
            pass


def _with_descendants(pids: list[int]) -> list[psutil.Process]:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            processes += [process, *process.children(recursive=True)]
    return processes


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
