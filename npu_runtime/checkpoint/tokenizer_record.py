"""What the engine needs of a folder's tokenizer. `transformers` builds it only at the first start."""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from npu_runtime.checkpoint.file_names import PROCESSOR_TEMPLATE, TOKENIZER_FILES
from npu_runtime.checkpoint.model_types import OPTIONAL_TOWER_TYPES, TOWER_TYPES
from npu_runtime.checkpoint.start_cache import cached
from npu_runtime.errors import ConfigError
from npu_runtime.validation import read_json_object


class TokenizerRecord(NamedTuple):
    backend_json: str  # like tokenizer.json, with the tokens that the other files add
    splits_special_tokens: bool
    longest_token: int  # in characters
    eos_token_id: int | None
    named_tokens: dict[str, Any]
    chat_template: str | dict[str, str] | None
    template_arguments: list[str]  # the parameters of `apply_chat_template`

    def create_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.backend_json)
        backend.encode_special_tokens = self.splits_special_tokens
        return backend


def read_tokenizer(folder: Path) -> TokenizerRecord:
    entry = cached("tokenizers", _inputs_of(folder), lambda: _record_of(folder)._asdict())
    return TokenizerRecord(**entry)


def load_pretrained(folder: Path) -> Any:
    """Returns the tokenizer as an object of `transformers`, whose import takes seconds."""
    from npu_runtime.checkpoint.tokenizer_files import load_tokenizer

    return load_tokenizer(folder).pretrained


def _inputs_of(folder: Path) -> Iterator[bytes]:
    # transformers knows some checkpoints by their names.
    yield os.fsencode(folder)
    for pattern in ("config.json", PROCESSOR_TEMPLATE, *TOKENIZER_FILES):
        for path in sorted(folder.glob(pattern)):
            yield os.fsencode(path)
            try:
                yield path.read_bytes()
            except OSError as cause:
                # If the file is needed, loading it will fail with a clear message.
                yield str(cause.errno).encode()


def _record_of(folder: Path) -> TokenizerRecord:
    from npu_runtime.checkpoint.tokenizer_files import load_tokenizer

    pretrained, backend = load_tokenizer(folder)
    backend.no_truncation()
    backend.no_padding()
    return TokenizerRecord(
        backend_json=backend.to_str(),
        splits_special_tokens=backend.encode_special_tokens,
        longest_token=max(map(len, backend.get_vocab())),
        eos_token_id=backend.token_to_id(str(pretrained.eos_token)) if pretrained.eos_token else None,
        named_tokens=dict(pretrained.special_tokens_map),
        chat_template=_processor_template(folder) or pretrained.chat_template,
        template_arguments=list(inspect.signature(pretrained.apply_chat_template).parameters),
    )


def _processor_template(folder: Path) -> str | None:
    """A model made for images may keep its template here, while its tokenizer has none, or one for text."""
    path = folder / PROCESSOR_TEMPLATE
    config = folder / "config.json"
    if not (path.exists() and config.exists()) or (folder / "chat_template.jinja").exists():
        return None
    model_type = str(read_json_object(config).get("model_type"))
    if model_type not in TOWER_TYPES or model_type in OPTIONAL_TOWER_TYPES:
        return None
    template = read_json_object(path).get("chat_template")
    if not isinstance(template, str):
        raise ConfigError(f"{path} has no text under 'chat_template'")
    return template
