"""Tokenizes texts and pairs in batches, adds the special tokens, and truncates. Any thread may use it."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from npu_runtime.errors import InvalidRequestError
from npu_runtime.pooling.params import PoolingParams, Side
from npu_runtime.runner.text_buffers import Text
from npu_runtime.validation import check_utf8, quote

# Tokenizing takes about 200 bytes of memory for each character.
_CHARACTERS_AT_ONCE = 128 << 10
# Few texts average more characters per token than this.
_USUAL_TOKEN_LENGTH = 8
# A cut through a text changes no more than this many of the tokens before it.
_TOKENS_NEAR_A_CUT = 128


class _Frame(NamedTuple):
    """The special tokens around a text, or around and between the two of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many tokens of `between` have the first text's type, or None if a pair has only one type.
    first_typed: int | None = None

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


_NO_FRAME = _Frame([], [], [])


def _find_frame(backend: tokenizers.Tokenizer, is_pair: bool) -> _Frame:
    """Reads it off a sample. Framing by hand lets each request truncate in its own way."""
    length = len(backend.encode("a", add_special_tokens=False))
    sample = backend.encode("a", "a" if is_pair else None)
    start = sample.special_tokens_mask.index(0)
    end = len(sample) - sample.special_tokens_mask[::-1].index(0)
    between = slice(start + length, end - length)
    first_typed = sample.type_ids[between].count(0) if sample.type_ids[end - 1] else None
    return _Frame(sample.ids[:start], sample.ids[between], sample.ids[end:], first_typed)


