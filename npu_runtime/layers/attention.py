"""Grouped-query attention over the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from npu_runtime.cache_spec import KvSpec
from npu_runtime.layers.mixer import Mixer, ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Outputs, Weights, features_of
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import Step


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
        self._qkv = weights.linear(outputs, input_size, spec.qkv_bias)
        self._output = weights.partial_linear(
            "o_proj", (constants.hidden_size, spec.heads * size), features_of(heads, size), spec.output_bias
        )
        self._qk_norms = [
            RmsNorm(weights.under(name), size, constants.epsilon, constants.norm_offset)
            for name in (("q_norm", "k_norm") if spec.qk_norm else ())
        ]
        self.cache_spec = KvSpec(len(kv_heads), spec.head_size, window=spec.window)

    def __call__(self, x: Tensor, cache: KvCache, step: Step) -> Tensor:
        query, key, value, *gates = self._project(x, step)
        attend = partial(self._store_and_attend, cache)
        attended = step.run_on_sequences(attend, (query, key, value), query.shape[1:]).flatten(1)
        if gates:
            attended = self._ops.gate(attended, gates[0].flatten(1), silu=False)
        return self._output(attended)

    def remember(self, x: Tensor, cache: KvCache, step: Step) -> None:
        _, key, value, *_ = self._project(x, step)
        self._ops.write_kv(key, value, cache, step.slots)

    def _store_and_attend(self, cache: KvCache, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        query, key, value = inputs
        step = step.on_table(cache.table)
        self._ops.write_kv(key, value, cache, step.slots)
        return self._ops.paged_attention(query, key, value, cache, step, self._spec.scale)

    def _project(self, x: Tensor, step: Step) -> list[Tensor]:
        ops = self._ops
        heads = self._qkv(x).view(x.shape[0], -1, self._spec.head_size)
        query, key, value, *gates = ops.split(heads, self._head_counts)
        if self._qk_norms:
            query_norm, key_norm = self._qk_norms
            query = query_norm(query)
            key = key_norm(key)
        query, key = ops.rotary(query, key, step.positions, self._cos_sin)
        return [query, key, value, *gates]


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
