"""Loads a folder's tokenizer, or names the file that is at fault."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from npu_runtime.checkpoint.damage import refuse_placeholder
from npu_runtime.checkpoint.file_names import VOCABULARIES
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object


@contextmanager
def _ascii_alias(folder: Path) -> Iterator[str]:
    """Yields an ASCII path. Inside Triton other characters are escaped, which `tokenizers` refuses."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield str(folder) if str(folder).isascii() else f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _check_class(path: Path) -> None:
    """transformers would load any of its classes that the file names, even a model, which reads pickles."""
    name = str(read_json_object(path).get("tokenizer_class"))
    found = tokenizer_class_from_name(name.removesuffix("Fast"))
    if found and not (isinstance(found, type) and issubclass(found, PreTrainedTokenizerBase)):
        raise ConfigError(f"{path}: 'tokenizer_class' is {quote(name)}, which is no tokenizer that can load")


def _is_byte_level(decoder: dict[str, Any]) -> bool:
    """`decoder` is as tokenizer.json describes it."""
    return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _has_other_kind(pretrained: Any, described: Path) -> bool:
    """A class that tokenizer_config.json names builds its own pipeline around the file's vocabulary.

    That garbles the text if the file is of another kind. DeepSeek's files are byte-level, and name Llama's
    class, which is not.
    """
    stored = read_json_object(described).get("decoder")
    built = pretrained.backend_tokenizer.decoder
    if not (stored and built):
        return False
    return _is_byte_level(stored) != _is_byte_level(json.loads(built.__getstate__()))


def _loses_first_space(pretrained: Any, model: Path) -> bool:
    """If no class is named, transformers 5.20 leaves out the space that SentencePiece puts before a text."""
    if type(pretrained) is not PreTrainedTokenizerFast:
        return False
    # Imported here, since few checkpoints need it.
    import sentencepiece

    expected = sentencepiece.SentencePieceProcessor(model_proto=model.read_bytes()).encode("a")
    return bool(pretrained.encode("a", add_special_tokens=False) != expected)


def _load_pretrained(folder: Path, vocabulary: Path) -> Any:
    with _ascii_alias(folder) as alias:
        pretrained = AutoTokenizer.from_pretrained(alias, trust_remote_code=False)
        if vocabulary.name == "tokenizer.json" and _has_other_kind(pretrained, vocabulary):
            return PreTrainedTokenizerFast.from_pretrained(alias)
        if vocabulary.name == "tokenizer.model" and _loses_first_space(pretrained, vocabulary):
            return LlamaTokenizer.from_pretrained(alias)
    return pretrained


def load_tokenizer(folder: Path) -> tuple[Any, tokenizers.Tokenizer]:
    # Without these files, transformers would build an empty tokenizer and raise nothing.
    vocabularies = _existing(folder, *VOCABULARIES)
    if not vocabularies:
        raise ConfigError(f"{folder} has no tokenizer: tokenizer.json is missing")
    refuse_placeholder(vocabularies[0])
    for path in _existing(folder, "config.json", "tokenizer_config.json"):
        _check_class(path)
    try:
        pretrained = _load_pretrained(folder, vocabularies[0])
        return pretrained, pretrained.backend_tokenizer
    except Exception as cause:  # the tokenizers library raises plain Exception
        # Its message names no file.
        for path in _existing(folder, *VOCABULARIES[:2], "special_tokens_map.json", "added_tokens.json"):
            read_json_object(path)
        if vocabularies[0].name == "tokenizer.model" and "tiktoken" in str(cause):
            # transformers tries that format last, and reports only that it lacks the package for it.
            raise ConfigError(
                f"{vocabularies[0]} is not a SentencePiece model that can be read; add a tokenizer.json"
            ) from cause
        raise ConfigError(
            f"cannot load the tokenizer from {vocabularies[0]} and the files beside it: {cause}"
        ) from cause
