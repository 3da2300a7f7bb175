"""The sampling settings of the running sequences. A seat is a sequence's row in these tables."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import MOST_DRAFT_MASKS, Batch, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.sampling.matcher import members_of
from npu_runtime.sampling.params import MOST_BIASES, SamplingParams
from npu_runtime.sampling.randomness import stream_key
from npu_runtime.step import SamplingOptions

# The fields of SamplingBatch that are kept by seat.
INTEGER_SETTINGS = ("prompt_lens", "ban_until", "top_k", "num_logprobs", "num_biases")
FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")
_BAN_UNTIL = INTEGER_SETTINGS.index("ban_until")
_NUM_LOGPROBS = INTEGER_SETTINGS.index("num_logprobs")


class Seating(NamedTuple):
    """The seats of a batch's rows. Steps get the same object as long as no row and no setting changes."""

    sampling_seats: NDArray[np.int32]  # by row, with the spare seat for a chunk that samples nothing
    options: SamplingOptions
    scored: list[tuple[int, int]]  # the rows that ask for logprobs, and for how many


class Seats:
    def __init__(self, platform: Platform, limits: Limits) -> None:
        self.platform = platform
        self.limits = limits
        # One more seat, greedy and without options, serves the rows whose token is thrown away.
        self.spare = limits.max_num_seqs
        count = self.spare + 1
        self.integers = np.zeros((len(INTEGER_SETTINGS), count), np.int32)
        self.floats = np.zeros((len(FLOAT_SETTINGS), count), np.float32)
        self.random_keys = np.zeros(count, np.uint64)
        self._options = np.zeros((count, len(SamplingOptions._fields)), np.bool_)
        self.history = platform.ops.zeros((count, limits.max_positions), torch.int32)
        # The rows after the seats' own hold the masks of the tokens that follow drafts.
        self._draft_rows = range(count, count + (MOST_DRAFT_MASKS if limits.max_depth else 0))
        self.banned = platform.ops.zeros((self._draft_rows.stop, limits.vocab_size), torch.bool)
        # By set of allowed tokens, the least recently used first.
        self._draft_masks: dict[int, int] = {}
        self.bias_ids = platform.ops.zeros((count, MOST_BIASES), torch.int32)
        self.biases = platform.ops.zeros((count, MOST_BIASES), torch.float32)
        self._allowed: list[int | None] = [None] * count
        # The rows and the seating of the last step, if the next can reuse it.
        self._steady: tuple[list[Sequence], Seating] | None = None
        self._write(self.spare, Sequence([], 0, SamplingParams(temperature=0), 0, frozenset()))

    def prepare(self, batch: Batch) -> Seating:
        """Puts the batch's settings in place. A sequence's own are written with its last chunk."""
        if self._steady and not batch.chunks and batch.decoding == self._steady[0]:
            return self._steady[1]
        starting = [chunk.sequence for chunk in batch.chunks if chunk.samples]
        for sequence in starting:
            self._write(sequence.seat, sequence)
        is_constrained = False
        for sequence in starting:
            if sequence.allowed is not None:
                self._constrain(sequence.seat, sequence.allowed, len(sequence.token_ids))
                is_constrained = True
        for sequence, position in zip(batch.decoding, batch.positions, strict=True):
            if sequence.allowed is not None:
                self._constrain(sequence.seat, sequence.allowed, position + 1)
                is_constrained = True
        sampling = np.array([sequence.seat for sequence in batch.sequences], np.int32)
        for row, chunk in enumerate(batch.chunks, start=len(batch.decoding)):
            if not chunk.samples:
                sampling[row] = self.spare
        options = SamplingOptions(*self._options[sampling].any(axis=0).tolist())
        counts = self.integers[_NUM_LOGPROBS, sampling].tolist() if options.scored else []
        scored = [(row, count) for row, count in enumerate(counts) if count >= 0]
        seating = Seating(sampling, options, scored)
        self._steady = None if batch.chunks or is_constrained else (batch.decoding, seating)
        return seating

    def ban_row(self, seat: int, allowed: int) -> int:
        """The row of `banned` that allows exactly these tokens. It lasts for the step being written."""
        if allowed == self._allowed[seat]:
            return seat
        masks = self._draft_masks
        row = masks.pop(allowed, None)
        if row is None:
            is_full = len(masks) == len(self._draft_rows)
            row = masks.pop(next(iter(masks))) if is_full else self._draft_rows[len(masks)]
            self._upload(self.banned[row], ~members_of(allowed, self.limits.vocab_size))
        masks[allowed] = row
        return row

    def _constrain(self, seat: int, allowed: int, length: int) -> None:
        """Limits only the next token. The rows after it bring their own sets."""
        self.integers[_BAN_UNTIL, seat] = length + 1
        if allowed != self._allowed[seat]:
            self._upload(self.banned[seat], ~members_of(allowed, self.limits.vocab_size))
            self._allowed[seat] = allowed

    def _write(self, seat: int, sequence: Sequence) -> None:
        params = sequence.params
        limits = self.limits
        ban_until = min(sequence.prompt_len + params.min_tokens, limits.max_model_len)
        top_k = min(params.top_k, limits.vocab_size) if params.top_k > 0 else limits.vocab_size
        num_biases = len(params.logit_bias)
        self.integers[:, seat] = (
            sequence.prompt_len,
            ban_until,
            top_k,
            count_logprobs(params.logprobs, limits),
            num_biases,
        )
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
            banned=params.min_tokens > 0 or sequence.allowed is not None,
            biased=num_biases > 0,
            penalised=params.has_penalties,
            random=random,
            min_p=random and params.min_p > 0,
            top_k=random and top_k < limits.vocab_size,
            top_p=random and params.top_p < 1,
            scored=params.logprobs is not None,
        )
        if params.has_penalties:
            self._upload(self.history[seat, : len(sequence.token_ids)], sequence.token_ids)
        if params.min_tokens:
            banned = np.zeros(limits.vocab_size, np.bool_)
            banned[list(sequence.stop_token_ids)] = True
            self._upload(self.banned[seat], banned)
        if num_biases:
            token_ids, biases = zip(*params.logit_bias, strict=True)
            self._upload(self.bias_ids[seat, :num_biases], token_ids)
            self._upload(self.biases[seat, :num_biases], biases)
        self._allowed[seat] = None

    def _upload(self, row: Tensor, values: ArrayLike) -> None:
        staging = self.platform.staging_buffer(len(row), row.dtype)
        staging.numpy()[:] = values
        row.copy_(staging, non_blocking=True)


def count_logprobs(asked: int | None, limits: Limits) -> int:
    """How many of the likeliest tokens to report beside a token's own logprob, or -1 for no logprobs."""
    if asked is None:
        return -1
    return limits.vocab_size if asked == -1 else asked
