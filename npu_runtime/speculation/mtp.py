"""Multi-token prediction: the head inside a checkpoint, whose layout trained heads share."""

from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.vocabulary import Embedding, LogitHead, Shape
from npu_runtime.layers.weights import Outputs, TensorSource, Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import DecoderSpec, MtpNames, MtpSpec
from npu_runtime.speculation.heads import DraftHead, HeadOutput, HeadSource, Target
from npu_runtime.speculation.rotation import load_gains

_COMPARED_ROWS = 4096


class MtpHead(DraftHead):
    def __init__(self, source: HeadSource, names: MtpNames) -> None:
        weights = source.weights
        width = source.constants.hidden_size
        super().__init__(source, names.layer, width)
        self._embedding_norm = self._load_norm(names.embedding_norm)
        self._hidden_norm = self._load_norm(names.hidden_norm)
        self._projection = weights.linear([Outputs.all(names.projection, width)], 2 * width)
        self._input_norm = self._load_norm(f"{names.layer}.input_layernorm")
        self._output_norm = self._load_norm(names.norm)
        # DeepSeek's head stores copies of the model's embedding and logit head, which need no memory.
        # After QuaRot the logit heads differ, since each has another norm folded into it.
        shape = (source.target.spec.vocab_size, width)
        if names.embedding and _differs(weights, names.embedding, "model.embed_tokens", shape):
            self._own_embedding = Embedding.load(weights, f"{names.embedding}.weight", shape)
        if names.logits and _differs(weights, names.logits, "lm_head", shape):
            self._own_logits = LogitHead.load(weights, f"{names.logits}.weight", shape)
        self._restore_gains = load_gains(weights, width) if names.logits else None

    def before_layer(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self._restore_gains:
            hidden = self._restore_gains(hidden)
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), self._hidden_norm(hidden)])
        return self._input_norm.add(self._projection(both), None)

    def after_layer(self, x: Tensor, residual: Tensor) -> HeadOutput:
        normed, _ = self._output_norm.add(x, residual)
        return HeadOutput(normed, normed)


def _differs(weights: Weights, own: str, original: str, shape: Shape) -> bool:
    """Whether the head stores the module `own`, and that is not a copy of the model's `original`."""
    if not weights.has(f"{own}.weight"):
        return False
    if not weights.has(f"{original}.weight"):
        return True
    # They are compared in slices, since each matrix takes gigabytes in float32.
    for start in range(0, shape[0], _COMPARED_ROWS):
        rows = range(start, min(start + _COMPARED_ROWS, shape[0]))
        own_rows = weights.exact(f"{own}.weight", *shape, part=(rows,))
        if not own_rows.equal(weights.exact(f"{original}.weight", *shape, part=(rows,))):
            return True
    return False


def has_built_in(tensors: TensorSource, spec: DecoderSpec) -> bool:
    return spec.mtp is not None and tensors.has(f"{spec.mtp.names.projection}.weight")


def find_built_in(weights: Weights, spec: DecoderSpec) -> MtpSpec:
    """Raises ConfigError if the checkpoint has no head. Reads no tensor."""
    if spec.mtp is None or not has_built_in(weights.source, spec):
        raise ConfigError(
            "this checkpoint has no MTP head; make one with `triton-npu train-mtp`, and name its folder as "
            "'model' in 'speculative_config'"
        )
    return spec.mtp


def load_built_in(weights: Weights, model: Decoder) -> DraftHead:
    mtp = find_built_in(weights, model.spec)
    target = Target(model.spec, len(model.constants.cos_sin), model.dispatcher)
    return MtpHead(HeadSource(weights, mtp.layer, model.constants, target), mtp.names)
