"""Loads a head from `triton-npu train-mtp`."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.layers.vocabulary import Embedding
from npu_runtime.layers.weights import Outputs
from npu_runtime.models.decoder import States
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.head_format import NAMES, HeadConfig
from npu_runtime.speculation.heads import DraftHead, HeadSource
from npu_runtime.speculation.mtp import MtpHead


class TappingHead(MtpHead):
    """Version 2 has an embedding of its own, and adds the inputs of earlier layers to the final state."""

    def __init__(self, source: HeadSource, taps: tuple[int, ...]) -> None:
        super().__init__(source, NAMES)
        weights = source.weights
        width = source.constants.hidden_size
        self.taps = taps
        self._own_embedding = Embedding.load(
            weights, "embed_tokens.weight", (source.target.spec.vocab_size, width)
        )
        self._tap_norms = [self._load_norm(f"tap_norms.{index}") for index in range(len(taps))]
        self._tap_projection = weights.linear([Outputs.all("tap_fc", width)], len(taps) * width)

    def initial_hidden(self, states: States) -> Tensor:
        normed = [norm(tapped) for norm, tapped in zip(self._tap_norms, states.tapped, strict=True)]
        return self._ops.add(states.hidden, self._tap_projection(self._ops.concat(normed)))


def load(folder: HeadFolder) -> DraftHead:
    config = HeadConfig.read(folder.path)
    source = folder.source(config.spec(folder.target.max_positions))
    source = replace(source, draft_vocab_size=config.draft_vocab_size)
    if config.version == 1:
        return MtpHead(source, NAMES)
    layers = len(folder.target.spec.layers)
    if max(config.taps) >= layers:
        raise folder.refusal(f"reads the layers {list(config.taps)}, but the model has {layers}")
    return TappingHead(source, config.taps)
