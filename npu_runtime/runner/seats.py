"""Each running request's sampling settings, written once when it takes a seat."""

import numpy as np
import torch

from npu_runtime.platforms.operators import Operators
from npu_runtime.runner.batch import Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.sampling.randomness import stream_key

# The fields of SamplingBatch that stay the same throughout a request.
INTEGER_SETTINGS = ("prompt_lens", "ban_until", "top_k", "num_logprobs")
FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")


class Seats:
    def __init__(self, ops: Operators, limits: Limits) -> None:
        self._limits = limits
        # One more seat, greedy and without options, serves the rows whose token is thrown away.
        self.spare = limits.max_num_seqs
        count = self.spare + 1
        self.integers = np.zeros((len(INTEGER_SETTINGS), count), np.int32)
        self.floats = np.zeros((len(FLOAT_SETTINGS), count), np.float32)
        self.random_keys = np.zeros(count, np.uint64)
        self.history = ops.zeros((count, limits.max_model_len), torch.int32)
        self.banned = ops.zeros((count, limits.vocab_size), torch.bool)
        self._occupants: list[Sequence | None] = [None] * count
        self._write(self.spare, Sequence([], 0, SamplingParams(temperature=0), 0, frozenset()))

    def of(self, sequence: Sequence) -> int:
        """The sequence's seat, with its settings in place."""
        if self._occupants[sequence.seat] is not sequence:
            self._write(sequence.seat, sequence)
        return sequence.seat

    def _write(self, seat: int, sequence: Sequence) -> None:
        # A preempted sequence may come back to an earlier seat, whose history has fallen behind.
        self._occupants = [None if occupant is sequence else occupant for occupant in self._occupants]
        params, limits = sequence.params, self._limits
        ban_until = min(sequence.prompt_len + params.min_tokens, limits.max_model_len)
        top_k = min(params.top_k, limits.vocab_size) if params.top_k > 0 else limits.vocab_size
        self.integers[:, seat] = sequence.prompt_len, ban_until, top_k, count_logprobs(params, limits)
        self.floats[:, seat] = (
            params.temperature,
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        self.random_keys[seat] = stream_key(sequence.seed)
        if params.has_penalties:
            self.history[seat, : len(sequence.token_ids)].copy_(
                torch.tensor(sequence.token_ids, dtype=torch.int32)
            )
        if params.min_tokens:
            banned = np.zeros(limits.vocab_size, np.bool_)
            banned[list(sequence.stop_token_ids)] = True
            self.banned[seat].copy_(torch.from_numpy(banned))
        self._occupants[seat] = sequence


def count_logprobs(params: SamplingParams, limits: Limits) -> int:
    """The likeliest tokens to report beside the sampled one, or -1 for no logprobs at all."""
    if params.logprobs is None:
        return -1
    return limits.vocab_size if params.logprobs == -1 else params.logprobs
