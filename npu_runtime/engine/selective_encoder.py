"""Encodes a text in which only some spellings of an added token are that token."""

import secrets
from collections.abc import Collection, Sequence

import tokenizers


class SelectiveEncoder:
    """A twin of a tokenizer, which shares its model but knows the `selected` tokens only by secret names.

    The twin encodes a whole prompt in one pass. The text around a token is thus split, stripped and prefixed
    exactly as the tokenizer would do it, which separate passes over the pieces would not achieve.
    """

    def __init__(self, backend: tokenizers.Tokenizer, selected: Collection[str]) -> None:
        self._twin = tokenizers.Tokenizer(backend.model)
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        secret = secrets.token_hex(16)
        self._spellings = {
            token_id: token.content for token_id, token in added.items() if token.content in selected
        }
        self._secret_names = {text: f"<{secret}:{token_id}>" for token_id, text in self._spellings.items()}
        names = {key: self._secret_names.get(token.content, token.content) for key, token in added.items()}
        self._twin.add_tokens([_renamed(token, names[token_id]) for token_id, token in added.items()])
        self._original_ids = {self._twin.token_to_id(name): token_id for token_id, name in names.items()}

    def encode(self, pieces: Sequence[str]) -> list[int]:
        """The pieces at odd positions are selected tokens. Those at even positions hold none."""
        named = list(pieces)
        named[1::2] = [self._secret_names.get(token, token) for token in pieces[1::2]]
        text = "".join(named)
        # Unlike `encode`, the batch form releases the GIL.
        encoding = self._twin.encode_batch([text], add_special_tokens=False)[0]
        token_ids: list[int] = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._original_ids:
                token_ids.append(self._original_ids[token_id])
            elif token_id in self._spellings and self._spellings[token_id] in text[start:end]:
                # A SentencePiece model has such tokens among its own pieces too.
                characters = self._spellings[token_id]
                token_ids += [piece.id for each in characters for piece in self._twin.model.tokenize(each)]
            else:
                token_ids.append(token_id)
        return token_ids


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        name,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )
