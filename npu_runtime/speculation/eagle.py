"""Published EAGLE and EAGLE-3 heads, in the layouts of EAGLE, SpecForge and `speculators`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.errors import ConfigError
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.weights import Outputs
from npu_runtime.models.decoder import States
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.heads import DraftHead, HeadOutput, HeadSource
from npu_runtime.validation import quote, read_json_object

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


class EagleHead(DraftHead):
    """An EAGLE head has no norm before its attention, and none after its layer."""

    def __init__(self, source: HeadSource) -> None:
        weights = source.weights
        width = source.constants.hidden_size
        super().__init__(source, "layers.0", width)
        self._load_embedding_if_stored()
        self._projection = weights.linear([Outputs.all("fc", width)], 2 * width, weights.has("fc.bias"))

    def before_layer(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = self._projection(self._ops.concat([self._embedding(token_ids), hidden]))
        return x, x

    def after_layer(self, x: Tensor, residual: Tensor) -> HeadOutput:
        total = self._ops.add(x, residual)
        return HeadOutput(total, total)


class Eagle3Head(DraftHead):
    """An EAGLE-3 head starts from the inputs of several layers, and its attention reads the embedding."""

    reads_last_layer = False

    def __init__(self, source: HeadSource, taps: tuple[int, ...], norm_before_residual: bool) -> None:
        weights = source.weights
        width = source.constants.hidden_size
        layer_name = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        super().__init__(source, layer_name, 2 * width)
        self._load_embedding_if_stored()
        self.taps = taps
        self._norm_before_residual = norm_before_residual
        self._projection = weights.linear([Outputs.all("fc", width)], len(taps) * width)
        self._embedding_norm = self._load_norm(f"{layer_name}.input_layernorm")
        self._hidden_norm = self._load_norm(f"{layer_name}.hidden_norm")
        self._output_norm = self._load_norm("norm")

    def initial_hidden(self, states: States) -> Tensor:
        return self._projection(self._ops.concat(states.tapped))

    def before_layer(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(hidden)
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), normed])
        return both, normed if self._norm_before_residual else hidden

    def after_layer(self, x: Tensor, residual: Tensor) -> HeadOutput:
        return HeadOutput(*self._output_norm.add(x, residual))


def load(folder: HeadFolder) -> DraftHead:
    return EagleHead(folder.source(_read_spec(folder)))


def load_version_3(folder: HeadFolder) -> DraftHead:
    path = folder.path / "config.json"
    keys = read_json_object(path)
    num_layers = len(folder.target.spec.layers)
    taps = _named_taps(keys) or [2, num_layers // 2, num_layers - 3]
    if not (isinstance(taps, list) and all(tap in range(num_layers) for tap in taps)):
        raise ConfigError(f"the EAGLE-3 head reads the layers {quote(taps)}, but the model has {num_layers}")
    vocab_size = keys.get("draft_vocab_size") or folder.target.spec.vocab_size
    if not isinstance(vocab_size, int) or vocab_size < 1:
        raise ConfigError(f"{path}: 'draft_vocab_size' cannot be {quote(vocab_size)}")
    source = replace(folder.source(_read_spec(folder)), draft_vocab_size=vocab_size)
    if not isinstance(source.layer.mixer, AttentionSpec):
        raise folder.refusal("has latent attention, which cannot take EAGLE-3's input of twice the width")
    return Eagle3Head(source, tuple(taps), bool(keys.get("norm_before_residual")))


def _read_spec(folder: HeadFolder) -> DecoderSpec:
    try:
        return Architecture(folder.path, is_draft_head=True).spec
    except ConfigError as cause:
        # The message may speak only of "config.json", which would be taken for the model's.
        raise folder.refusal(f"cannot be used: {cause}") from None


def _named_taps(keys: dict[str, Any]) -> Any:
    """The layers whose inputs the head reads, or None if its config.json names none."""
    nested = keys.get("eagle_config")
    outputs_of = nested.get(_TAPS_KEY) if isinstance(nested, dict) else None
    if outputs_of is None:
        return keys.get(_TAPS_KEY)
    if not (isinstance(outputs_of, list) and all(isinstance(layer, int) for layer in outputs_of)):
        raise ConfigError(f"the EAGLE-3 head's {_TAPS_KEY!r} must list layers, not be {quote(outputs_of)}")
    # SpecForge's `eagle_config` names the layers whose outputs it reads, and vLLM those whose inputs.
    return [layer + 1 for layer in outputs_of]
