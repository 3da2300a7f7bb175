"""Draft heads: one decoder layer that predicts token i + 2 from the model's state at i and token i + 1."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import Stream
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.vocabulary import Embedding, LogitHead
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.models.decoder import Block, Decoder, States
from npu_runtime.models.spec import LayerSpec, MtpNames


@dataclass(frozen=True)
class HeadSource:
    weights: Weights
    layer: LayerSpec
    stream: Stream
    target: Decoder
    draft_vocab_size: int | None = None  # None to use the model's own head


class Drafted(NamedTuple):
    features: Tensor  # for the logits
    hidden: Tensor  # for the next pass


class DraftHead(ABC):
    taps: tuple[int, ...] = ()

    def __init__(self, source: HeadSource, block: str, input_size: int) -> None:
        weights, target = source.weights, source.target
        self._ops, self._source = weights.ops, source
        self.block = Block(weights.under(block), source.layer, source.stream, target.dispatcher, input_size)
        self._embedding, self.logits, self.token_ids = target.embedding, target.logits, None
        if source.draft_vocab_size:
            self.logits = LogitHead.load(
                weights, "lm_head.weight", (source.draft_vocab_size, source.stream.hidden_size)
            )
            self.token_ids = _draft_token_ids(weights, source.draft_vocab_size, target.spec.vocab_size)

    def condition(self, states: States) -> Tensor:
        """The hidden state that a first pass starts from."""
        return states.hidden

    @abstractmethod
    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The block's input, and its residual stream."""

    @abstractmethod
    def leave(self, x: Tensor, residual: Tensor) -> Drafted: ...

    def _norm(self, name: str) -> RmsNorm:
        stream = self._source.stream
        return RmsNorm(
            self._source.weights.under(name), stream.hidden_size, stream.epsilon, stream.norm_offset
        )

    def _prefer_own_embedding(self) -> None:
        weights, spec = self._source.weights, self._source.target.spec
        if weights.has("embed_tokens.weight"):
            self._embedding = Embedding.load(
                weights, "embed_tokens.weight", (spec.vocab_size, spec.hidden_size)
            )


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


class EagleHead(DraftHead):
    """It has no norm before its attention, and none at its end."""

    def __init__(self, source: HeadSource) -> None:
        weights, width = source.weights, source.stream.hidden_size
        super().__init__(source, "layers.0", width)
        self._prefer_own_embedding()
        self._projection = weights.linear([Outputs.all("fc", width)], 2 * width, weights.has("fc.bias"))

    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = self._ops.linear(self._ops.concat([self._embedding(token_ids), hidden]), self._projection)
        return x, x

    def leave(self, x: Tensor, residual: Tensor) -> Drafted:
        total = self._ops.add(x, residual)
        return Drafted(total, total)


class Eagle3Head(DraftHead):
    """It starts from several of the model's inner states, and its attention reads the embedding too."""

    def __init__(self, source: HeadSource, taps: tuple[int, ...], norm_before_residual: bool) -> None:
        weights, width = source.weights, source.stream.hidden_size
        block = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        super().__init__(source, block, 2 * width)
        self._prefer_own_embedding()
        self.taps, self._norm_before_residual = taps, norm_before_residual
        self._projection = weights.linear([Outputs.all("fc", width)], len(taps) * width)
        self._embedding_norm = self._norm(f"{block}.input_layernorm")
        self._hidden_norm, self._output_norm = self._norm(f"{block}.hidden_norm"), self._norm("norm")

    def condition(self, states: States) -> Tensor:
        return self._ops.linear(self._ops.concat(states.tapped), self._projection)

    def enter(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(hidden)
        both = self._ops.concat([self._embedding_norm(self._embedding(token_ids)), normed])
        return both, normed if self._norm_before_residual else hidden

    def leave(self, x: Tensor, residual: Tensor) -> Drafted:
        return Drafted(*self._output_norm.add(x, residual))


def _draft_token_ids(weights: Weights, count: int, vocab_size: int) -> Tensor | None:
    """The model's id of each token in a reduced vocabulary. `d2t` holds offsets."""
    if count == vocab_size and not weights.has("d2t"):
        return None
    offsets = weights.exact("d2t", count).int()
    token_ids = offsets + torch.arange(count, dtype=torch.int32, device=offsets.device)
    if not token_ids.is_meta and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ConfigError(f"the draft head's tensor d2t names tokens outside the model's {vocab_size}")
    return token_ids.to(weights.ops.device)
