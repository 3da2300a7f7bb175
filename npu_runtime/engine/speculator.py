"""Before a step, gathers drafts and gives each sequence its depth. After it, learns from the samples."""

import time
from collections import abc
from functools import partial
from typing import NamedTuple

from npu_runtime.engine.draft_plan import DraftPlan
from npu_runtime.engine.request import Request
from npu_runtime.runner.batch import MOST_DRAFT_MASKS, Batch, Samples, Sequence
from npu_runtime.runner.graph_plan import allowed_depths, plan_depths
from npu_runtime.runner.runner import Runner
from npu_runtime.sampling.foresight import Foresight
from npu_runtime.speculation.acceptance import temperature_band
from npu_runtime.speculation.loading import load_host_proposer
from npu_runtime.speculation.policy import DepthPolicy, Forecast, Room
from npu_runtime.speculation.proposals import Constraint, DraftChooser, Guess, Proposal
from npu_runtime.speculation.proposer import Suggestion
from npu_runtime.speculation.search_pauses import SearchPauses

_NOTHING: abc.Mapping[Sequence, list[int]] = {}


class _Guesses(NamedTuple):
    """What the head guessed after each token that the last step sampled for a sequence."""

    first_position: int  # of the first of those tokens
    admissions: int
    values: list[list[float]]


