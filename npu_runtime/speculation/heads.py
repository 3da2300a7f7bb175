"""Draft heads: one decoder layer that predicts token i + 2 from the model's state at i and token i + 1."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.rotary import Rope, rotary_table
from npu_runtime.layers.vocabulary import Embedding, LogitHead
from npu_runtime.layers.weights import Weights
from npu_runtime.models.decoder import Decoder, DecoderLayer, States
from npu_runtime.models.spec import LayerSpec


@dataclass(frozen=True)
class HeadSource:
    weights: Weights
    layer: LayerSpec
    constants: ModelConstants
    target: Decoder
    draft_vocab_size: int | None = None  # None to use the model's own head


@dataclass(frozen=True)
class HeadFolder:
    """A head that is stored apart from the model that it drafts for."""

    path: Path
    weights: Weights
    target: Decoder

    def source(self, layer: LayerSpec, epsilon: float, rope: Rope, rotary_size: int) -> HeadSource:
        ranks, constants = self.weights.groups.tensor.size, self.target.constants
        if not layer.mixer.splits_over(ranks):
            raise ConfigError(
                f"'tensor_parallel_size' ({ranks}) does not divide the draft head's attention heads"
            )
        cos_sin = self.weights.ops.place(rotary_table(rope, rotary_size, len(constants.cos_sin)))
        return HeadSource(
            self.weights, layer, ModelConstants(constants.hidden_size, epsilon, 0, cos_sin), self.target
        )

    def check_fit(self, hidden_size: int, vocab_size: int) -> None:
        spec = self.target.spec
        if (hidden_size, vocab_size) != (spec.hidden_size, spec.vocab_size):
            raise ConfigError(
                f"the head in {self.path} is for a model of width {hidden_size} with {vocab_size} tokens, "
                f"but this one has {spec.hidden_size} and {spec.vocab_size}"
            )


class Drafted(NamedTuple):
    features: Tensor  # for the logits
    hidden: Tensor  # for the next pass


class DraftHead(ABC):
    taps: tuple[int, ...] = ()

    def __init__(self, source: HeadSource, block: str, input_size: int) -> None:
        weights, target = source.weights, source.target
        self._ops, self._source = weights.ops, source
        self.block = DecoderLayer(
            weights.under(block), source.layer, source.constants, target.dispatcher, input_size
        )
        self._embedding, self.logits, self.token_ids = target.embedding, target.logits, None
        if source.draft_vocab_size:
            self.logits = LogitHead.load(
                weights, "lm_head.weight", (source.draft_vocab_size, source.constants.hidden_size)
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
        constants = self._source.constants
        return RmsNorm(
            self._source.weights.under(name), constants.hidden_size, constants.epsilon, constants.norm_offset
        )

    def _prefer_own_embedding(self) -> None:
        weights, spec = self._source.weights, self._source.target.spec
        if weights.has("embed_tokens.weight"):
            self._embedding = Embedding.load(
                weights, "embed_tokens.weight", (spec.vocab_size, spec.hidden_size)
            )


def _draft_token_ids(weights: Weights, count: int, vocab_size: int) -> Tensor | None:
    """The model's id of each token in a reduced vocabulary. `d2t` holds offsets."""
    if count == vocab_size and not weights.has("d2t"):
        return None
    offsets = weights.exact("d2t", count).int()
    token_ids = offsets + torch.arange(count, dtype=torch.int32, device=offsets.device)
    if not token_ids.is_meta and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ConfigError(f"the draft head's tensor d2t names tokens outside the model's {vocab_size}")
    return token_ids.to(weights.ops.device)
