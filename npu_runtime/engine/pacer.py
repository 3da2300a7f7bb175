"""Shares the engine's time between prefills and the sequences that are decoding.

A decoding sequence gets one token in a step with a prefill, so that step's time is a gap in its stream. The
pacer cuts prefills into chunks that take a few decode steps' time, and puts decode steps between them.
"""

import math
from collections import Counter
from typing import NamedTuple

from npu_runtime.runner.batch import Sequence

# A step with a prefill may take as long as this many decode steps.
_GAP_IN_STEPS = 8
# A gap under 50 ms is not noticeable, so chunks never shrink below that.
_UNNOTICEABLE_SECONDS = 0.05
# This many decode steps follow each step with a prefill. Prompts that arrive meanwhile share the next one.
_DECODE_STEPS_BETWEEN = 2
_MIN_CHUNK_TOKENS = 16


class Load(NamedTuple):
    decoding: int
    prefills: int  # running or waiting
    # Whether all requests came at once. Then nobody was reading a stream, and only throughput counts.
    is_one_batch: bool
    # Whether a short prompt is passing a long one. It does not wait for the decode steps between chunks.
    is_overtaking: bool = False
    # Whether every prefill is one of many prompts that a client has sent together.
    is_bulk: bool = False


class Arrivals:
    """Works the load out from how requests came. The `n` answers to one prompt count as one prefill.

    Bulk prompts, of which a client has sent many together, never count as a backlog.
    """

    def __init__(self) -> None:
        self._has_stepped = False
        self._is_one_batch = False
        # For each sequence in its prefill, how many others wait for the same prompt.
        self._followers: Counter[Sequence] = Counter()
        self._num_followers = 0
        self._bulk: set[Sequence] = set()
        self._bulk_prefills: set[Sequence] = set()

    @property
    def num_bulk(self) -> int:
        return len(self._bulk)

    def add(self, leader: Sequence | None, is_first: bool) -> None:
        """`is_first` says that the engine was idle."""
        if is_first:
            self._has_stepped = False
        self._is_one_batch = not self._has_stepped
        if leader:
            self._followers[leader] += 1
            self._num_followers += 1

    def add_bulk(self, sequence: Sequence) -> None:
        self._is_one_batch = False
        self._bulk.add(sequence)
        self._bulk_prefills.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.end_prefill(sequence)
        self._bulk.discard(sequence)

    def count_step(self) -> None:
        self._has_stepped = True

    def end_prefill(self, sequence: Sequence) -> None:
        self._num_followers -= self._followers.pop(sequence, 0)
        self._bulk_prefills.discard(sequence)

    def load(self, decoding: int, prefills: int, is_offline: bool, is_overtaking: bool) -> Load:
        urgent = prefills - self._num_followers - len(self._bulk_prefills)
        is_bulk = bool(self._bulk_prefills) and urgent <= 0
        distinct = max(urgent, min(prefills, 1))
        return Load(
            decoding, distinct, self._is_one_batch or is_offline, is_overtaking and not is_bulk, is_bulk
        )


class Pacer:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._decode_steps_due = 0
        self._decode_seconds = 0.0
        self._tokens_per_second = 0.0
        # What a step with a prefill costs however few its tokens are. It is known once a smallest chunk has
        # run beside decoding sequences.
        self._fixed_seconds = math.inf
        self._knows_fixed_seconds = False

    def allowance(self, load: Load) -> int:
        """The most prefill tokens for the next step."""
        if not load.decoding:
            return self._max_tokens
        if not load.prefills or (self._decode_steps_due and not load.is_overtaking):
            return 0
        if load.is_one_batch:
            return self._max_tokens
        if not self._knows_fixed_seconds:
            return _MIN_CHUNK_TOKENS
        if load.is_bulk:
            # Bulk answers slow the decode steps down, so a gap counted in decode steps would grow with them.
            seconds = max(_UNNOTICEABLE_SECONDS, 2 * self._fixed_seconds)
            return max(int(self._tokens_per_second * seconds), _MIN_CHUNK_TOKENS)
        # Small chunks cost throughput, so they grow as waiting prefills outnumber the decoding sequences.
        backlog = 1 + 2 * (load.prefills - 1) / load.decoding
        return max(int(self._tokens_per_second * self.gap_seconds() * backlog), _MIN_CHUNK_TOKENS)

    def count(self, load: Load, prefill_tokens: int) -> None:
        """Counts a step at its launch, since the next may be scheduled before its time is known."""
        is_full = load.decoding + prefill_tokens >= self._max_tokens
        if not prefill_tokens:
            self._decode_steps_due = max(self._decode_steps_due - 1, 0)
        elif not load.decoding or (load.is_one_batch and is_full):
            self._decode_steps_due = 0
        else:
            self._decode_steps_due = _DECODE_STEPS_BETWEEN

    def record(self, load: Load, prefill_tokens: int, seconds: float) -> None:
        if not prefill_tokens:
            # Disturbances only ever add time, so the estimate rises slowly and falls at once.
            self._decode_seconds = min(seconds, 1.25 * self._decode_seconds or seconds)
            return
        is_smallest = prefill_tokens <= _MIN_CHUNK_TOKENS
        if is_smallest and seconds > self.gap_seconds():
            # Even the smallest chunk is too slow, so the fixed cost has risen.
            self._fixed_seconds *= 2
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        if is_smallest and load.decoding:
            self._knows_fixed_seconds = True
        # A short step is slow for its tokens and says little about a longer one, so it only raises the rate.
        if seconds > self.gap_seconds() or prefill_tokens > self._tokens_per_second * seconds:
            self._tokens_per_second = prefill_tokens / seconds

    def gap_seconds(self) -> float:
        """The time that a step with a prefill, or a turn of the vision tower, should take."""
        fixed = self._fixed_seconds if self._knows_fixed_seconds else 0
        return max(_GAP_IN_STEPS * self._decode_seconds, _UNNOTICEABLE_SECONDS, 2 * fixed)
