"""Skips the search for drafts in some steps while it gains nothing, since it takes time too."""

# If drafts are not worth their time for a large batch, they will not be one step later either.
_SEQUENCES_PER_SKIPPED_STEP = 2
# A pause also grows by a step with every so many searches of a sequence since the last accepted draft.
_SEARCHES_PER_SKIPPED_STEP = 4
_LONGEST_PAUSE = 15


class SearchPauses:
    def __init__(self) -> None:
        self._steps_to_skip = 0
        self._fruitless_searches = 0

    def skips_step(self) -> bool:
        """Call this once for each step."""
        skips = self._steps_to_skip > 0
        self._steps_to_skip -= skips
        return skips

    def pause(self, sequences: int) -> int:
        """After a search for this many sequences that led to no drafts. Returns the steps to skip."""
        most_searches = _LONGEST_PAUSE * _SEARCHES_PER_SKIPPED_STEP
        self._fruitless_searches = min(self._fruitless_searches + sequences, most_searches)
        for_size = sequences // _SEQUENCES_PER_SKIPPED_STEP
        for_failures = self._fruitless_searches // _SEARCHES_PER_SKIPPED_STEP
        self._steps_to_skip = min(max(for_size, for_failures), _LONGEST_PAUSE)
        return self._steps_to_skip

    def note_accepted_draft(self) -> None:
        self._steps_to_skip = 0
        self._fruitless_searches = 0

    def note_finished_request(self) -> None:
        """The failures may have been its own."""
        self._fruitless_searches //= 2