class TextEncoder:
    def __init__(
        self, backend: tokenizers.Tokenizer, max_model_len: int, vocab_size: int, lowers_case: bool
    ) -> None:
        self._backend = backend
        self._max_model_len = max_model_len
        self._vocab_size = vocab_size
        self._lowers_case = lowers_case
        self._enough_tokens = max_model_len + _TOKENS_NEAR_A_CUT
        self._single = _find_frame(backend, is_pair=False)
        self._pair = _find_frame(backend, is_pair=True)

    def singles(self, inputs: Sequence[Any], prompt: str, params: PoolingParams, most: int = 0) -> list[Text]:
        """Each input is a text, of which `most` tokens count unless that is 0, or a list of token ids."""
        frame = self._single if params.add_special_tokens else _NO_FRAME
        side = params.truncation_side
        given = (each for each in inputs if isinstance(each, str))
        tokenized = self.tokenize(prompt + text for text in self.shortened(given, most, side))
        texts = []
        for index, each in enumerate(inputs):
            own = frame if isinstance(each, str) else _NO_FRAME
            token_ids = next(tokenized) if isinstance(each, str) else _read_token_ids(each, index)
            kept = self.room(own.size + len(token_ids), own.size, index, params)
            texts.append(self.text_of([*own.before, *_cut(token_ids, kept, side), *own.after], index))
        return texts

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], prompt: str, params: PoolingParams
    ) -> list[Text]:
        """There is one query, or one for each document."""
        frame = (
            self._pair if params.add_special_tokens else self._pair._replace(before=[], between=[], after=[])
        )
        side = params.truncation_side
        shortened = self.shortened(queries, params.max_tokens_per_query, side)
        firsts = list(self.tokenize(prompt + query for query in shortened))
        seconds = self.tokenize(self.shortened(documents, params.max_tokens_per_doc, side))
        texts = []
        for index, second in enumerate(seconds):
            first = firsts[index % len(firsts)]
            room = self.room(frame.size + len(first) + len(second), frame.size, index, params)
            of_first, of_second = share_room(len(first), len(second), room)
            start = [*frame.before, *_cut(first, of_first, side)]
            text = self.text_of([*start, *frame.between, *_cut(second, of_second, side), *frame.after], index)
            if frame.first_typed is not None:
                text = text._replace(second_start=len(start) + min(frame.first_typed, len(frame.between)))
            texts.append(text)
        return texts

    def room(self, length: int, fixed: int, index: int, params: PoolingParams) -> int:
        """How many tokens may stay beside the `fixed` ones. Refuses a text that may not be cut to fit."""
        limit = self._max_model_len
        asked = params.truncate_prompt_tokens
        if asked is None and length > limit:
            size = length if length <= self._enough_tokens else f"over {self._enough_tokens}"
            raise InvalidRequestError(
                f"the prompt is too long: input {index} has {size} tokens, and 'max_model_len' is {limit} "
                "tokens; to cut it, set 'truncate_prompt_tokens' to -1"
            )
        kept = min(length, limit, asked) if asked and asked > 0 else min(length, limit)
        if kept < length and kept <= fixed:
            raise InvalidRequestError(
                f"'truncate_prompt_tokens' keeps {kept} tokens, but the model puts {fixed} around each input"
            )
        return kept - fixed

    def refuse_overlong(self, text: str, name: str) -> None:
        """For a text that no request may cut. Of a huge one, only the start is tokenized."""
        (token_ids,) = self.tokenize(self.shortened([text], 0, "right"))
        if len(token_ids) > self._max_model_len:
            raise InvalidRequestError(
                f"the prompt is too long: {name} has more than the {self._max_model_len} tokens of "
                "'max_model_len'"
            )

    def text_of(self, token_ids: list[int], index: int) -> Text:
        if not token_ids:
            raise InvalidRequestError(f"input {index} is empty")
        # Even a tokenizer may have added tokens that the model lacks.
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"input {index} holds {quote(token_id)}, "
                    f"but token ids go from 0 to {self._vocab_size - 1}"
                )
        return Text(np.array(token_ids, np.int32))

    def tokenize(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Works a batch at a time, without the GIL. So a refusal need not wait for the texts after it."""
        batch: list[str] = []
        size = 0
        for text in texts:
            batch.append(text.lower() if self._lowers_case else text)
            size += len(text)
            if size >= _CHARACTERS_AT_ONCE:
                yield from self._tokenize_batch(batch)
                batch = []
                size = 0
        yield from self._tokenize_batch(batch)

    def shortened(self, texts: Iterable[str], most: int, side: Side) -> Iterator[str]:
        """Keeps `most` tokens of each, unless that is 0. A huge text loses a part, but stays too long."""
        for text in texts:
            check_utf8(text, "an input")
            size = _USUAL_TOKEN_LENGTH * self._enough_tokens
            while size < len(text):
                part = text[:size] if side == "right" else text[-size:]
                if len(self._tokenize_batch([part])[0]) > self._enough_tokens:
                    text = part
                size *= 2
            yield cut_text(text, self.spans(text), most, side) if most else text

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token starts and ends in the text."""
        offsets: list[tuple[int, int]] = self._backend.encode_batch([text], add_special_tokens=False)[
            0
        ].offsets
        return offsets

    def _tokenize_batch(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer one gives way first, as in `transformers`."""
    shorter = min(first, second, room // 2)
    if first > second:
        return min(first, room - shorter), shorter
    return shorter, min(second, room - shorter)


def cut_text(text: str, spans: list[tuple[int, int]], kept: int, side: Side) -> str:
    if kept >= len(spans):
        return text
    if not kept:
        return ""
    # Several tokens may share a character, which then goes as a whole.
    if side == "right":
        return text[: min(spans[kept - 1][1], spans[kept][0])]
    return text[spans[-kept - 1][1] :]


def _cut(token_ids: list[int], kept: int, side: Side) -> list[int]:
    return token_ids[:kept] if side == "right" else token_ids[len(token_ids) - kept :]


def _read_token_ids(given: Any, index: int) -> list[int]:
    token_ids = given.tolist() if isinstance(given, np.ndarray) else given
    kinds = set(map(type, token_ids)) if isinstance(token_ids, list | tuple) else {object}
    if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
        raise InvalidRequestError(f"input {index} must be a text or a list of token ids, not {quote(given)}")
    return list(token_ids)
