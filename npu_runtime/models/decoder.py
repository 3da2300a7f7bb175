"""The pre-norm transformer that the dense architectures share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import Attention, AttentionSpec
from npu_runtime.layers.mlp import GatedMlp
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import Rope, context_length, rotary_table
from npu_runtime.layers.weights import Weights
from npu_runtime.platforms.operators import KvCache, PackedWeight
from npu_runtime.step import Step


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    mlp_bias: bool
    layers: int
    epsilon: float
    tied_head: bool
    max_context: int
    rope: Rope
    attention: AttentionSpec


def decoder_spec(
    config: Any, *, qkv_bias: bool, output_bias: bool, mlp_bias: bool, qk_norm: bool
) -> DecoderSpec:
    """Reads the keys that the architectures' `transformers` configs have in common."""
    if config.hidden_act != "silu":
        raise ConfigError(f"activation {config.hidden_act!r} is not supported; only 'silu' is")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ConfigError(
            f"config.json has {heads} attention heads, not a multiple of its {kv_heads} KV heads"
        )
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    # These architectures rotate whole heads, whatever the config says.
    rope = {**config.rope_parameters, "partial_rotary_factor": 1}
    if rope["rope_type"] == "yarn" and not rope.get("factor"):
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    max_context = context_length(rope, config.max_position_embeddings)
    if "sliding_attention" in getattr(config, "layer_types", ()):
        # Up to the window's length, sliding attention is full attention.
        max_context = min(max_context, config.sliding_window)
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        mlp_bias=mlp_bias,
        layers=config.num_hidden_layers,
        epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        max_context=max_context,
        rope=rope,
        attention=AttentionSpec(heads, kv_heads, head_size, qkv_bias, output_bias, qk_norm),
    )


class DecoderLayer:
    def __init__(self, weights: Weights, spec: DecoderSpec, cos_sin: Tensor) -> None:
        width, epsilon = spec.hidden_size, spec.epsilon
        self._attention_norm = RmsNorm(weights.under("input_layernorm"), width, epsilon)
        self._attention = Attention(weights.under("self_attn"), spec.attention, width, epsilon, cos_sin)
        self._mlp_norm = RmsNorm(weights.under("post_attention_layernorm"), width, epsilon)
        self._mlp = GatedMlp(weights.under("mlp"), width, spec.mlp_size, spec.mlp_bias)

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: KvCache, step: Step
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._attention_norm.add(x, residual)
        x = self._attention(x, cache, step)
        x, residual = self._mlp_norm.add(x, residual)
        return self._mlp(x), residual


def _load_ends(weights: Weights, spec: DecoderSpec) -> tuple[PackedWeight, PackedWeight]:
    """The embedding and the head. As in transformers, two stored tensors that differ are never tied."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    if spec.tied_head:
        names = [name for name in names if weights.has(name)] or names
    tensors = [weights.tensor(name, spec.vocab_size, spec.hidden_size) for name in names]
    embedding = weights.ops.pack_embedding(tensors[0])
    if len(tensors) == 1 or (spec.tied_head and tensors[0].equal(tensors[1])):
        return embedding, weights.ops.pack_tied_head(embedding)
    return embedding, weights.ops.pack_linear(tensors[1], None)


class Decoder:
    def __init__(self, weights: Weights, spec: DecoderSpec, max_positions: int) -> None:
        self.spec = spec
        self._ops = ops = weights.ops
        body = weights.under("model")
        cos_sin = ops.place(rotary_table(spec.rope, spec.attention.head_size, max_positions))
        self._embedding, self._head = _load_ends(weights, spec)
        self._layers = [
            DecoderLayer(body.under(f"layers.{index}"), spec, cos_sin) for index in range(spec.layers)
        ]
        self._norm = RmsNorm(body.under("norm"), spec.hidden_size, spec.epsilon)

    def forward(self, step: Step, caches: Sequence[KvCache]) -> Tensor:
        """Every token's hidden state after the final norm."""
        x, residual = self._ops.embed(step.token_ids, self._embedding), None
        for layer, cache in zip(self._layers, caches, strict=True):
            x, residual = layer(x, residual, cache, step)
        return self._norm.add(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self._head)
