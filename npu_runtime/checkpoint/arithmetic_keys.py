"""Checks each key of a config.json against the model that its family has described.

A family checks the keys that it reads. Any other key that changes the arithmetic in transformers, in vLLM or
in a checkpoint's own code must have the value that the model computes anyway, unless the key is a leftover of
another architecture.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from npu_runtime.checkpoint.completed_config import CompletedConfig
from npu_runtime.checkpoint.overrides import ROPE_PARAMETERS
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.rotary import rotated_size
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.validation import quote

# For each key, the values that agree with the model. The first is the one to advise.
_Agreeing = dict[str, tuple[Any, ...]]

_OFF: tuple[Any, ...] = (None, False, [], {})
_IDLE_KEYS = re.compile(
    "|".join(
        [
            # These describe the file, or are read before the layers are.
            r"_.*|architectures|auto_map|model_type|.*_version|.*dtype|.*_token_id|id2label|label2id",
            r"(quantization|compression)_config|quantize|tokenizer_class|tie_word_embeddings|rope_theta",
            r"unsloth_.*",
            # Only training uses these.
            r".*dropout|.*aux.*|initializer_range|router_jitter_noise|pretraining_tp|ep_size",
            # These choose what transformers returns.
            r"use_cache|return_dict|output_(attentions|hidden_states|router_logits)",
            # A class of transformers derives keys from these, or a key that is read repeats them.
            r"max_window_layers|use_sliding_window|full_attention_interval|head_dim|qk_head_dim",
            r"index_topk_(freq|pattern)|index_skip_topk_offset|experts_per_token|initial_context_length",
            # A model reads these if it has a layer of that kind.
            r"num_key_value_heads|(moe_)?intermediate_size|num_experts_per_tok",
            # These shape a draft head, which changes no output.
            r"(.*_)?mtp(_.*)?|num_nextn_predict_layers|draft_vocab_size|eagle_.*",
        ]
    )
)
# The loader of a draft head reads these itself.
_KEYS_OF_HEADS = re.compile(
    r"dflash_config|block_size|num_(target_layers|anchors)|target_.*|markov_.*|.*confidence_head.*"
    r"|sample_from_anchor|is_neox_style"
)
# Such models are trained in transformers, often from the config.json of another architecture.
_FAMILIES_WITH_LEFTOVERS = ("llama", "qwen2", "qwen3", "qwen3_moe", "granitemoe")
_NEVER_LEFTOVERS = (
    # transformers reads this key in every family.
    "is_causal",
    # These announce tensors, which would be left out.
    *("attention_bias", "qkv_bias", "bias", "mlp_bias", "qk_norm", "use_qk_norm"),
    *("shared_intermediate_size", "shared_expert_intermediate_size"),
    # Qwen publishes this key for vLLM.
    "dual_chunk_attention_config",
)
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "attention")
_SPARSE_ATTENTION_TYPES = ("indexed_attention", "deepseek_sparse_attention")


class Described(NamedTuple):
    spec: DecoderSpec
    warnings: list[str]


def describe_checked(
    describe: Callable[[Any], DecoderSpec], config: CompletedConfig, is_draft_head: bool = False
) -> Described:
    """Calls a family's `describe`, and refuses a key that asks for another model than the result.

    A draft head changes no answer, so it never shortens the context.
    """
    keys = vars(config.text_model)
    spec, unread = _describe_watched(describe, keys)
    if is_draft_head:
        # In EAGLE, this is the bias of the projection that joins the head's inputs.
        unread.pop("bias", None)
        unread = {name: value for name, value in unread.items() if not _KEYS_OF_HEADS.fullmatch(name)}
        if attention := spec.find(AttentionSpec):
            # Trainers and servers of heads honour this key in every family.
            spec = replace(spec, rotary_size=rotated_size(spec.rope, attention.head_size))
    else:
        _check_layer_types(keys.get("layer_types") or [], spec)
    # A family takes RoPE's parameters as a whole, so that says nothing of each.
    rope = {name: value for name, value in spec.rope.items() if name not in ("type", "finetuned")}
    agreeing = _agreeing_values(spec, keys)
    ignored = {}
    for name, value in [*unread.items(), *rope.items()]:
        if not agreeing.get(name) or value is None or _agrees(name, value, agreeing[name], spec):
            continue
        if not _is_leftover(name, config):
            places = "there" if is_draft_head else "there or in 'hf_overrides'"
            raise ConfigError(
                f"config.json has {name!r}: {quote(value)}, but this model can be computed only with "
                f"{json.dumps(agreeing[name][0])}. If the key is a leftover, correct it {places}"
            )
        ignored[name] = value

    warnings = []
    for name, value in _keys_of_long_contexts(keys, unread, spec).items():
        length = _first_length(name, value)
        if length and length >= spec.max_context:
            continue
        if is_draft_head or _is_leftover(name, config):
            ignored[name] = value
        elif length:
            spec = replace(spec, max_context=length)
            warnings.append(f"{name!r} is not computed, so the context ends at {length}, where it sets in")
        else:
            raise ConfigError(f"config.json has {name!r}: {quote(value)}, which gives no length in tokens")
    warnings += [
        f"{name!r}: {quote(value)} is taken for a leftover of another architecture, and has no effect"
        for name, value in ignored.items()
    ]
    if unknown := _unknown_keys(config, unread, rope, agreeing):
        warnings.append(f"this engine does not know {quote(unknown)}, and computes without them")
    return Described(spec, warnings)


def _describe_watched(
    describe: Callable[[Any], DecoderSpec], keys: Mapping[str, Any]
) -> tuple[DecoderSpec, dict[str, Any]]:
    """Also returns the keys that have a value, and that `describe` has not read."""
    read: set[str] = set()

    class Watched(SimpleNamespace):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    spec = describe(Watched(**keys))
    return spec, {name: value for name, value in keys.items() if name not in read and value is not None}


def _is_leftover(name: str, config: CompletedConfig) -> bool:
    """Whether transformers defines this model, and computes it without the key."""
    keys = vars(config.text_model)
    is_defined_there = keys.get("model_type") in _FAMILIES_WITH_LEFTOVERS and not keys.get("auto_map")
    return is_defined_there and name not in (*config.declared_keys, *_NEVER_LEFTOVERS)


def _unknown_keys(
    config: CompletedConfig, unread: Mapping[str, Any], rope: Mapping[str, Any], agreeing: _Agreeing
) -> list[str]:
    known = {*agreeing, *ROPE_PARAMETERS, *_KEYS_OF_LONG_CONTEXTS, "layer_types", "num_hidden_layers"}
    # Many tools leave notes in config.json. Only code that comes with the checkpoint could read those.
    if not getattr(config.text_model, "auto_map", None):
        unread = {name: value for name, value in unread.items() if name in config.declared_keys}
    return sorted(
        name
        for name, value in {**unread, **rope}.items()
        if name not in known and value not in _OFF and not _IDLE_KEYS.fullmatch(name)
    )


def _agrees(name: str, value: Any, agreeing: tuple[Any, ...], spec: DecoderSpec) -> bool:
    if name == "partial_rotary_factor" and isinstance(value, int | float):
        return int(value * spec.rotary_size / agreeing[0]) == spec.rotary_size
    if isinstance(value, float) and isinstance(agreeing[0], float):
        return math.isclose(value, agreeing[0], rel_tol=1e-6)
    return value in agreeing


def _agreeing_values(spec: DecoderSpec, keys: Mapping[str, Any]) -> _Agreeing:
    """A key with no values is one that this model has no layer for."""
    mlp = spec.find(MlpSpec)
    return {
        **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"], _OFF),
        **dict.fromkeys(["attention_sinks", "layer_rope_theta", "no_rope_layers", "use_fope"], _OFF),
        **dict.fromkeys(["layer_scale", "ada_rms_norm_t_cond", "per_layer_config"], _OFF),
        **dict.fromkeys(["swiglu_limit", "swiglu_alpha", "mla_use_nope"], _OFF),
        **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling"], (1,)),
        "logit_scale": (1,),
        "is_causal": (True,),
        "position_embedding_type": ("rope",),
        "attn_type_list": ([1] * len(spec.layers),),
        "output_gate_type": ("silu", "swish") if spec.find(DeltaNetSpec) else (),
        "mlp_bias": (mlp.bias,) if mlp else (False,),
        **_of_attention(spec),
        **_of_experts(spec, keys),
    }


def _of_attention(spec: DecoderSpec) -> _Agreeing:
    attention = spec.find(AttentionSpec)
    latent = spec.find(LatentAttentionSpec)
    if attention:
        bias = attention.qkv_bias
        scale = attention.scale
        head_size = attention.head_size
    else:
        assert latent
        bias = latent.bias
        scale = latent.scale
        head_size = latent.rope_size
    has_norms = bool(attention and attention.qk_norm)
    norms_span_heads = bool(attention and attention.norms_span_heads)
    return {
        # No loader lets these switch off what an architecture always has, such as Qwen2's biases.
        **dict.fromkeys(["attention_bias", "qkv_bias", "bias"], (bias, False)),
        **dict.fromkeys(["qk_norm", "use_qk_norm"], (True,) if norms_span_heads else (has_norms, False)),
        "qk_norm_type": ("per_layer" if norms_span_heads else "per_head",),
        "attn_output_gate": (bool(attention and attention.gated),),
        "attention_multiplier": (scale,),
        "query_pre_attn_scalar": (round(scale**-2),) if scale else (),
        "partial_rotary_factor": (spec.rotary_size / head_size,),
        **dict.fromkeys(["rotary_dim", "rope_dim"], (spec.rotary_size,)),
        "rope_interleave": (bool(latent and latent.interleaved_rope),),
    }


def _of_experts(spec: DecoderSpec, keys: Mapping[str, Any]) -> _Agreeing:
    moe = spec.find(MoeSpec)
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    shared_sizes = ("shared_intermediate_size", "shared_expert_intermediate_size")
    placements = ("first_k_dense_replace", "moe_layer_freq", "decoder_sparse_step", "mlp_only_layers")
    routers = ("scoring_func", "topk_method", "use_routing_bias", "norm_topk_prob", "routed_scaling_factor")
    others = ("n_group", "topk_group", "n_shared_experts", "mlp_layer_types")
    if not moe:
        return dict.fromkeys([*counts, *shared_sizes, *placements, *routers, *others], ())
    routing = moe.routing
    shared_size = moe.shared.inner_size if moe.shared else 0
    is_sparse = [isinstance(layer.mlp, MoeSpec) for layer in spec.layers]
    return {
        **dict.fromkeys(counts, (routing.experts,)),
        **dict.fromkeys(shared_sizes, (shared_size,)),
        "n_shared_experts": (shared_size // moe.inner_size,),
        "scoring_func": ("sigmoid" if routing.sigmoid else "softmax",),
        "topk_method": ("noaux_tc" if moe.biased else "greedy",),
        "use_routing_bias": (moe.biased,),
        "norm_topk_prob": (routing.normalise,),
        "routed_scaling_factor": (routing.scale,),
        "n_group": (routing.groups,),
        "topk_group": (routing.top_groups,),
        "mlp_layer_types": (["sparse" if each else "dense" for each in is_sparse],),
        # transformers writes its default for this key beside the list, which then counts.
        "first_k_dense_replace": () if keys.get("mlp_layer_types") else (is_sparse.index(True),),
        "mlp_only_layers": ([index for index, each in enumerate(is_sparse) if not each], []),
        "moe_layer_freq": (1, [int(each) for each in is_sparse]),
        "decoder_sparse_step": (1,),
    }


def _check_layer_types(kinds: list[Any], spec: DecoderSpec) -> None:
    """A family that reads this key may tell only two kinds apart."""
    for index, (kind, layer) in enumerate(zip(kinds, spec.layers, strict=False)):
        agreeing = ["linear_attention"] if isinstance(layer.mixer, DeltaNetSpec) else [*_ATTENTION_TYPES]
        if isinstance(layer.mixer, LatentAttentionSpec):
            agreeing += _SPARSE_ATTENTION_TYPES
        if kind not in agreeing:
            raise ConfigError(
                f"config.json has {quote(kind)} for layer {index} in 'layer_types', which this model lacks"
            )


# Up to some length these change nothing. Each has the entries that give that length, if it is an object.
_KEYS_OF_LONG_CONTEXTS = {
    "dual_chunk_attention_config": ("chunk_size", "original_max_position_embeddings"),
    "llama_4_scaling": ("original_max_position_embeddings",),
    "llama_4_scaling_beta": ("original_max_position_embeddings",),
    "attention_chunk_size": (),
    "index_topk": (),
    "sliding_window": (),
}


def _keys_of_long_contexts(
    keys: Mapping[str, Any], unread: Mapping[str, Any], spec: DecoderSpec
) -> dict[str, Any]:
    given = dict(unread)
    if keys.get("layer_types") or keys.get("use_sliding_window") is False:
        given.pop("sliding_window", None)
    if spec.rope.get("llama_4_scaling_beta"):
        given["llama_4_scaling_beta"] = spec.rope
    return {name: given[name] for name in _KEYS_OF_LONG_CONTEXTS if given.get(name) not in _OFF}


def _first_length(name: str, value: Any) -> int | None:
    """The length at which this key sets in, or None if its value gives none."""
    entries = _KEYS_OF_LONG_CONTEXTS[name]
    lengths = [value[each] for each in entries if each in value] if isinstance(value, dict) else [value]
    are_valid = all(isinstance(length, int) and length > 0 for length in lengths)
    return min(lengths, default=None) if are_valid else None
