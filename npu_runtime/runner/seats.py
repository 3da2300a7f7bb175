"""Each running request's sampling settings, written once when it takes a seat."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.state_ring import StateRing
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.sampling.randomness import stream_key
from npu_runtime.step import NARROW_TOP_K, SamplingOptions

# The fields of SamplingBatch that stay the same throughout a request.
INTEGER_SETTINGS = ("prompt_lens", "ban_until", "top_k", "num_logprobs")
FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")


class Seats:
    def __init__(self, platform: Platform, limits: Limits) -> None:
        self.platform, self.limits = platform, limits
        # One more seat, greedy and without options, serves the rows whose token is thrown away.
        self.spare = limits.max_num_seqs
        count = self.spare + 1
        self.integers = np.zeros((len(INTEGER_SETTINGS), count), np.int32)
        self.floats = np.zeros((len(FLOAT_SETTINGS), count), np.float32)
        self.random_keys = np.zeros(count, np.uint64)
        self._options = np.zeros((count, len(SamplingOptions._fields)), np.bool_)
        self.history = platform.ops.zeros((count, limits.max_positions), torch.int32)
        self.banned = platform.ops.zeros((count, limits.vocab_size), torch.bool)
        self.ring = StateRing(limits.max_depth)
        self._occupants: list[Sequence | None] = [None] * count
        self._write(self.spare, Sequence([], 0, SamplingParams(temperature=0), 0, frozenset()))

    def of(self, chunks: list[Chunk]) -> list[int]:
        """The seat that each chunk samples from, with its settings in place."""
        for chunk in chunks:
            if chunk.samples and self._occupants[chunk.sequence.seat] is not chunk.sequence:
                self._write(chunk.sequence.seat, chunk.sequence)
        return [chunk.sequence.seat if chunk.samples else self.spare for chunk in chunks]

    def options_of(self, chunks: list[Chunk]) -> SamplingOptions:
        return SamplingOptions(*self._options[self.of(chunks)].any(axis=0).tolist())

    def _write(self, seat: int, sequence: Sequence) -> None:
        # A preempted sequence may come back to an earlier seat, whose history has fallen behind.
        self._occupants = [None if occupant is sequence else occupant for occupant in self._occupants]
        params, limits = sequence.params, self.limits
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
        random = params.temperature > 0
        self._options[seat] = SamplingOptions(
            banned=params.min_tokens > 0,
            random=random,
            top_k=random and top_k < limits.vocab_size,
            top_p=random and params.top_p < 1,
            wide_top_k=random and NARROW_TOP_K < top_k < limits.vocab_size,
            penalised=params.has_penalties,
            scored=params.logprobs is not None,
        )
        if params.has_penalties:
            self._upload(self.history[seat, : len(sequence.token_ids)], sequence.token_ids)
        if params.min_tokens:
            banned = np.zeros(limits.vocab_size, np.bool_)
            banned[list(sequence.stop_token_ids)] = True
            self._upload(self.banned[seat], banned)
        self._occupants[seat] = sequence

    def _upload(self, row: Tensor, values: ArrayLike) -> None:
        staging = self.platform.staging_buffer(len(row), row.dtype)
        staging.numpy()[:] = values
        row.copy_(staging, non_blocking=True)


def count_logprobs(params: SamplingParams, limits: Limits) -> int:
    """The likeliest tokens to report beside the sampled one, or -1 for no logprobs at all."""
    if params.logprobs is None:
        return -1
    return limits.vocab_size if params.logprobs == -1 else params.logprobs
