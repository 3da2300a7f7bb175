"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from npu_runtime.cache_spec import KvSpec
from npu_runtime.layers.cache_scales import load_calibration
from npu_runtime.layers.key_spreading import KeySpreading
from npu_runtime.layers.mixer import Mixer, ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Outputs, Weights, features_of
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import CacheCalibration, KvCache
from npu_runtime.step import Step, TextStep


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    # If set, each head's rows of `q_proj` are followed by equally many rows for its output gate.
    gated: bool = False
    # Above zero, the layer slides: a query sees only this many keys, its own included.
    window: int = 0
    # Whether `qk_norm` is one norm over all query heads and one over all keys, and not one for each head.
    norms_span_heads: bool = False
    # Whether each head has a learned score that takes a share of its softmax.
    sinks: bool = False

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    def heads_of(self, group: Group) -> tuple[range, range]:
        """A rank's query and KV heads. With fewer KV heads than ranks, several ranks hold the same one."""
        heads = group.share(self.heads)
        per_kv_head = self.heads // self.kv_heads
        return heads, range(heads[0] // per_kv_head, heads[-1] // per_kv_head + 1)


class Attention(Mixer[KvCache]):
    def __init__(
        self, weights: Weights, spec: AttentionSpec, constants: ModelConstants, input_size: int
    ) -> None:
        self._ops = weights.ops
        self._spec = spec
        self._cos_sin = constants.cos_sin
        size = spec.head_size
        heads, kv_heads = spec.heads_of(weights.groups.tensor)
        queries, *gates = _query_outputs(spec, heads)
        kv = [
            Outputs(name, spec.kv_heads * size, features_of(kv_heads, size)) for name in ("k_proj", "v_proj")
        ]
        outputs = [queries, *kv, *gates]
        self._head_counts = [len(each.taken) // size for each in outputs]
        self._qkv = weights.for_attention_inputs().projection(outputs, input_size, spec.qkv_bias)
        self.output = weights.partial_projection(
            "o_proj", (constants.hidden_size, spec.heads * size), features_of(heads, size), spec.output_bias
        )
        self._qk_norms: _HeadNorms | _NormsOverAllHeads | None = None
        if spec.qk_norm:
            norms = _NormsOverAllHeads if spec.norms_span_heads else _HeadNorms
            self._qk_norms = norms(weights, spec, constants)
        self._sinks: Tensor | None = None
        if spec.sinks:
            self._sinks = weights.ops.place(weights.tensor("sinks", spec.heads, part=(heads,)))
        self.cache_spec = KvSpec(len(kv_heads), spec.head_size, window=spec.window, int8=weights.int8_cache)
        self._calibration: CacheCalibration | None = None
        self._spreading: KeySpreading | None = None
        if weights.prepares_int8_cache:
            self._calibration = load_calibration(weights, *kv)
            if self._calibration is None:
                self._spreading = KeySpreading(weights.ops, size)
        self._scale = spec.scale if self._spreading is None else spec.scale / self._spreading.gain

    def mix(self, x: Tensor, cache: KvCache, step: Step) -> Tensor:
        positions = step.positions if step.rotary_positions is None else step.rotary_positions
        query, key, value, *gates = self._project(x, positions, step.adapter_slots, step.cos_sin)
        attend = partial(self._store_and_attend, cache)
        attended = step.run_on_sequences(attend, (query, key, value), query.shape[1:]).flatten(1)
        if gates:
            attended = self._ops.gate(attended, gates[0].flatten(1), silu=False)
        return attended

    def remember(self, x: Tensor, cache: KvCache, step: Step) -> None:
        # Only a draft head calls this, and its passes turn by the plain positions too.
        _, key, value, *_ = self._project(x, step.positions, step.adapter_slots)
        self._ops.write_kv(key, value, self._calibrated(cache), step.slots)

    def mix_texts(self, x: Tensor, step: TextStep) -> Tensor:
        """As `mix`, for whole texts that are not cached, in a layer without a gate, a window or sinks."""
        return step.run_on_texts(self._attend_within_texts, self._project(x, step.positions)).flatten(1)

    def _attend_within_texts(self, step: TextStep, inputs: Sequence[Tensor]) -> Tensor:
        query, key, value = inputs
        return self._ops.packed_attention(query, key, value, step, self._scale, is_causal=True)

    def _store_and_attend(self, cache: KvCache, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        query, key, value = inputs
        cache = self._calibrated(cache)
        step = step.on_table(cache.table).within(self._spec.window)
        self._ops.write_kv(key, value, cache, step.slots)
        return self._ops.paged_attention(query, key, value, cache, step, self._scale, self._sinks)

    def _calibrated(self, cache: KvCache) -> KvCache:
        """Static scales belong to the layer, since layers with different block tables share a cache."""
        return cache if self._calibration is None else replace(cache, calibration=self._calibration)

    def _project(
        self, x: Tensor, positions: Tensor, adapter_slots: Tensor | None = None, cos_sin: Tensor | None = None
    ) -> list[Tensor]:
        ops = self._ops
        heads = self._qkv(x, adapter_slots).view(x.shape[0], -1, self._spec.head_size)
        query, key, value, *gates = ops.split(heads, self._head_counts)
        if self._qk_norms is not None:
            query, key = self._qk_norms(query, key)
        query, key = ops.rotary(query, key, positions, self._cos_sin if cos_sin is None else cos_sin)
        if self._spreading is not None:
            query = self._spreading(query)
            key = self._spreading(key)
        return [query, key, value, *gates]


class _HeadNorms:
    def __init__(self, weights: Weights, spec: AttentionSpec, constants: ModelConstants) -> None:
        self._query_norm, self._key_norm = (
            RmsNorm(weights.under(name), spec.head_size, constants.epsilon, constants.norm_offset)
            for name in ("q_norm", "k_norm")
        )

    def __call__(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return self._query_norm(query), self._key_norm(key)


class _NormsOverAllHeads:
    """Each KV head lies on equally many ranks, so the mean over the ranks is the mean over the heads."""

    def __init__(self, weights: Weights, spec: AttentionSpec, constants: ModelConstants) -> None:
        self._ops = weights.ops
        self._group = weights.groups.tensor
        self._epsilon = constants.epsilon
        size = spec.head_size

        def load(name: str, total: int, held: range) -> Tensor:
            stored = weights.tensor(f"{name}.weight", total * size, part=(features_of(held, size),))
            return self._ops.place(stored.float() + constants.norm_offset)

        heads, kv_heads = spec.heads_of(self._group)
        self._weights = [load("q_norm", spec.heads, heads), load("k_norm", spec.kv_heads, kv_heads)]

    def __call__(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        parts = [query.flatten(1), key.flatten(1)]
        queries, keys = self._ops.rms_norm_across(parts, self._weights, self._epsilon, self._group)
        return queries.view(query.shape), keys.view(key.shape)


def _query_outputs(spec: AttentionSpec, heads: range) -> list[Outputs]:
    """Returns the rows of `q_proj` for these heads' queries, and then for their gates if they have any."""
    size = spec.head_size
    parts = 2 if spec.gated else 1
    return [
        Outputs(
            "q_proj",
            parts * spec.heads * size,
            [(head * parts + part) * size + feature for head in heads for feature in range(size)],
        )
        for part in range(parts)
    ]
