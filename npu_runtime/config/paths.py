"""Settings that name a file, a folder or a hub id."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote

INSTEAD_OF_GGUF = (
    'Name the original safetensors checkpoint, with "quantization": "int4" in place of Q4 or "int8" in place '
    "of Q8, or an AWQ, GPTQ or compressed-tensors checkpoint of the same model"
)
# llama.cpp's integer types, such as Q8_0, Q4_K_M and IQ4_XS.
GGUF_TYPE = re.compile(r"(UD-)?[IT]?Q\d\w{0,16}", re.IGNORECASE)
# A file, or a repository with a type after a colon, as in owner/model-GGUF:Q4_K_M.
_GGUF_NAME = re.compile(rf"(\.gguf|:({GGUF_TYPE.pattern}|B?F16|F32|MXFP4\w{{0,16}}))$", re.IGNORECASE)


def _refuse_nul(name: str) -> str:
    if "\0" in name:
        raise ValueError("no folder has a NUL character in its name")
    return name


PathText = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(_refuse_nul),
    BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path),
]


def system_path(text: str) -> str:
    """A path as this process spells it. Inside Triton, file names are ASCII with escaped bytes."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def path_text(path: Path) -> str:
    """A path as settings spell it, which is the same in every process. `system_path` reverses this."""
    return os.fsencode(path).decode(errors="surrogateescape")


def expand_path(text: str) -> Path:
    """The path that a setting names, with `~` expanded."""
    # Unlike pathlib's, this never raises on an unknown user.
    return Path(os.path.expanduser(system_path(text)))  # noqa: PTH111


def local_folder(name: str, what: str = "model") -> Path | None:
    """None for what can be a hub id."""
    folder = expand_path(name)
    # Unlike pathlib's, this never raises on an over-long name.
    if os.path.isdir(folder):  # noqa: PTH112
        return folder.absolute()
    if _GGUF_NAME.search(name):
        raise gguf_refusal(name)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"{what} {quote(name)} is not a folder")
    return None


def gguf_refusal(name: str) -> ConfigError:
    return ConfigError(f"{quote(name)} is in the GGUF format, which is not loaded. {INSTEAD_OF_GGUF}")
