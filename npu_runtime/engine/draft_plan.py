"""Lays a step's drafts out in rows, and gathers each sequence's samples from them.

Every row of a step has the same depth. A sequence with more drafts takes further rows, after the others. Such
a row has its sequence's blocks, starts where the row before it ends, and counts only if all of that one is
accepted. So each sequence has a depth of its own, in the graphs that exist for plain batches.
"""

from collections.abc import Iterator
from itertools import islice

from npu_runtime.runner.batch import Batch, RowDrafts, Samples, Sequence
from npu_runtime.speculation.proposals import Proposal


class DraftPlan:
    def __init__(
        self, scheduled: list[Batch], depth: int, proposals: list[Proposal], further_rows: list[int]
    ) -> None:
        """The last two have an entry for each decoding sequence, replica by replica."""
        self.scheduled = scheduled
        self.depth = depth
        self.proposals = proposals
        self.further_rows = further_rows
        self.most_drafts = self.drafts_with(max(further_rows))
        # For each constrained sequence: the set that each of its samples is chosen from, or None for all.
        self.allowed: dict[Sequence, list[int | None]] = {}
        entries = zip(proposals, further_rows, strict=True)
        # What the runners get.
        self.batches = (
            [self._spread(batch, entries) for batch in scheduled] if self.most_drafts else scheduled
        )

    def drafts_with(self, further_rows: int) -> int:
        """How many drafts a sequence has room for."""
        return self.depth + further_rows * (1 + self.depth)

    def has_drafts_for(self, sequence: Sequence) -> bool:
        return self.most_drafts > 0 and any(sequence in batch.decoding for batch in self.scheduled)

    def gather(self, samples: list[Samples]) -> list[Samples]:
        """Turns the samples of `batches` into those of `scheduled`."""
        return list(map(_gather, self.scheduled, self.batches, samples))

    def _spread(self, batch: Batch, entries: Iterator[tuple[Proposal, int]]) -> Batch:
        depth = self.depth
        spread = Batch(
            [*batch.decoding], [*batch.positions], [*batch.token_ids], batch.chunks, batch.cache_commands
        )
        further = []
        for row, (proposal, count) in enumerate(islice(entries, len(batch.decoding))):
            sequence = batch.decoding[row]
            drafts = proposal.token_ids
            allowed = []
            if sequence.allowed is not None:
                allowed = _sets_to_assume(sequence, proposal, 1 + self.drafts_with(count))
                self.allowed[sequence] = allowed
            spread.drafts.append(RowDrafts(drafts[:depth], 0, allowed[: 1 + depth]))
            for place in range(1 + depth, 1 + self.drafts_with(count), 1 + depth):
                spread.decoding.append(sequence)
                spread.positions.append(batch.positions[row] + place)
                spread.token_ids.append(drafts[place - 1])
                further.append(
                    RowDrafts(drafts[place : place + depth], place, allowed[place : place + 1 + depth])
                )
        spread.drafts += further
        return spread


def _sets_to_assume(sequence: Sequence, proposal: Proposal, samples: int) -> list[int | None]:
    """Past the drafts that the grammar has seen, the right set is not known.

    A greedy request then chooses from all tokens. A random one chooses from the last known set, which is
    still right within a stretch of free text. `Request.keeps_sample` drops a sample that this has changed.
    """
    known: list[int | None] = [sequence.allowed, *proposal.allowed]
    unknown = known[-1] if sequence.params.temperature else None
    return [*known, *[unknown] * samples][:samples]


def _gather(scheduled: Batch, spread: Batch, samples: Samples) -> Samples:
    further = range(len(scheduled.decoding), len(spread.decoding))
    if not further:
        return samples
    token_ids, scores, prompt_scores, guesses = samples
    first_rows = {sequence: row for row, sequence in enumerate(scheduled.decoding)}
    for row in further:
        first = first_rows[spread.decoding[row]]
        if (
            len(token_ids[first]) == spread.drafts[row].place
            and token_ids[first][-1] == spread.token_ids[row]
        ):
            token_ids[first] += token_ids[row]
            if row in scores:
                scores[first] += scores[row]
            if guesses:
                guesses[first].extend(guesses[row])
    kept = [row for row in range(len(spread)) if row not in further]
    return Samples(
        [token_ids[row] for row in kept],
        {new: scores[row] for new, row in enumerate(kept) if row in scores},
        {new: prompt_scores[row] for new, row in enumerate(kept) if row in prompt_scores},
        [guesses[row] for row in kept] if guesses else (),
    )
