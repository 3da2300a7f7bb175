"""Fits a model and its settings to a chip, or refuses them before anything is loaded."""

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.ascend.chip import Chip
from npu_runtime.platforms.traits import LatentShape, ModelShape

# Attention takes a key's rotated part as a tensor of its own only if the rest has this size.
SPLIT_KEY_SIZE = 128

_HEAD_SIZE_STEP = 16
_INT8_HEAD_SIZE_STEP = 32
_MAX_HEADS_PER_INT8_KV_HEAD = 64
_MAX_HEADS = 256
_MAX_PACKED_HEAD_SIZE = 256
_LATENT_SIZE = 512
_LATENT_ROPE_SIZE = 64
_MAX_LATENT_HEADS = 128
_MAX_EXPANDED_HEAD_SIZE = 256
_INDEX_HEAD_SIZE = 128
_MAX_INDEX_HEADS = 64
_CHOSEN_COUNTS = {*range(1, 2048), *range(2048, 8193, 1024)}
_SINK_HEAD_SIZES = {torch.bfloat16: (64, 128), torch.float16: (64,)}
_MAX_DELTA_HEADS, _MAX_DELTA_HEAD_SIZE = 64, 128
_MAX_EXPERTS, _GROUP_STEP = 2048, 32
_MAX_GROUPED_EXPERTS = 1024


def check_architecture(chip: Chip, model: ModelShape) -> None:
    if model.latent and "latent_attention" not in chip.attention_operators:
        raise ConfigError(
            f"{chip.name} cannot run this model: it has no latent attention (MLA), which needs an A2 or an A3"
        )


def check_int8_cache(chip: Chip, model: ModelShape) -> None:
    if not chip.has_int8_cache:
        cause = "its attention calls read only floats"
    elif model.latent:
        cause = "its latent attention (MLA) has no call that takes a scale for each token of a paged cache"
    elif model.sinks:
        cause = "its attention takes sinks only with a cache of floats"
    elif model.head_size % _INT8_HEAD_SIZE_STEP:
        cause = f"it needs a head size that is a multiple of {_INT8_HEAD_SIZE_STEP}, not {model.head_size}"
    elif model.heads > _MAX_HEADS_PER_INT8_KV_HEAD * model.kv_heads:
        cause = f"at most {_MAX_HEADS_PER_INT8_KV_HEAD} query heads may share a KV head"
    else:
        return
    raise ConfigError(f"model.json: 'kv_cache_dtype' cannot be int8 on {chip.name}, since {cause}; remove it")


def check_layout(chip: Chip, config: EngineConfig, model: ModelShape) -> None:
    # The ranks of a replica compute together, and so do all replicas if they share experts.
    together = config.world_size if model.routing else config.tensor_parallel_size
    if config.ranks_per_node % together and not chip.groups_span_hosts:
        raise ConfigError(
            f"{together} ranks would compute together across hosts, but on {chip.name} HCCL's all-gather and "
            "reduce-scatter stay within one host; set 'nnodes' to 1"
        )


def unfit_operators(chip: Chip, model: ModelShape, dtype: torch.dtype) -> list[str]:
    """Those whose fused calls do not take this model's sizes."""
    fits = {}
    if model.pooling:
        fits["packed_attention"] = model.head_size <= _MAX_PACKED_HEAD_SIZE
    if model.tower:
        fits["packed_attention"] = model.tower.head_size <= _MAX_PACKED_HEAD_SIZE
    if model.sinks:
        fits["paged_attention"] = chip.takes_sinks and model.head_size in _SINK_HEAD_SIZES[dtype]
    if indexer := model.indexer:
        fits["sparse_attention"] = _takes_absorbed_queries(model)
        fits["choose_positions"] = (
            indexer.head_size == _INDEX_HEAD_SIZE
            and indexer.heads <= _MAX_INDEX_HEADS
            and indexer.positions in _CHOSEN_COUNTS
        )
    elif model.latent:
        fits["latent_attention"] = _takes_absorbed_queries(model) and _takes_expanded_keys(model.latent)
    if recurrent := model.recurrent:
        fits["gated_delta_rule"] = (
            dtype == torch.bfloat16
            and recurrent.value_heads <= _MAX_DELTA_HEADS
            and max(recurrent.key_size, recurrent.value_size) <= _MAX_DELTA_HEAD_SIZE
        )
    if routing := model.routing:
        group = routing.experts // routing.groups
        fits["route"] = (
            (group + -group % _GROUP_STEP) * routing.groups <= _MAX_EXPERTS
            and (group > 1 or routing.groups == 1)
            and routing.experts % chip.expert_count_step == 0
        )
        fits["experts"] = (
            routing.experts <= _MAX_GROUPED_EXPERTS
            and model.expert_size % chip.expert_width_step == 0
            and model.hidden_size % chip.expert_hidden_step == 0
        )
    return [name for name, fit in fits.items() if not fit]


def _takes_absorbed_queries(model: ModelShape) -> bool:
    assert model.latent
    rope_size, query_size, value_size = model.latent
    return (
        (model.head_size, rope_size) == (_LATENT_SIZE, _LATENT_ROPE_SIZE)
        and model.heads <= _MAX_LATENT_HEADS
        and query_size % _HEAD_SIZE_STEP == value_size % _HEAD_SIZE_STEP == 0
    )


def _takes_expanded_keys(latent: LatentShape) -> bool:
    """A prefill's values must be as wide as its keys, or as their part that is not rotated."""
    if latent.query_size == SPLIT_KEY_SIZE:
        return latent.value_size == SPLIT_KEY_SIZE
    return latent.query_size + latent.rope_size == latent.value_size <= _MAX_EXPANDED_HEAD_SIZE


def choose_dtype(chip: Chip, config: EngineConfig, requested: torch.dtype) -> torch.dtype:
    if requested in chip.dtypes:
        return requested
    if config.dtype == "auto":
        return chip.dtypes[0]
    valid = ", ".join(str(dtype).removeprefix("torch.") for dtype in chip.dtypes)
    raise ConfigError(
        f"model.json: 'dtype' cannot be {config.dtype!r} on {chip.name}; choose from auto, {valid}"
    )


def check_attention(chip: Chip, config: EngineConfig, model: ModelShape) -> None:
    if (config.max_num_seqs or 0) > chip.max_sequences:
        raise ConfigError(
            f"model.json: the largest valid 'max_num_seqs' on {chip.name} is {chip.max_sequences}"
        )
    if model.latent or model.pooling:
        return
    if model.head_size % _HEAD_SIZE_STEP or model.head_size > chip.max_head_size:
        limit = f"head sizes in steps of {_HEAD_SIZE_STEP} up to {chip.max_head_size}, not {model.head_size}"
    elif model.heads > (most := min(_MAX_HEADS, chip.max_query_width // model.head_size)):
        limit = f"up to {most} heads of this size, not {model.heads}"
    else:
        return
    raise ConfigError(
        f"attention on {chip.name} takes {limit}; to run this model slowly, "
        'set "fallback_operators": ["paged_attention"] in model.json'
    )


def choose_block_size(chip: Chip, config: EngineConfig, model: ModelShape) -> int:
    valid = [size for size in chip.block_sizes if size * model.head_size <= chip.max_block_elements]
    asked = config.block_size or valid[0]
    if asked not in valid:
        nearest = min(valid, key=lambda size: abs(size - asked))
        raise ConfigError(
            f"model.json: 'block_size' cannot be {asked} on {chip.name} "
            f"with heads of size {model.head_size}: the nearest valid value is {nearest}"
        )
    return asked
