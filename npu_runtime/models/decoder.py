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
from npu_runtime.platforms.operators import KvCache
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
    max_context = context_length(config.rope_parameters, config.max_position_embeddings)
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
        rope=config.rope_parameters,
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


class Decoder:
    def __init__(self, weights: Weights, spec: DecoderSpec, max_positions: int) -> None:
        self.spec = spec
        self._ops = ops = weights.ops
        body = weights.under("model")
        cos_sin = ops.place(rotary_table(spec.rope, spec.attention.head_size, max_positions))
        self._embedding = ops.pack_embedding(
            body.tensor("embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        )
        self._layers = [
            DecoderLayer(body.under(f"layers.{index}"), spec, cos_sin) for index in range(spec.layers)
        ]
        self._norm = RmsNorm(body.under("norm"), spec.hidden_size, spec.epsilon)
        if spec.tied_head:
            self._head = ops.pack_tied_head(self._embedding)
        else:
            self._head = weights.linear({"lm_head": spec.vocab_size}, spec.hidden_size)

    def forward(self, step: Step, caches: Sequence[KvCache]) -> Tensor:
        """Every token's hidden state after the final norm."""
        x, residual = self._ops.embed(step.token_ids, self._embedding), None
        for layer, cache in zip(self._layers, caches, strict=True):
            x, residual = layer(x, residual, cache, step)
        return self._norm.add(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self._head)
