"""Turns a batch into a Step, in buffers whose addresses never change."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch

from npu_runtime.platforms.platform import Platform
from npu_runtime.runner.batch import Chunk
from npu_runtime.runner.seats import FLOAT_SETTINGS, INTEGER_SETTINGS, Seats
from npu_runtime.sampling.randomness import uniforms
from npu_runtime.step import PADDING_BLOCK, Purpose, SamplingBatch, SamplingOptions, Step

# In elements. Device kernels want their inputs to start on a boundary.
_ALIGNMENT = 128
_SEQUENCE_FIELDS = ("query_ends", "query_lens", "last_rows", "context_lens", "state_slots")


class _Staged:
    """Named arrays in one host buffer, mirrored on the device by one copy."""

    def __init__(self, platform: Platform, dtype: torch.dtype, shapes: Mapping[str, tuple[int, ...]]) -> None:
        sizes = [math.prod(shape) for shape in shapes.values()]
        starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
        self._host = platform.staging_buffer(starts[-1], dtype)
        self._device = platform.mirror(self._host)
        self.host, self.device = {}, {}
        for (name, shape), start, size in zip(shapes.items(), starts, sizes, strict=False):
            self.host[name] = self._host.numpy()[start : start + size].reshape(shape)
            self.device[name] = self._device[start : start + size].view(shape)

    def upload(self) -> None:
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)


class StepBuffers:
    """The inputs of steps of one shape. Rows that a batch leaves empty become one-token padding."""

    def __init__(
        self, seats: Seats, tokens: int, sequences: int, context: int, options: SamplingOptions
    ) -> None:
        platform, limits = seats.platform, seats.limits
        self._limits, self._seats, self._sequences = limits, seats, sequences
        per_sequence = (*_SEQUENCE_FIELDS, "seats", "lengths", *INTEGER_SETTINGS)
        integer_shapes = {
            **dict.fromkeys(("token_ids", "positions", "slots"), (tokens,)),
            **dict.fromkeys(per_sequence, (sequences,)),
            "block_table": (sequences, limits.blocks_for(context)),
        }
        self._integers = _Staged(platform, torch.int32, integer_shapes)
        self._floats = _Staged(
            platform, torch.float32, dict.fromkeys(("uniform", *FLOAT_SETTINGS), (sequences,))
        )
        self._sampling = SamplingBatch(
            **{name: self._integers.device[name] for name in ("seats", "lengths", *INTEGER_SETTINGS)},
            **self._floats.device,
            history=seats.history,
            banned=seats.banned,
            max_logprobs=limits.max_logprobs,
            options=options,
        )

    def fill(self, chunks: list[Chunk], purpose: Purpose, peer_tokens: int = 0) -> Step:
        padding = self._sequences - len(chunks)
        query_lens = [chunk.end - chunk.begin for chunk in chunks] + [1] * padding
        query_ends = tuple(accumulate(query_lens))
        context_lens = tuple([chunk.end for chunk in chunks] + [1] * padding)
        host, device = self._integers.host, self._integers.device
        host["query_ends"][:] = query_ends
        host["query_lens"][:] = query_lens
        host["state_slots"][:] = [chunk.sequence.seat for chunk in chunks] + [self._seats.spare] * padding
        host["last_rows"][:] = host["query_ends"] - 1
        host["context_lens"][:] = host["lengths"][:] = context_lens
        self._fill_tokens(chunks, padding)
        self._fill_sampling(chunks, padding)
        self._integers.upload()
        self._floats.upload()
        return Step(
            purpose=purpose,
            token_ids=device["token_ids"],
            positions=device["positions"],
            slots=device["slots"],
            query_ends=device["query_ends"],
            query_lens=device["query_lens"],
            last_rows=device["last_rows"],
            context_lens=device["context_lens"],
            block_table=device["block_table"],
            state_slots=device["state_slots"],
            sampling=self._sampling,
            peer_tokens=max(peer_tokens, query_ends[-1]),
            host_query_ends=query_ends,
            host_context_lens=context_lens,
            host_block_table=host["block_table"],
        )

    def _fill_tokens(self, chunks: list[Chunk], padding: int) -> None:
        host, block_size = self._integers.host, self._limits.block_size
        table = host["block_table"]
        table.fill(PADDING_BLOCK)
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for row, (sequence, begin, end) in enumerate(chunks):
            blocks = sequence.blocks[: self._limits.blocks_for(end)]
            table[row, : len(blocks)] = blocks
            token_ids += sequence.token_ids[begin:end]
            positions += range(begin, end)
            slots += [blocks[at // block_size] * block_size + at % block_size for at in range(begin, end)]
        host["token_ids"][:] = token_ids + [0] * padding
        host["positions"][:] = positions + [0] * padding
        host["slots"][:] = slots + list(range(padding))

    def _fill_sampling(self, chunks: list[Chunk], padding: int) -> None:
        seats, integers, floats = self._seats, self._integers.host, self._floats.host
        taken = seats.of(chunks)
        rows = integers["seats"]
        rows[:] = taken + [seats.spare] * padding
        for name, values in zip(INTEGER_SETTINGS, seats.integers[:, rows], strict=True):
            integers[name][:] = values
        for name, values in zip(FLOAT_SETTINGS, seats.floats[:, rows], strict=True):
            floats[name][:] = values
        if np.any(floats["temperature"]):
            floats["uniform"][:] = uniforms(
                seats.random_keys[rows], integers["lengths"] - integers["prompt_lens"]
            )


def describe_step(
    seats: Seats, chunks: list[Chunk], purpose: Purpose, options: SamplingOptions, peer_tokens: int = 0
) -> Step:
    """A step of exactly these chunks, or of one padding row if there are none, in buffers of its own."""
    tokens, context = (
        sum(chunk.end - chunk.begin for chunk in chunks),
        max((chunk.end for chunk in chunks), default=1),
    )
    buffers = StepBuffers(seats, max(tokens, 1), max(len(chunks), 1), context, options)
    return buffers.fill(chunks, purpose, peer_tokens)
