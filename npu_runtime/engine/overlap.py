"""Completes the batches that were scheduled ahead, once the step before them has been read back.

That step's tokens have not reached their sequences yet. Each argument has an entry for each replica.
"""

from collections.abc import Iterable

from npu_runtime.engine.cache_manager import CacheManager
from npu_runtime.runner.batch import Batch, Samples, Sequence


def rows_in(running: Batch, following: Batch) -> Iterable[int]:
    """The row in `running` of each sequence of `following`."""
    if following.decoding == running.decoding:
        return range(len(running))
    rows = {sequence: row for row, sequence in enumerate(running.decoding)}
    return [rows[sequence] for sequence in following.decoding]


def give_next_tokens(
    following: list[Batch], source_rows: list[Iterable[int]], samples: list[Samples]
) -> bool:
    """For batches whose other inputs have been written. Returns whether they are worth a step.

    A sequence that stops now computes one row in vain, but no step is run for such rows alone.
    """
    for batch, rows, sampled in zip(following, source_rows, samples, strict=True):
        batch.token_ids = [sampled.token_ids[row][0] for row in rows]
        if min(batch.token_ids, default=0) < 0:
            # A request without a token is about to fail, so any valid token will do.
            batch.token_ids = [max(token_id, 0) for token_id in batch.token_ids]
    return any(
        token_id not in sequence.stop_token_ids
        for batch in following
        for sequence, token_id in zip(batch.decoding, batch.token_ids, strict=True)
    )


def move_past_drafts(
    following: list[Batch],
    source_rows: list[Iterable[int]],
    samples: list[Samples],
    caches: list[CacheManager],
) -> dict[Sequence, list[int]]:
    """Moves each row past the accepted drafts, and leaves out the sequences that are about to end.

    Returns the new tokens of those that stay, or nothing if the batches are not to be launched.
    """
    if any(own[-1] < 0 for sampled in samples for own in sampled.token_ids):
        # That sequence is about to be preempted, or to fail.
        return {}
    unappended: dict[Sequence, list[int]] = {}
    for batch, rows, sampled, cache in zip(following, source_rows, samples, caches, strict=True):
        staying = {
            sequence: sampled.token_ids[row]
            for sequence, row in zip(batch.decoding, rows, strict=True)
            if _goes_on(sequence, sampled.token_ids[row])
        }
        batch.decoding = list(staying)
        batch.positions = [sequence.num_computed + len(new_ids) for sequence, new_ids in staying.items()]
        batch.token_ids = [new_ids[-1] for new_ids in staying.values()]
        for sequence, new_ids in staying.items():
            if len(new_ids) > 1:
                cache.accept_ahead(sequence, len(new_ids) - 1)
        unappended |= staying
    return unappended


def _goes_on(sequence: Sequence, new_ids: list[int]) -> bool:
    has_room = len(sequence.token_ids) + len(new_ids) < sequence.max_length
    return has_room and sequence.stop_token_ids.isdisjoint(new_ids)
