"""Tables for rotary position embeddings, from the `rope_parameters` of a config.json."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_runtime.errors import ConfigError

Rope = Mapping[str, Any]


def rotary_table(rope: Rope, size: int, max_positions: int) -> Tensor:
    """Returns [max_positions, size] in float32: the cosines, then the sines."""
    kind = rope["rope_type"]
    if kind not in _SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}")
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
    frequencies, magnitude = _SCALINGS[kind](frequencies, rope)
    angles = torch.outer(torch.arange(max_positions).float(), frequencies).numpy()
    # On a busy machine torch's first cosine can be inexact in one thread's share (pytorch issue 188792).
    return torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)) * magnitude


def rotated_size(rope: Rope, head_size: int) -> int:
    """The number of each head's features that turn, in an architecture that may leave some as they are."""
    share = rope.get("partial_rotary_factor", 1)
    size = int(head_size * share)
    if not 0 < size <= head_size or size % 2:
        raise ConfigError(
            f"config.json: 'partial_rotary_factor' is {share}, which would rotate {size} of a head's "
            f"{head_size} features; it must give an even number from 2 to {head_size}"
        )
    return size


def context_length(rope: Rope, max_position_embeddings: int) -> int:
    # Qwen's instructions for turning YaRN on leave `max_position_embeddings` at the unscaled length.
    if rope["rope_type"] == "yarn":
        return max(max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return max_position_embeddings


def yarn_sharpening(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _blend(frequencies: Tensor, factor: float, slowed_share: Tensor) -> Tensor:
    return torch.lerp(frequencies, frequencies / factor, slowed_share.clamp(0, 1))


def _llama3(frequencies: Tensor, rope: Rope) -> tuple[Tensor, float]:
    """Slows the frequencies that turned only a few times within the original context."""
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    few = rope["low_freq_factor"]
    many = rope["high_freq_factor"]
    return _blend(frequencies, rope["factor"], (many - turns) / (many - few)), 1


def _yarn(frequencies: Tensor, rope: Rope) -> tuple[Tensor, float]:
    """Slows the low frequencies along a ramp over the pairs, and sharpens attention (arXiv 2309.00071)."""
    pairs = len(frequencies)
    factor = rope["factor"]

    def pair_with(turns: float) -> float:
        """The index of the pair that turns this often within the original context."""
        return pairs * math.log(
            rope["original_max_position_embeddings"] / (turns * math.tau), rope["rope_theta"]
        )

    first = pair_with(rope.get("beta_fast") or 32)
    last = pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    ramp = (torch.arange(pairs) - first) / (last - first or 0.001)

    if rope.get("attention_factor") is not None:
        magnitude = rope["attention_factor"]
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_sharpening(factor, rope["mscale"]) / yarn_sharpening(factor, rope["mscale_all_dim"])
    else:
        magnitude = yarn_sharpening(factor, 1)
    return _blend(frequencies, factor, ramp), magnitude


_SCALINGS: dict[str, Callable[[Tensor, Rope], tuple[Tensor, float]]] = {
    "default": lambda frequencies, rope: (frequencies, 1),
    "linear": lambda frequencies, rope: (frequencies / rope["factor"], 1),
    "llama3": _llama3,
    "yarn": _yarn,
}
