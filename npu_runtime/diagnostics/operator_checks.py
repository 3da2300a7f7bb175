"""Runs each operator on a platform and on the reference, with the same inputs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice, product
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.platforms.int8 import quantise
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
    KvCache,
    LatentProjections,
    Matrix,
    RecurrentState,
    Routing,
    StateShape,
    StaticInput,
)
from npu_runtime.platforms.platform import Platform
from npu_runtime.platforms.registry import create_oracle
from npu_runtime.platforms.traits import ModelShape, RecurrentShape
from npu_runtime.runner.batch import Chunk, Sequence
from npu_runtime.runner.buffers import describe_step
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.seats import Seats
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.step import Purpose, Step

TYPICAL_MODEL = ModelShape(
    torch.bfloat16,
    layers=28,
    hidden_size=1024,
    heads=16,
    kv_heads=8,
    head_size=128,
    vocab_size=32000,
    routing=Routing(experts=32, top_k=4),
    recurrent=RecurrentShape(taps=4, key_heads=2, key_size=128, value_heads=4, value_size=128),
)

# The largest error of one operator, as a share of its largest output.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Against the same int8 weights. The reference does not round its inputs to 8 bits, and platforms may.
INT8_TOLERANCE = 5e-2
# The checks with int8 weights, and the operator that each is about.
INT8_CHECKS = {"int8_linear": "linear", "int8_experts": "experts"}

_CONTEXT = 512
_LOGPROBS = 5
_EXPERT_SIZE = 64
_HELD_EXPERTS = 8
# Batches as the (begin, end) of each sequence's chunk: prefill, chunks beside a decode, decode, and verify.
_BATCHES = (
    [(0, 150), (0, 3), (0, 127)],
    [(150, 290), (3, 4), (127, 160)],
    [(290, 291), (4, 5), (160, 161)],
    [(291, 294), (5, 8), (161, 164)],
)
_SAMPLING: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 5, "logit_bias": {3: 9, 7: -9}},
    {"top_p": 0.8},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02},
    {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5, "min_tokens": 16},
)


@dataclass(frozen=True)
class Outcome:
    error: float
    tolerance: float
    # The vendor's operators that ran, which shows a fallback that this model's sizes caused.
    vendor_calls: list[str]

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _Bench:
    """Each method named after an operator yields its outputs on seeded inputs that `dtype` holds exactly."""

    def __init__(self, platform: Platform, model: ModelShape, dtype: torch.dtype) -> None:
        self._ops, self._model, self._dtype = platform.ops, model, dtype
        self._rope_size = model.latent.rope_size if model.latent else 0
        self._generator = torch.Generator().manual_seed(0)
        seats = len(_SAMPLING)
        self._limits = Limits(
            _CONTEXT, seats, _CONTEXT, _LOGPROBS, platform.traits.block_size, model.vocab_size
        )
        self._seats = Seats(platform, self._limits)
        self._sequences = self._make_sequences()

    def embed(self) -> Iterator[Tensor]:
        table = self._ops.pack_embedding(self._weight(_CONTEXT, self._model.hidden_size))
        yield self._ops.embed(self._step(_BATCHES[1]).positions, table)

    def linear(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        for rows, bias in ((1, None), (35, self._weight(2 * width))):
            yield self._ops.linear(
                self._input(rows, width), self._ops.pack_linear(self._weight(2 * width, width), bias)
            )

    def int8_linear(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        # The static range holds every input, and is off centre.
        for static, rows in product((None, StaticInput(scale=0.05, offset=-9)), (1, 35)):
            weight = replace(quantise(self._weight(2 * width, width)), static_input=static)
            bias = self._weight(2 * width) * 16 if rows > 1 else None
            yield self._ops.linear(self._input(rows, width), self._ops.pack_linear(weight, bias))

    def select_rows(self) -> Iterator[Tensor]:
        step = self._step(_BATCHES[1])
        yield self._ops.select_rows(self._input(len(step.positions), self._model.hidden_size), step.last_rows)

    def rms_norm(self) -> Iterator[Tensor]:
        for x in (self._input(7, self._model.hidden_size), self._heads(7)[0]):
            yield self._ops.rms_norm(x, self._input(x.shape[-1]), 1e-5)

    def add_rms_norm(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        yield from self._ops.add_rms_norm(
            self._input(7, width), self._input(7, width), self._input(width), 1e-5
        )

    def swiglu(self) -> Iterator[Tensor]:
        yield self._ops.swiglu(self._input(7, 4 * self._model.hidden_size))

    def gate(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        for gate_width, silu in ((width, True), (width, False), (1, False)):
            yield self._ops.gate(self._input(7, width), self._input(7, gate_width), silu)

    def add(self) -> Iterator[Tensor]:
        yield self._ops.add(self._input(7, self._model.hidden_size), self._input(7, self._model.hidden_size))

    def rotary(self) -> Iterator[Tensor]:
        positions = self._step(_BATCHES[1]).positions
        query, key, _ = self._heads(len(positions), self._rope_size)
        table = self._input(_CONTEXT, self._model.rotary_size or self._model.head_size)
        yield from self._ops.rotary(query, key, positions, table)

    def write_kv(self) -> Iterator[Tensor]:
        cache = self._cache()
        for spans in _BATCHES:
            step = self._step(spans)
            _, key, value = self._heads(len(step.slots))
            self._ops.write_kv(key, value, cache, step.slots)
        for stored in self._ops.read_kv(cache, step.block_table):
            yield from (
                row[:length] for row, length in zip(stored.cpu(), step.host_context_lens, strict=True)
            )

    def paged_attention(self) -> Iterator[Tensor]:
        cache = self._cache()
        for spans in _BATCHES:
            step = self._step(spans)
            query, key, value = self._heads(len(step.slots))
            self._ops.write_kv(key, value, cache, step.slots)
            yield self._ops.paged_attention(query, key, value, cache, step, 2 * self._model.head_size**-0.5)

    def latent_attention(self) -> Iterator[Tensor]:
        model, cache = self._model, self._cache()
        assert model.latent
        rope_size, query_size, value_size = model.latent
        shapes = ((model.head_size, query_size), (value_size, model.head_size))
        up = LatentProjections(
            *(self._ops.pack_heads(self._matrices(model.heads, *each), model.heads) for each in shapes)
        )
        for spans in _BATCHES:
            step = self._step(spans)
            tokens = len(step.slots)
            _, latent, key_rope = self._heads(tokens)
            self._ops.write_kv(latent, key_rope, cache, step.slots)
            queries = (self._input(tokens, model.heads, size) for size in (query_size, rope_size))
            yield self._ops.latent_attention(
                next(queries), next(queries), up, cache, step, model.head_size**-0.5
            )

    def causal_conv1d(self) -> Iterator[Tensor]:
        window = self._state().window
        _, kept, channels = window.shape
        taps = self._input(kept + 1, channels)
        for spans in _BATCHES:
            step = self._step(spans)
            yield self._ops.causal_conv1d(self._input(len(step.slots), channels), taps, window, step)

    def gated_delta_rule(self) -> Iterator[Tensor]:
        assert self._model.recurrent
        _, key_heads, key_size, heads, value_size = self._model.recurrent
        # As in released models: some heads remember for long, and some forget within a token.
        rates = torch.logspace(-2, 1, heads)
        decay, matrices = (
            Decay(*map(self._ops.place_exact, (rates, torch.zeros(heads)))),
            self._state().matrices,
        )
        for spans in _BATCHES:
            step = self._step(spans)
            shapes = ((key_heads, key_size), (key_heads, key_size), (heads, value_size), (heads,), (heads,))
            inputs = DeltaHeads(*(self._input(len(step.slots), *shape) for shape in shapes))
            yield self._ops.gated_delta_rule(inputs, decay, matrices, step)

    def route(self) -> Iterator[Tensor]:
        routing = self._model.routing
        assert routing
        # Distinct, and exact in every dtype, so that rounding decides nothing.
        levels = torch.stack([torch.randperm(routing.experts, generator=self._generator) for _ in range(35)])
        logits = (128 + levels % 128) * 2.0 ** (levels // 128 - 6 - routing.experts // 128)
        bias = self._ops.place_exact(self._weight(routing.experts) / 8) if routing.sigmoid else None
        weights, ids = self._ops.route(self._ops.place(logits.to(self._ops.dtype)), routing, bias)
        yield torch.zeros(logits.shape).scatter(1, ids.cpu().long(), weights.cpu())

    def int8_experts(self) -> Iterator[Tensor]:
        return self.experts(quantise)

    def experts(self, prepare: Callable[[Tensor], Matrix] = lambda matrix: matrix) -> Iterator[Tensor]:
        width, count = self._model.hidden_size, _HELD_EXPERTS
        shapes = ((2 * _EXPERT_SIZE, width), (width, _EXPERT_SIZE))
        gate_up, down = (
            self._ops.pack_experts(map(prepare, self._matrices(count, *shape)), count) for shape in shapes
        )
        for tokens, held in product((1, 35), (range(count), range(count, 2 * count))):
            choices = torch.rand(tokens, held.stop, generator=self._generator).topk(2).indices
            choices[0, 0], choices[0, 1] = held[-1], 0
            ids, weights = choices.int().to(self._ops.device), self._ops.place_exact(self._weight(tokens, 2))
            experts = Experts(gate_up, down, held, held.stop)
            yield self._ops.experts(self._input(tokens, width), weights, ids, experts)

    def top_k_top_p(self) -> Iterator[Tensor]:
        # Sorted, because implementations differ in which of two tied tokens they keep.
        logits, batch = self._logits().float(), self._sampling_step().sampling
        yield self._ops.top_k_top_p(logits, batch).cpu().softmax(-1).sort().values

    def sample(self) -> Iterator[Tensor]:
        tokens = self._ops.sample(self._logits(), self._sampling_step().sampling).cpu()
        yield tokens[:, None] == torch.arange(self._model.vocab_size)

    def report(self) -> Iterator[Tensor]:
        step = self._sampling_step()
        result = self._ops.report(self._logits(), step.token_ids, step.sampling).cpu()
        ids = torch.cat([result[:, :1], result[:, 3 : 3 + _LOGPROBS]], dim=1)
        yield from (
            ids[..., None] == torch.arange(self._model.vocab_size),
            result[:, 1:3],
            result[:, -_LOGPROBS:],
        )

    def _make_sequences(self) -> list[Sequence]:
        blocks, per_sequence = count(self._limits.padding_blocks), self._limits.blocks_for(_CONTEXT)
        sequences = []
        for seat, keys in enumerate(_SAMPLING):
            params = SamplingParams(logprobs=_LOGPROBS, **keys)
            token_ids = [position % 9 for position in range(_CONTEXT - 1)]
            own = list(islice(blocks, per_sequence))[::-1]
            sequences.append(
                Sequence(token_ids, _CONTEXT - 5, params, seat, frozenset({11}), blocks=own, seat=seat)
            )
        return sequences

    def _step(self, spans: list[tuple[int, int]]) -> Step:
        chunks = [Chunk(sequence, *span) for sequence, span in zip(self._sequences, spans, strict=False)]
        return describe_step(self._seats, chunks, Purpose.SERVE)

    def _sampling_step(self) -> Step:
        return self._step([(_CONTEXT - 2, _CONTEXT - 1)] * len(_SAMPLING))

    def _cache(self) -> KvCache:
        blocks = self._sequences[-1].blocks[0] + 1
        return self._ops.allocate_kv(
            CacheShape(
                blocks, self._limits.block_size, self._model.kv_heads, self._model.head_size, self._rope_size
            )
        )

    def _state(self) -> RecurrentState:
        assert self._model.recurrent
        taps, key_heads, key_size, heads, value_size = self._model.recurrent
        channels = 2 * key_heads * key_size + heads * value_size
        return self._ops.allocate_state(
            StateShape(len(_SAMPLING) + 1, taps, channels, heads, key_size, value_size)
        )

    def _matrices(self, count: int, out_features: int, in_features: int) -> Tensor:
        """Scaled by a power of two, so that products stay near one."""
        return self._weight(count, out_features, in_features) / (1 << in_features.bit_length() // 2)

    def _weight(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype).to(self._ops.dtype)

    def _input(self, *shape: int) -> Tensor:
        return self._ops.place(self._weight(*shape))

    def _heads(self, tokens: int, size: int = 0) -> tuple[Tensor, ...]:
        """A query, a key and a value, as views of one projection."""
        counts = [self._model.heads, self._model.kv_heads, self._model.kv_heads]
        query, key, value = self._input(tokens, sum(counts), size or self._model.head_size).split_with_sizes(
            counts, dim=1
        )
        return query, key, value[..., : self._rope_size or None]

    def _logits(self) -> Tensor:
        """The first 64 tokens lead, with no ties among them, so that rounding decides nothing."""
        logits = torch.full((len(_SAMPLING), self._model.vocab_size), -30.0)
        for row in logits:
            row[:64] = torch.randperm(64, generator=self._generator)[: len(row)] / 8
        return self._ops.place(logits.to(self._ops.dtype))


def check_names(model: ModelShape) -> list[str]:
    names = model.operator_names
    return names + [check for check, name in INT8_CHECKS.items() if model.int8 and name in names]


def check_operator(name: str, platform: Platform, model: ModelShape) -> Outcome:
    dtype = platform.ops.dtype
    calls: Counter[str] = Counter()

    def note(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace != "aten":
            calls[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs)

    def outputs(runner: Platform) -> list[Tensor]:
        run: Callable[[], Iterator[Tensor]] = getattr(_Bench(runner, model, dtype), name)
        return [output.cpu().float() for output in run()]

    with platform.activate(), OperatorInterceptor(note):
        actual = outputs(platform)
    expected = outputs(create_oracle(model, platform.traits.block_size))
    errors = [
        (ours - theirs).abs().max() / theirs.abs().max()
        if ours.shape == theirs.shape
        else torch.tensor(torch.inf)
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    tolerance = INT8_TOLERANCE if name in INT8_CHECKS else TOLERANCES[dtype]
    return Outcome(torch.stack(errors).max().item(), tolerance, list(calls))
