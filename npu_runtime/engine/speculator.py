"""Before a step, gathers drafts and chooses the depth. After it, counts what was accepted."""

import time
from collections.abc import Sequence

from npu_runtime.config import SpeculativeConfig
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.graph_plan import allowed_depths, plan_depths
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.loading import load_host_proposer
from npu_runtime.speculation.policy import DepthPolicy
from npu_runtime.speculation.proposer import Suggestion

# Where drafts do not pay for a large batch, they will not a step later. Searching for them takes time too.
_SEQUENCES_PER_RESTING_STEP, _LONGEST_REST = 4, 7


class Speculator:
    def __init__(self, settings: SpeculativeConfig | None, runner: Runner) -> None:
        self.depth = self.drafted_tokens = 0
        self.accepted_by_position = [0] * runner.limits.max_depth
        self.proposer = load_host_proposer(settings)
        self._limits = runner.limits
        self._depths = plan_depths(runner.platform.traits, runner.limits)
        self._policy = DepthPolicy() if settings and settings.adaptive_depth else None
        # A choice by speed would never leave a graph for an eager step, but a fixed depth has to.
        self._largest_graphs = {graph.depth: graph.size for graph in runner.graphs} if self._policy else {}
        self._suggestions: list[Suggestion] = []
        self._started = 0.0
        self._resting_steps = 0

    def skips_drafts(self) -> bool:
        """Whether the next step has no drafts, whatever its tokens. If so, that step needs no `prepare`."""
        if self._resting_steps:
            self._resting_steps -= 1
            return True
        return not self._limits.max_depth

    def prepare(self, batches: list[Batch]) -> int:
        """Gives each sequence its drafts, and returns the step's depth."""
        self.depth, self._suggestions = 0, []
        if any(batch.chunks for batch in batches) or self.skips_drafts():
            return 0
        deepest = self._limits.max_depth
        suggest = self.proposer.suggest
        sequences = [sequence for batch in batches for sequence in batch.decoding]
        for sequence in sequences:
            self._suggestions.append(
                suggest(sequence, sequence.token_ids, deepest) if sequence.can_use_drafts else Suggestion()
            )
            sequence.drafts = list(self._suggestions[-1].token_ids)
        kinds = [suggestion.kinds for suggestion in self._suggestions]
        # Even this much Python shows, after a step has emptied the processor's caches.
        if not any(kinds):
            self._suggestions = []
            return 0
        depths = allowed_depths(self._depths, max(map(len, batches)), self._limits, self._largest_graphs)
        self.depth = self._policy.choose(depths, kinds) if self._policy else depths[-1]
        if not self.depth:
            self._resting_steps = min(len(sequences) // _SEQUENCES_PER_RESTING_STEP, _LONGEST_REST)
        self._started = time.perf_counter()
        return self.depth

    def record(self, tokens: list[list[list[int]]]) -> None:
        """Those that each row of each replica has kept."""
        suggestions, self._suggestions = self._suggestions, []
        if not suggestions:
            return
        samples = [own for rows in tokens for own in rows]
        if self._policy:
            self._policy.record_time(len(samples), self.depth, time.perf_counter() - self._started)
        for (kinds, drafts), own in zip(suggestions, samples, strict=True):
            verified = min(len(kinds), self.depth)
            right = min(len(own) - 1, verified)
            self.drafted_tokens += verified
            for position in range(right):
                self.accepted_by_position[position] += 1
            if self._policy:
                judged, matched = _judge(drafts, own) if drafts else (verified, right)
                self._policy.record_drafts(kinds[:judged], matched)


def _judge(drafts: Sequence[int], samples: list[int]) -> tuple[int, int]:
    """How many of the host's drafts met a sample, even at depth zero, and how many of those matched."""
    matches = [sample == draft for sample, draft in zip(samples, drafts, strict=False)]
    return len(matches), [*matches, False].index(False)
