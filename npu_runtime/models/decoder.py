"""The pre-norm transformer that all architectures share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from npu_runtime.layers.attention import Attention, AttentionSpec
from npu_runtime.layers.delta_net import GatedDeltaNet
from npu_runtime.layers.latent_attention import LatentAttention, LatentAttentionSpec
from npu_runtime.layers.mixer import Cache, Mixer, Stream
from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.vocabulary import Vocabulary
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.layer import MixtureOfExperts
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.step import Step


class DecoderLayer:
    def __init__(self, weights: Weights, spec: LayerSpec, stream: Stream, dispatcher: Dispatcher) -> None:
        self._group = weights.groups.tensor
        self._mixer_norm, self._mlp_norm = (
            RmsNorm(weights.under(name), stream.hidden_size, stream.epsilon, stream.norm_offset)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        self.mixer = _load_mixer(weights, spec, stream)
        self._mlp = (
            GatedMlp(weights.under("mlp"), spec.mlp, stream.hidden_size)
            if isinstance(spec.mlp, MlpSpec)
            else MixtureOfExperts(
                weights.under(spec.mlp.names.block), spec.mlp, stream.hidden_size, dispatcher
            )
        )

    def __call__(self, x: Tensor, residual: Tensor | None, cache: Cache, step: Step) -> tuple[Tensor, Tensor]:
        x, residual = self._mixer_norm.add(x, residual)
        x = self._group.sum(self.mixer(x, cache, step))
        x, residual = self._mlp_norm.add(x, residual)
        return self._group.sum(self._mlp(x, step)), residual


def _load_mixer(weights: Weights, spec: LayerSpec, stream: Stream) -> Mixer[Any]:
    if isinstance(spec.mixer, AttentionSpec):
        return Attention(weights.under("self_attn"), spec.mixer, stream)
    if isinstance(spec.mixer, LatentAttentionSpec):
        return LatentAttention(weights.under("self_attn"), spec.mixer, stream)
    return GatedDeltaNet(weights.under("linear_attn"), spec.mixer, stream)


class Decoder:
    def __init__(
        self, weights: Weights, spec: DecoderSpec, max_positions: int, dispatcher: Dispatcher
    ) -> None:
        self.spec = spec
        # A checkpoint with a vision tower keeps its text model one level down.
        nested = weights.under("model.language_model")
        body = nested if nested.has("norm.weight") else weights.under("model")
        cos_sin = weights.ops.place(rotary_table(spec.rope, spec.rotary_size, max_positions))
        stream = Stream(spec.hidden_size, spec.epsilon, spec.norm_offset, cos_sin)
        self._vocabulary = Vocabulary(
            weights, f"{body.prefix}embed_tokens.weight", (spec.vocab_size, spec.hidden_size), spec.tied_head
        )
        self._layers = [
            DecoderLayer(body.under(f"layers.{index}"), layer, stream, dispatcher)
            for index, layer in enumerate(spec.layers)
        ]
        self._norm = RmsNorm(
            body.under("norm"), spec.hidden_size, spec.epsilon, spec.norm_offset, spec.logit_scale
        )

    @property
    def mixers(self) -> list[Mixer[Any]]:
        return [layer.mixer for layer in self._layers]

    def forward(self, step: Step, caches: Sequence[Cache]) -> Tensor:
        """Every token's hidden state after the final norm."""
        x, residual = self._vocabulary.embed(step.token_ids, self.spec.embedding_scale), None
        for layer, cache in zip(self._layers, caches, strict=True):
            x, residual = layer(x, residual, cache, step)
        return self._norm.add(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)
