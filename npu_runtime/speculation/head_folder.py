"""Checks that a head which is stored apart from its model fits that model, before its tensors are read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.traits import Traits
from npu_runtime.speculation.head_keys import nested_keys
from npu_runtime.speculation.heads import HeadSource, Target
from npu_runtime.speculation.watched_tensors import WatchedTensors
from npu_runtime.validation import read_json_object


@dataclass(frozen=True)
class HeadFolder:
    path: Path
    weights: Weights
    target: Target
    traits: Traits
    tensors: WatchedTensors  # the source of `weights`
    turn_back: Linear | None = None

    def read_spec(self, overrides: Mapping[str, Any] | None = None) -> DecoderSpec:
        """Describes a published head's layers as a model."""
        spec = read_head_spec(self.path, overrides)
        return replace(spec, layers=self._with_named_windows(spec.layers))

    def source(self, spec: DecoderSpec, tap_width: int | None = None) -> HeadSource:
        """`spec` describes the head as a model of one layer. Raises ConfigError if it does not fit.

        `tap_width` is that of the states which the head reads, if it is not the head's own.
        """
        if len(spec.layers) != 1:
            raise self.refusal(f"has {len(spec.layers)} layers, but only heads with one are supported")
        self.check_fit(spec, tap_width or spec.hidden_size)
        layer = spec.layers[0].up_to(self.target.max_positions)
        return HeadSource(self.weights, layer, self.constants_of(spec), self.target, turn_back=self.turn_back)

    def check_fit(self, spec: DecoderSpec, tap_width: int | None) -> None:
        """For layers that all have the same sizes. A draft model reads no states, so has no `tap_width`."""
        self._check_ends(spec, tap_width)
        self._check_attention(spec.layers[0], spec.rotary_size)
        self._check_mlp(spec.layers[0])
        self._check_platform(spec)

    def constants_of(self, spec: DecoderSpec) -> ModelConstants:
        cos_sin = self.weights.ops.place(rotary_table(spec.rope, spec.rotary_size, self.target.max_positions))
        return ModelConstants(spec.hidden_size, spec.epsilon, spec.norm_offset, cos_sin)

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(f"the draft head in {self.path} {cause}")

    def _with_named_windows(self, layers: tuple[LayerSpec, ...]) -> tuple[LayerSpec, ...]:
        """Trainers of heads let Llama layers slide too, although a Llama model has no such key."""
        keys = read_json_object(self.path / "config.json")
        keys = nested_keys(keys, "transformer_layer_config") or keys
        window = keys.get("sliding_window")
        kinds = keys.get("layer_types")
        if not (isinstance(window, int) and window > 0 and isinstance(kinds, list)):
            return layers
        sliding = {index for index, kind in enumerate(kinds) if kind == "sliding_attention"}
        return tuple(each.with_window(window) if at in sliding else each for at, each in enumerate(layers))

    def _check_ends(self, spec: DecoderSpec, tap_width: int | None) -> None:
        model = self.target.spec
        if tap_width is None and spec.vocab_size != model.vocab_size:
            raise self.refusal(f"has {spec.vocab_size} tokens, but the model has {model.vocab_size}")
        if tap_width and (tap_width, spec.vocab_size) != (model.hidden_size, model.vocab_size):
            raise self.refusal(
                f"is for a model of width {tap_width} with {spec.vocab_size} tokens, "
                f"but this one has {model.hidden_size} and {model.vocab_size}"
            )

    def _check_attention(self, layer: LayerSpec, rotary_size: int) -> None:
        attention = layer.mixer
        if isinstance(attention, AttentionSpec) and attention.heads % attention.kv_heads:
            raise self.refusal(
                f"has {attention.heads} attention heads, not a multiple of its {attention.kv_heads} KV heads"
            )
        if rotary_size < 2 or rotary_size % 2:
            raise self.refusal(f"rotates {rotary_size} features of each head, but RoPE needs an even number")
        ranks = self.weights.groups.tensor.size
        if not attention.splits_over(ranks):
            raise ConfigError(
                f"'tensor_parallel_size' ({ranks}) does not divide the draft head's attention heads"
            )

    def _check_mlp(self, layer: LayerSpec) -> None:
        mlp = layer.mlp
        if mlp.inner_size < 1:
            raise self.refusal(f"has an MLP of size {mlp.inner_size}")
        if isinstance(mlp, MoeSpec):
            self._check_experts(mlp)

    def _check_experts(self, own: MoeSpec) -> None:
        """The dispatch between ranks and the counts of expert load are planned for the model's experts."""
        of_model = self.target.spec.find(MoeSpec)
        if of_model is None:
            return
        plan = self.target.dispatcher.plan
        count = own.routing.experts
        mismatch = f"has {_describe(own)}, but the model has {_describe(of_model)}"
        if count > of_model.routing.experts and not self.traits.config.disable_log_stats:
            raise self.refusal(f"{mismatch}; set 'disable_log_stats', since the metrics count only as many")
        if plan.uses_mc2 and (count, own.routing.top_k) != (of_model.routing.experts, of_model.routing.top_k):
            raise self.refusal(f"{mismatch}, and MC2 is set up for those")
        if count % plan.ep_size:
            raise self.refusal(f"has {count} experts, which {plan.ep_size} ranks cannot share equally")

    def _check_platform(self, spec: DecoderSpec) -> None:
        try:
            self.traits.check_draft_head(spec.shape(self.traits.dtype, self.traits.config))
        except ConfigError as cause:
            raise self.refusal(f"does not fit the device: {cause}") from None


def read_head_spec(
    folder: Path, overrides: Mapping[str, Any] | None = None, is_model: bool = False
) -> DecoderSpec:
    try:
        return Architecture(folder, overrides, is_draft_head=not is_model).spec
    except ConfigError as cause:
        # The message may speak only of "config.json", which would be taken for the model's.
        raise ConfigError(f"the draft head in {folder} cannot be used: {cause}") from None


def _describe(spec: MoeSpec) -> str:
    return f"{spec.routing.experts} experts with {spec.routing.top_k} for each token"
