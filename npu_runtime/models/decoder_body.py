"""A dense decoder as a pooling model runs it: on whole texts, without a cache or a logit head."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.layers.attention import Attention, AttentionSpec
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.vocabulary import Embedding
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.step import TextStep

EMBEDDING_NAME = "embed_tokens.weight"


def body_of(weights: Weights) -> Weights:
    """A checkpoint that was saved without a head has no prefix."""
    return weights if weights.has(EMBEDDING_NAME) else weights.under("model")


class _Layer:
    def __init__(self, weights: Weights, spec: LayerSpec, constants: ModelConstants) -> None:
        assert isinstance(spec.mixer, AttentionSpec)
        assert isinstance(spec.mlp, MlpSpec)
        self._ops = weights.ops
        width = constants.hidden_size
        self._input_norm = RmsNorm(weights.under("input_layernorm"), width, constants.epsilon)
        self._attention = Attention(weights.under("self_attn"), spec.mixer, constants, width)
        self._mlp_norm = RmsNorm(weights.under("post_attention_layernorm"), width, constants.epsilon)
        self._mlp = GatedMlp(weights.under("mlp"), spec.mlp, width)

    def __call__(
        self, x: Tensor, residual: Tensor | None, step: TextStep, wanted_rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._input_norm.add(x, residual)
        attended = self._attention.mix_texts(x, step)
        if wanted_rows is not None:
            attended = self._ops.select_rows(attended, wanted_rows)
            residual = self._ops.select_rows(residual, wanted_rows)
        x, residual = self._mlp_norm.add(self._attention.output(attended), residual)
        return self._mlp.feed_forward(x), residual


class DecoderBody:
    # It has no token types.
    second_offset = 0

    def __init__(self, weights: Weights, spec: DecoderSpec, max_positions: int) -> None:
        weights = body_of(weights)
        width = spec.hidden_size
        cos_sin = weights.ops.place(rotary_table(spec.rope, spec.rotary_size, max_positions))
        constants = ModelConstants(width, spec.epsilon, spec.norm_offset, cos_sin)
        self._embedding = Embedding.load(weights, EMBEDDING_NAME, (spec.vocab_size, width))
        self._layers = []
        for index, layer in enumerate(spec.layers):
            own = replace(weights.under(f"layers.{index}"), is_early_layer=index < spec.early_layers)
            self._layers.append(_Layer(own, layer, constants))
        self._norm = RmsNorm(weights.under("norm"), width, spec.epsilon)

    def forward(self, step: TextStep, wanted_rows: Tensor | None = None) -> Tensor:
        """With `wanted_rows`, the last layer finishes only those rows."""
        x = self._embedding(step.token_ids)
        residual = None
        for layer in self._layers:
            x, residual = layer(x, residual, step, wanted_rows if layer is self._layers[-1] else None)
        hidden, _ = self._norm.add(x, residual)
        return hidden
