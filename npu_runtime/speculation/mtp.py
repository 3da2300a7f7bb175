"""Multi-token prediction: the head inside a checkpoint, or one from `triton-npu train-mtp`."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import MtpNames
from npu_runtime.speculation import head_format
from npu_runtime.speculation.heads import Drafted, DraftHead, HeadFolder, HeadSource


class MtpHead(DraftHead):
    def __init__(self, source: HeadSource, names: MtpNames) -> None:
        width = source.stream.hidden_size
        super().__init__(source, names.block, width)
        self._embedding_norm, self._hidden_norm = (
            self._norm(names.embedding_norm),
            self._norm(names.hidden_norm),
        )
        self._projection = source.weights.linear([Outputs.all(names.projection, width)], 2 * width)
        self._input_norm, self._output_norm = (
            self._norm(f"{names.block}.input_layernorm"),
            self._norm(names.norm),
        )

    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), self._hidden_norm(hidden)])
        return self._input_norm.add(self._ops.linear(both, self._projection), None)

    def leave(self, x: Tensor, residual: Tensor) -> Drafted:
        normed, _ = self._output_norm.add(x, residual)
        return Drafted(normed, normed)


def load_built_in(weights: Weights, target: Decoder) -> DraftHead:
    mtp = target.spec.mtp
    if mtp is None or not weights.has(f"{mtp.names.projection}.weight"):
        raise ConfigError(
            "this checkpoint has no MTP head; make one with `triton-npu train-mtp`, and name its folder as "
            "'model' in 'speculative_config'"
        )
    return MtpHead(HeadSource(weights, mtp.layer, target.stream, target), mtp.names)


def load_trained(folder: HeadFolder) -> DraftHead:
    config = head_format.HeadConfig.read(folder.path)
    folder.check_fit(config.hidden_size, config.vocab_size)
    source = folder.source(config.layer, config.epsilon, config.rope, config.head_size)
    return MtpHead(replace(source, draft_vocab_size=config.draft_vocab_size), head_format.NAMES)
