"""Before a step, gathers drafts and chooses the depth. After it, counts what was accepted."""

import time
from collections.abc import Sequence
from itertools import chain

from npu_runtime.config import SpeculativeConfig
from npu_runtime.runner.batch import Chunk, Sample
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.policy import DepthPolicy
from npu_runtime.speculation.proposer import Suggestion

# Where drafts do not pay for a large batch, they will not a step later. Searching for them takes time too.
_SEQUENCES_PER_RESTING_STEP, _LONGEST_REST = 4, 7


class Speculator:
    def __init__(self, settings: SpeculativeConfig | None, runner: Runner) -> None:
        self.depth = self.drafted_tokens = 0
        self.accepted_by_position = [0] * runner.limits.max_depth
        self._runner = runner
        self._policy = DepthPolicy() if settings and settings.adaptive_depth else None
        self._suggestions: list[Suggestion] = []
        self._started = 0.0
        self._resting_steps = 0

    def prepare(self, batches: list[list[Chunk]]) -> int:
        """Gives each sequence its drafts, and returns the step's depth."""
        self.depth, self._suggestions = 0, []
        deepest, chunks = self._runner.limits.max_depth, list(chain(*batches))
        if not deepest or not chunks or not all(chunk.decodes for chunk in chunks):
            return 0
        if self._resting_steps:
            self._resting_steps -= 1
            return 0
        suggest = self._runner.proposer.suggest
        for sequence, _, _ in chunks:
            self._suggestions.append(
                suggest(sequence, sequence.token_ids, deepest) if sequence.can_use_drafts else Suggestion()
            )
            sequence.drafts = list(self._suggestions[-1].token_ids)
        kinds = [suggestion.kinds for suggestion in self._suggestions]
        # Even this much Python shows, after a step has emptied the processor's caches.
        if not any(kinds):
            self._suggestions = []
            return 0
        depths = self._runner.depths_for(max(map(len, batches)))
        self.depth = self._policy.choose(depths, kinds) if self._policy else depths[-1]
        if not self.depth:
            self._resting_steps = min(len(chunks) // _SEQUENCES_PER_RESTING_STEP, _LONGEST_REST)
        self._started = time.perf_counter()
        return self.depth

    def record(self, samples: list[list[Sample]]) -> None:
        if not self._suggestions:
            return
        if self._policy:
            self._policy.record_time(len(samples), self.depth, time.perf_counter() - self._started)
        for (kinds, drafts), own in zip(self._suggestions, samples, strict=True):
            verified = min(len(kinds), self.depth)
            right = min(len(own) - 1, verified)
            self.drafted_tokens += verified
            for position in range(right):
                self.accepted_by_position[position] += 1
            if self._policy:
                judged, matched = _judge(drafts, own) if drafts else (verified, right)
                self._policy.record_drafts(kinds[:judged], matched)


def _judge(drafts: Sequence[int], samples: list[Sample]) -> tuple[int, int]:
    """How many of the host's drafts met a sample, even at depth zero, and how many of those matched."""
    matches = [sample.token_id == draft for sample, draft in zip(samples, drafts, strict=False)]
    return len(matches), [*matches, False].index(False)
