"""What the engines of one Triton have loaded, for its ensembles, the gateway and the guard.

Each engine's process keeps a record in a folder that all of them share. Readers thus see the settings that
are in use, whatever model.json holds by now, and need no call into Triton, which may block during a load.
"""

import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError

FOLDER_VARIABLE = "TRITON_NPU_ENGINES"
_SERVING = "serving"
_SUFFIX = ".json"
# In /proc/PID/stat, counted from the field after the name.
_START_TIME_FIELD = 19


@dataclass(frozen=True)
class LoadedEngine:
    name: str
    config: EngineConfig
    # The engine's own, which may be lower than the one in `config`.
    max_model_len: int
    # Why the engine can serve no more requests.
    failure: str | None = None
    # Tells two loads of the same settings apart, between which the checkpoint's files may have changed.
    loaded_at: float = 0
    # Or "embed", or "classify" for a reranker.
    task: str = "generate"
    # If it takes images, their ImageFormat as JSON. If it runs without its vision tower, the cause.
    image_format: dict[str, Any] | None = None
    image_absence: str = ""


@dataclass(frozen=True)
class _Record:
    """One instance of one version of a model."""

    name: str
    version: int
    num_instances: int
    # The keys of model.json. None while the engine is loading.
    settings: dict[str, Any] | None = None
    max_model_len: int = 0
    loaded_at: float = 0
    failure: str | None = None
    task: str = "generate"
    image_format: dict[str, Any] | None = None
    image_absence: str = ""

    @classmethod
    def read(cls, path: Path) -> "_Record":
        return cls(**json.loads(path.read_text("utf-8", "surrogateescape")))

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        # Inside Triton a path holds escaped bytes. Written as bytes, they are read back as its characters.
        draft.write_text(json.dumps(asdict(self), ensure_ascii=False), "utf-8", "surrogateescape")
        draft.replace(path)


class LoadedEngines:
    """Reads the folder, which need not exist yet. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._engines: dict[str, LoadedEngine] = {}
        self._loading: set[str] = set()

    def current(self) -> dict[str, LoadedEngine]:
        """The highest version of each model. The dict and its engines are new objects only after a change."""
        self._refresh()
        return self._engines

    def loading(self) -> set[str]:
        """A model that is reloaded in place is also in `current`, with its old settings."""
        self._refresh()
        return self._loading

    def is_serving(self) -> bool:
        """Whether the Triton of `serve` has opened its ports, and is neither stopping nor restarting."""
        return (self._folder / _SERVING).exists()

    def _refresh(self) -> None:
        with self._lock:
            while True:
                try:
                    stamps = self._read_stamps()
                    if stamps != self._stamps:
                        self._update([_Record.read(self._folder / name) for name in stamps])
                        self._stamps = stamps
                    return
                except FileNotFoundError:
                    # A record was removed after the folder had been listed.
                    continue

    def _read_stamps(self) -> dict[str, tuple[int, int, int]]:
        try:
            entries = list(os.scandir(self._folder))
        except FileNotFoundError:
            return {}
        files = {entry.name: entry.stat() for entry in entries if entry.name.endswith(_SUFFIX)}
        return {
            name: (file.st_ino, file.st_mtime_ns, file.st_size)
            for name, file in files.items()
            # Under a Triton that `serve` did not start, another user could have made the folder.
            if file.st_uid == os.geteuid()
        }

    def _update(self, records: list[_Record]) -> None:
        by_version = defaultdict(list)
        for record in records:
            if record.settings is not None:
                by_version[record.name, record.version].append(record)
        engines: dict[str, LoadedEngine] = {}
        for (name, _), instances in sorted(by_version.items()):
            if engine := _engine_of(instances):
                if name in engines:
                    engine = replace(engine, failure=engine.failure or engines[name].failure)
                engines[name] = engine
        if engines != self._engines:
            self._engines = {
                name: self._engines[name] if self._engines.get(name) == engine else engine
                for name, engine in engines.items()
            }
        self._loading = {record.name for record in records if record.settings is None}


def _engine_of(instances: list[_Record]) -> LoadedEngine | None:
    """None until every instance has loaded."""
    # The failure that `serve` holds for a dead process is a copy of its record, and must outrank that.
    newest_first = sorted(instances, key=lambda each: (each.loaded_at, bool(each.failure)), reverse=True)
    num_instances = newest_first[0].num_instances
    # Any others were replaced by a reload, and Triton has not freed them yet.
    serving = newest_first[:num_instances]
    failure = next((record.failure for record in serving if record.failure), None)
    if len(serving) < num_instances and not failure:
        return None
    # Triton switches to reloaded settings only when the last instance has them.
    oldest = serving[-1]
    config = EngineConfig.model_validate(oldest.settings)
    return LoadedEngine(
        oldest.name,
        config,
        oldest.max_model_len,
        failure,
        oldest.loaded_at,
        oldest.task,
        oldest.image_format,
        oldest.image_absence,
    )


class EngineRecord:
    """The record of this process's engine. It begins as that of a loading one. Any thread may use it."""

    def __init__(self, folder: Path, name: str, version: int, num_instances: int) -> None:
        self._path = _record_path(folder, os.getpid())
        self._record = _Record(name, version, num_instances)
        self._lock = threading.RLock()
        self._is_listed = True
        self._is_closed = False
        self._publish()

    def set_loaded(
        self,
        config: EngineConfig,
        max_model_len: int,
        task: str = "generate",
        image_format: dict[str, Any] | None = None,
        image_absence: str = "",
    ) -> None:
        settings = config.model_dump(exclude_defaults=True)
        with self._lock:
            self._record = replace(
                self._record,
                settings=settings,
                max_model_len=max_model_len,
                loaded_at=time.monotonic(),
                task=task,
                image_format=image_format,
                image_absence=image_absence,
            )
            self._publish()

    def set_failure(self, cause: str) -> None:
        with self._lock:
            self._record = replace(self._record, failure=cause)
            self._publish()

    def set_listed(self, is_listed: bool) -> None:
        """Triton keeps the process of an unloaded model for as long as a gRPC stream that used it is open."""
        with self._lock:
            if is_listed != self._is_listed:
                self._is_listed = is_listed
                self._publish()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._publish()
        if FOLDER_VARIABLE not in os.environ:
            # This succeeds for the last engine.
            with contextlib.suppress(OSError):
                self._path.parent.rmdir()

    def _publish(self) -> None:
        if self._is_closed or not self._is_listed:
            self._path.unlink(missing_ok=True)
            return
        folder = self._path.parent
        while True:
            folder.mkdir(mode=0o700, exist_ok=True)
            # Another engine may close, and remove the empty folder, at this very moment.
            with contextlib.suppress(FileNotFoundError):
                if folder.lstat().st_uid != os.geteuid():
                    raise ConfigError(f"the folder {folder} belongs to another user")
                self._record.write(self._path)
                return


