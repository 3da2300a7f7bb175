"""Says what is wrong with a file that a library could not read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from npu_runtime.errors import ConfigError

_LFS_POINTER = b"version https://git-lfs"


def refuse_placeholder(path: Path) -> None:
    """Raises for the causes that a library's own message would hide."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as cause:
        raise ConfigError(f"cannot read {path}: {cause.strerror}") from None
    if start == _LFS_POINTER:
        raise ConfigError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder")


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    """Turns a failure to read this safetensors file into a ConfigError."""
    try:
        yield
    except (OSError, SafetensorError) as cause:
        refuse_placeholder(path)
        raise ConfigError(f"{path} is cut short, damaged or from another checkpoint: {cause}") from None
