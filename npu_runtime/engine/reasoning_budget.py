"""Ends a chat's reasoning at `thinking_token_budget`, by leaving the model only the closing marker."""

from npu_runtime.engine.sections import Sections
from npu_runtime.sampling.markers import IN_REASONING, Markers


class ReasoningBudget:
    def __init__(self, markers: Markers, budget: int, closing_ids: list[int]) -> None:
        self._sections = Sections(markers)
        self._tokens_left = budget
        self._closing_ids = closing_ids
        # How many of the closing marker's tokens end the answer so far.
        self._num_closed = 0

    def advance(self, token_id: int, text: str) -> None:
        if self._sections.place in IN_REASONING:
            self._tokens_left -= 1
        self._sections.feed(text, is_last=False)
        continues_marker = token_id == self._closing_ids[self._num_closed]
        self._num_closed = (self._num_closed + 1) % len(self._closing_ids) if continues_marker else 0

    def narrow(self, allowed: int) -> int:
        """A grammar may first need the rest of a character, so the marker waits until it is allowed."""
        if self._tokens_left > 0 or self._sections.place not in IN_REASONING:
            return allowed
        return allowed & (1 << self._closing_ids[self._num_closed]) or allowed
