"""A model as its config.json describes it, in terms that all architectures share."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.rotary import Rope, context_length
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.traits import LatentShape, ModelShape, RecurrentShape

_Part = TypeVar("_Part")
_SLIDING = "sliding_attention"


class LayerSpec(NamedTuple):
    mixer: AttentionSpec | LatentAttentionSpec | DeltaNetSpec
    mlp: MlpSpec | MoeSpec

    @property
    def window(self) -> int:
        """The layer's sliding window, or 0 if it has none."""
        return self.mixer.window if isinstance(self.mixer, AttentionSpec) else 0

    def with_window(self, window: int) -> "LayerSpec":
        if not isinstance(self.mixer, AttentionSpec):
            return self
        return self._replace(mixer=replace(self.mixer, window=window))


class MtpNames(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    norm: str
    # Where the head may store an embedding and a logit head of its own.
    embedding: str | None = None
    logits: str | None = None


class MtpSpec(NamedTuple):
    """The multi-token prediction head that a checkpoint of this architecture may hold."""

    layer: LayerSpec
    names: MtpNames


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    epsilon: float
    tied_head: bool
    max_context: int
    rope: Rope
    rotary_size: int
    norm_offset: float = 0  # added to the weights of the norms
    embedding_scale: float = 1
    logit_scale: float = 1
    mtp: MtpSpec | None = None

    def find(self, kind: type[_Part]) -> _Part | None:
        """The model's first mixer or MLP of this kind. All of one kind are alike, but for their windows."""
        return next((part for layer in self.layers for part in layer if isinstance(part, kind)), None)

    def as_served(self, config: EngineConfig) -> "DecoderSpec":
        """With the context that the settings allow, and only the sliding windows that it can outgrow."""
        max_context = self.max_context
        if config.disable_sliding_window:
            max_context = min([max_context, *(layer.window for layer in self.layers if layer.window)])
        longest = min(config.max_model_len or max_context, max_context)
        # Up to the window's length, sliding attention is full attention.
        layers = tuple(layer.with_window(0) if layer.window >= longest else layer for layer in self.layers)
        return replace(self, layers=layers, max_context=max_context)

    def splits_over(self, ranks: int) -> bool:
        return all(layer.mixer.splits_over(ranks) for layer in self.layers)

    def check_layout(self, config: EngineConfig) -> None:
        size, moe = config.tensor_parallel_size, self.find(MoeSpec)
        if not self.splits_over(size):
            valid = ", ".join(str(each) for each in range(1, 257) if self.splits_over(each))
            raise ConfigError(
                f"model.json: 'tensor_parallel_size' cannot be {size}, which does not divide this model's "
                f"heads; choose from {valid}"
            )
        if config.enable_expert_parallel and not moe:
            raise ConfigError("model.json: 'enable_expert_parallel' needs a model with experts; remove it")
        if config.enable_expert_parallel and moe and moe.routing.experts % config.world_size:
            raise ConfigError(
                f"model.json: 'enable_expert_parallel' cannot share {moe.routing.experts} experts equally "
                f"among {config.world_size} ranks; remove it, or change the parallel sizes"
            )

    def shape(self, dtype: torch.dtype, config: EngineConfig) -> ModelShape:
        tp_size, slices = (
            config.tensor_parallel_size,
            1 if config.enable_expert_parallel else config.world_size,
        )
        latent, recurrent, moe = None, None, self.find(MoeSpec)
        if mla := self.find(LatentAttentionSpec):
            heads = (mla.heads // tp_size, 1, mla.latent_size)
            latent = LatentShape(mla.rope_size, mla.query_size, mla.value_size)
        else:
            attention = self.find(AttentionSpec)
            assert attention
            query_heads, kv_heads = attention.heads_of(Group(tp_size))
            heads = (len(query_heads), len(kv_heads), attention.head_size)
        if net := self.find(DeltaNetSpec):
            recurrent = RecurrentShape(
                net.taps, net.key_heads // tp_size, net.key_size, net.value_heads // tp_size, net.value_size
            )
        routing, expert_size = (moe.routing, moe.inner_size) if moe else (None, 0)
        # Uneven slices differ by one.
        expert_size = 1 if expert_size % slices else expert_size // slices
        return ModelShape(
            dtype,
            len(self.layers),
            self.hidden_size,
            *heads,
            self.vocab_size,
            routing,
            latent,
            recurrent,
            self.rotary_size,
            expert_size,
        )


def attention_spec(config: Any, *, qkv_bias: bool, output_bias: bool, qk_norm: bool) -> AttentionSpec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ConfigError(
            f"config.json has {heads} attention heads, not a multiple of its {kv_heads} KV heads"
        )
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionSpec(heads, kv_heads, head_size, head_size**-0.5, qkv_bias, output_bias, qk_norm)


def uniform_spec(config: Any, attention: AttentionSpec, mlp: MlpSpec | MoeSpec) -> DecoderSpec:
    """For models whose layers are all alike."""
    return decoder_spec(config, [LayerSpec(attention, mlp)] * config.num_hidden_layers, attention.head_size)


def sliding_window(config: Any) -> int:
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or window < 1:
        raise ConfigError(
            f"config.json has sliding layers, but their window is {window}; it needs a positive "
            "'sliding_window', and for Qwen 'use_sliding_window': true"
        )
    return window


def spec_by_layer_types(config: Any, attention: AttentionSpec, mlp: MlpSpec | MoeSpec) -> DecoderSpec:
    """For models whose layers are alike, except that `layer_types` may give some a sliding window."""
    layer = LayerSpec(attention, mlp)
    layers = [
        layer.with_window(sliding_window(config)) if kind == _SLIDING else layer
        for kind in config.layer_types
    ]
    return decoder_spec(config, layers, attention.head_size)


def decoder_spec(config: Any, layers: list[LayerSpec], rotary_size: int) -> DecoderSpec:
    """Reads the keys that the architectures' `transformers` configs have in common."""
    if config.hidden_act != "silu":
        raise ConfigError(f"activation {config.hidden_act!r} is not supported; only 'silu' is")
    if all(isinstance(layer.mixer, DeltaNetSpec) for layer in layers):
        raise ConfigError("config.json has no layer with full attention, and at least one is needed")
    rope = dict(config.rope_parameters)
    if rope["rope_type"] == "yarn" and not rope.get("factor"):
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    max_context = context_length(rope, config.max_position_embeddings)
    if _SLIDING in getattr(config, "layer_types", ()) and not any(layer.window for layer in layers):
        # For such an architecture, transformers masks no window but cuts its cache to one. So the model is
        # only defined up to that length.
        max_context = min(max_context, sliding_window(config))
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        max_context=max_context,
        rope=rope,
        rotary_size=rotary_size,
    )
