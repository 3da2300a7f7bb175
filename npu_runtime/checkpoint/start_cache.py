"""Keeps on disk what `transformers` made of a checkpoint's files, so that later starts need not import it.

That import takes seconds. Its rules for configs and tokenizers change with its releases, so we store its
results and do not imitate it.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from npu_runtime.garbage import collector_paused

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "TRITON_NPU_CACHE_DIR"
_MOST_ENTRIES_OF_A_KIND = 32
# The folder may hold the user's own files too, which must never be removed.
_ENTRY_NAMES = "[0-9a-f]" * 64


def cached(kind: str, inputs: Iterable[bytes], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns the result of `compute`, which may depend only on `inputs` and on the installed packages.

    The result passes through JSON even when it is new, so a first start runs on the same values as the next.
    """
    entry = Path(kind, _digest([_software_digest().encode(), *inputs]))
    text = _read(entry)
    if text is None:
        with collector_paused():
            text = json.dumps(compute()).encode()
        try:
            _store(entry, text)
        except OSError as cause:
            logger.info(
                "cannot write the start cache (%s); set %s to another folder for quicker starts",
                cause,
                FOLDER_VARIABLE,
            )
    return dict(json.loads(text))


def _folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "triton-npu")
    try:
        return Path(os.environ.get(FOLDER_VARIABLE) or usual).expanduser()
    except RuntimeError:
        raise FileNotFoundError("this user has no home folder") from None


@cache
def _software_digest() -> str:
    """Covers the libraries that compute an entry, and our own code that calls them."""
    versions = [metadata.version(name).encode() for name in ("transformers", "tokenizers")]
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return _digest([*versions, *sources])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _read(entry: Path) -> bytes | None:
    """Returns None if the entry is missing or damaged. Its first line is the digest of the rest."""
    try:
        checksum, _, text = (_folder() / entry).read_bytes().partition(b"\n")
    except OSError:
        return None
    return text if checksum == _digest([text]).encode() else None


def _store(entry: Path, text: bytes) -> None:
    """Other processes may be reading or writing the same entry, so it appears whole or not at all."""
    path = _folder() / entry
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(_digest([text]).encode() + b"\n" + text)
        draft.replace(path)
    # Another process may be removing the same entries.
    with suppress(FileNotFoundError):
        oldest_first = sorted(folder.glob(_ENTRY_NAMES), key=lambda each: each.stat().st_mtime)
        for old in oldest_first[:-_MOST_ENTRIES_OF_A_KIND]:
            old.unlink()
