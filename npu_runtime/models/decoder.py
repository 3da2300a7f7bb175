"""The pre-norm transformer that all architectures share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from npu_runtime.layers.attention import Attention, AttentionSpec
from npu_runtime.layers.delta_net import GatedDeltaNet
from npu_runtime.layers.latent_attention import LatentAttention, LatentAttentionSpec
from npu_runtime.layers.mixer import Cache, Mixer, ModelConstants
from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.vocabulary import load_embedding_and_head
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.layer import MixtureOfExperts
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.step import Step


class States(NamedTuple):
    """The hidden states of every token in a step."""

    hidden: Tensor  # after the final norm
    tapped: list[Tensor]  # the residual stream at the inputs of the layers that a draft head reads


class DecoderLayer:
    """A decoder layer without its input norm, since each kind of draft head has its own way to do that."""

    def __init__(
        self,
        weights: Weights,
        spec: LayerSpec,
        constants: ModelConstants,
        dispatcher: Dispatcher,
        input_size: int,
    ) -> None:
        self._group = weights.groups.tensor
        width = constants.hidden_size
        self.mixer = _load_mixer(weights, spec, constants, input_size)
        self._mlp_norm = RmsNorm(
            weights.under("post_attention_layernorm"), width, constants.epsilon, constants.norm_offset
        )
        self._mlp = (
            GatedMlp(weights.under("mlp"), spec.mlp, width)
            if isinstance(spec.mlp, MlpSpec)
            else MixtureOfExperts(weights.under(spec.mlp.names.module), spec.mlp, width, dispatcher)
        )

    def __call__(self, x: Tensor, residual: Tensor, cache: Cache, step: Step) -> tuple[Tensor, Tensor]:
        x, residual = self._mlp_norm.add(self._group.sum(self.mixer(x, cache, step)), residual)
        return self._group.sum(self._mlp(x, step)), residual


def _load_mixer(weights: Weights, spec: LayerSpec, constants: ModelConstants, input_size: int) -> Mixer[Any]:
    if isinstance(spec.mixer, AttentionSpec):
        return Attention(weights.under("self_attn"), spec.mixer, constants, input_size)
    if isinstance(spec.mixer, LatentAttentionSpec):
        return LatentAttention(weights.under("self_attn"), spec.mixer, constants)
    return GatedDeltaNet(weights.under("linear_attn"), spec.mixer, constants)


class Decoder:
    def __init__(
        self, weights: Weights, spec: DecoderSpec, max_positions: int, dispatcher: Dispatcher
    ) -> None:
        self.spec = spec
        self.dispatcher = dispatcher
        self._ops = weights.ops
        # A checkpoint with a vision tower keeps its text model one level down.
        nested = weights.under("model.language_model")
        body = nested if nested.has("norm.weight") else weights.under("model")
        cos_sin = weights.ops.place(rotary_table(spec.rope, spec.rotary_size, max_positions))
        width = spec.hidden_size
        self.constants = ModelConstants(width, spec.epsilon, spec.norm_offset, cos_sin)
        self.embedding, self.logits = load_embedding_and_head(
            weights,
            f"{body.prefix}embed_tokens.weight",
            (spec.vocab_size, width),
            spec.tied_head,
            spec.embedding_scale,
        )
        if spec.logit_scale != 1:
            # The logit scale is folded into the last norm, so it would not apply to a bias.
            weights.refuse_bias("lm_head", spec.vocab_size, width)
        self._layers = []
        for index, layer in enumerate(spec.layers):
            own = body.under(f"layers.{index}")
            norm = RmsNorm(own.under("input_layernorm"), width, spec.epsilon, spec.norm_offset)
            self._layers.append((norm, DecoderLayer(own, layer, self.constants, dispatcher, width)))
        self._norm = RmsNorm(body.under("norm"), width, spec.epsilon, spec.norm_offset, spec.logit_scale)

    @property
    def mixers(self) -> list[Mixer[Any]]:
        return [layer.mixer for _, layer in self._layers]

    def forward(
        self, token_ids: Tensor, step: Step, caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> States:
        x = self.embedding(token_ids)
        residual = None
        tapped = {}
        for index, ((norm, layer), cache) in enumerate(zip(self._layers, caches, strict=True)):
            x, residual = norm.add(x, residual)
            if index in taps:
                # `concat` makes a copy, since later layers may add to the residual stream in place.
                tapped[index] = self._ops.concat([residual])
            x, residual = layer(x, residual, cache, step)
        hidden, _ = self._norm.add(x, residual)
        return States(hidden, [tapped[index] for index in taps])
