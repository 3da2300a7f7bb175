"""Decodes an answer one token at a time."""

from typing import NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

# A stream decodes all of them again for each further one. Real text has a whole character long before.
_MOST_PENDING_TOKENS = 64


class Decoding(NamedTuple):
    """What the answers with one setting of `skip_special_tokens` share."""

    backend: tokenizers.Tokenizer
    # Decoders drop the space before the first word of a text. After these tokens, no word is the first.
    mid_text: list[int]
    skipped: frozenset[int]
    # Gains the text of each token that has one of its own. None if that depends on the tokens before it.
    texts: dict[int, str] | None

    def inside_text(self, token_ids: list[int]) -> str:
        """Part of a character reads as U+FFFD."""
        before: str = self.backend.decode(self.mid_text)
        text: str = self.backend.decode(self.mid_text + token_ids, skip_special_tokens=False)
        return text.removeprefix(before)


class Detokenizer:
    def __init__(self, decoding: Decoding, at_start: bool) -> None:
        self._decoding, self._texts = decoding, decoding.texts
        self._pending: list[int] = []
        self._restart([] if at_start else decoding.mid_text)
        # Whether the text has begun and ends in a whole character, so that the stream holds nothing of use.
        self._is_settled = not at_start

    def add(self, token_id: int) -> str:
        """The text that this token completes. The bytes of an unfinished character wait for the rest."""
        texts = self._texts
        if texts is None or not self._is_settled:
            return self._step(token_id)
        if token_id in texts:
            return texts[token_id]
        self._restart(self._decoding.mid_text)
        if text := self._step(token_id):
            texts[token_id] = text
        return text

    def _step(self, token_id: int) -> str:
        decoding = self._decoding
        if token_id in decoding.skipped:
            return ""
        try:
            text = self._stream.step(decoding.backend, token_id) or ""
        except Exception:
            # A byte-fallback decoder rewrites a whole run of byte tokens once one of them is invalid.
            # The stream then raises plain Exception, since the earlier text has gone out already.
            self._restart(decoding.mid_text)
            text = self._stream.step(decoding.backend, token_id) or ""
        self._pending = [] if text else [*self._pending, token_id]
        if len(self._pending) == _MOST_PENDING_TOKENS:
            text = decoding.inside_text(self._pending)
            self._restart(decoding.mid_text)
        self._is_settled = bool(text)
        return text

    def _restart(self, after: list[int]) -> None:
        self._stream = DecodeStream(after, skip_special_tokens=False)
        self._pending = []
