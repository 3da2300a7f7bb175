"""Fits a model and its settings to a chip, or refuses them before anything is loaded."""

import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.ascend.chips import Chip
from npu_runtime.platforms.platform import ModelShape

_HEAD_SIZE_STEP = 16
_MAX_HEADS, _MAX_HEADS_PER_KV_HEAD = 256, 64
_MAX_SEQUENCES = 4096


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
    if (config.max_num_seqs or 0) > _MAX_SEQUENCES:
        raise ConfigError(f"model.json: the largest valid 'max_num_seqs' on {chip.name} is {_MAX_SEQUENCES}")
    if model.head_size % _HEAD_SIZE_STEP or model.head_size > chip.max_head_size:
        limit = f"head sizes in steps of {_HEAD_SIZE_STEP} up to {chip.max_head_size}, not {model.head_size}"
    elif model.heads > min(_MAX_HEADS, model.kv_heads * _MAX_HEADS_PER_KV_HEAD):
        limit = f"up to {_MAX_HEADS} heads and {_MAX_HEADS_PER_KV_HEAD} for each KV head, not {model.heads}"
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
