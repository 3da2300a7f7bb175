"""Makes the proposer that `speculative_config` asks for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_runtime.config import SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import Stream
from npu_runtime.layers.rotary import Rope, rotary_table
from npu_runtime.layers.weights import TensorSource, Weights
from npu_runtime.models.architecture import Architecture
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import LayerSpec
from npu_runtime.speculation import head_format
from npu_runtime.speculation.drafter import Drafter
from npu_runtime.speculation.heads import DraftHead, Eagle3Head, EagleHead, HeadSource, MtpHead
from npu_runtime.speculation.ngram import NgramProposer
from npu_runtime.speculation.proposer import Proposer
from npu_runtime.speculation.suffix import SuffixProposer
from npu_runtime.validation import quote, read_json_object

# From the name of a head to its folder and its tensors.
HeadFinder = Callable[[str], tuple[Path, TensorSource]]


def load_proposer(
    settings: SpeculativeConfig | None, weights: Weights, target: Decoder, find: HeadFinder
) -> Proposer:
    if settings is None:
        return Proposer()
    if not settings.has_head:
        return NgramProposer(settings) if settings.method == "ngram" else SuffixProposer(settings)
    if settings.model is None:
        head = _load_own_head(weights, target)
    else:
        folder, tensors = find(settings.model)
        loader = _HeadLoader(folder, replace(weights, source=tensors), target)
        head = {"mtp": loader.trained, "eagle": loader.eagle, "eagle3": loader.eagle3}[settings.method]()
    return Drafter(head, weights.ops, target.spec.hidden_size)


def _load_own_head(weights: Weights, target: Decoder) -> DraftHead:
    mtp = target.spec.mtp
    if mtp is None or not weights.has(f"{mtp.names.projection}.weight"):
        raise ConfigError(
            "this checkpoint has no MTP head; make one with `triton-npu train-mtp`, and name its folder as "
            "'model' in 'speculative_config'"
        )
    return MtpHead(HeadSource(weights, mtp.layer, target.stream, target), mtp.names)


def _named_taps(keys: dict[str, Any]) -> Any:
    match keys:
        # SpecForge names the layers whose outputs it reads, and vLLM those whose inputs.
        case {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [*before]}} if all(
            isinstance(each, int) for each in before
        ):
            return [layer + 1 for layer in before]
    return keys.get("eagle_aux_hidden_state_layer_ids")


@dataclass(frozen=True)
class _HeadLoader:
    folder: Path
    weights: Weights
    target: Decoder

    def trained(self) -> DraftHead:
        config = head_format.HeadConfig.read(self.folder)
        self._check_fit(config.hidden_size, config.vocab_size)
        source = self._source(config.layer, config.epsilon, config.rope, config.head_size)
        return MtpHead(replace(source, draft_vocab_size=config.draft_vocab_size), head_format.NAMES)

    def eagle(self) -> DraftHead:
        return EagleHead(self._published_source())

    def eagle3(self) -> DraftHead:
        keys, layers = read_json_object(self.folder / "config.json"), len(self.target.spec.layers)
        taps = _named_taps(keys) or [2, layers // 2, layers - 3]
        if not (isinstance(taps, list) and all(tap in range(layers) for tap in taps)):
            raise ConfigError(f"the EAGLE-3 head reads the layers {quote(taps)}, but the model has {layers}")
        vocab_size = keys.get("draft_vocab_size") or self.target.spec.vocab_size
        source = replace(self._published_source(), draft_vocab_size=vocab_size)
        return Eagle3Head(source, tuple(taps), bool(keys.get("norm_before_residual")))

    def _published_source(self) -> HeadSource:
        spec = Architecture(self.folder).spec
        if len(spec.layers) != 1:
            raise ConfigError(f"{self.folder} has {len(spec.layers)} layers, but an EAGLE head has one")
        self._check_fit(spec.hidden_size, spec.vocab_size)
        return self._source(spec.layers[0], spec.epsilon, spec.rope, spec.rotary_size)

    def _source(self, layer: LayerSpec, epsilon: float, rope: Rope, rotary_size: int) -> HeadSource:
        ranks, stream = self.weights.groups.tensor.size, self.target.stream
        if not layer.mixer.splits_over(ranks):
            raise ConfigError(
                f"'tensor_parallel_size' ({ranks}) does not divide the draft head's attention heads"
            )
        cos_sin = self.weights.ops.place(rotary_table(rope, rotary_size, len(stream.cos_sin)))
        return HeadSource(self.weights, layer, Stream(stream.hidden_size, epsilon, 0, cos_sin), self.target)

    def _check_fit(self, hidden_size: int, vocab_size: int) -> None:
        spec = self.target.spec
        if (hidden_size, vocab_size) != (spec.hidden_size, spec.vocab_size):
            raise ConfigError(
                f"the head in {self.folder} is for a model of width {hidden_size} with {vocab_size} tokens, "
                f"but this one has {spec.hidden_size} and {spec.vocab_size}"
            )
