"""Every operator in plain, static-shape PyTorch: the oracle for each platform, and its fallback.

Quantised weights are widened at each use, and activations keep their dtype. A platform may quantise them too.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain
from typing import ClassVar, cast

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraShape, LoraSlots
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
    Int4Matrix,
    Int8Matrix,
    KvCache,
    LatentProjections,
    Matrix,
    PackedWeight,
    RecurrentState,
    Routing,
    StateShape,
)
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.pytorch import kv_cache, mixture, recurrence, sparse_attention, token_choice
from npu_runtime.platforms.pytorch.attention import DenseAttention, attend_to_cache, project_heads
from npu_runtime.platforms.pytorch.int4 import Int4Stack, WideningLinear
from npu_runtime.platforms.pytorch.linear import DequantisingLinear, Float32Linear, FloatLinear
from npu_runtime.platforms.pytorch.lora import StackedSlots
from npu_runtime.platforms.pytorch.packed_attention import attend_within_texts
from npu_runtime.platforms.pytorch.runs import Run, equal_length_runs, join
from npu_runtime.step import NO_TOKEN, REJECTED, REJECTED_NO_TOKEN, SamplingBatch, Step, TextStep


class TorchOperators(Operators):
    dense_attention: ClassVar[DenseAttention] = DenseAttention()

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._chunk_masks: recurrence.ChunkMasks | None = None

    # Loading.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def place(self, constant: Tensor) -> Tensor:
        return constant.to(self.device, self.dtype, copy=True)

    def place_exact(self, constant: Tensor) -> Tensor:
        return constant.to(self.device, torch.float32, copy=True)

    def place_integers(self, constant: Tensor) -> Tensor:
        return constant.contiguous().to(self.device, copy=True)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.shape
        bias = None if bias is None else self.place(bias)
        if isinstance(weight, Tensor):
            return FloatLinear(PackedWeight(self.place(weight), outputs, inputs), bias)
        if isinstance(weight, Int4Matrix):
            return WideningLinear(Int4Stack.pack(self, [weight]), bias)
        scales = self.place_exact(weight.scales[:, None])
        values = self.place_integers(weight.values)
        return DequantisingLinear(PackedWeight(values, outputs, inputs, scales), bias)

    def pack_float32_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.shape
        bias = None if bias is None else self.place_exact(bias)
        return Float32Linear(PackedWeight(self.place_exact(weight), outputs, inputs), bias)

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        tokens, width = weight.shape
        return PackedWeight(self.place(as_float(weight, torch.float32)), tokens, width)

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return FloatLinear(embedding, None)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        later = iter(matrices)
        first = next(later)
        matrices = chain([first], later)
        if isinstance(first, Int4Matrix):
            return Int4Stack.pack(self, cast(Iterable[Int4Matrix], matrices))
        if isinstance(first, Tensor):
            return self.pack_stack((as_float(matrix, self.dtype) for matrix in matrices), count)
        scales = first.scales.new_empty((count, 1, len(first.scales)))

        def transposed_values() -> Iterator[Tensor]:
            for index, matrix in enumerate(cast(Iterable[Int8Matrix], matrices)):
                scales[index] = matrix.scales
                yield matrix.values.T

        values = self.place_stack(transposed_values(), count)
        return PackedWeight(values, values.shape[2], values.shape[1], self.place_exact(scales))

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self.pack_stack(matrices, count)

    def pack_stack(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        """Stacks matrices of [out_features, in_features] as [count, in_features, out_features]."""
        stack = self.place_stack((matrix.T for matrix in matrices), count)
        return PackedWeight(stack, stack.shape[2], stack.shape[1])

    def place_stack(self, matrices: Iterable[Tensor], count: int) -> Tensor:
        """Copies each matrix to the device as it comes, so that the host never holds the whole stack."""
        later = iter(matrices)
        first = next(later)
        shape = (count, *first.shape)
        is_float = first.is_floating_point()
        if first.is_meta:
            outline = first.new_empty(shape)
            return self.place(outline) if is_float else self.place_integers(outline)
        stack = self.allocate_rows(*shape) if is_float else self.zeros(shape, first.dtype)
        for index, matrix in enumerate(chain([first], later)):
            stack[index].copy_(matrix.to(stack.dtype).contiguous())
        return stack

    def allocate_lora(self, shape: LoraShape) -> LoraSlots:
        return StackedSlots.allocate(self, shape)

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        outer = (shape.blocks, shape.block_size, shape.kv_heads)
        dtype = torch.int8 if shape.int8 else self.dtype
        keys = self.zeros((*outer, shape.head_size), dtype)
        values = self.zeros((*outer, shape.rope_size or shape.head_size), dtype)
        if not shape.int8:
            return KvCache(keys, values, shape)
        key_scales = self.zeros((shape.blocks, shape.kv_heads, shape.block_size), torch.float32)
        value_scales = self.zeros(key_scales.shape, torch.float32)
        return KvCache(keys, values, shape, key_scales=key_scales, value_scales=value_scales)

    def allocate_index_keys(self, shape: CacheShape) -> Tensor:
        return self.zeros((shape.blocks, shape.block_size, 1, shape.head_size), self.dtype)

    def allocate_state(self, shape: StateShape) -> RecurrentState:
        window = self.allocate_rows(shape.slots, shape.taps - 1, shape.channels)
        return RecurrentState(window, self.allocate_matrices(shape))

    def allocate_rows(self, *shape: int) -> Tensor:
        return self.zeros(shape, self.dtype)

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        """Allocates the delta rule's part of the state, whose layout and dtype a platform may change."""
        return self.zeros((shape.slots, shape.value_heads, shape.value_size, shape.key_size), torch.float32)

    def clear_state(self, state: RecurrentState, rows: slice) -> None:
        state.window[rows].zero_()
        state.matrices[rows].zero_()

    def copy_state(self, state: RecurrentState, source: slice, target: slice) -> None:
        state.window[target].copy_(state.window[source])
        state.matrices[target].copy_(state.matrices[source])

    def discard_blocks(self, cache: KvCache, blocks: slice) -> None:
        for tensor in (cache.keys, cache.values, *cache.scales):
            tensor[blocks].zero_()

    def clear_kv(self, cache: KvCache, slots: Tensor) -> None:
        shape = cache.shape
        key = self.allocate_rows(len(slots), shape.kv_heads, shape.head_size)
        value = self.allocate_rows(len(slots), shape.kv_heads, shape.rope_size or shape.head_size)
        self.write_kv(key, value, cache, slots)

    # The model.

    def zero_unless(self, kept: Tensor, x: Tensor) -> Tensor:
        return torch.where(kept, x, self.once_a_step(("zero", x.dtype), None, lambda: x.new_zeros(1)))

    def embed(self, token_ids: Tensor, embedding: PackedWeight, scale: float = 1) -> Tensor:
        rows = embedding.data.index_select(0, token_ids)
        return rows if scale == 1 else rows * scale

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor) -> Tensor:
        stacked = cast(StackedSlots, lora)
        return torch.addmm(out, stacked.reduce(self, x, slots), stacked.up)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return x.split_with_sizes(list(sizes), dim=1)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype) * weight

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.rms_norm(total, weight, epsilon), total

    def rms_norm_across(
        self, parts: Sequence[Tensor], weights: Sequence[Tensor], epsilon: float, group: Group
    ) -> list[Tensor]:
        wide_parts = [part.float() for part in parts]
        own_means = torch.cat([wide.square().mean(-1, keepdim=True) for wide in wide_parts], dim=1)
        factors = torch.rsqrt(group.sum(own_means) / group.size + epsilon).split(1, dim=1)
        return [
            (wide * factor).to(parts[0].dtype) * weight
            for wide, factor, weight in zip(wide_parts, factors, weights, strict=True)
        ]

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def gate(self, x: Tensor, gate: Tensor, silu: bool) -> Tensor:
        return x * (F.silu(gate) if silu else gate.sigmoid())

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rotary(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
        half = cos.shape[-1]

        def rotate(heads: Tensor) -> Tensor:
            first = heads[..., :half]
            second = heads[..., half : 2 * half]
            rest = heads[..., 2 * half :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

        return rotate(query), rotate(key)

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
        keys, values = kv_cache.parts_of(cache)
        keys.write(key, slots)
        values.write(value, slots)

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        block_ids = block_table.flatten()
        keys, values = (part.read(block_ids, self.dtype) for part in kv_cache.parts_of(cache))
        outer = (len(block_table), -1, cache.shape.kv_heads)
        return keys.view(*outer, keys.shape[3]), values.view(*outer, values.shape[3])

    def paged_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attend_to_cache(self.dense_attention, self.read_kv, query, cache, step, scale, sinks)

    def latent_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        absorbed = torch.cat([project_heads(query, up.query), query_rope], dim=-1)
        latents = attend_to_cache(self.dense_attention, self.read_kv, absorbed, cache, step, scale)
        return project_heads(latents, up.value)

    def write_index_keys(self, keys: Tensor, cache: KvCache, slots: Tensor) -> None:
        assert cache.index_keys is not None
        cache.index_keys.flatten(0, 1)[slots] = keys.to(cache.index_keys.dtype)

    def choose_positions(
        self, query: Tensor, weights: Tensor, cache: KvCache, step: Step, count: int
    ) -> Tensor:
        return sparse_attention.choose_positions(query, weights, cache, step, count)

    def sparse_attention(
        self,
        query: Tensor,
        query_rope: Tensor,
        up: LatentProjections,
        chosen: Tensor,
        cache: KvCache,
        step: Step,
        scale: float,
    ) -> Tensor:
        absorbed = torch.cat([project_heads(query, up.query), query_rope], dim=-1)
        latents = sparse_attention.attend_to_chosen(
            self.dense_attention, absorbed, chosen, cache, step, scale
        )
        return project_heads(latents, up.value)

    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        recurrence.check_conv_layout(x, weight, window, len(step.positions))
        outputs = []
        for run in equal_length_runs(step):
            slots = run.of_sequences(step.state_slots)
            output, seen = recurrence.convolve(run.rectangle(x), weight, window.index_select(0, slots))
            kept = window.shape[1]
            if run.has_drafts:
                # Any draft may be the last that is accepted, so the window after each token is kept.
                windows = [seen[:, end : end + kept] for end in range(1, run.query_len + 1)]
                self.write_rows(
                    window, run.of_tokens(step.row_slots), torch.stack(windows, dim=1).flatten(0, 1)
                )
            else:
                self.write_rows(window, slots, seen[:, run.query_len :])
            outputs.append(output.flatten(0, 1))
        return join(outputs)

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        inputs = self.delta_inputs(heads, decay, query_length=heads.key.shape[2] ** -0.5)
        return join([self.delta_rule_of(run, inputs, matrices, step) for run in equal_length_runs(step)])

    def delta_rule_of(self, run: Run, inputs: recurrence.DeltaInputs, matrices: Tensor, step: Step) -> Tensor:
        """Applies the delta rule to a run of sequences that have equally many tokens."""
        slots = run.of_sequences(step.state_slots)
        own = recurrence.DeltaInputs(*map(run.rectangle, inputs))
        state = matrices.index_select(0, slots).float()
        output, latest = recurrence.delta_rule(own, state, run.has_drafts, self._masks)
        self.write_rows(matrices, run.of_tokens(step.row_slots) if run.has_drafts else slots, latest)
        return output.flatten(0, 1).contiguous().to(inputs.value.dtype)

    def delta_inputs(self, heads: DeltaHeads, decay: Decay, query_length: float) -> recurrence.DeltaInputs:
        return recurrence.DeltaInputs(
            query=self.scale_to_length(heads.query, query_length),
            key=self.scale_to_length(heads.key, 1),
            value=heads.value,
            log_decay=decay.negative_rate * self.softplus(decay.bias + heads.a),
            beta=heads.b.sigmoid(),
        )

    def scale_to_length(self, heads: Tensor, length: float) -> Tensor:
        """Scales each head of [T, H, D] to this length. The result has their dtype, or float32."""
        return recurrence.scale_to_length(heads, length)

    def softplus(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def _masks(self) -> recurrence.ChunkMasks:
        self._chunk_masks = self._chunk_masks or recurrence.ChunkMasks.on(self.device)
        return self._chunk_masks

    def write_rows(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        table[rows] = values.to(table.dtype)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return mixture.route(logits, routing, bias)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts) -> Tensor:
        return mixture.run_experts(x, weights, ids, experts, self.activation_of(experts))

    def activation_of(self, experts: Experts) -> mixture.Activation:
        return self.swiglu if experts.clamp is None else partial(mixture.clamped_swiglu, experts.clamp)

    # Pooling models and vision towers.

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        return F.layer_norm(x + residual, weight.shape, weight, bias, epsilon)

    def gelu(self, x: Tensor, with_tanh: bool = False) -> Tensor:
        return F.gelu(x, approximate="tanh" if with_tanh else "none")

    def packed_attention(
        self, query: Tensor, key: Tensor, value: Tensor, step: TextStep, scale: float, is_causal: bool
    ) -> Tensor:
        return attend_within_texts(self.dense_attention, query, key, value, step, scale, is_causal)

    def mean_rows(self, x: Tensor, step: TextStep) -> Tensor:
        sums = x.new_zeros((len(step.query_lens), x.shape[1]), dtype=torch.float32)
        sums.index_add_(0, step.owners, x.float())
        return (sums / step.query_lens[:, None].float()).to(x.dtype)

    def normalise_pixels(self, pixels: Tensor, scales: Tensor, shifts: Tensor, dtype: torch.dtype) -> Tensor:
        return (pixels.to(self.device).float() * scales + shifts).to(dtype)

    def blend_rows(self, table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
        parts = table.index_select(0, rows.flatten()).view(*rows.shape, -1).float() * shares[..., None]
        # The order of a reduction could depend on the number of rows.
        return reduce(torch.add, parts.unbind(1)).to(table.dtype)

    # Bookkeeping.

    def copy_rows(self, target: Tensor, x: Tensor) -> None:
        target.copy_(x)

    def tally(self, counts: Tensor, ids: Tensor) -> None:
        counts.index_add_(0, ids, torch.ones_like(ids, dtype=torch.float32))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        best = logits.argmax(-1)
        return best.int() if token_ids is None else token_ids.index_select(0, best)

    def guess(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        probabilities, best = logits.float().softmax(-1).max(-1)
        best = best.int() if token_ids is None else token_ids.index_select(0, best)
        return torch.stack([best.float(), probabilities], dim=1)

    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
        if len(sampled) > len(token_ids):
            verified, others = sampled.tensor_split([len(token_ids)])
            return torch.cat([self.accept(token_ids, verified, depth), others])
        drafts = token_ids.view(-1, 1 + depth)[:, 1:]
        tokens = sampled.view(-1, 1 + depth)
        rejected = (drafts != tokens[:, :-1]).cumsum(1, dtype=torch.int32) > 0
        failed = rejected & (tokens[:, 1:] == NO_TOKEN)
        later = tokens[:, 1:].masked_fill(rejected, REJECTED).masked_fill(failed, REJECTED_NO_TOKEN)
        return torch.cat([tokens[:, :1], later], dim=1).flatten()

    def fill_in(self, token_ids: Tensor, sampled: Tensor) -> Tensor:
        from_rows = sampled.clamp(min=0).index_select(0, (-token_ids - 1).clamp(min=0))
        return torch.where(token_ids < 0, from_rows, token_ids)

    # Sampling.

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return token_choice.top_k_top_p(logits, batch)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        options = batch.options
        scores = logits.float() if options.biased or options.penalised or options.random else logits
        if options.biased:
            scores = token_choice.add_biases(scores, batch)
        if options.penalised:
            scores = token_choice.penalise(scores, batch)
        if options.banned:
            scores = token_choice.ban(scores, batch)
        peaks, tokens = scores.max(-1)
        if options.random:
            kept = token_choice.temper(scores - peaks[:, None], batch)
            if options.top_k or options.top_p:
                kept = self.top_k_top_p(kept, batch)
            tokens = torch.where(batch.temperature == 0, tokens, self.draw(kept, batch.uniform))
        tokens = tokens.int()
        if options.penalised:
            places = batch.seats * batch.history.shape[1] + batch.lengths
            self.write_rows(batch.history.view(-1, 1), places, tokens[:, None])
        # This finds NaN and infinity, since only a finite number minus itself is zero.
        return tokens.masked_fill(peaks - peaks != 0, NO_TOKEN)

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        """Picks a token from float32 [B, V] logits whose largest is zero, by each row's random number."""
        return token_choice.draw(logits, uniform)

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        if not batch.options.scored:
            return tokens[:, None].float()
        return token_choice.report(logits.float(), tokens, batch)