class Speculator:
    def __init__(self, runner: Runner, requests: abc.Mapping[Sequence, Request]) -> None:
        """`requests` is a live view of the engine's."""
        limits = runner.limits
        settings = runner.platform.traits.config.speculative_config
        self.depth = 0
        self.drafted_tokens = 0
        self.accepted_by_position = [0] * limits.max_depth
        self.proposer = load_host_proposer(settings)
        self._runner = runner
        self._requests = requests
        self._limits = limits
        self._chooser = DraftChooser(limits.max_depth, limits.head_drafts(limits.head_depth))
        self._depths = plan_depths(runner.platform.traits, limits)
        self._policy = DepthPolicy() if settings and settings.adaptive_depth else None
        # A choice by speed would never leave a graph for an eager step, but a fixed depth has to.
        self._graph_sizes: dict[int, list[int]] = {}
        for graph in runner.graphs if self._policy else ():
            self._graph_sizes.setdefault(graph.depth, []).append(graph.size)
        self._largest_graphs = {depth: sizes[-1] for depth, sizes in self._graph_sizes.items()}
        # A recurrent state must pass from token to token, which it does only within a row.
        self._has_further_rows = not runner.caches.layout.has_recurrent_state
        self._guesses: dict[Sequence, _Guesses] = {}
        self._foresights: dict[Sequence, Foresight] = {}
        # Set while the step in flight is one whose time the policy learns from.
        self._started: float | None = None
        self._further_tokens = 0
        self._pauses = SearchPauses()

    def finish(self, request: Request) -> None:
        """Offers the output of a request that leaves the engine as drafts for later requests."""
        sequence = request.sequence
        self._foresights.pop(sequence, None)
        self._guesses.pop(sequence, None)
        self._pauses.note_finished_request()
        # The last token is left out. The model has not read it, so it might give logits that are not finite.
        output_ids = [] if request.error else sequence.token_ids[sequence.prompt_len : -1]
        self.proposer.finish(
            sequence, output_ids, sequence.params.cache_salt, was_cancelled=not request.ended
        )

    def skips_drafts(self) -> bool:
        """Whether the next step has no drafts, whatever its tokens. If so, that step needs no `plan`."""
        return not self._limits.max_depth or self._pauses.skips_step()

    def plan(
        self, batches: list[Batch], unappended: abc.Mapping[Sequence, list[int]] = _NOTHING
    ) -> DraftPlan | None:
        """`unappended` has the tokens of the last step, if they have not reached their sequences yet."""
        self.depth = 0
        self._started = None
        if self.skips_drafts() or not all(map(_may_have_drafts, batches)):
            return None
        sequences = [sequence for batch in batches for sequence in batch.decoding]
        masks: set[int] = set()
        proposals = [self._propose(each, unappended.get(each, ()), masks) for each in sequences]
        # Without drafts the policy is skipped. Its code is slow after a step has emptied the CPU's caches.
        if not (sequences and (self._limits.head_guesses or any(each.chances for each in proposals))):
            self._pause_search(len(sequences))
            return None
        further_rows = self._choose_depths(batches, sequences, proposals)
        plan = DraftPlan(batches, self.depth, proposals, further_rows)
        # Steps that skip the search are not timed, so a pause would delay the first drafts.
        is_timing = self._policy is not None and self._policy.is_timing_plain_steps(len(sequences))
        if not plan.most_drafts and not is_timing:
            self._pause_search(len(sequences))
        return plan

    def collect(self, plan: DraftPlan | None, samples: list[Samples]) -> list[Samples]:
        """Takes a step's samples as soon as they are read back, and returns them by scheduled sequence."""
        self._guesses.clear()
        if plan is None:
            return samples
        # A first replay may include its capture. That is a true cost of further rows, which need many sizes.
        is_typical = self._further_tokens or not self._runner.was_first_replay
        if self._policy and self._started is not None and is_typical:
            seconds = time.perf_counter() - self._started
            self._policy.record_time(len(plan.proposals), plan.depth, seconds, self._further_tokens)
        samples = plan.gather(samples)
        for batch, sampled in zip(plan.scheduled, samples, strict=True):
            for sequence, values in zip(batch.sequences, sampled.guesses, strict=False):
                self._guesses[sequence] = _Guesses(len(sequence.token_ids), sequence.admissions, values)
        return samples

    def record(self, plan: DraftPlan, samples: list[Samples]) -> None:
        """Takes the samples without those that the constraints have ruled out."""
        tokens = (
            own
            for batch, sampled in zip(plan.scheduled, samples, strict=True)
            for own in sampled.token_ids[: len(batch.decoding)]
        )
        for proposal, further_rows, own in zip(plan.proposals, plan.further_rows, tokens, strict=True):
            has_head = plan.depth <= self._limits.head_depth
            available = len(proposal.chances if has_head else proposal.token_ids)
            verified = min(available, plan.drafts_with(further_rows))
            self.drafted_tokens += verified
            for position in range(min(len(own) - 1, verified)):
                self.accepted_by_position[position] += 1
            self._chooser.learn(proposal, own, verified)
            if len(own) > 1:
                self._pauses.note_accepted_draft()

    def _pause_search(self, sequences: int) -> None:
        if self._policy and sequences and (steps := self._pauses.pause(sequences)):
            self._policy.record_pause(sequences, steps)

    def _propose(self, sequence: Sequence, unappended: abc.Sequence[int], masks: set[int]) -> Proposal:
        def look_up(drafts: abc.Sequence[int], depth: int) -> Suggestion:
            salt = sequence.params.cache_salt
            return self.proposer.suggest(sequence, sequence.token_ids, depth, salt, (*unappended, *drafts))

        guess = None
        if (guesses := self._guesses.get(sequence)) and guesses.admissions == sequence.admissions:
            last_position = len(sequence.token_ids) + len(unappended) - 1
            token_id, probability = guesses.values[last_position - guesses.first_position]
            guess = Guess(int(token_id), probability)
        constraint = None
        if sequence.allowed is not None:
            foresight = self._foresight_of(sequence)
            foresight.restart()
            constraint = Constraint(sequence.allowed, partial(_allowed_after, foresight, masks))
        return self._chooser.propose(
            look_up, temperature_band(sequence.params.temperature), guess, constraint
        )

    def _foresight_of(self, sequence: Sequence) -> Foresight:
        if sequence not in self._foresights:
            matcher = self._requests[sequence].matcher
            assert matcher
            self._foresights[sequence] = Foresight(matcher)
        return self._foresights[sequence]

    def _choose_depths(
        self, batches: list[Batch], sequences: list[Sequence], proposals: list[Proposal]
    ) -> list[int]:
        """Sets the step's depth, and returns how many further rows each sequence takes."""
        limits = self._limits
        has_prefill = any(batch.chunks for batch in batches)
        rooms = self._rooms(batches, has_prefill)
        if self._policy is None:
            self.depth = max(rooms)
            return [0] * len(sequences)
        # A lone sequence needs no further rows, unless a depth that it could use has no graphs.
        may_extend = self._has_further_rows and (len(sequences) > 1 or self._depths[-1] < limits.max_depth)
        forecasts = [
            # Penalties count the tokens before a sample, and only those of its own row are in place in time.
            Forecast(each.chances, len(each.token_ids), may_extend and not sequence.params.has_penalties)
            for sequence, each in zip(sequences, proposals, strict=True)
        ]
        bonus = self._chooser.worth_of_guesses(proposals) if limits.head_guesses else 0
        self.depth = self._policy.choose(rooms, forecasts, bonus, not has_prefill)
        further_rows = [0] * len(sequences)
        self._further_tokens = 0
        if may_extend and self.depth in rooms:
            further_rows = self._policy.share_rows(self.depth, rooms[self.depth], forecasts)
            self._further_tokens = rooms[self.depth].added_rows(sum(further_rows)) * (1 + self.depth)
        if not has_prefill:
            self._started = time.perf_counter()
        return further_rows

    def _rooms(self, batches: list[Batch], has_prefill: bool) -> dict[int, Room]:
        """For each depth that the step may have, what it has room for. The fullest replica counts."""
        limits = self._limits
        rows = max(map(len, batches))
        decoding = max(len(batch.decoding) for batch in batches)
        spare_tokens = limits.max_num_batched_tokens - max(batch.num_tokens for batch in batches)
        replays = not has_prefill and self._largest_graphs.get(0, 0) >= rows
        rooms = {}
        for depth in allowed_depths(self._depths, rows, limits, self._largest_graphs if replays else {}):
            if decoding * depth > spare_tokens:
                break
            width = 1 + depth
            sizes = self._graph_sizes[depth] if replays else []
            most_rows = min(limits.max_num_seqs, limits.max_verified_tokens // width, *sizes[-1:])
            spare_rows = min(most_rows - rows, (spare_tokens - decoding * depth) // width)
            has_head = depth <= limits.head_depth
            rooms[depth] = Room(rows, spare_rows, (limits.max_depth - depth) // width, has_head, sizes)
        return rooms


def _may_have_drafts(batch: Batch) -> bool:
    """A step with drafts needs a decoding row, or padding, on every replica. An image brings its own RoPE."""
    return not batch.chunks or (bool(batch.decoding) and not batch.has_images)


def _allowed_after(foresight: Foresight, masks: set[int], token_id: int) -> int | None:
    """`masks` gathers the sets of a step, since the runner has room for only so many."""
    allowed = foresight.allowed_after(token_id) if len(masks) < MOST_DRAFT_MASKS else None
    if allowed:
        masks.add(allowed)
    return allowed
