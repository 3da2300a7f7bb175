"""Turns a batch into a Step, in buffers whose addresses never change."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from npu_runtime.runner.batch import Chunk
from npu_runtime.runner.seats import FLOAT_SETTINGS, INTEGER_SETTINGS, Seats
from npu_runtime.runner.staging import Staged
from npu_runtime.sampling.randomness import uniforms
from npu_runtime.step import PADDING_BLOCK, Purpose, SamplingBatch, SamplingOptions, Step

# Fields of Step, by what they have one value for.
_PER_TOKEN = ("token_ids", "next_token_ids", "positions", "slots")
_PER_SEQUENCE = ("query_ends", "query_lens", "context_lens", "state_slots")
_PER_SAMPLED_ROW = ("last_rows", "row_slots", "history_places")
_SAMPLING = ("seats", "lengths", *INTEGER_SETTINGS)
# A draft pass has one token for each sequence. It has these to itself, and shares the rest with the others.
_PER_PASS = ("positions", "slots", "context_lens")
_OF_ALL_PASSES = ("token_ids", "query_ends", "query_lens")


class StepShape(NamedTuple):
    tokens: int  # drafts included
    sequences: int
    context: int
    depth: int = 0


class StepBuffers:
    """The inputs of steps of one shape. Rows that a batch leaves empty become padding that decodes."""

    def __init__(self, seats: Seats, shape: StepShape, options: SamplingOptions) -> None:
        platform, limits = seats.platform, seats.limits
        self._limits, self._seats, self._shape = limits, seats, shape
        self._passes = shape.depth if limits.has_draft_head else 0
        rows = shape.sequences * (1 + shape.depth)
        pass_fields = [f"pass {index} {name}" for index in range(self._passes) for name in _PER_PASS]
        pass_fields += [f"passes {name}" for name in _OF_ALL_PASSES if self._passes]
        integer_shapes = {
            **dict.fromkeys(_PER_TOKEN, (shape.tokens,)),
            **dict.fromkeys((*_PER_SEQUENCE, *pass_fields), (shape.sequences,)),
            **dict.fromkeys((*_PER_SAMPLED_ROW, *_SAMPLING), (rows,)),
            "block_table": (shape.sequences, limits.blocks_for(shape.context)),
        }
        self._integers = Staged(platform, torch.int32, integer_shapes)
        self._floats = Staged(platform, torch.float32, dict.fromkeys(("uniform", *FLOAT_SETTINGS), (rows,)))
        host, device = self._integers.host, self._integers.device
        if self._passes:
            host["passes query_ends"][:], host["passes query_lens"][:] = range(1, shape.sequences + 1), 1
        self._tensors = {
            name: device[name] for name in (*_PER_TOKEN, *_PER_SEQUENCE, *_PER_SAMPLED_ROW, "block_table")
        }
        self._sampling = SamplingBatch(
            **{name: device[name] for name in _SAMPLING},
            **self._floats.device,
            history=seats.history,
            banned=seats.banned,
            bias_ids=seats.bias_ids,
            biases=seats.biases,
            max_logprobs=limits.max_logprobs,
            options=options,
        )

    def fill(self, chunks: list[Chunk], purpose: Purpose, peer_tokens: int = 0) -> Step:
        """After `Seats.prepare`, if a chunk samples."""
        padding, depth = self._shape.sequences - len(chunks), self._shape.depth
        query_lens = [chunk.end - chunk.begin + depth for chunk in chunks] + [1 + depth] * padding
        query_ends = tuple(accumulate(query_lens))
        context_lens = tuple([chunk.end + depth for chunk in chunks] + [1 + depth] * padding)
        host = self._integers.host
        host["query_ends"][:], host["query_lens"][:], host["context_lens"][:] = (
            query_ends,
            query_lens,
            context_lens,
        )
        host["last_rows"][:] = range(query_ends[-1]) if depth else host["query_ends"] - 1
        self._fill_tokens(chunks, padding)
        self._fill_states(chunks, padding)
        self._fill_sampling(chunks, padding)
        step = Step(
            purpose=purpose,
            depth=depth,
            **self._tensors,
            sampling=self._sampling,
            peer_tokens=max(peer_tokens, query_ends[-1]),
            host_query_ends=query_ends,
            host_context_lens=context_lens,
            host_block_table=host["block_table"],
            draft_passes=(),
        )
        if self._limits.has_draft_head:
            self._fill_next_tokens(chunks)
            passes = tuple(self._fill_pass(index, step, chunks, padding) for index in range(self._passes))
            step = replace(step, draft_passes=passes)
        self._integers.upload()
        self._floats.upload()
        return step

    def _fill_tokens(self, chunks: list[Chunk], padding: int) -> None:
        host, depth = self._integers.host, self._shape.depth
        table = host["block_table"]
        table.fill(PADDING_BLOCK)
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for row, (sequence, begin, end) in enumerate(chunks):
            own = range(begin, end + depth)
            blocks = sequence.blocks[: self._limits.blocks_for(own.stop)]
            table[row, : len(blocks)] = blocks
            # Where a suggestion is too short, any token will do as a draft.
            token_ids += sequence.token_ids[begin:end] + (sequence.drafts + [0] * depth)[:depth]
            positions += own
            slots += self._slots_of(blocks, own)
        host["token_ids"][:] = token_ids + [0] * padding * (1 + depth)
        host["positions"][:] = positions + [*range(1 + depth)] * padding
        host["slots"][:] = [*slots, *range(padding * (1 + depth))]

    def _slots_of(self, blocks: list[int], positions: Iterable[int]) -> list[int]:
        size = self._limits.block_size
        return [blocks[at // size] * size + at % size for at in positions]

    def _fill_states(self, chunks: list[Chunk], padding: int) -> None:
        host, ring = self._integers.host, self._seats.ring
        slots = [ring.advance(chunk) for chunk in chunks] + [ring.first_slot(self._seats.spare)] * padding
        host["state_slots"][:] = slots
        depth = self._shape.depth
        host["row_slots"][:] = (
            [ring.after(slot, row) for slot in slots for row in range(1 + depth)] if depth else slots
        )

    def _fill_sampling(self, chunks: list[Chunk], padding: int) -> None:
        seats, integers, floats = self._seats, self._integers.host, self._floats.host
        rows, positions = integers["seats"], integers["positions"][integers["last_rows"]]
        rows.reshape(self._shape.sequences, -1).T[:] = seats.of(chunks) + [seats.spare] * padding
        integers["lengths"][:] = positions + 1
        if self._shape.depth:
            integers["history_places"][:] = rows * seats.history.shape[1] + positions
        for name, values in zip(INTEGER_SETTINGS, seats.integers[:, rows], strict=True):
            integers[name][:] = values
        for name, values in zip(FLOAT_SETTINGS, seats.floats[:, rows], strict=True):
            floats[name][:] = values
        if np.any(floats["temperature"]):
            floats["uniform"][:] = uniforms(
                seats.random_keys[rows], integers["lengths"] - integers["prompt_lens"]
            )

    def _fill_next_tokens(self, chunks: list[Chunk]) -> None:
        host = self._integers.host
        following = host["next_token_ids"]
        following[:-1] = host["token_ids"][1:]
        following[host["last_rows"]] = -1 - np.arange(len(host["last_rows"]))
        for chunk, end in zip(chunks, host["query_ends"], strict=False):
            if not chunk.samples:
                following[end - 1] = chunk.sequence.token_ids[chunk.end]

    def _fill_pass(self, index: int, step: Step, chunks: list[Chunk], padding: int) -> Step:
        """The first pass pairs a sequence's last token with the position before it."""
        host, device = self._integers.host, self._integers.device
        positions = [max(chunk.begin - 1, 0) + index for chunk in chunks]
        slots = [
            self._slots_of(chunk.sequence.blocks, [at])[0]
            for chunk, at in zip(chunks, positions, strict=True)
        ]
        context_lens = tuple([at + 1 for at in positions] + [1] * padding)
        query_ends = tuple(range(1, len(context_lens) + 1))
        host[f"pass {index} positions"][:] = positions + [0] * padding
        host[f"pass {index} slots"][:] = [*slots, *range(padding)]
        host[f"pass {index} context_lens"][:] = context_lens
        if index == 0:
            host["passes token_ids"][:] = host["token_ids"][:: 1 + step.depth]
        return replace(
            step,
            depth=0,
            token_ids=device["passes token_ids"],
            query_ends=device["passes query_ends"],
            query_lens=device["passes query_lens"],
            positions=device[f"pass {index} positions"],
            slots=device[f"pass {index} slots"],
            context_lens=device[f"pass {index} context_lens"],
            peer_tokens=step.peer_tokens // (1 + step.depth),
            host_query_ends=query_ends,
            host_context_lens=context_lens,
        )


def describe_step(
    seats: Seats,
    chunks: list[Chunk],
    purpose: Purpose,
    options: SamplingOptions,
    depth: int = 0,
    peer_tokens: int = 0,
) -> Step:
    """A step of exactly these chunks, or of one padding row if there are none, in buffers of its own."""
    sequences = max(len(chunks), 1)
    tokens = max(sum(chunk.end - chunk.begin for chunk in chunks), 1) + sequences * depth
    context = max((chunk.end for chunk in chunks), default=1) + depth
    return StepBuffers(seats, StepShape(tokens, sequences, context, depth), options).fill(
        chunks, purpose, peer_tokens
    )
