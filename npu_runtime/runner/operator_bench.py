"""Calls each operator as the layers do, at a model's sizes. The reference gets the same problem in small."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from npu_runtime.platforms.group import Group
from npu_runtime.platforms.lora import LoraShape, Segment
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import (
    NO_POSITION,
    Decay,
    DeltaHeads,
    Experts,
    KvCache,
    LatentProjections,
    PackedWeight,
)
from npu_runtime.platforms.platform import Mc2, Platform
from npu_runtime.runner.operator_inputs import (
    CONTEXT,
    LEADING_TOKENS,
    LOGPROBS,
    SAMPLING,
    Inputs,
    cycle,
    repeat_rows,
)
from npu_runtime.runner.operator_sizes import ExpertsSize, OperatorSizes, bits_of
from npu_runtime.step import Step

# Kernels often have one path for a single row, and one for several tiles of them.
_ROWS = (1, 35)
_EPSILON = 1e-5
# For each adapter, the rank of each module.
_LORA_RANKS = ((16, 16, 16), (6, 0, 8))
# In place of the model's sliding window. It is so short that one key too many or too few shows.
_WINDOW = 5
# In place of the model's number, which is above CONTEXT.
_CHOSEN_POSITIONS = 16
# Expert e has the weights of expert e % 3, so the reference holds only three.
_DISTINCT_EXPERTS = 3
# Entries of SAMPLING: those with top-k alone, with top-p alone, and all.
_SAMPLING_BATCHES = (range(2, 3), range(3, 4), range(len(SAMPLING)))


class _WithALargerPeer(Group):
    """Stands for two ranks, of which the other has twice this one's numbers."""

    def sum(self, x: Tensor) -> Tensor:
        return x * 3


