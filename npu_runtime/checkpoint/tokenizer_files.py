"""Loads a folder's tokenizer, or names the file that is at fault."""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from npu_runtime.checkpoint.damage import refuse_placeholder
from npu_runtime.checkpoint.deepseek_template import deepseek_v32_template
from npu_runtime.checkpoint.file_names import DEEPSEEK_ENCODER, VOCABULARIES
from npu_runtime.checkpoint.tiktoken_files import read_kimi_tokenizer
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_if_present, read_json_object

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FILES_BESIDE_TIKTOKEN = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates",
)


class LoadedTokenizer(NamedTuple):
    pretrained: Any  # an object of transformers, for the templates and the names of tokens
    backend: Tokenizer  # gives the ids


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


def _read_sentencepiece(model: Path) -> Any:
    """transformers would take any other file for tiktoken's, and guess how to split a text."""
    # Imported here, since few checkpoints need it.
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_proto=model.read_bytes())
    except RuntimeError:
        raise ConfigError(
            f"{model} is not a SentencePiece model that can be read; add a tokenizer.json"
        ) from None


def _loses_first_space(pretrained: Any, reference: Any) -> bool:
    """If no class is named, transformers 5.20 leaves out the space that SentencePiece puts before a text."""
    is_plain = type(pretrained) is PreTrainedTokenizerFast
    return is_plain and pretrained.encode("a", add_special_tokens=False) != reference.encode("a")


def _load_by_class(folder: Path, vocabulary: Path) -> LoadedTokenizer:
    """These files hold only a vocabulary, so a class of transformers must supply the pipeline."""
    reference = _read_sentencepiece(vocabulary) if vocabulary.name == "tokenizer.model" else None
    with _ascii_alias(folder) as alias:
        pretrained = AutoTokenizer.from_pretrained(alias, trust_remote_code=False)
        if reference is not None and _loses_first_space(pretrained, reference):
            pretrained = LlamaTokenizer.from_pretrained(alias)
    # A class that is written in Python has no backend, and is refused here.
    return LoadedTokenizer(pretrained, pretrained.backend_tokenizer)


def _load_described(folder: Path) -> LoadedTokenizer:
    """tokenizer.json alone decides how a text is split.

    A family's class in transformers would build its own pipeline around the file's vocabulary, and even the
    plain class edits the pipeline, in ways that change with its releases. So transformers supplies only the
    templates, the names of tokens, and the tokens that the other files add.
    """
    with _ascii_alias(folder) as alias:
        pretrained = PreTrainedTokenizerFast.from_pretrained(alias)
        backend = Tokenizer.from_file(f"{alias}/tokenizer.json")
    backend.encode_special_tokens = pretrained.backend_tokenizer.encode_special_tokens
    own = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for name, text in _default_names(folder).items():
        if text in own and getattr(pretrained, name) is None:
            setattr(pretrained, name, text)
    named = set(pretrained.all_special_tokens)
    changed = []
    for _, token in sorted(pretrained.added_tokens_decoder.items()):
        stored = own.get(token.content)
        if stored is None:
            changed.append(token)
        elif not stored.special and (token.special or token.content in named):
            stored.special = True
            changed.append(stored)
    backend.add_tokens(changed)
    return LoadedTokenizer(pretrained, backend)


def _default_names(folder: Path) -> dict[str, str]:
    """The tokens such as `bos_token` that tokenizer_config.json leaves to its class."""
    settings = read_json_if_present(folder / "tokenizer_config.json")
    config = read_json_if_present(folder / "config.json")
    usual_class = TOKENIZER_MAPPING_NAMES.get(str(config.get("model_type")))
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or usual_class)
    found = tokenizer_class_from_name(name.removesuffix("Fast"))
    parameters = inspect.signature(found.__init__).parameters.values() if found else ()
    return {
        each.name: each.default
        for each in parameters
        if each.name in _TOKEN_NAMES and each.name not in settings and isinstance(each.default, str)
    }


def _load_tiktoken(folder: Path, vocabulary: Path) -> LoadedTokenizer:
    """transformers would split a text by another model's pattern, so it never sees this file."""
    with TemporaryDirectory() as scratch:
        read_kimi_tokenizer(vocabulary).save(f"{scratch}/tokenizer.json", pretty=False)
        for path in _existing(folder, *_FILES_BESIDE_TIKTOKEN):
            Path(scratch, path.name).symlink_to(path.absolute())
        return _load_described(Path(scratch))


def _load(folder: Path, vocabulary: Path) -> LoadedTokenizer:
    if vocabulary.name == "tokenizer.json":
        loaded = _load_described(folder)
    elif vocabulary.name == "tiktoken.model":
        loaded = _load_tiktoken(folder, vocabulary)
    else:
        loaded = _load_by_class(folder, vocabulary)
    model_type = read_json_if_present(folder / "config.json").get("model_type")
    # A tokenizer that is downloaded by itself may come without config.json.
    is_deepseek_v32 = model_type == "deepseek_v32" or (folder / DEEPSEEK_ENCODER).exists()
    if is_deepseek_v32 and not loaded.pretrained.chat_template:
        loaded.pretrained.chat_template = deepseek_v32_template(folder)
    loaded.pretrained.chat_template = _without_bom(loaded.pretrained.chat_template)
    return loaded


def _without_bom(templates: Any) -> Any:
    """transformers keeps the BOM of a template's file, which would then start every prompt."""
    if isinstance(templates, dict):
        return {name: _without_bom(text) for name, text in templates.items()}
    return templates.removeprefix("\ufeff") if isinstance(templates, str) else templates


def _check_encoding(path: Path) -> None:
    """Refuses what `read_json_object` accepts, but transformers does not."""
    if json.detect_encoding(path.read_bytes()) != "utf-8":
        raise ConfigError(f"{path} must be saved as UTF-8 without a BOM")


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    # Without these files, transformers would build an empty tokenizer and raise nothing.
    vocabularies = _existing(folder, *VOCABULARIES)
    if not vocabularies:
        raise ConfigError(
            f"{folder} has no tokenizer: tokenizer.json is missing; add it, or set 'tokenizer' to a folder "
            "or a hub id that has one"
        )
    refuse_placeholder(vocabularies[0])
    for path in _existing(folder, "config.json", "tokenizer_config.json"):
        _check_class(path)
    try:
        return _load(folder, vocabularies[0])
    except ConfigError:
        raise
    except Exception as cause:  # the tokenizers library raises plain Exception
        # Its message names no file.
        for path in _existing(folder, *VOCABULARIES[:2], *_SETTINGS_FILES):
            read_json_object(path)
            _check_encoding(path)
        raise ConfigError(
            f"cannot load the tokenizer from {vocabularies[0]} and the files beside it: {cause}"
        ) from cause
