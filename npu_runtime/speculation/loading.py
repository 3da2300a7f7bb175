"""Makes the proposer that `speculative_config` asks for. `METHODS` in config.py says where each one is."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from npu_runtime.config import METHODS, SpeculativeConfig
from npu_runtime.layers.weights import Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.speculation.drafter import Drafter, DraftsFromHead
from npu_runtime.speculation.head_files import HeadFiles
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.heads import Target
from npu_runtime.speculation.proposer import HeadProposer, HostProposer


def load_host_proposer(settings: SpeculativeConfig | None) -> HostProposer:
    if settings is None:
        return HostProposer()
    if settings.has_head:
        return DraftsFromHead()
    proposer: HostProposer = _resolve(METHODS[settings.method].proposer)(settings)
    return proposer


def load_head_proposer(
    settings: SpeculativeConfig | None, weights: Weights, model: Decoder, files: HeadFiles | None
) -> HeadProposer | None:
    """`files` are those of the head that the settings name, if they name one."""
    if settings is None or not settings.has_head:
        return None
    method = METHODS[settings.method]
    if files:
        target = Target(model.spec, len(model.constants.cos_sin), model.dispatcher)
        head = _resolve(method.head)(HeadFolder(files.folder, replace(weights, source=files.tensors), target))
    else:
        head = _resolve(method.built_in_head)(weights, model)
    head.attach(model)
    return Drafter(head, weights.ops, model.spec.hidden_size)


def _resolve(name: str | None) -> Any:
    return resolve_name(f"{__package__}.{name}")
