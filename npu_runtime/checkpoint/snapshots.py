"""One commit of a model on the Hugging Face Hub, as a folder in the hub client's cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    model_info,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from npu_runtime.checkpoint.hub_source import HubSource
from npu_runtime.validation import quote

PARALLEL_DOWNLOADS = 8


class HubError(Exception):
    """The hub did not deliver a file."""


class HubUnreachableError(HubError):
    pass


class ModelNotOfferedError(HubError):
    pass


class FileNotOfferedError(HubError):
    """The hub has the model, but not the file that a download starts with."""


class IncompleteCopyError(Exception):
    """The cache lacks a file that the model needs."""


class Snapshot(Protocol):
    folder: Path  # holds the source's first file from the start
    listing: Sequence[str] | None  # the commit's files, if they are known

    def fetch(self, names: Iterable[str]) -> None:
        """Brings into the folder those of these files that the commit has."""

    def expect_any(self, patterns: Sequence[str]) -> None:
        """Says that a finished download leaves one of these files in the folder."""

    def expect_all(self, names: Iterable[str]) -> None:
        """Says that a finished download leaves each of these files in the folder."""


class Hub(NamedTuple):
    name: str
    endpoint_variable: str
    token_variable: str
    snapshot: Callable[[HubSource], Snapshot]
    cached_snapshot: Callable[[HubSource], Snapshot]
    list_files: Callable[[HubSource], Sequence[str] | None]


class HubSnapshot:
    """Asks for each file by its name, since some mirrors list nothing."""

    def __init__(self, source: HubSource) -> None:
        self._source = source
        _check_offered(source)
        with _as_hub_error(source.first_file):
            self.folder = _download(source, source.first_file, source.revision).parent
        self._commit = self.folder.name
        self.listing = list_files(source, self._commit)

    def fetch(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            list(pool.map(self._fetch_file, sorted(set(names))))

    def expect_any(self, patterns: Sequence[str]) -> None:
        """What is missing now is missing on the hub too, and the loader will name it."""

    def expect_all(self, names: Iterable[str]) -> None:
        """An index may name files that were never published, such as those of a vision tower."""

    def _fetch_file(self, name: str) -> None:
        with _as_hub_error(name):
            try:
                path = _download(self._source, name, self._commit)
            except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as cause:
                if _status_of(cause) == 404:
                    return
                raise
        if path != self.folder / name:
            raise HubError(f"{quote(name)} came from another commit than {self._source.first_file}")


class CachedSnapshot:
    """The commit that was last downloaded for a revision. It uses no network."""

    def __init__(self, source: HubSource) -> None:
        self._source = source
        try:
            self.folder = _download(source, source.first_file, source.revision, offline=True).parent
        except (OSError, ValueError) as cause:
            raise IncompleteCopyError from cause
        self.listing: Sequence[str] | None = None

    def fetch(self, names: Iterable[str]) -> None:
        """The folder already holds all that can be had."""

    def expect_any(self, patterns: Sequence[str]) -> None:
        if not any(path for pattern in patterns for path in self.folder.glob(pattern)):
            raise IncompleteCopyError

    def expect_all(self, names: Iterable[str]) -> None:
        source = self._source
        for name in names:
            # The cache also remembers the files that the hub said it does not have.
            if (
                try_to_load_from_cache(source.model, name, source.cache_dir, revision=self.folder.name)
                is None
            ):
                raise IncompleteCopyError


def _download(source: HubSource, name: str, revision: str | None, offline: bool = False) -> Path:
    path = hf_hub_download(
        source.model, name, revision=revision, cache_dir=source.cache_dir, local_files_only=offline
    )
    return Path(path)


def list_files(source: HubSource, commit: str | None = None) -> Sequence[str] | None:
    """Returns None if the hub lists no files, or those of another commit than this one."""
    # A mirror may answer this with anything, or from another commit than its files.
    with suppress(Exception):
        info = model_info(source.model, revision=source.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if info.siblings and commit in (None, info.sha):
            return [file.rfilename for file in info.siblings]
    return None


def _check_offered(source: HubSource) -> None:
    """Asks once, with a time limit. A download would go on retrying for minutes."""
    try:
        url = hf_hub_url(source.model, source.first_file, revision=source.revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HFValidationError as cause:
        raise HubError(one_line(cause)) from cause
    except HfHubHTTPError as cause:
        error_code = cause.response.headers.get("X-Error-Code")
        if error_code == "EntryNotFound":
            raise FileNotOfferedError(f"it has no {source.first_file}") from cause
        if error_code == "RevisionNotFound":
            raise HubError("it has no such branch, tag or commit") from cause
        if _status_of(cause) in (401, 403, 404):
            raise ModelNotOfferedError(f"{constants.ENDPOINT} does not offer it") from cause
        raise HubUnreachableError(f"{constants.ENDPOINT} answers with error {_status_of(cause)}") from cause
    except Exception as cause:  # the hub client lets its HTTP library's own errors through
        raise HubUnreachableError(f"{constants.ENDPOINT} cannot be reached ({cause})") from cause


@contextmanager
def _as_hub_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # the hub client lets its HTTP library's own errors through
        raise HubError(f"{quote(name)}: {one_line(_reason_for(cause))}") from cause


def _reason_for(error: BaseException) -> BaseException:
    """The hub client reports most failed requests as a miss in its cache, even a mirror's plain 404."""
    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _status_of(error: Exception) -> int | None:
    reason = _reason_for(error)
    return reason.response.status_code if isinstance(reason, HfHubHTTPError) else None


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


HUGGING_FACE = Hub("Hugging Face", "HF_ENDPOINT", "HF_TOKEN", HubSnapshot, CachedSnapshot, list_files)
