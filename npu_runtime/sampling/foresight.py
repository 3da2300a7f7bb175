"""Finds the tokens that a constrained answer could take after its drafts, before they are verified."""

from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.matcher import GrammarMatcher

# With a matcher that takes longer than this for a token, a mask costs more than its draft can gain.
_SLOW_SECONDS = 0.001
# After one draft has held the engine up for this long, no more are followed for that answer.
_GIVING_UP_SECONDS = 0.02


class Foresight:
    """It follows the drafts on a copy of the matcher, since a grammar that has failed stays failed."""

    def __init__(self, matcher: GrammarMatcher) -> None:
        self._matcher = matcher
        self._copy: GrammarMatcher | None = None
        # How many of the copy's tokens are known to be the answer's.
        self._agreed = 0
        self._is_behind = True
        self._has_given_up = False

    def restart(self) -> None:
        """The next draft follows the answer as it now stands."""
        self._is_behind = True

    def allowed_after(self, token_id: int) -> int | None:
        """Adds a draft that is allowed. Returns the set after it: 0 if the answer ends, None if unknown."""
        if self._has_given_up or self._matcher.seconds > _SLOW_SECONDS:
            return None
        copy = self._catch_up() if self._is_behind else self._copy
        if copy is None:
            return None
        try:
            allowed = 0 if copy.advance(token_id) else copy.allowed()
        except InvalidRequestError:
            self._copy = None
            return 0
        # The copy meets states that the answer never does, so it may be slow on its own.
        self._has_given_up = copy.seconds > _GIVING_UP_SECONDS
        return allowed

    def _catch_up(self) -> GrammarMatcher | None:
        answer = self._matcher.answer
        if self._copy is None:
            self._copy = self._matcher.copy()
        elif self._copy.rewind(self._agreed):
            for token_id in answer[self._agreed :]:
                self._copy.advance(token_id)
        else:
            self._has_given_up = True
            self._copy = None
        self._agreed = len(answer)
        self._is_behind = False
        return self._copy
