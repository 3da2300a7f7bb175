"""The checkpoint's tokenizer, and decoding one token at a time."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llguidance
import tokenizers
from jinja2 import TemplateError
from tokenizers import decoders
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.models.damage import refuse_placeholder
from npu_runtime.models.download import TOKENIZER_FILES, model_folder
from npu_runtime.validation import quote, read_json_object

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# Few texts have more characters for each token.
_USUAL_TOKEN_LENGTH = 8
_SHORTEST_PROBE = 16 << 10


def too_long(size: str, max_model_len: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"the prompt is too long: it has {size}, and 'max_model_len' is {max_model_len} tokens, "
        "which includes the answer"
    )


@contextmanager
def _ascii_alias(folder: Path) -> Iterator[str]:
    """Inside Triton other characters are escaped bytes, which the tokenizers library refuses in a path."""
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


def _load(folder: Path) -> tuple[Any, tokenizers.Tokenizer]:
    # Without these files, transformers would build an empty tokenizer and raise nothing.
    vocabularies = _existing(folder, *_VOCABULARIES)
    if not vocabularies:
        raise ConfigError(f"{folder} has no tokenizer: tokenizer.json is missing")
    refuse_placeholder(vocabularies[0])
    for path in _existing(folder, "config.json", "tokenizer_config.json"):
        _check_class(path)
    try:
        with _ascii_alias(folder) as alias:
            pretrained = AutoTokenizer.from_pretrained(alias, trust_remote_code=False)
        return pretrained, pretrained.backend_tokenizer
    except Exception as cause:  # the tokenizers library raises plain Exception
        # Its message names no file.
        for path in _existing(folder, *_VOCABULARIES[:2], "special_tokens_map.json", "added_tokens.json"):
            read_json_object(path)
        raise ConfigError(
            f"cannot load the tokenizer from {vocabularies[0]} and the files beside it: {cause}"
        ) from cause


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._pretrained, self._backend = _load(folder)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = self._pretrained.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._longest_token = max(map(len, self._backend.get_vocab()))
        # Decoders drop the space before the first word of a text. After these tokens, no word is the first.
        self._mid_text: list[int] = self._backend.encode("a", add_special_tokens=False).ids
        # With these decoders, a token that follows a whole character always reads the same.
        is_local = isinstance(
            self._backend.decoder, decoders.ByteLevel | decoders.Metaspace | decoders.Sequence
        )
        self._texts: dict[bool, dict[int, str]] = {False: {}, True: {}} if is_local else {}

    @classmethod
    def of(cls, model: str) -> "Tokenizer":
        """Of a hub id or a folder. Downloads no weights."""
        return cls(model_folder(model, TOKENIZER_FILES))

    def check_fits(self, vocab_size: int) -> None:
        """Fine-tunes often add a padding token that the model lacks. A prompt that holds one is refused."""
        size = self._backend.get_vocab_size(with_added_tokens=False)
        if size > vocab_size:
            raise ConfigError(
                f"the tokenizer has {size} tokens, but 'vocab_size' in config.json is {vocab_size}, "
                "so it belongs to another model"
            )

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, the batch form releases the GIL, so a long prompt does not hold up the engine.
        encoding = self._backend.encode_batch_fast([text])[0]
        token_ids: list[int] = encoding.ids
        # A prompt made by a chat template already starts with the BOS token that the tokenizer adds.
        doubled = encoding.special_tokens_mask[:2] == [1, 0] and token_ids[0] == token_ids[1]
        return token_ids[1:] if doubled else token_ids

    def encode_prompt(self, text: str, max_model_len: int) -> list[int]:
        """Refuses a text that is far too long by its beginning: tokenizing takes 200 bytes a character."""
        refusal = too_long(f"{len(text)} characters", max_model_len)
        if len(text) > (max_model_len - 1) * self._longest_token:
            raise refusal
        end = max(max_model_len * _USUAL_TOKEN_LENGTH, _SHORTEST_PROBE)
        while end < len(text):
            # A cut through a token makes at most one of each of its bytes.
            if len(self.encode(text[:end])) > max_model_len + 4 * self._longest_token:
                raise refusal
            end *= 2
        return self.encode(text)

    def spellings(self, words: Sequence[str]) -> list[list[int]]:
        """The tokens of each at the start of a text, after a space, and at the start of a line."""
        bare = [word.lstrip() or word for word in words]
        texts = ["\n", *(before + word for before in ("\n", "", " ") for word in bare)]
        line, *spelt = (each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        # Some tokenizers put a space before every text.
        after_line = [each[len(line) :] for each in spelt[: len(bare)] if each[: len(line)] == line]
        return [each for each in after_line + spelt[len(bare) :] if each]

    def is_added_token(self, text: str) -> bool:
        return text in self._pretrained.added_tokens_encoder

    def for_grammars(self, vocab_size: int, eos_token_ids: list[int]) -> llguidance.LLTokenizer:
        size = max(vocab_size, self._backend.get_vocab_size())
        return llguidance.LLTokenizer(self._backend.to_str(), size, eos_token_ids or None)

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self.has_chat_template:
            raise InvalidRequestError("this model has no chat template")
        render = self._pretrained.apply_chat_template
        # Such as `chat_template`, which would let a client run a template of its own.
        if reserved := (inspect.signature(render).parameters.keys() - {"documents"}) & set(variables or ()):
            raise InvalidRequestError(f"'chat_template_kwargs' cannot set {min(reserved)!r}")
        try:
            conversation = [dict(message) for message in messages]
            return str(
                render(conversation, tools, tokenize=False, add_generation_prompt=True, **variables or {})
            )
        except (TemplateError, TypeError, ValueError) as cause:
            raise InvalidRequestError(f"the chat template refused the messages: {cause}") from cause

    @property
    def template_knows_tools(self) -> bool:
        return "tool" in str(self._pretrained.chat_template)

    @property
    def has_chat_template(self) -> bool:
        return self._pretrained.chat_template is not None

    def token_text(self, token_id: int) -> str:
        """One token as it reads inside a text. Part of a character reads as U+FFFD."""
        before: str = self._backend.decode(self._mid_text)
        text: str = self._backend.decode([*self._mid_text, token_id], skip_special_tokens=False)
        return text.removeprefix(before)

    def continuing(self, prompt_ids: list[int], skip_special_tokens: bool) -> "Detokenizer":
        """Decodes the text that follows a prompt."""
        at_start = skip_special_tokens and self.special_ids.issuperset(prompt_ids)
        return self._detokenizer(at_start, skip_special_tokens)

    def decode(self, token_ids: list[int], at_start: bool) -> str:
        """Without special tokens, and without a character that is cut off at the end."""
        return "".join(map(self._detokenizer(at_start, True).add, token_ids))

    def _detokenizer(self, at_start: bool, skip_special_tokens: bool) -> "Detokenizer":
        texts = self._texts.get(skip_special_tokens)
        return Detokenizer(self._backend, self._mid_text, at_start, skip_special_tokens, texts)


class Detokenizer:
    """`texts` is shared, and gains the text of each token that has one of its own."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        mid_text: list[int],
        at_start: bool,
        skip_special_tokens: bool,
        texts: dict[int, str] | None,
    ) -> None:
        self._backend, self._mid_text, self._skip_special_tokens = backend, mid_text, skip_special_tokens
        self._texts = texts
        self._stream = DecodeStream([] if at_start else mid_text, skip_special_tokens)
        # Whether the text has begun and ends in a whole character, so that the stream holds nothing of use.
        self._is_settled = not at_start

    def add(self, token_id: int) -> str:
        """The text that this token completes. The bytes of an unfinished character wait for the rest."""
        texts = self._texts
        if texts is None:
            return self._step(token_id)
        if not self._is_settled:
            text = self._step(token_id)
        elif token_id in texts:
            return texts[token_id]
        else:
            self._stream = DecodeStream(self._mid_text, self._skip_special_tokens)
            if text := self._step(token_id):
                texts[token_id] = text
        self._is_settled = bool(text)
        return text

    def _step(self, token_id: int) -> str:
        try:
            return self._stream.step(self._backend, token_id) or ""
        except Exception:
            # A byte-fallback decoder rewrites a whole run of byte tokens once one of them is invalid.
            # The stream then raises plain Exception, since the earlier text has gone out already.
            self._stream = DecodeStream(self._mid_text, self._skip_special_tokens)
            return self._stream.step(self._backend, token_id) or ""
