"""Multi-head latent attention (MLA). The cache holds one short latent for each token, shared by all heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from npu_runtime.cache_spec import KvSpec
from npu_runtime.layers.indexer import IndexerSpec
from npu_runtime.layers.mixer import Mixer, ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Outputs, Weights, features_of
from npu_runtime.platforms.operands import KvCache, LatentProjections
from npu_runtime.step import EagerWork, Step


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    query_rank: int | None  # None if the queries are not compressed
    latent_size: int
    query_size: int  # without the rotated part
    rope_size: int
    value_size: int
    scale: float
    bias: bool
    interleaved_rope: bool
    epsilon: float  # of the norms of the compressed query and of the latent
    indexer: IndexerSpec | None = None  # set for sparse attention

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    def rope_rows(self, first: int) -> list[int]:
        """Returns a head's rotated rows, with each pair half a head apart, as `rotary` takes them."""
        rows = range(first, first + self.rope_size)
        return [*rows[::2], *rows[1::2]] if self.interleaved_rope else [*rows]


class LatentAttention(Mixer[KvCache]):
    cache_spec: KvSpec

    def __init__(self, weights: Weights, spec: LatentAttentionSpec, constants: ModelConstants) -> None:
        self._ops = weights.ops
        self._spec = spec
        self._cos_sin = constants.cos_sin
        heads = weights.groups.tensor.share(spec.heads)
        hidden_size = constants.hidden_size
        self._query_widths = [len(heads) * spec.query_size, len(heads) * spec.rope_size]
        kv_rows = [*range(spec.latent_size), *spec.rope_rows(spec.latent_size)]
        compressed = Outputs("kv_a_proj_with_mqa", len(kv_rows), kv_rows)
        self._query_norm: RmsNorm | None = None
        if spec.query_rank:
            self._down = weights.projection(
                [Outputs.all("q_a_proj", spec.query_rank), compressed], hidden_size, spec.bias
            )
            self._query_norm = RmsNorm(weights.under("q_a_layernorm"), spec.query_rank, spec.epsilon)
            self._query = weights.projection([_query_outputs("q_b_proj", spec, heads)], spec.query_rank)
        else:
            self._down = weights.projection([compressed], hidden_size, spec.bias)
            self._query = weights.projection([_query_outputs("q_proj", spec, heads)], hidden_size)
        self._latent_norm = RmsNorm(weights.under("kv_a_layernorm"), spec.latent_size, spec.epsilon)
        self._up = _load_projections(weights, spec, heads)
        self.output = weights.partial_projection(
            "o_proj",
            (hidden_size, spec.heads * spec.value_size),
            features_of(heads, spec.value_size),
            spec.bias,
        )
        self.cache_spec = KvSpec(1, spec.latent_size, spec.rope_size, int8=weights.int8_cache)

    def mix(self, x: Tensor, cache: KvCache, step: Step) -> Tensor:
        _, *inputs = self._project(x, step)
        return self._run(partial(self._store_and_attend, cache), inputs, step)

    def remember(self, x: Tensor, cache: KvCache, step: Step) -> None:
        *_, latent, key_rope = self._project(x, step)
        self._ops.write_kv(latent, key_rope, cache, step.slots)

    def _run(self, attend: EagerWork, inputs: Sequence[Tensor], step: Step) -> Tensor:
        token_shape = (inputs[0].shape[1], self._spec.value_size)
        return step.run_on_sequences(attend, inputs, token_shape).flatten(1)

    def _store_and_attend(self, cache: KvCache, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        query, query_rope, latent, key_rope = inputs
        self._ops.write_kv(latent, key_rope, cache, step.slots)
        return self._ops.latent_attention(query, query_rope, self._up, cache, step, self._spec.scale)

    def _project(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """What the queries come from, their plain and rotated parts, the latent, and the rotated key."""
        ops = self._ops
        spec = self._spec
        widths = [spec.query_rank or 0, spec.latent_size, spec.rope_size]
        compressed_query, latent, key_rope = ops.split(self._down(x, step.adapter_slots), widths)
        query_input = self._query_norm(compressed_query) if self._query_norm else x
        query, query_rope = ops.split(self._query(query_input, step.adapter_slots), self._query_widths)
        query_rope, key_rope = ops.rotary(
            query_rope.unflatten(1, (-1, spec.rope_size)), key_rope[:, None], step.positions, self._cos_sin
        )
        query = query.unflatten(1, (-1, spec.query_size))
        return query_input, query, query_rope, self._latent_norm(latent)[:, None], key_rope


def _query_outputs(name: str, spec: LatentAttentionSpec, heads: range) -> Outputs:
    """Returns the rows for the unrotated features of all these heads, and then for their rotated ones."""
    size = spec.query_size + spec.rope_size
    plain = [head * size + feature for head in heads for feature in range(spec.query_size)]
    rotated = [row for head in heads for row in spec.rope_rows(head * size + spec.query_size)]
    return Outputs(name, spec.heads * size, plain + rotated)


def _load_projections(weights: Weights, spec: LatentAttentionSpec, heads: range) -> LatentProjections:
    size = spec.query_size + spec.value_size
    weights.refuse_bias("kv_b_proj", spec.heads * size, spec.latent_size)
    stored = weights.tensor(
        "kv_b_proj.weight", spec.heads * size, spec.latent_size, part=(features_of(heads, size),)
    )
    to_keys, to_values = stored.unflatten(0, (-1, size)).split([spec.query_size, spec.value_size], dim=1)
    return LatentProjections(
        query=weights.ops.pack_heads(to_keys.mT, len(heads)),
        value=weights.ops.pack_heads(to_values, len(heads)),
    )
