"""Shares the engine's time between prompts and the streams that are running.

Streams ride along in a step with a prompt, so the gap between their tokens is that step's time. The pacer
cuts prompts to what takes a few decode steps' time, and keeps such steps apart, so that most are replays.
"""

import math
from collections import Counter
from typing import NamedTuple

from npu_runtime.runner.batch import Sequence

# The time of a step with a prompt, in decode steps. Nobody notices one that is shorter than the second.
_GAP_IN_STEPS, _HARMLESS_SECONDS = 8, 0.05
# The decode steps after each such step. Prompts that arrive meanwhile share the next.
_RESTING_STEPS = 2
_LEAST_TOKENS = 16


class Load(NamedTuple):
    streams: int
    prompts: int
    # Whether all came at once. Then no stream was running when a prompt arrived, and only throughput counts.
    is_one_batch: bool


class Arrivals:
    """Tells the load from how requests came. Answers that share a prompt count as one."""

    def __init__(self) -> None:
        self._has_stepped = self._is_one_batch = False
        # By the sequence that has yet to compute their prompt.
        self._followers: Counter[Sequence] = Counter()
        self._num_followers = 0

    def add(self, leader: Sequence | None, is_first: bool) -> None:
        self._has_stepped &= not is_first
        self._is_one_batch = not self._has_stepped
        if leader:
            self._followers[leader] += 1
            self._num_followers += 1

    def count_step(self) -> None:
        self._has_stepped = True

    def end_prompt(self, sequence: Sequence) -> None:
        self._num_followers -= self._followers.pop(sequence, 0)

    def load(self, streams: int, prompts: int, is_offline: bool) -> Load:
        distinct = max(prompts - self._num_followers, min(prompts, 1))
        return Load(streams, distinct, self._is_one_batch or is_offline)


class Pacer:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._resting_steps = 0
        self._decode_seconds = self._tokens_per_second = 0.0
        # What an eager step costs however few its tokens. Known once a small one has run beside streams.
        self._least_seconds, self._knows_least = math.inf, False

    def allowance(self, load: Load) -> int:
        """The most tokens of prompts in the next step."""
        if not load.streams:
            return self._max_tokens
        if self._resting_steps or not load.prompts:
            return 0
        if load.is_one_batch:
            return self._max_tokens
        if not self._knows_least:
            return _LEAST_TOKENS
        # Small chunks cost throughput, so they grow as the prompts in the queue outnumber the streams.
        backlog = 1 + 2 * (load.prompts - 1) / load.streams
        return max(int(self._tokens_per_second * self._gap() * backlog), _LEAST_TOKENS)

    def count(self, load: Load, prompt_tokens: int) -> None:
        """A step is being launched. Unlike its time, this is known before the next is scheduled."""
        if not prompt_tokens:
            self._resting_steps = max(self._resting_steps - 1, 0)
        elif not load.streams or (load.is_one_batch and load.streams + prompt_tokens >= self._max_tokens):
            self._resting_steps = 0
        else:
            self._resting_steps = _RESTING_STEPS

    def record(self, load: Load, prompt_tokens: int, seconds: float) -> None:
        if not prompt_tokens:
            # Disturbances only ever add time, so a longer one is believed slowly.
            self._decode_seconds = min(seconds, 1.25 * self._decode_seconds or seconds)
            return
        # If even the smallest chunk is too slow, the fixed cost has risen, and smaller chunks would not help.
        has_risen = prompt_tokens <= _LEAST_TOKENS and seconds > self._gap()
        self._least_seconds = min(self._least_seconds * (2 if has_risen else 1), seconds)
        self._knows_least |= load.streams > 0 and prompt_tokens <= _LEAST_TOKENS
        # A short step is slow for its tokens, and says little about a longer one.
        if seconds > self._gap() or prompt_tokens > self._tokens_per_second * seconds:
            self._tokens_per_second = prompt_tokens / seconds

    def _gap(self) -> float:
        least = self._least_seconds if self._knows_least else 0
        return max(_GAP_IN_STEPS * self._decode_seconds, _HARMLESS_SECONDS, 2 * least)
