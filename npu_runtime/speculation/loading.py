"""Makes the proposer that `speculative_config` asks for. `METHODS` says where each one is."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from npu_runtime.config import METHODS, SpeculativeConfig
from npu_runtime.layers.weights import Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.platforms.traits import Traits
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.speculation.head_files import HeadFiles
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.heads import DraftHead, Target
from npu_runtime.speculation.mtp import find_built_in
from npu_runtime.speculation.proposer import HeadProposer, HostProposer
from npu_runtime.speculation.rotation import load_turn_back
from npu_runtime.speculation.watched_tensors import WatchedTensors
from npu_runtime.validation import quote


def load_host_proposer(settings: SpeculativeConfig | None) -> HostProposer:
    if settings is None or settings.lookup is None:
        return HostProposer()
    proposer: HostProposer = _resolve(settings.lookup)(settings)
    return proposer


def load_separate_head(
    weights: Weights, target: Target, traits: Traits, files: HeadFiles | None
) -> HeadProposer | None:
    """Call this before the model loads, which takes minutes, so that a wrong head is refused at once.

    `files` are those of the head that the settings name, if they name one. A built-in head shares the model's
    rotary table, so it is loaded later, and only its presence is checked here.
    """
    settings = traits.config.speculative_config
    if settings is None or not settings.has_head:
        return None
    if files is None:
        find_built_in(weights, target.spec)
        return None
    tensors = WatchedTensors(files.tensors)
    weights = replace(weights, source=tensors)
    if traits.quantises_draft_heads and traits.dtype.itemsize == 2:
        # The model checks each draft, so the rounding can cost only acceptance, and it saves more time.
        weights = replace(weights, bits_at_load=weights.bits_at_load or 8)
    turn_back = None
    if files.rotation:
        turn_back = load_turn_back(replace(weights, source=files.rotation), target.spec.hidden_size)
    folder = HeadFolder(files.folder, weights, target, traits, tensors, turn_back)
    head: DraftHead | HeadProposer = _resolve(METHODS[settings.method].head)(folder)
    # The other ranks leave out the biases that only the first adds.
    if weights.groups.tensor.rank == 0 and (unused := tensors.left_out(files.names)):
        raise folder.refusal(
            f"has the tensors {quote(unused)}, for which the method {settings.method!r} has no use with this "
            "config.json; without them its drafts would be wrong"
        )
    return head if isinstance(head, HeadProposer) else Drafter(head, weights.ops, head.hidden_size)


def load_head_proposer(
    settings: SpeculativeConfig | None, weights: Weights, model: Decoder, separate_head: HeadProposer | None
) -> HeadProposer | None:
    if settings is None or not settings.has_head:
        return None
    proposer = separate_head
    if proposer is None:
        head: DraftHead = _resolve(METHODS[settings.method].built_in_head)(weights, model)
        proposer = Drafter(head, weights.ops, head.hidden_size)
    proposer.attach(model)
    return proposer


def _resolve(name: str | None) -> Any:
    return resolve_name(f"{__package__}.{name}")
