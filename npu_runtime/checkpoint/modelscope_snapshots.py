"""One revision of a model on ModelScope, as a folder in its client's cache.

ModelScope names a folder after the branch, so its files change in place. Its client can tell an outdated file
only by hashing it, which takes minutes for a large model. So a record in the folder says what each file is.
"""

import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote as escape

from huggingface_hub import constants
from modelscope_hub import FileInfo, HubApi, HubConfig, errors

from npu_runtime.checkpoint.file_names import stays_inside
from npu_runtime.checkpoint.hub_source import HubSource
from npu_runtime.checkpoint.snapshots import (
    PARALLEL_DOWNLOADS,
    FileNotOfferedError,
    Hub,
    HubError,
    HubUnreachableError,
    IncompleteCopyError,
    ModelNotOfferedError,
    one_line,
)
from npu_runtime.validation import quote

_DEFAULT_REVISION = "master"
_RECORD_NAME = ".triton-npu-files.json"


@dataclass
class _Record:
    """The SHA-256 of each file. Both are empty for a folder that another program has filled."""

    listed: dict[str, str | None] = field(default_factory=dict)  # as the hub last gave it
    held: dict[str, str | None] = field(default_factory=dict)  # as it was downloaded

    @classmethod
    def read(cls, folder: Path) -> "_Record":
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads((folder / _RECORD_NAME).read_bytes())
            return cls(dict(stored["listed"]), dict(stored["held"]))
        return cls()

    def write(self, folder: Path) -> None:
        """A record that is lost, or that another process overwrites, only has files hashed again."""
        with suppress(OSError):
            draft = folder / f"{_RECORD_NAME}.{os.getpid()}"
            draft.write_text(json.dumps(asdict(self)))
            draft.replace(folder / _RECORD_NAME)

    def is_outdated(self, name: str) -> bool:
        return name in self.held and self.held[name] != self.listed.get(name)


class _Client:
    def __init__(self, source: HubSource) -> None:
        self._source = source
        self._config = HubConfig()
        self._api = HubApi(self._config)
        self._revision = source.revision or _DEFAULT_REVISION

    def list_files(self) -> dict[str, FileInfo]:
        endpoint = self._config.endpoint
        if constants.HF_HUB_OFFLINE:
            raise HubUnreachableError("HF_HUB_OFFLINE is set")
        try:
            files = self._api.list_repo_files(self._source.model, "model", revision=self._revision)
        except (errors.NotExistError, errors.AuthenticationError, errors.PermissionDeniedError) as cause:
            raise ModelNotOfferedError(f"{endpoint} does not offer it") from cause
        except Exception as cause:  # a reply that is not the API's fails in many ways
            raise HubUnreachableError(f"{endpoint} cannot be reached ({one_line(cause)})") from cause
        if not files:
            raise HubError("it has no such branch, tag or commit")
        return {file.path: file for file in files if file.type != "tree" and stays_inside(file.path)}

    def download(self, file: FileInfo) -> Path:
        """Keeps a file that is there already, if its hash is right."""
        try:
            return self._api.download_file(
                self._source.model,
                "model",
                file.path,
                revision=self._revision,
                cache_dir=self._source.cache_dir,
                local_dir=self._own_folder(),
                expected_sha256=file.sha256 or None,
                file_size=file.size or None,
            )
        except Exception as cause:  # the client lets its HTTP library's own errors through
            raise HubError(f"{quote(file.path)}: {one_line(cause)}") from cause

    def cached_folder(self) -> Path:
        try:
            return self._api.download_file(
                self._source.model,
                "model",
                self._source.first_file,
                revision=self._revision,
                cache_dir=self._source.cache_dir,
                local_dir=self._own_folder(),
                local_files_only=True,
            ).parent
        except (errors.CacheError, OSError) as cause:
            raise IncompleteCopyError from cause

    def _own_folder(self) -> Path | None:
        """The client would take the one folder that its older releases kept of a model for any revision."""
        source = self._source
        if self._revision == _DEFAULT_REVISION:
            return None
        repository = Path(
            source.cache_dir or self._config.cache_dir, "models", source.model.replace("/", "--")
        )
        return repository / "snapshots" / escape(self._revision, safe="")


class _HubSnapshot:
    def __init__(self, source: HubSource) -> None:
        self._client = _Client(source)
        self._files = self._client.list_files()
        self.listing: Sequence[str] | None = list(self._files)
        if source.first_file not in self._files:
            raise FileNotOfferedError(f"it has no {source.first_file}")
        self.folder = self._client.download(self._files[source.first_file]).parent
        self._record = _Record.read(self.folder)
        self._record.listed = {name: file.sha256 for name, file in self._files.items()}
        self._record.held[source.first_file] = self._record.listed[source.first_file]
        # The loader would prefer an old model.safetensors to the shards that have replaced it.
        for name in filter(stays_inside, self._record.held.keys() - self._files.keys()):
            (self.folder / name).unlink(missing_ok=True)
            del self._record.held[name]
        self._record.write(self.folder)

    def fetch(self, names: Iterable[str]) -> None:
        missing = [
            self._files[name] for name in sorted(set(names) & self._files.keys()) if not self._has(name)
        ]
        try:
            with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
                list(pool.map(self._fetch_file, missing))
        finally:
            self._record.write(self.folder)

    def expect_any(self, patterns: Sequence[str]) -> None:
        """What is missing now is missing on the hub too, and the loader will name it."""

    def expect_all(self, names: Iterable[str]) -> None:
        """An index may name files that were never published, such as those of a vision tower."""

    def _has(self, name: str) -> bool:
        path = self.folder / name
        is_current = name in self._record.held and not self._record.is_outdated(name)
        return is_current and path.exists() and path.stat().st_size == self._files[name].size

    def _fetch_file(self, file: FileInfo) -> None:
        self._client.download(file)
        self._record.held[file.path] = file.sha256


class _CachedSnapshot:
    """What was last downloaded for a revision. It uses no network."""

    def __init__(self, source: HubSource) -> None:
        self.folder = _Client(source).cached_folder()
        self._record = _Record.read(self.folder)
        self.listing: Sequence[str] | None = list(self._record.listed) or None

    def fetch(self, names: Iterable[str]) -> None:
        """An update that was interrupted leaves files of two commits."""
        for name in set(names) & self._record.listed.keys():
            if self._record.is_outdated(name) or not (self.folder / name).exists():
                raise IncompleteCopyError

    def expect_any(self, patterns: Sequence[str]) -> None:
        if not any(path for pattern in patterns for path in self.folder.glob(pattern)):
            raise IncompleteCopyError

    def expect_all(self, names: Iterable[str]) -> None:
        if not self._record.listed and not all((self.folder / name).exists() for name in names):
            raise IncompleteCopyError


def _list_files(source: HubSource) -> Sequence[str] | None:
    with suppress(HubError):
        return list(_Client(source).list_files())
    return None


MODELSCOPE = Hub(
    "ModelScope", "MODELSCOPE_ENDPOINT", "MODELSCOPE_API_TOKEN", _HubSnapshot, _CachedSnapshot, _list_files
)
