"""Writes whole texts end to end into the buffers that a TextStep describes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.staging import Staged
from npu_runtime.step import TextStep

_OF_TOKENS = ("token_ids", "positions", "owners")
_OF_TEXTS = ("query_ends", "query_lens", "first_rows", "last_rows")


class Text(NamedTuple):
    token_ids: NDArray[np.int32]
    # Above zero, the tokens from this position on have the token type of a pair's second text.
    second_start: int = 0


class TextBuffers:
    """Their addresses are fixed. Past a step's own tokens they keep older ones, which are valid padding."""

    def __init__(self, platform: Platform, max_tokens: int, max_texts: int, second_offset: int = 0) -> None:
        shapes = dict.fromkeys(_OF_TOKENS, (max_tokens,)) | dict.fromkeys(_OF_TEXTS, (max_texts,))
        self._staged = Staged(platform, torch.int32, shapes)
        self._second_offset = second_offset
        self._rows = np.arange(max(max_tokens, max_texts), dtype=np.int32)

    def fill(self, texts: Sequence[Text]) -> TextStep:
        host = self._staged.host
        count = len(texts)
        lengths = np.array([len(text.token_ids) for text in texts], np.int32)
        ends = lengths.cumsum()
        starts = ends - lengths
        tokens = int(ends[-1])
        positions = self._rows[:tokens] - starts.repeat(lengths)
        if self._second_offset and any(text.second_start for text in texts):
            second_starts = np.array([text.second_start or tokens for text in texts])
            positions += self._second_offset * (positions >= second_starts.repeat(lengths))
        np.concatenate([text.token_ids for text in texts], out=host["token_ids"][:tokens])
        host["positions"][:tokens] = positions
        host["owners"][:tokens] = self._rows[:count].repeat(lengths)
        host["query_ends"][:count] = ends
        host["query_lens"][:count] = lengths
        host["first_rows"][:count] = starts
        host["last_rows"][:count] = ends - 1
        self._staged.upload()
        return self.describe(tuple(ends.tolist()))

    def describe(self, query_ends: tuple[int, ...]) -> TextStep:
        """A step of this shape, with whatever the buffers hold."""
        device = self._staged.device
        tokens = query_ends[-1]
        count = len(query_ends)
        return TextStep(
            token_ids=device["token_ids"][:tokens],
            positions=device["positions"][:tokens],
            owners=device["owners"][:tokens],
            query_ends=device["query_ends"][:count],
            query_lens=device["query_lens"][:count],
            first_rows=device["first_rows"][:count],
            last_rows=device["last_rows"][:count],
            host_query_ends=query_ends,
        )