class Bench:
    """Each public method yields the outputs of the operator that it is named after."""

    def __init__(self, platform: Platform, sizes: OperatorSizes, dtype: torch.dtype, is_oracle: bool) -> None:
        self._platform = platform
        self._ops = platform.ops
        self._sizes = sizes
        self._model = sizes.model
        self._dtype = dtype
        self._is_oracle = is_oracle
        self._inputs = Inputs(platform, sizes, dtype)

    def embed(self) -> Iterator[Tensor]:
        table = self._ops.pack_embedding(self._inputs.on_host(CONTEXT, self._model.hidden_size))
        yield self._ops.embed(self._ops.place_integers(torch.arange(3, CONTEXT, 7).int()), table)

    def linear(self) -> Iterator[Tensor]:
        return self._linears(bits=None)

    def int8_linear(self) -> Iterator[Tensor]:
        return self._linears(bits=8)

    def int4_linear(self) -> Iterator[Tensor]:
        return self._linears(bits=4)

    def add_lora(self) -> Iterator[Tensor]:
        """As for fused queries, keys and values, with adapters of several ranks, and rows without one."""
        model = self._model
        inputs = self._inputs
        widths = [heads * model.head_size for heads in (model.heads, model.kv_heads, model.kv_heads)]
        segments = tuple(Segment(width, module) for module, width in enumerate(widths))
        shape = LoraShape(len(_LORA_RANKS), max(map(max, _LORA_RANKS)), model.hidden_size, segments)
        lora = self._ops.allocate_lora(shape)
        for index, ranks in enumerate(_LORA_RANKS):
            downs = [inputs.on_host(rank, shape.in_features).float().numpy() / 32 for rank in ranks]
            ups = [inputs.on_host(*size).float().numpy() for size in zip(widths, ranks, strict=True)]
            for table, row in zip(lora.tables, lora.lay_out(downs, ups), strict=True):
                table[index, : len(row)].copy_(torch.from_numpy(row).to(table.dtype))
        for rows in _ROWS:
            slots = self._ops.place_integers(torch.arange(1, rows + 1).int() % (1 + shape.slots))
            out = inputs.on_device(rows, shape.out_features)
            yield self._ops.add_lora(out, inputs.on_device(rows, shape.in_features), lora, slots)

    def select_rows(self) -> Iterator[Tensor]:
        step = self._inputs.mixed_step()
        hidden = self._inputs.on_device(len(step.slots), self._model.hidden_size)
        yield self._ops.select_rows(hidden, step.last_rows)

    def rms_norm(self) -> Iterator[Tensor]:
        for rows, (first, *rest) in product(_ROWS, self._sizes.norms):
            # Most norms read a part of a projection.
            x = self._inputs.on_device(rows, 2 * first, *rest)[:, :first]
            yield self._ops.rms_norm(x, self._inputs.on_device(x.shape[-1]), _EPSILON)

    def add_rms_norm(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        for rows in _ROWS:
            x, residual = (self._inputs.on_device(rows, width) for _ in range(2))
            yield from self._ops.add_rms_norm(x, residual, self._inputs.on_device(width), _EPSILON)

    def rms_norm_across(self) -> Iterator[Tensor]:
        for rows, group in product(_ROWS, (Group(), _WithALargerPeer(size=2))):
            parts = [heads.flatten(1) for heads in self._inputs.heads(rows)[:2]]
            weights = [self._inputs.on_device(part.shape[1]) for part in parts]
            yield from self._ops.rms_norm_across(parts, weights, _EPSILON, group)

    def layer_norm(self) -> Iterator[Tensor]:
        sizes = self._model.indexer or self._model.tower
        assert sizes
        width = sizes.head_size
        for rows in _ROWS:
            weight, bias = (self._inputs.on_device(width) for _ in range(2))
            x = self._inputs.on_device(rows, 2 * width)[:, :width]
            yield self._ops.layer_norm(x, weight, bias, _EPSILON)

    def swiglu(self) -> Iterator[Tensor]:
        for rows, width in product(_ROWS, self._sizes.mlp_widths):
            yield self._ops.swiglu(self._inputs.on_device(rows, 2 * width))

    def gate(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        for gate_width, silu in ((width, True), (width, False), (1, False)):
            yield self._ops.gate(
                self._inputs.on_device(7, width), self._inputs.on_device(7, gate_width), silu
            )

    def add(self) -> Iterator[Tensor]:
        x, y = (self._inputs.on_device(7, self._model.hidden_size) for _ in range(2))
        yield self._ops.add(x, y)

    def rotary(self) -> Iterator[Tensor]:
        model = self._model
        table = self._inputs.on_device(CONTEXT, model.rotary_size or model.head_size)
        for step in self._inputs.steps():
            query, key, _ = self._inputs.heads(len(step.slots), model.latent.rope_size if model.latent else 0)
            yield from self._ops.rotary(query, key, step.positions, table)

    def write_kv(self) -> Iterator[Tensor]:
        for cache_format in self._sizes.caches:
            yield from self._write_kv(self._inputs.cache(cache_format))

    def _write_kv(self, cache: KvCache) -> Iterator[Tensor]:
        for step in self._inputs.steps():
            _, key, value = self._inputs.heads(len(step.slots))
            self._ops.write_kv(key, value, cache, step.slots)
        for stored in self._ops.read_kv(cache, step.block_table):
            for row, length in zip(stored.cpu(), step.host_context_lens, strict=True):
                yield row[:length]

    def paged_attention(self) -> Iterator[Tensor]:
        for cache_format in self._sizes.caches:
            yield from self._paged_attention(self._inputs.cache(cache_format))

    def _paged_attention(self, cache: KvCache) -> Iterator[Tensor]:
        scale = 2 * self._model.head_size**-0.5
        sinks = self._inputs.on_device(self._model.heads) if self._model.sinks else None
        for step in self._inputs.steps():
            query, key, value = self._inputs.heads(len(step.slots))
            self._ops.write_kv(key, value, cache, step.slots)
            yield self._ops.paged_attention(query, key, value, cache, step, scale, sinks)
            if self._sizes.has_sliding_window:
                sliding = replace(step, window=_WINDOW)
                yield self._ops.paged_attention(query, key, value, cache, sliding, scale, sinks)

    def latent_attention(self) -> Iterator[Tensor]:
        up = self._latent_projections()
        cache = self._inputs.cache(self._sizes.caches[0])
        for step in self._inputs.steps():
            query, rope = self._store_latents(cache, step)
            yield self._ops.latent_attention(query, rope, up, cache, step, self._model.head_size**-0.5)

    def choose_positions(self) -> Iterator[Tensor]:
        assert self._model.indexer
        cache = self._inputs.cache_with_index_keys()
        for step in self._inputs.steps():
            query, weights, keys = self._inputs.indexer_heads(step)
            self._ops.write_index_keys(keys, cache, step.slots)
            chosen = self._ops.choose_positions(query, weights, cache, step, _CHOSEN_POSITIONS)
            yield (chosen.cpu()[..., None] == torch.arange(CONTEXT)).sum(1)

    def sparse_attention(self) -> Iterator[Tensor]:
        up = self._latent_projections()
        cache = self._inputs.cache(self._sizes.caches[0])
        for step in self._inputs.steps():
            query, rope = self._store_latents(cache, step)
            # A query's own position, and earlier ones that are as far apart as its context allows.
            own = step.positions.cpu()[:, None]
            spacing = (own // _CHOSEN_POSITIONS).clamp(min=1)
            positions = own - spacing * torch.arange(_CHOSEN_POSITIONS, dtype=torch.int32)
            chosen = self._ops.place_integers(positions.clamp(min=NO_POSITION))
            scale = self._model.head_size**-0.5
            yield self._ops.sparse_attention(query, rope, up, chosen, cache, step, scale)

    def _latent_projections(self) -> LatentProjections:
        model = self._model
        assert model.latent
        return LatentProjections(
            self._heads(model.head_size, model.latent.query_size),
            self._heads(model.latent.value_size, model.head_size),
        )

    def _store_latents(self, cache: KvCache, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the two parts of the step's queries."""
        model = self._model
        assert model.latent
        rope_size, query_size, _ = model.latent
        tokens = len(step.slots)
        latent, key_rope = (self._inputs.on_device(tokens, 1, size) for size in (model.head_size, rope_size))
        self._ops.write_kv(latent, key_rope, cache, step.slots)
        query, rope = (self._inputs.on_device(tokens, model.heads, size) for size in (query_size, rope_size))
        return query, rope

    def causal_conv1d(self) -> Iterator[Tensor]:
        assert self._model.recurrent
        taps, key_heads, key_size, heads, value_size = self._model.recurrent
        channels = 2 * key_heads * key_size + heads * value_size
        window = self._inputs.state().window
        weight = self._inputs.on_device(taps, channels)
        for step in self._inputs.steps():
            yield self._ops.causal_conv1d(
                self._inputs.on_device(len(step.slots), channels), weight, window, step
            )

    def gated_delta_rule(self) -> Iterator[Tensor]:
        assert self._model.recurrent
        _, key_heads, key_size, heads, value_size = self._model.recurrent
        # As in released models: some heads remember for long, and some forget within a token.
        rates = torch.logspace(-2, 1, heads)
        decay = Decay(self._ops.place_exact(rates), self._ops.place_exact(torch.zeros(heads)))
        matrices = self._inputs.state().matrices
        shapes = ((key_heads, key_size), (key_heads, key_size), (heads, value_size), (heads,), (heads,))
        for step in self._inputs.steps():
            inputs = DeltaHeads(*(self._inputs.on_device(len(step.slots), *shape) for shape in shapes))
            yield self._ops.gated_delta_rule(inputs, decay, matrices, step)

    def route(self) -> Iterator[Tensor]:
        assert self._model.routing
        for rows in _ROWS:
            weights, ids = self._route(rows)
            yield torch.zeros(rows, self._model.routing.experts).scatter(
                1, ids.cpu().long(), weights.cpu().float()
            )

    def experts(self) -> Iterator[Tensor]:
        return self._local_experts(bits=None)

    def int8_experts(self) -> Iterator[Tensor]:
        return self._local_experts(bits=8)

    def int4_experts(self) -> Iterator[Tensor]:
        return self._local_experts(bits=4)

    def mc2(self, exchange: Mc2, rank: int, most_tokens: int) -> Iterator[Tensor]:
        """Each rank brings tokens of its own, for experts on all the ranks."""
        assert self._model.routing
        everyones = range(self._model.routing.experts)
        own = Inputs(self._platform, self._sizes, self._dtype, seed=1 + rank)
        for size in self._sizes.experts:
            experts = self._pack_experts(size, range(rank * size.held, (rank + 1) * size.held))
            for rows in (min(each, most_tokens) for each in _ROWS):
                tokens = self._routed_tokens(own, rows, everyones)
                # The last quarter is padding.
                real = rows - rows // 4
                if self._is_oracle:
                    yield self._ops.experts(*tokens, experts)[:real]
                else:
                    yield exchange(*tokens, experts, self._ops.place_integers(torch.arange(rows) < real))[
                        :real
                    ]

    def add_layer_norm(self) -> Iterator[Tensor]:
        width = self._model.hidden_size
        for rows in _ROWS:
            x, residual = (self._inputs.on_device(rows, width) for _ in range(2))
            weight, bias = (self._inputs.on_device(width) for _ in range(2))
            yield self._ops.add_layer_norm(x, residual, weight, bias, _EPSILON)

    def gelu(self) -> Iterator[Tensor]:
        for rows, width in product(_ROWS, self._sizes.mlp_widths):
            yield self._ops.gelu(self._inputs.on_device(rows, width))
            if self._model.tower:
                yield self._ops.gelu(self._inputs.on_device(rows, width), with_tanh=True)

    def packed_attention(self) -> Iterator[Tensor]:
        tower = self._model.tower
        is_causal = not (tower or (self._model.pooling and self._model.pooling.is_encoder))
        scale = 2 * (tower or self._model).head_size ** -0.5
        for step in self._inputs.text_steps():
            tokens = len(step.token_ids)
            query, key, value = (
                self._inputs.on_device(3, tokens, *tower) if tower else self._inputs.heads(tokens)
            )
            yield self._ops.packed_attention(query, key, value, step, scale, is_causal)

    def mean_rows(self) -> Iterator[Tensor]:
        for step in self._inputs.text_steps():
            yield self._ops.mean_rows(
                self._inputs.on_device(len(step.token_ids), self._model.hidden_size), step
            )

    def top_k_top_p(self) -> Iterator[Tensor]:
        for seats in _SAMPLING_BATCHES:
            batch = self._inputs.sampling_step(seats).sampling
            kept = self._ops.top_k_top_p(self._inputs.logits(len(seats)).float(), batch)
            # In order, because implementations differ in which of two tied tokens they keep.
            yield kept.cpu().softmax(-1).topk(min(LEADING_TOKENS, self._model.vocab_size)).values

    def sample(self) -> Iterator[Tensor]:
        for seats in _SAMPLING_BATCHES:
            batch = self._inputs.sampling_step(seats).sampling
            yield self._one_hot(self._ops.sample(self._inputs.logits(len(seats)), batch).cpu())

    def report(self) -> Iterator[Tensor]:
        step = self._inputs.sampling_step(range(len(SAMPLING)))
        result = self._ops.report(self._inputs.logits(len(SAMPLING)), step.token_ids, step.sampling).cpu()
        yield self._one_hot(torch.cat([result[:, :1], result[:, 3 : 3 + LOGPROBS]], dim=1))
        yield result[:, 1:3]
        yield result[:, -LOGPROBS:]

    def _one_hot(self, token_ids: Tensor) -> Tensor:
        """So that a neighbouring id is as wrong as any other. Only leading tokens are ever right."""
        return token_ids[..., None] == torch.arange(LEADING_TOKENS)

    def _linears(self, bits: int | None) -> Iterator[Tensor]:
        for out_features, in_features, weight_format, has_bias in self._sizes.linears:
            if bits_of(weight_format) != bits:
                continue
            matrix = self._inputs.distinct_rows(in_features, weight_format)
            bias = self._inputs.on_host(matrix.shape[0]) if has_bias else None
            if not self._is_oracle:
                matrix = repeat_rows(matrix, out_features)
                bias = None if bias is None else bias[cycle(out_features)]
            linear = self._ops.pack_linear(matrix, bias)
            for rows in _ROWS:
                output = linear(self._inputs.on_device(rows, in_features))
                yield output[:, cycle(out_features)] if self._is_oracle else output

    def _heads(self, out_features: int, in_features: int) -> PackedWeight:
        heads = self._model.heads
        rows = as_float(
            repeat_rows(self._inputs.distinct_rows(in_features), heads * out_features), self._dtype
        )
        return self._ops.pack_heads(rows.view(heads, out_features, in_features), heads)

    def _route(self, rows: int) -> tuple[Tensor, Tensor]:
        routing = self._model.routing
        assert routing
        bias = self._ops.place_exact(self._inputs.on_host(routing.experts) / 8) if routing.sigmoid else None
        # Distinct, and exact in every dtype, so that rounding decides nothing.
        levels = torch.rand(rows, routing.experts, generator=self._inputs.generator).argsort()
        logits = (128 + levels % 128) * 2.0 ** (levels // 128 - 6 - routing.experts // 128)
        place = self._ops.place_exact if self._model.float32_router else self._ops.place
        return self._ops.route(place(logits.to(self._ops.dtype)), routing, bias)

    def _local_experts(self, bits: int | None) -> Iterator[Tensor]:
        assert self._model.routing
        total = self._model.routing.experts
        for size in self._sizes.experts:
            if bits_of(size.format) != bits:
                continue
            # The last rank's, so that an expert's id is not its place in the stack.
            held = range(total - size.held, total)
            experts = self._pack_experts(size, held)
            for rows in _ROWS:
                yield self._ops.experts(*self._routed_tokens(self._inputs, rows, held), experts)

    def _pack_experts(self, size: ExpertsSize, held: range) -> Experts:
        assert self._model.routing
        width = self._model.hidden_size
        held = range(_DISTINCT_EXPERTS) if self._is_oracle else held
        stacks = []
        biases: list[Tensor | None] = []
        for out_features, in_features in ((2 * size.inner_size, width), (width, size.inner_size)):
            distinct = [
                self._inputs.distinct_rows(in_features, size.format) for _ in range(_DISTINCT_EXPERTS)
            ]
            if self._is_oracle:
                distinct = [as_float(rows, torch.float32) for rows in distinct]
            matrices = [repeat_rows(rows, out_features) for rows in distinct]
            stacks.append(
                self._ops.pack_experts((matrices[each % len(matrices)] for each in held), len(held))
            )
            bias = None
            if self._model.expert_biases:
                distinct_biases = self._inputs.on_host(_DISTINCT_EXPERTS, out_features)
                own_biases = distinct_biases[torch.tensor(held) % _DISTINCT_EXPERTS]
                bias = self._ops.place_expert_biases(own_biases, stacks[-1])
            biases.append(bias)
        clamp = self._model.expert_clamp
        # These inputs would seldom reach the model's own limit.
        clamp = None if clamp is None else clamp._replace(limit=1.5)
        return Experts(stacks[0], stacks[1], held, self._model.routing.experts, biases[0], biases[1], clamp)

    def _routed_tokens(self, inputs: Inputs, rows: int, reached: range) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with their weights and experts. Only the experts in `reached` add to the result."""
        assert self._model.routing
        merits = torch.rand(rows, self._model.routing.experts, generator=inputs.generator)
        # Otherwise a single token's result might be all zeros.
        merits[0, reached[-1]] = 1
        ids = merits.topk(self._model.routing.top_k).indices.int()
        if self._is_oracle:
            elsewhere = (ids < reached.start) | (ids >= reached.stop)
            ids = (ids % _DISTINCT_EXPERTS).masked_fill(elsewhere, _DISTINCT_EXPERTS)
        # With the dtype that this platform's router gives them.
        weights = self._ops.place_exact(inputs.on_host(*ids.shape).abs()).to(self._route(1)[0].dtype)
        return inputs.on_device(rows, self._model.hidden_size), weights, self._ops.place_integers(ids)
