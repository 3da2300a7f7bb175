"""Decodes an answer one token at a time."""

from typing import NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

# DecodeStream decodes all pending tokens again for each new one, so their number is bounded. Real text
# completes a character long before this.
_MOST_PENDING_TOKENS = 64


class Decoding(NamedTuple):
    """What the answers with one setting of `skip_special_tokens` share."""

    backend: tokenizers.Tokenizer
    # Decoders drop the space before the first word of a text. Decoding after these tokens keeps that space.
    mid_text: list[int]
    skipped: frozenset[int]
    # A cache of the text of each token that decodes to whole characters. It is None for a decoder whose
    # text depends on the earlier tokens.
    texts: dict[int, str] | None

    def showing(self, special_ids: frozenset[int]) -> "Decoding":
        """Returns a decoding that does not skip these special tokens. It has a cache of its own."""
        return self._replace(skipped=self.skipped - special_ids, texts=None if self.texts is None else {})

    def inside_text(self, token_ids: list[int]) -> str:
        """Decodes the tokens as the middle of a text. Part of a character becomes U+FFFD."""
        before: str = self.backend.decode(self.mid_text)
        text: str = self.backend.decode(self.mid_text + token_ids, skip_special_tokens=False)
        return text.removeprefix(before)


class Detokenizer:
    def __init__(self, decoding: Decoding, at_start: bool) -> None:
        self._decoding = decoding
        self._texts = decoding.texts
        # The tokens since the last whole character.
        self._pending: list[int] = []
        self._restart([] if at_start else decoding.mid_text)
        # Whether the text has begun and ends in a whole character. Only then does the cache of texts apply.
        self._at_character_boundary = not at_start

    def add(self, token_id: int) -> str:
        """The text that this token completes. The bytes of an unfinished character wait for the rest."""
        texts = self._texts
        if texts is None or not self._at_character_boundary:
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
        self._at_character_boundary = bool(text)
        return text

    def _restart(self, after: list[int]) -> None:
        self._stream = DecodeStream(after, skip_special_tokens=False)
        self._pending = []
