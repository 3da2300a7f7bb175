"""Published EAGLE and EAGLE-3 heads, in the layouts of EAGLE, SpecForge and `speculators`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Outputs
from npu_runtime.models.decoder import States
from npu_runtime.speculation.heads import Drafted, DraftHead, HeadFolder, HeadSource
from npu_runtime.validation import quote, read_json_object


class EagleHead(DraftHead):
    """It has no norm before its attention, and none at its end."""

    def __init__(self, source: HeadSource) -> None:
        weights, width = source.weights, source.constants.hidden_size
        super().__init__(source, "layers.0", width)
        self._prefer_own_embedding()
        self._projection = weights.linear([Outputs.all("fc", width)], 2 * width, weights.has("fc.bias"))

    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = self._projection(self._ops.concat([self._embedding(token_ids), hidden]))
        return x, x

    def leave(self, x: Tensor, residual: Tensor) -> Drafted:
        total = self._ops.add(x, residual)
        return Drafted(total, total)


class Eagle3Head(DraftHead):
    """It starts from several of the model's inner states, and its attention reads the embedding too."""

    def __init__(self, source: HeadSource, taps: tuple[int, ...], norm_before_residual: bool) -> None:
        weights, width = source.weights, source.constants.hidden_size
        block = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        super().__init__(source, block, 2 * width)
        self._prefer_own_embedding()
        self.taps, self._norm_before_residual = taps, norm_before_residual
        self._projection = weights.linear([Outputs.all("fc", width)], len(taps) * width)
        self._embedding_norm = self._norm(f"{block}.input_layernorm")
        self._hidden_norm, self._output_norm = self._norm(f"{block}.hidden_norm"), self._norm("norm")

    def condition(self, states: States) -> Tensor:
        return self._projection(self._ops.concat(states.tapped))

    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(hidden)
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), normed])
        return both, normed if self._norm_before_residual else hidden

    def leave(self, x: Tensor, residual: Tensor) -> Drafted:
        return Drafted(*self._output_norm.add(x, residual))


def load(folder: HeadFolder) -> DraftHead:
    return EagleHead(_source(folder))


def load_version_3(folder: HeadFolder) -> DraftHead:
    keys, layers = read_json_object(folder.path / "config.json"), len(folder.target.spec.layers)
    taps = _named_taps(keys) or [2, layers // 2, layers - 3]
    if not (isinstance(taps, list) and all(tap in range(layers) for tap in taps)):
        raise ConfigError(f"the EAGLE-3 head reads the layers {quote(taps)}, but the model has {layers}")
    vocab_size = keys.get("draft_vocab_size") or folder.target.spec.vocab_size
    if not isinstance(vocab_size, int) or vocab_size < 1:
        raise ConfigError(f"{folder.path / 'config.json'}: 'draft_vocab_size' cannot be {quote(vocab_size)}")
    source = replace(_source(folder), draft_vocab_size=vocab_size)
    return Eagle3Head(source, tuple(taps), bool(keys.get("norm_before_residual")))


def _source(folder: HeadFolder) -> HeadSource:
    spec = Architecture(folder.path).spec
    if len(spec.layers) != 1:
        raise ConfigError(f"{folder.path} has {len(spec.layers)} layers, but an EAGLE head has one")
    folder.check_fit(spec.hidden_size, spec.vocab_size)
    # A head sees what the model's first block table keeps, so it has no window of its own.
    layer = spec.layers[0].with_window(0)
    return folder.source(layer, spec.epsilon, spec.rope, spec.rotary_size)


def _named_taps(keys: dict[str, Any]) -> Any:
    match keys:
        # SpecForge names the layers whose outputs it reads, and vLLM those whose inputs.
        case {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [*before]}} if all(
            isinstance(each, int) for each in before
        ):
            return [layer + 1 for layer in before]
    return keys.get("eagle_aux_hidden_state_layer_ids")
