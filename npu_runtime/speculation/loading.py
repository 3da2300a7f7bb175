"""Makes the proposer that `speculative_config` asks for. `METHODS` in config.py says where each one is."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from npu_runtime.config import METHODS, SpeculativeConfig
from npu_runtime.layers.weights import TensorSource, Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.speculation.heads import HeadFolder
from npu_runtime.speculation.proposer import Proposer

# From the name of a head to its folder and its tensors.
HeadFinder = Callable[[str], tuple[Path, TensorSource]]


def load_proposer(
    settings: SpeculativeConfig | None, weights: Weights, target: Decoder, find: HeadFinder
) -> Proposer:
    if settings is None:
        return Proposer()
    method = METHODS[settings.method]
    if method.proposer:
        proposer: Proposer = _resolve(method.proposer)(settings)
        return proposer
    if settings.model:
        path, tensors = find(settings.model)
        head = _resolve(method.head)(HeadFolder(path, replace(weights, source=tensors), target))
    else:
        head = _resolve(method.built_in_head)(weights, target)
    return Drafter(head, weights.ops, target.spec.hidden_size)


def _resolve(name: str | None) -> Any:
    return resolve_name(f"{__package__}.{name}")