class RecordFolder:
    """The folder as `serve` keeps it, which outlives the engines and Triton."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.environment = {FOLDER_VARIABLE: str(folder)}
        folder.mkdir(exist_ok=True)

    def set_serving(self, is_serving: bool) -> None:
        if is_serving:
            (self._folder / _SERVING).touch()
        else:
            (self._folder / _SERVING).unlink(missing_ok=True)

    def hold_failure(self, pid: int, cause: str) -> None:
        """Shows the engine of this process as failed until `release_failure`, even once it is unloaded."""
        with contextlib.suppress(FileNotFoundError):
            record = _Record.read(_record_path(self._folder, pid))
            if record.settings is not None:
                replace(record, failure=cause).write(self._failure_path(record.name))

    def release_failure(self, name: str) -> None:
        self._failure_path(name).unlink(missing_ok=True)

    def release_failures(self) -> None:
        for path in self._folder.glob("failed-*"):
            path.unlink(missing_ok=True)

    def forget(self, pid: int) -> None:
        """Removes the record of a process that was killed."""
        _record_path(self._folder, pid).unlink(missing_ok=True)

    def forget_processes(self) -> None:
        for path in self._folder.glob("process-*"):
            path.unlink(missing_ok=True)

    def _failure_path(self, name: str) -> Path:
        return self._folder / f"failed-{name}{_SUFFIX}"


def backend_folder() -> Path:
    """The folder, as a process that Triton started finds it."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder)
    # Triton needs /dev/shm anyway, while a container's other folders may be read-only. With the start time,
    # a later Triton that has the same pid does not find the records of one that was killed.
    triton = os.getppid()
    started = Path(f"/proc/{triton}/stat").read_text().rpartition(")")[2].split()[_START_TIME_FIELD]
    return Path(f"/dev/shm/triton_npu_engines_{triton}_{started}")


def _record_path(folder: Path, pid: int) -> Path:
    return folder / f"process-{pid}{_SUFFIX}"
