"""A model as its config.json describes it, in terms that all architectures share."""

from collections.abc import Mapping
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
from npu_runtime.platforms.traits import IndexerShape, LatentShape, ModelShape, RecurrentShape
from npu_runtime.validation import quote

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

    def up_to(self, length: int) -> "LayerSpec":
        """Without a window or an indexer that leaves out no position of a sequence this long."""
        mixer = self.mixer
        if isinstance(mixer, LatentAttentionSpec) and mixer.indexer and mixer.indexer.positions >= length:
            return self._replace(mixer=replace(mixer, indexer=None))
        return self.with_window(0) if self.window >= length else self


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
        """The model's first mixer or MLP of this kind. All of one kind have the same sizes."""
        return next((part for layer in self.layers for part in layer if isinstance(part, kind)), None)

    @property
    def early_layers(self) -> int:
        """Two of every eight, or four beside experts, where attention is a small share of the bytes."""
        return len(self.layers) // 8 * (4 if self.find(MoeSpec) else 2)

    def as_served(self, config: EngineConfig) -> "DecoderSpec":
        """With the context that the settings allow, and only the windows and indexers that it can outgrow."""
        max_context = self.max_context
        if config.disable_sliding_window:
            max_context = min([max_context, *(layer.window for layer in self.layers if layer.window)])
        longest = min(config.max_model_len or max_context, max_context)
        layers = tuple(layer.up_to(longest) for layer in self.layers)
        mtp = self.mtp._replace(layer=self.mtp.layer.up_to(longest)) if self.mtp else None
        return replace(self, layers=layers, max_context=max_context, mtp=mtp)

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
        ranks = config.tensor_parallel_size
        attention = self.find(AttentionSpec)
        mla = self.as_served(config).find(LatentAttentionSpec)
        if mla:
            heads = (mla.heads // ranks, 1, mla.latent_size)
        else:
            assert attention
            query_heads, kv_heads = attention.heads_of(Group(ranks))
            heads = (len(query_heads), len(kv_heads), attention.head_size)
        recurrent = None
        if net := self.find(DeltaNetSpec):
            recurrent = RecurrentShape(
                net.taps, net.key_heads // ranks, net.key_size, net.value_heads // ranks, net.value_size
            )
        indexer = mla.indexer if mla else None
        shape = ModelShape(
            dtype,
            len(self.layers),
            self.hidden_size,
            *heads,
            self.vocab_size,
            latent=LatentShape(mla.rope_size, mla.query_size, mla.value_size) if mla else None,
            recurrent=recurrent,
            rotary_size=self.rotary_size,
            indexer=IndexerShape(indexer.heads, indexer.head_size, indexer.positions) if indexer else None,
            sinks=bool(attention and attention.sinks),
            norms_across_ranks=bool(attention and attention.norms_span_heads),
        )
        moe = self.find(MoeSpec)
        if moe is None:
            return shape
        return replace(
            shape,
            routing=moe.routing,
            expert_size=moe.slice_divisor(1 if config.enable_expert_parallel else config.world_size),
            expert_clamp=moe.clamp,
            expert_biases=moe.linear_biases,
            float32_router=moe.float32_router,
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


def for_each_layer(config: Any, key: str, meanings: Mapping[str, _Part]) -> list[_Part]:
    """Translates a key that lists a word for each layer."""
    words = getattr(config, key)
    if len(words) != config.num_hidden_layers:
        raise ConfigError(
            f"config.json: {key!r} lists {len(words)} layers, but 'num_hidden_layers' is "
            f"{config.num_hidden_layers}"
        )
    if unknown := [word for word in words if word not in meanings]:
        raise ConfigError(
            f"config.json: {key!r} cannot hold {quote(unknown[0])}; choose from {', '.join(meanings)}"
        )
    return [meanings[word] for word in words]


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
