"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers with sparse attention. Some layers may share an indexer."""

from dataclasses import replace
from typing import Any

from npu_runtime.errors import ConfigError
from npu_runtime.layers.indexer import IndexerSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.models.deepseek_v3 import INNER_EPSILON, head_after_layers, latent_attention, mlps
from npu_runtime.models.spec import DecoderSpec, LayerSpec, decoder_spec, for_each_layer


def describe(config: Any) -> DecoderSpec:
    return _describe(config, latent_attention(config, INNER_EPSILON), _indexer(config, rotates_pairs=False))


def describe_glm(config: Any) -> DecoderSpec:
    # As in vLLM and SGLang, `rms_norm_eps` holds inside attention too. transformers leaves DeepSeek's there.
    attention = latent_attention(config, config.rms_norm_eps)
    return _describe(config, attention, _indexer(config, rotates_pairs=True))


def _describe(config: Any, attention: LatentAttentionSpec, indexer: IndexerSpec) -> DecoderSpec:
    def sparse(borrowed: bool, lent: bool) -> LatentAttentionSpec:
        return replace(attention, indexer=replace(indexer, borrowed=borrowed, lent=lent))

    borrows = _borrowing_layers(config)
    lends = [*borrows[1:], False]
    layers = list(map(LayerSpec, map(sparse, borrows, lends), mlps(config)))
    # The head always has an indexer, but its later passes may keep to what its first pass chose.
    head = sparse(borrowed=False, lent=_flag(config, "index_share_for_mtp_iteration", False))
    return replace(decoder_spec(config, layers, attention.rope_size), mtp=head_after_layers(config, head))


def _indexer(config: Any, rotates_pairs: bool) -> IndexerSpec:
    least_values = {
        "index_n_heads": 1,
        "index_head_dim": config.qk_rope_head_dim,
        "index_topk": 1,
        "q_lora_rank": 1,
    }
    for key, least in least_values.items():
        if (getattr(config, key) or 0) < least:
            raise ConfigError(f"config.json: sparse attention needs {key!r} to be at least {least}")
    interleaved = _flag(config, "indexer_rope_interleave", rotates_pairs)
    return IndexerSpec(config.index_n_heads, config.index_head_dim, config.index_topk, interleaved)


def _borrowing_layers(config: Any) -> list[bool]:
    """Any of three keys may say which layers share an indexer. The first of them that is set counts."""
    if getattr(config, "indexer_types", None):
        borrows = for_each_layer(config, "indexer_types", {"full": False, "shared": True})
    elif getattr(config, "index_topk_pattern", None):
        borrows = for_each_layer(config, "index_topk_pattern", {"F": False, "S": True})
    else:
        period = max(getattr(config, "index_topk_freq", 1), 1)
        first_lender = getattr(config, "index_skip_topk_offset", 2) - 1
        borrows = [max(index - first_lender, 0) % period > 0 for index in range(config.num_hidden_layers)]
    if borrows[0]:
        raise ConfigError("config.json: the first layer cannot be 'shared', since no indexer comes before it")
    return borrows


def _flag(config: Any, key: str, default: bool) -> bool:
    """transformers does not know these keys, so it has not checked their type."""
    value = getattr(config, key, None)
    if value is not None and not isinstance(value, bool):
        raise ConfigError(f"config.json: {key!r} must be true or false, not {value!r}")
    return default if value is None else value
