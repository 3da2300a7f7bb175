"""The checkpoint's tokenizer and chat template."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from jinja2 import TemplateError
from tokenizers import decoders

from npu_runtime.checkpoint.download import tokenizer_folder
from npu_runtime.checkpoint.template_files import read_template_setting
from npu_runtime.checkpoint.tokenizer_record import load_pretrained, read_tokenizer
from npu_runtime.config import EngineConfig
from npu_runtime.engine.detokenizer import Decoding, Detokenizer
from npu_runtime.engine.selective_encoder import SelectiveEncoder
from npu_runtime.engine.token_bytes import unspelt_bytes
from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.request_limits import too_long
from npu_runtime.sampling.markers import Markers
from npu_runtime.sampling.vocabulary import Vocabulary

# Few texts average more characters per token than this.
_USUAL_TOKEN_LENGTH = 8
_SHORTEST_PROBE = 16 << 10


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is the text of a template that replaces the folder's."""
        self.folder = folder
        record = read_tokenizer(folder)
        self._backend = record.create_backend()
        self._chat_template = record.chat_template if chat_template is None else chat_template
        self._template_arguments = record.template_arguments
        self.eos_token_id = record.eos_token_id
        # The variables such as `bos_token` that a template may use.
        self.named_tokens = record.named_tokens
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.size: int = self._backend.get_vocab_size()
        self.special_tokens = {added[token_id].content: token_id for token_id in self.special_ids}
        self._longest_token = record.longest_token
        mid_text = self._backend.encode("a", add_special_tokens=False).ids
        # With these decoders, a token that follows a whole character always has the same text.
        has_fixed_texts = isinstance(
            self._backend.decoder, decoders.ByteLevel | decoders.Metaspace | decoders.Sequence
        )
        self._with_special = Decoding(self._backend, mid_text, frozenset(), {} if has_fixed_texts else None)
        self._without_special = Decoding(
            self._backend, mid_text, self.special_ids, {} if has_fixed_texts else None
        )
        self._showing = lru_cache(maxsize=8)(self._without_special.showing)
        self._token_texts: dict[int, str] = {}

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Path | None = None) -> "Tokenizer":
        """Loads the tokenizer and the chat template that the settings name, and downloads no weights.

        `checkpoint` is the model's folder, if the caller has found it already.
        """
        template = read_template_setting(config.chat_template) if config.chat_template else None
        is_separate = config.tokenizer or config.tokenizer_revision
        return cls(checkpoint if checkpoint and not is_separate else tokenizer_folder(config), template)

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """It neither pads nor truncates. Threads share it, so nobody may change it."""
        return self._backend

    def check_fits(self, vocab_size: int) -> None:
        """Refuses a tokenizer with more tokens than the model.

        Added tokens do not count, since fine-tunes often add a padding token that the model lacks. A prompt
        that holds such a token is refused instead.
        """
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

    def encode_as_written(self, text: str) -> list[int]:
        """Like `encode`, but adds no BOS token."""
        token_ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return token_ids

    def selective_encoder(self, selected: Collection[str]) -> SelectiveEncoder:
        return SelectiveEncoder(self._backend, selected)

    def encode_prompt(self, text: str, max_model_len: int) -> list[int]:
        self.refuse_far_too_long(text, max_model_len)
        return self.encode(text)

    def refuse_far_too_long(self, text: str, max_model_len: int) -> None:
        """Refuses a text that is far too long after tokenizing only its beginning.

        Tokenizing takes about 200 bytes of memory per character.
        """
        refusal = too_long(f"{len(text)} characters", max_model_len)
        if len(text) > (max_model_len - 1) * self._longest_token:
            raise refusal
        end = max(max_model_len * _USUAL_TOKEN_LENGTH, _SHORTEST_PROBE)
        while end < len(text):
            # The cut may split a token, which then becomes at most one token for each of its bytes.
            if len(self.encode(text[:end])) > max_model_len + 4 * self._longest_token:
                raise refusal
            end *= 2

    def spellings(self, words: Sequence[str]) -> list[list[int]]:
        """The token ids of each word at the start of a text, after a space, and at the start of a line."""
        bare = [word.lstrip() or word for word in words]
        texts = ["\n", *(before + word for before in ("\n", "", " ") for word in bare)]
        line, *spelt = (each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        # Some tokenizers put a space before every text.
        after_line = [each[len(line) :] for each in spelt[: len(bare)] if each[: len(line)] == line]
        return [each for each in after_line + spelt[len(bare) :] if each]

    def for_grammars(self, vocab_size: int, eos_token_ids: list[int]) -> Vocabulary:
        size = max(vocab_size, self._backend.get_vocab_size())
        added = {token.content: each for each, token in self._backend.get_added_tokens_decoder().items()}
        return Vocabulary(self._backend.to_str(), size, eos_token_ids, added, self.special_ids)

    def shown_ids(self, markers: Markers | None) -> frozenset[int]:
        """The special tokens that a chat's answer keeps in its text."""
        texts = markers.special_tokens if markers else ()
        return frozenset(self.special_tokens[text] for text in texts if text in self.special_tokens)

    @cached_property
    def _pretrained(self) -> Any:
        """The tokenizer in `transformers`, which takes seconds to load. Only `chat_prompt` needs it."""
        pretrained = load_pretrained(self.folder)
        pretrained.chat_template = self._chat_template
        return pretrained

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self.has_chat_template:
            raise InvalidRequestError("this model has no chat template")
        self.check_template_variables(variables or {})
        render = self._pretrained.apply_chat_template
        try:
            conversation = [dict(message) for message in messages]
            return str(
                render(conversation, tools, tokenize=False, add_generation_prompt=True, **variables or {})
            )
        except (TemplateError, TypeError, ValueError) as cause:
            raise InvalidRequestError(f"the chat template refused the messages: {cause}") from cause

    def check_template_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuses the arguments of `apply_chat_template`: `chat_template` would run a client's template."""
        if reserved := ({"messages", *self._template_arguments} - {"documents"}) & variables.keys():
            raise InvalidRequestError(f"'chat_template_kwargs' cannot set {min(reserved)!r}")

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates' texts by name. A single one is called `default`."""
        templates = self._chat_template
        return {"default": templates} if isinstance(templates, str) else dict(templates or {})

    @property
    def added_tokens(self) -> dict[str, bool]:
        """Whether each added token is special, by its text."""
        return {token.content: token.special for token in self._backend.get_added_tokens_decoder().values()}

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def token_text(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self._with_special.inside_text([token_id])
        return self._token_texts[token_id]

    def token_bytes(self, token_id: int) -> list[int] | None:
        """The token's bytes if it holds part of a character, and None if `token_text` spells them."""
        text = self.token_text(token_id)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return None
        return unspelt_bytes(self._backend.id_to_token(token_id) or "", text)

    def continuing(
        self, prompt_ids: list[int], skip_special_tokens: bool, markers: Markers | None = None
    ) -> Detokenizer:
        """Returns a detokenizer for the text that follows this prompt."""
        at_start = skip_special_tokens and self.special_ids.issuperset(prompt_ids)
        if skip_special_tokens and markers and markers.special_tokens:
            return Detokenizer(self._showing(self.shown_ids(markers)), at_start)
        return Detokenizer(self._without_special if skip_special_tokens else self._with_special, at_start)

    def text_of(self, token_ids: list[int]) -> str:
        """Decodes a whole text, with its special tokens."""
        return str(self._backend.decode_batch([token_ids], skip_special_tokens=False)[0])

    def spell(self, token_ids: list[int]) -> list[str | None]:
        """The tokens as the vocabulary writes them."""
        return list(map(self._backend.id_to_token, token_ids))

    def decode(self, token_ids: list[int], at_start: bool) -> str:
        """Leaves out special tokens, and a character that is cut off at the end."""
        return "".join(map(Detokenizer(self._without_special, at_start).add, token_ids))
