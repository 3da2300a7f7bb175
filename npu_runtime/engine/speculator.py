"""Before a step, gathers drafts and chooses the depth. After it, counts what was accepted."""

import time
from collections.abc import Sequence

from npu_runtime.config import SpeculativeConfig
from npu_runtime.engine.request import Request
from npu_runtime.runner.batch import Batch
from npu_runtime.runner.graph_plan import allowed_depths, plan_depths
from npu_runtime.runner.runner import Runner
from npu_runtime.speculation.loading import load_host_proposer
from npu_runtime.speculation.policy import DepthPolicy
from npu_runtime.speculation.proposer import Suggestion

# If drafts are not worth their time for a large batch, they will not be one step later either, and searching
# for them takes time too. So the search is then skipped for one step for every few sequences.
_SEQUENCES_PER_SKIPPED_STEP = 4
_MOST_SKIPPED_STEPS = 7


class Speculator:
    def __init__(self, settings: SpeculativeConfig | None, runner: Runner) -> None:
        self.depth = 0
        self.drafted_tokens = 0
        self.accepted_by_position = [0] * runner.limits.max_depth
        self.proposer = load_host_proposer(settings)
        self._runner = runner
        self._limits = runner.limits
        self._depths = plan_depths(runner.platform.traits, runner.limits)
        self._policy = DepthPolicy() if settings and settings.adaptive_depth else None
        # A choice by speed would never leave a graph for an eager step, but a fixed depth has to.
        self._largest_graphs = {graph.depth: graph.size for graph in runner.graphs} if self._policy else {}
        self._suggestions: list[Suggestion] = []
        self._started = 0.0
        self._steps_to_skip = 0

    def finish(self, request: Request) -> None:
        """Offers the output of a request that leaves the engine as drafts for later requests."""
        sequence = request.sequence
        # The last token is left out. The model has not read it, so it might give logits that are not finite.
        output_ids = [] if request.error else sequence.token_ids[sequence.prompt_len : -1]
        self.proposer.finish(
            sequence, output_ids, sequence.params.cache_salt, was_cancelled=not request.ended
        )

    def skips_drafts(self) -> bool:
        """Whether the next step has no drafts, whatever its tokens. If so, that step needs no `prepare`."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return True
        return not self._limits.max_depth

    def prepare(self, batches: list[Batch]) -> int:
        """Gives each sequence its drafts, and returns the step's depth."""
        self.depth = 0
        self._suggestions = []
        if any(batch.chunks for batch in batches) or self.skips_drafts():
            return 0
        deepest = self._limits.max_depth
        suggest = self.proposer.suggest
        sequences = [sequence for batch in batches for sequence in batch.decoding]
        for sequence in sequences:
            if sequence.can_use_drafts:
                suggestion = suggest(sequence, sequence.token_ids, deepest, sequence.params.cache_salt)
            else:
                suggestion = Suggestion()
            self._suggestions.append(suggestion)
            sequence.drafts = list(suggestion.token_ids)
        categories = [suggestion.categories for suggestion in self._suggestions]
        # Without drafts the policy is skipped. Its code is slow after a step has emptied the CPU's caches.
        if not any(categories):
            self._suggestions = []
            return 0
        depths = allowed_depths(self._depths, max(map(len, batches)), self._limits, self._largest_graphs)
        self.depth = self._policy.choose(depths, categories) if self._policy else depths[-1]
        if not self.depth:
            self._steps_to_skip = min(len(sequences) // _SEQUENCES_PER_SKIPPED_STEP, _MOST_SKIPPED_STEPS)
        self._started = time.perf_counter()
        return self.depth

    def record(self, tokens: list[list[list[int]]]) -> None:
        """Takes the tokens that the step has added to each sequence of each replica."""
        suggestions = self._suggestions
        self._suggestions = []
        if not suggestions:
            return
        samples = [sampled for rows in tokens for sampled in rows]
        if self._policy and not self._runner.was_first_replay:
            self._policy.record_time(len(samples), self.depth, time.perf_counter() - self._started)
        for (categories, drafts), sampled in zip(suggestions, samples, strict=True):
            verified = min(len(categories), self.depth)
            accepted = min(len(sampled) - 1, verified)
            self.drafted_tokens += verified
            for position in range(accepted):
                self.accepted_by_position[position] += 1
            if self._policy:
                checked, matched = _compare(drafts, sampled) if drafts else (verified, accepted)
                self._policy.record_drafts(categories[:checked], matched)


def _compare(drafts: Sequence[int], samples: list[int]) -> tuple[int, int]:
    """How many of the host's drafts can be compared with a sample, and how many of those match in a row.

    Even a step of depth zero samples one token, so the policy keeps learning while it verifies no drafts.
    """
    matches = [sample == draft for sample, draft in zip(samples, drafts, strict=False)]
    return len(matches), [*matches, False].index(False)
