"""Every operator in plain, static-shape PyTorch: the oracle for each platform, and its fallback.

Int8 weights are dequantised at each use, and activations keep their dtype. A platform may quantise those too.
"""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.matrices import as_float, own_copy
from npu_runtime.platforms.operands import (
    CacheShape,
    Decay,
    DeltaHeads,
    Experts,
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
from npu_runtime.platforms.pytorch import mixture, recurrence, token_choice
from npu_runtime.platforms.pytorch.attention import DenseAttention, attend_to_cache, project_heads
from npu_runtime.platforms.pytorch.linear import DequantisingLinear, FloatLinear
from npu_runtime.platforms.pytorch.runs import Run, equal_length_runs, join
from npu_runtime.step import NO_TOKEN, REJECTED, REJECTED_NO_TOKEN, SamplingBatch, Step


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
        scales = self.place_exact(weight.scales[:, None])
        values = self.place_integers(weight.values)
        return DequantisingLinear(PackedWeight(values, outputs, inputs, scales), bias)

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        tokens, width = weight.shape
        return PackedWeight(self.place(as_float(weight, torch.float32)), tokens, width)

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return FloatLinear(embedding, None)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        given = [own_copy(matrix) for matrix in matrices]
        quantised = [matrix for matrix in given if isinstance(matrix, Int8Matrix)]
        if not quantised:
            return self.pack_stack((as_float(matrix, self.dtype) for matrix in given), count)
        values = self.place_integers(torch.stack([matrix.values.T for matrix in quantised]))
        scales = self.place_exact(torch.stack([matrix.scales for matrix in quantised])[:, None])
        return PackedWeight(values, values.shape[2], values.shape[1], scales)

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self.pack_stack(matrices, count)

    def pack_stack(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        """Stacks matrices of [out_features, in_features] as [count, in_features, out_features]."""
        stack = torch.stack([matrix.T for matrix in matrices])
        return PackedWeight(self.place(stack), stack.shape[2], stack.shape[1])

    def allocate_kv(self, shape: CacheShape) -> KvCache:
        outer = (shape.blocks, shape.block_size, shape.kv_heads)
        keys = self.zeros((*outer, shape.head_size), self.dtype)
        values = self.zeros((*outer, shape.rope_size or shape.head_size), self.dtype)
        return KvCache(keys, values, shape)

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
        cache.keys[blocks].zero_()
        cache.values[blocks].zero_()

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
        cache.keys.flatten(0, 1)[slots] = key.to(self.dtype)
        cache.values.flatten(0, 1)[slots] = value.to(self.dtype)

    def read_kv(self, cache: KvCache, block_table: Tensor) -> tuple[Tensor, Tensor]:
        return cache.keys[block_table].flatten(1, 2), cache.values[block_table].flatten(1, 2)

    def paged_attention(
        self, query: Tensor, key: Tensor, value: Tensor, cache: KvCache, step: Step, scale: float
    ) -> Tensor:
        return attend_to_cache(self.dense_attention, self.read_kv, query, cache, step, scale)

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

    def causal_conv1d(self, x: Tensor, weight: Tensor, window: Tensor, step: Step) -> Tensor:
        recurrence.check_conv_layout(x, weight, window, len(step.positions))
        outputs = []
        for run in equal_length_runs(step):
            slots = run.of_sequences(step.state_slots)
            output, seen = recurrence.convolve(run.rectangle(x), weight, window.index_select(0, slots))
            kept = window.shape[1]
            if step.depth:
                # Any draft may be the last that is accepted, so the window after each token is kept.
                windows = [seen[:, end : end + kept] for end in range(1, run.query_len + 1)]
                self.write_rows(window, step.row_slots, torch.stack(windows, dim=1).flatten(0, 1))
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
        output, latest = recurrence.delta_rule(own, state, step.depth > 0, self._masks)
        self.write_rows(matrices, step.row_slots if step.depth else slots, latest)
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
        return mixture.run_experts(x, weights, ids, experts, self.swiglu)

    # Bookkeeping.

    def tally(self, counts: Tensor, ids: Tensor) -> None:
        counts.index_add_(0, ids, torch.ones_like(ids, dtype=torch.float32))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def likeliest(self, logits: Tensor, token_ids: Tensor | None) -> Tensor:
        best = logits.argmax(-1)
        return best.int() if token_ids is None else token_ids.index_select(0, best)

    def accept(self, token_ids: Tensor, sampled: Tensor, depth: int) -> Tensor:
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
            tokens = torch.where(batch.temperature == 0, tokens, token_choice.draw(kept, batch.uniform))
        tokens = tokens.int()
        if options.penalised:
            places = batch.seats * batch.history.shape[1] + batch.lengths
            self.write_rows(batch.history.view(-1, 1), places, tokens[:, None])
        # This finds NaN and infinity, since only a finite number minus itself is zero.
        return tokens.masked_fill(peaks - peaks != 0, NO_TOKEN)

    def report(self, logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
        if not batch.options.scored:
            return tokens[:, None].float()
        return token_choice.report(logits.float(), tokens, batch)
