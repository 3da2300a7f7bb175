"""Seeded inputs for checking operators: the same numbers on every platform, which its dtype holds exactly."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_runtime.checkpoint.integer_scheme import whole_row_group
from npu_runtime.layers.cache_scales import place_scales
from npu_runtime.platforms.matrices import take_rows
from npu_runtime.platforms.operands import (
    CacheCalibration,
    CacheShape,
    Int4Matrix,
    KvCache,
    Matrix,
    Mxfp4Matrix,
    RecurrentState,
    StateShape,
    StaticInput,
    StaticScales,
)
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.quantisers import quantise_int8
from npu_runtime.runner.batch import Batch, Chunk, RowDrafts, Sequence
from npu_runtime.runner.buffers import StepBuffers, StepShape
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.operator_sizes import Format, Int4Format, OperatorSizes, WeightFormat
from npu_runtime.runner.seats import Seats
from npu_runtime.runner.text_buffers import Text, TextBuffers
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import Purpose, Step, TextStep

CONTEXT = 256
LOGPROBS = 5
# Only this many tokens are likely.
LEADING_TOKENS = 64
# A matrix repeats its first rows, so that making it and its reference result costs little. A prime, so that
# a kernel which confuses two tiles is still wrong.
DISTINCT_ROWS = 67
# Has no factor in common with CONTEXT, so its multiples give each position a number of its own.
_SHUFFLING_FACTOR = 77
# Its range holds every input, and is off centre.
_STATIC_INPUT = StaticInput(scale=0.05, offset=-9)

# The (begin, end) of each sequence's tokens.
_Spans = list[tuple[int, int]]
_PREFILL: _Spans = [(0, 3), (0, 40), (0, 125)]
_MIXED: _Spans = [(3, 4), (40, 110), (125, 127)]
_DECODE: _Spans = [(4, 5), (110, 111), (127, 128)]
_SHORT_CHUNKS: _Spans = [(5, 8), (111, 114), (128, 131)]
_WITH_DRAFTS: _Spans = [(8, 9), (114, 115), (131, 132)]
# The second sequence has accepted a draft.
_AFTER_DRAFTS: _Spans = [(9, 10), (116, 117), (132, 133)]
# The lengths of the texts in each step of a pooling model.
_TEXT_LENGTHS = ((9,), (1, 3, 40, 131))
SAMPLING: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 5, "logit_bias": {3: 9, 7: -9}},
    {"top_p": 0.8},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"top_k": 2000, "top_p": 0.7},
    {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5, "min_tokens": 16},
)


class Inputs:
    def __init__(self, platform: Platform, sizes: OperatorSizes, dtype: torch.dtype, seed: int = 0) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self._platform = platform
        self._ops = platform.ops
        model = sizes.model
        self._model = model
        self._dtype = dtype
        self._rope_size = model.latent.rope_size if model.latent else 0
        self._limits = Limits(
            CONTEXT,
            len(SAMPLING),
            CONTEXT,
            LOGPROBS,
            platform.traits.block_size,
            model.vocab_size,
            sizes.depth,
        )

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self._dtype).to(self._ops.dtype)

    def on_device(self, *shape: int) -> Tensor:
        return self._ops.place(self.on_host(*shape))

    def heads(self, tokens: int, size: int = 0) -> tuple[Tensor, ...]:
        """A query, a key and a value, as views of one projection."""
        counts = [self._model.heads, self._model.kv_heads, self._model.kv_heads]
        projection = self.on_device(tokens, sum(counts), size or self._model.head_size)
        query, key, value = projection.split_with_sizes(counts, dim=1)
        return query, key, value[..., : self._rope_size or None]

    def logits(self, rows: int) -> Tensor:
        """The leading tokens have no ties among them, so that rounding decides nothing."""
        logits = torch.full((rows, self._model.vocab_size), -30.0)
        for row in logits:
            row[:LEADING_TOKENS] = torch.randperm(LEADING_TOKENS, generator=self.generator)[: len(row)] / 8
        return self._ops.place(logits.to(self._ops.dtype))

    def distinct_rows(self, in_features: int, weight_format: WeightFormat = Format.FLOAT) -> Matrix:
        """Scaled by powers of two, so that outputs stay near one, and int8 rows differ in their scales."""
        if isinstance(weight_format, Int4Format):
            return self._distinct_int4_rows(in_features, weight_format)
        if weight_format is Format.MXFP4:
            codes = self._distinct_int4_rows(in_features, Int4Format(32, has_zero_points=False))
            return Mxfp4Matrix(codes.values, codes.scales, None, codes.group_size, in_features)
        factors = 2.0 ** (torch.arange(DISTINCT_ROWS) % 2 - in_features.bit_length() // 2)
        rows = self.on_host(DISTINCT_ROWS, in_features) * factors[:, None].to(self._ops.dtype)
        # float16 rounds the smallest of them.
        rows = rows.to(self._dtype).to(self._ops.dtype)
        if weight_format is Format.FLOAT:
            return rows
        static = _STATIC_INPUT if weight_format is Format.STATIC_INT8 else None
        int8_inputs = weight_format is not Format.WEIGHT_ONLY_INT8
        return replace(quantise_int8(rows), static_input=static, int8_inputs=int8_inputs)

    def _distinct_int4_rows(self, in_features: int, weight_format: Int4Format) -> Int4Matrix:
        """The scales are powers of two, which every dtype holds exactly, and differ between groups."""
        group_size = weight_format.group_size or whole_row_group(in_features)
        by_group = (DISTINCT_ROWS, -(-in_features // group_size))
        values = torch.randint(16, (DISTINCT_ROWS, in_features), generator=self.generator, dtype=torch.uint8)
        zero_points = torch.randint(6, 10, by_group, generator=self.generator, dtype=torch.uint8)
        exponents = torch.randint(2, by_group, generator=self.generator) - 2 - in_features.bit_length() // 2
        order = torch.randperm(in_features, generator=self.generator, dtype=torch.int32)
        return Int4Matrix(
            values,
            2.0**exponents,
            zero_points if weight_format.has_zero_points else None,
            group_size,
            in_features,
            order if weight_format.is_reordered else None,
            weight_format.int8_inputs,
        )

    def cache(self, cache_format: Format) -> KvCache:
        model = self._model
        blocks = self._sequences[-1].block_tables[0][0] + 1
        shape = CacheShape(blocks, self._limits.block_size, model.kv_heads, model.head_size, self._rope_size)
        cache = self._ops.allocate_kv(replace(shape, int8=cache_format is not Format.FLOAT))
        if cache_format is not Format.STATIC_INT8:
            return cache
        return replace(cache, calibration=CacheCalibration(self._static_scales(), self._static_scales()))

    def cache_with_index_keys(self) -> KvCache:
        assert self._model.indexer
        cache = self.cache(Format.FLOAT)
        shape = CacheShape(cache.shape.blocks, cache.shape.block_size, 1, self._model.indexer.head_size)
        return replace(cache, index_keys=self._ops.allocate_index_keys(shape))

    def indexer_heads(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, their weights and keys whose scores are distinct whole numbers, exact in every dtype.

        A key holds one number of either sign, at one feature. Two heads of a query count, one for each sign.
        """
        assert self._model.indexer
        heads, size, _ = self._model.indexer
        rows = torch.arange(len(step.slots))
        positions = step.positions.cpu().long()
        keys = torch.zeros(len(rows), 1, size)
        keys[rows, 0, positions % size] = 1.0 * (positions * _SHUFFLING_FACTOR % CONTEXT - CONTEXT // 2)
        # The other heads have no weight.
        query = self.on_host(len(rows), heads, size)
        weights = torch.zeros(len(rows), heads)
        for offset, sign, weight in ((0, 1.0, 1.0), (1, -1.0, -1.0)):
            query[rows, (rows + offset) % heads] = sign
            weights[rows, (rows + offset) % heads] = weight
        # Every other query prefers the smallest numbers.
        weights[1::2] *= -1
        return self._ops.place(query), self._ops.place(weights), self._ops.place(keys)

    def _static_scales(self) -> StaticScales:
        """The scales are powers of two, so that every dtype holds them and their inverses."""
        features = (self._model.kv_heads * self._model.head_size,)
        scales = 2.0 ** torch.randint(-5, -3, features, generator=self.generator)
        zero_points = torch.randint(-20, 20, features, generator=self.generator)
        return place_scales(self._ops, scales, zero_points.float())

    def state(self) -> RecurrentState:
        assert self._model.recurrent
        taps, key_heads, key_size, heads, value_size = self._model.recurrent
        channels = 2 * key_heads * key_size + heads * value_size
        slots = 1 + len(SAMPLING) * (1 + self._limits.max_depth)
        return self._ops.allocate_state(StateShape(slots, taps, channels, heads, key_size, value_size))

    def steps(self) -> Iterator[Step]:
        """One of each kind, each of which continues the sequences of the one before."""
        yield from map(self._step, (_PREFILL, _MIXED, _DECODE, _SHORT_CHUNKS))
        if depth := self._limits.max_depth:
            yield self._step(_WITH_DRAFTS, depth)
            accepting = self._sequences[1]
            slots = accepting.state_slots
            accepting.state_slots = slots[1:] + slots[:1]
            step = self._step(_AFTER_DRAFTS)
            accepting.state_slots = slots
            yield step

    def text_steps(self) -> Iterator[TextStep]:
        for lengths in _TEXT_LENGTHS:
            self._ops.begin_step()
            buffers = TextBuffers(self._platform, sum(lengths), len(lengths))
            yield buffers.fill([Text(np.zeros(length, np.int32)) for length in lengths])

    def mixed_step(self) -> Step:
        return self._step(_MIXED)

    def sampling_step(self, seats: range) -> Step:
        """Of the requests with these entries of SAMPLING, and with only the options that they use."""
        chunks = [Chunk(self._sequences[seat], CONTEXT - 2, CONTEXT - 1) for seat in seats]
        return self._describe(Batch(chunks=chunks), 0)

    def _step(self, spans: _Spans, depth: int = 0) -> Step:
        batch = Batch()
        for sequence, (begin, end) in zip(self._sequences, spans, strict=False):
            if end - begin > 1:
                batch.chunks.append(Chunk(sequence, begin, end))
            else:
                batch.decoding.append(sequence)
                batch.positions.append(begin)
                batch.token_ids.append(sequence.token_ids[begin])
                batch.drafts.append(RowDrafts([0] * depth))
        return self._describe(batch, depth)

    def _describe(self, batch: Batch, depth: int) -> Step:
        self._ops.begin_step()
        return StepBuffers(self._seats, StepShape.of(batch, depth), None).fill(batch, Purpose.SERVE)

    @cached_property
    def _seats(self) -> Seats:
        return Seats(self._platform, self._limits)

    @cached_property
    def _sequences(self) -> list[Sequence]:
        blocks = count(self._limits.padding_blocks)
        slots = count(1)
        token_ids = [position % 9 for position in range(CONTEXT - 1)]
        sequences = []
        for seat, keys in enumerate(SAMPLING):
            params = SamplingParams(logprobs=LOGPROBS, **keys)
            own = list(islice(blocks, self._limits.blocks_for(CONTEXT)))[::-1]
            sequence = Sequence(token_ids, CONTEXT - 5, params, seat, frozenset({11}), seat=seat)
            sequence.block_tables = [own]
            sequence.state_slots = tuple(islice(slots, 1 + self._limits.max_depth))
            sequences.append(sequence)
        return sequences


def cycle(length: int) -> Tensor:
    """For each of `length` rows, the distinct row that it repeats."""
    return torch.arange(length) % DISTINCT_ROWS


def repeat_rows(distinct: Matrix, out_features: int) -> Matrix:
    return take_rows(distinct, cycle(out_features))
