"""Checks that a head which is stored apart from its model fits that model, before its tensors are read."""

from dataclasses import dataclass
from pathlib import Path

from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.rotary import rotary_table
from npu_runtime.layers.weights import Weights
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.traits import Traits
from npu_runtime.speculation.heads import HeadSource, Target


@dataclass(frozen=True)
class HeadFolder:
    path: Path
    weights: Weights
    target: Target
    traits: Traits

    def source(self, spec: DecoderSpec) -> HeadSource:
        """`spec` describes the head as a model of one layer. Raises ConfigError if it does not fit."""
        if len(spec.layers) != 1:
            raise self.refusal(f"has {len(spec.layers)} layers, but only heads with one are supported")
        # A head's cache uses the model's first block table, so the head has no window of its own.
        layer = spec.layers[0].with_window(0)
        self._check_ends(spec)
        self._check_attention(layer, spec.rotary_size)
        self._check_mlp(layer)
        self._check_platform(spec)
        cos_sin = self.weights.ops.place(rotary_table(spec.rope, spec.rotary_size, self.target.max_positions))
        constants = ModelConstants(spec.hidden_size, spec.epsilon, spec.norm_offset, cos_sin)
        return HeadSource(self.weights, layer, constants, self.target)

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(f"the draft head in {self.path} {cause}")

    def _check_ends(self, spec: DecoderSpec) -> None:
        model = self.target.spec
        if (spec.hidden_size, spec.vocab_size) != (model.hidden_size, model.vocab_size):
            raise self.refusal(
                f"is for a model of width {spec.hidden_size} with {spec.vocab_size} tokens, "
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


def _describe(spec: MoeSpec) -> str:
    return f"{spec.routing.experts} experts with {spec.routing.top_k} for each token"
