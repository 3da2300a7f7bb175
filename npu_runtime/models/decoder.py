"""The pre-norm transformer that all architectures share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from npu_runtime.layers.attention import Attention, AttentionSpec
from npu_runtime.layers.delta_net import GatedDeltaNet
from npu_runtime.layers.latent_attention import LatentAttention, LatentAttentionSpec
from npu_runtime.layers.mixer import Cache, Mixer, ModelConstants
from npu_runtime.layers.mlp import GatedMlp, MlpSpec
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.sparse_attention import Choice, SparseAttention
from npu_runtime.layers.vocabulary import load_embedding_and_head
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.layer import MixtureOfExperts
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import ImageRows, Step

_NESTED_BODIES = ("model.language_model", "model.text_model")


class States(NamedTuple):
    """The hidden states of a step's tokens."""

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
        self._ops = weights.ops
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

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        cache: Cache,
        step: Step,
        choice: Choice,
        wanted_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Every token reaches the cache. With `wanted_rows`, only those go on from there."""
        if isinstance(self.mixer, SparseAttention):
            assert isinstance(cache, KvCache)
            mixed = self.mixer.mix(x, cache, step, choice)
        else:
            mixed = self.mixer.mix(x, cache, step)
        if wanted_rows is not None:
            mixed = self._ops.select_rows(mixed, wanted_rows)
            residual = self._ops.select_rows(residual, wanted_rows)
            step = replace(step, peer_tokens=len(wanted_rows), adapter_slots=step.sampled_adapter_slots)
        projected = self.mixer.output(mixed, step.adapter_slots)
        x, residual = self._mlp_norm.add(self._group.sum(projected), residual)
        return self._group.sum(self._mlp(x, step)), residual


def _load_mixer(weights: Weights, spec: LayerSpec, constants: ModelConstants, input_size: int) -> Mixer[Any]:
    if isinstance(spec.mixer, AttentionSpec):
        return Attention(weights.under("self_attn"), spec.mixer, constants, input_size)
    if isinstance(spec.mixer, LatentAttentionSpec):
        kind = SparseAttention if spec.mixer.indexer else LatentAttention
        return kind(weights.under("self_attn"), spec.mixer, constants)
    return GatedDeltaNet(weights.under("linear_attn"), spec.mixer, constants)


class Decoder:
    def __init__(
        self, weights: Weights, spec: DecoderSpec, max_positions: int, dispatcher: Dispatcher
    ) -> None:
        self.spec = spec
        self.dispatcher = dispatcher
        self.lora = weights.lora
        self.groups = weights.groups
        self._ops = weights.ops
        # A checkpoint with a vision tower keeps its text model one level down. Kimi moves the logit head too.
        if weights.has("language_model.model.norm.weight"):
            weights = weights.under("language_model")
        body_name = next((name for name in _NESTED_BODIES if weights.has(f"{name}.norm.weight")), "model")
        body = weights.under(body_name)
        cos_sin = weights.ops.place(rotary_table(spec.rope, spec.rotary_size, max_positions))
        width = spec.hidden_size
        self.constants = ModelConstants(width, spec.epsilon, spec.norm_offset, cos_sin)
        self.embedding, self.logits = load_embedding_and_head(
            weights,
            f"{body_name}.embed_tokens.weight",
            (spec.vocab_size, width),
            spec.tied_head,
            spec.embedding_scale,
        )
        if spec.logit_scale != 1:
            # The logit scale is folded into the last norm, so it would not apply to a bias.
            weights.refuse_bias("lm_head", spec.vocab_size, width)
        self._layers = []
        for index, layer in enumerate(spec.layers):
            own = replace(body.under(f"layers.{index}"), is_early_layer=index < spec.early_layers)
            norm = RmsNorm(own.under("input_layernorm"), width, spec.epsilon, spec.norm_offset)
            self._layers.append((norm, DecoderLayer(own, layer, self.constants, dispatcher, width)))
        self._norm = RmsNorm(body.under("norm"), width, spec.epsilon, spec.norm_offset, spec.logit_scale)

    @property
    def mixers(self) -> list[Mixer[Any]]:
        return [layer.mixer for _, layer in self._layers]

    def forward(
        self,
        token_ids: Tensor,
        step: Step,
        caches: Sequence[Cache],
        taps: Sequence[int] = (),
        wanted_rows: Tensor | None = None,
    ) -> States:
        """With `wanted_rows`, the last layer finishes only those rows, and `hidden` has no others."""
        last_index = len(self._layers) - 1
        x = self.embedding(token_ids)
        for image in step.images:
            self._ops.write_rows(x, image.rows, image.features[0])
        residual = None
        tapped = {}
        choice = Choice()
        for index, ((norm, layer), cache) in enumerate(zip(self._layers, caches, strict=True)):
            x, residual = norm.add(x, residual)
            if index in taps:
                # `concat` makes a copy, since later layers may add to the residual stream in place.
                tapped[index] = self._ops.concat([residual])
            rows = wanted_rows if index == last_index else None
            x, residual = layer(x, residual, cache, step, choice, rows)
            for image in step.images:
                self._add_features(x, image, level=index + 1)
        hidden, _ = self._norm.add(x, residual)
        return States(hidden, [tapped[index] for index in taps])

    def _add_features(self, x: Tensor, image: ImageRows, level: int) -> None:
        """Adds to a layer's output what an earlier layer of the tower has for it, if one has."""
        ops = self._ops
        if level < len(image.features):
            ops.write_rows(x, image.rows, ops.add(ops.select_rows(x, image.rows), image.features[level]))
