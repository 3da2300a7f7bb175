"""Published EAGLE, EAGLE-3 and 3.1 heads, in the layouts of EAGLE, SpecForge, `speculators` and DeepSpec."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Outputs
from npu_runtime.models.decoder import States
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.head_keys import HeadKeys
from npu_runtime.speculation.heads import DraftHead, HeadOutput, HeadSource


class Eagle3Keys(HeadKeys):
    # Without this, the head has no `fc`, and starts from the model's last state.
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all taps
    fc_norm: bool = False  # a norm for each tap
    norm_output: bool = False  # whether the next pass starts from the state after the last norm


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

    def __init__(self, source: HeadSource, taps: tuple[int, ...], keys: Eagle3Keys) -> None:
        weights = source.weights
        width = source.constants.hidden_size
        layer_name = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        super().__init__(source, layer_name, 2 * width)
        self._load_embedding_if_stored()
        self.taps = taps
        self.reads_last_layer = not taps
        self._keys = keys
        self._fusion = _Fusion(source, len(taps), keys) if taps else None
        self._embedding_norm = self._load_norm(f"{layer_name}.input_layernorm")
        self._hidden_norm = self._load_norm(f"{layer_name}.hidden_norm")
        self._output_norm = self._load_norm("norm")

    def initial_hidden(self, states: States) -> Tensor:
        return self._fusion(states.tapped) if self._fusion else states.hidden

    def before_layer(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(hidden)
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), normed])
        return both, normed if self._keys.norm_before_residual else hidden

    def after_layer(self, x: Tensor, residual: Tensor) -> HeadOutput:
        normed, total = self._output_norm.add(x, residual)
        return HeadOutput(normed, normed if self._keys.norm_output else total)


class _Fusion:
    """Makes one state of the head's width from the model's taps."""

    def __init__(self, source: HeadSource, count: int, keys: Eagle3Keys) -> None:
        weights = source.weights
        constants = source.constants
        tap_width = source.target.spec.hidden_size

        def load_norm(name: str, width: int) -> RmsNorm:
            return RmsNorm(weights.under(name), width, constants.epsilon, constants.norm_offset)

        self._ops = weights.ops
        self._turn_back = source.turn_back
        self._tap_norms = [load_norm(f"fc_norm.{tap}", tap_width) for tap in range(count) if keys.fc_norm]
        self._joint_norm = load_norm("input_norm", count * tap_width) if keys.norm_before_fc else None
        self._projection = weights.linear(
            [Outputs.all("fc", constants.hidden_size)], count * tap_width, weights.has("fc.bias")
        )

    def __call__(self, tapped: list[Tensor]) -> Tensor:
        if self._turn_back:
            tapped = list(map(self._turn_back, tapped))
        if self._tap_norms:
            tapped = [norm(state) for norm, state in zip(self._tap_norms, tapped, strict=True)]
        joined = self._ops.concat(tapped)
        return self._projection(self._joint_norm(joined) if self._joint_norm else joined)


def load(folder: HeadFolder) -> DraftHead:
    source = folder.source(folder.read_spec())
    # A head that was saved as a whole Llama layer has this norm, which no trainer or server applies.
    folder.tensors.declare_idle("layers.0.input_layernorm.")
    if folder.weights.has("lm_head.weight"):
        source = replace(source, draft_vocab_size=folder.target.spec.vocab_size)
    return EagleHead(source)


def load_version_3(folder: HeadFolder) -> DraftHead:
    keys = Eagle3Keys.read(folder.path)
    if keys.fc_norm and keys.norm_before_fc:
        raise folder.refusal("sets both 'fc_norm' and 'norm_before_fc', which exclude each other")
    model = folder.target.spec
    num_layers = len(model.layers)
    if keys.use_aux_hidden_state:
        taps = keys.taps(num_layers, default=[2, num_layers // 2, num_layers - 3])
    elif folder.turn_back:
        raise folder.refusal("reads the model's last state, which QuaRot has changed beyond recovery")
    else:
        taps = ()
        folder.tensors.declare_idle("fc.")
    source = folder.source(folder.read_spec(), keys.target_hidden_size if taps else None)
    if not isinstance(source.layer.mixer, AttentionSpec):
        raise folder.refusal("has latent attention, which cannot take EAGLE-3's input of twice the width")
    return Eagle3Head(replace(source, draft_vocab_size=keys.draft_vocab_size or model.vocab_size), taps, keys)
