"""Draft heads: one decoder layer that predicts token i + 2 from the model's state at i and token i + 1."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.vocabulary import Embedding, LogitHead
from npu_runtime.layers.weights import Weights
from npu_runtime.models.decoder import Decoder, DecoderLayer, States
from npu_runtime.models.spec import DecoderSpec, LayerSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.linear import Linear
from npu_runtime.speculation.rotation import borrow_embedding


class Target(NamedTuple):
    """The model that a head drafts for. It holds no weights, so a head can be loaded before its model."""

    spec: DecoderSpec
    max_positions: int
    dispatcher: Dispatcher


@dataclass(frozen=True)
class HeadSource:
    """What every kind of head is built from."""

    weights: Weights
    layer: LayerSpec
    constants: ModelConstants
    target: Target
    # The size of the head's own logit head, or None if it uses the model's.
    draft_vocab_size: int | None = None
    # Set if the model's states and embeddings are rotated, and the head is not.
    turn_back: Linear | None = None


class HeadOutput(NamedTuple):
    features: Tensor  # the input of the logit head
    hidden: Tensor  # the hidden state for the next draft pass


class DraftHead(ABC):
    # The layers of the model whose inputs the head reads.
    taps: tuple[int, ...] = ()
    reads_last_layer = True
    # Both are set by `attach`.
    logits: LogitHead
    _embedding: Callable[[Tensor], Tensor]

    def __init__(self, source: HeadSource, layer_name: str, input_size: int) -> None:
        weights = source.weights
        self._ops = weights.ops
        self._source = source
        self.hidden_size = source.constants.hidden_size
        self.layer = DecoderLayer(
            weights.under(layer_name), source.layer, source.constants, source.target.dispatcher, input_size
        )
        self._own_embedding: Embedding | None = None
        self._own_logits: LogitHead | None = None
        # The model's id of each token of a reduced vocabulary, or None if the ids are the same.
        self.token_ids: Tensor | None = None
        if size := source.draft_vocab_size:
            self._own_logits = LogitHead.load(weights, "lm_head.weight", (size, source.constants.hidden_size))
            self.token_ids = draft_token_ids(weights, size, source.target.spec.vocab_size)

    def attach(self, model: Decoder) -> None:
        """Shares the model's embedding and logit head, unless this head has its own."""
        self._embedding = self._own_embedding or borrow_embedding(model.embedding, self._source.turn_back)
        self.logits = self._own_logits or model.logits

    def initial_hidden(self, states: States) -> Tensor:
        """The hidden state that the first draft pass starts from."""
        return states.hidden

    @abstractmethod
    def before_layer(self, token_ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the decoder layer's input and its residual stream."""

    @abstractmethod
    def after_layer(self, x: Tensor, residual: Tensor) -> HeadOutput:
        """Takes the decoder layer's output and its residual stream."""

    def _load_norm(self, name: str) -> RmsNorm:
        constants = self._source.constants
        return RmsNorm(
            self._source.weights.under(name), constants.hidden_size, constants.epsilon, constants.norm_offset
        )

    def _load_embedding_if_stored(self) -> None:
        weights = self._source.weights
        spec = self._source.target.spec
        # A head of another width cannot borrow the model's.
        if weights.has("embed_tokens.weight") or self.hidden_size != spec.hidden_size:
            shape = (spec.vocab_size, self.hidden_size)
            self._own_embedding = Embedding.load(weights, "embed_tokens.weight", shape)


def draft_token_ids(weights: Weights, count: int, vocab_size: int) -> Tensor | None:
    """The model's id of each token in a reduced vocabulary. `d2t` holds what to add to each draft id."""
    if count == vocab_size and not weights.has("d2t"):
        return None
    offsets = weights.exact("d2t", count)
    token_ids = offsets + torch.arange(count, device=offsets.device)
    # `plan` builds a head from tensors that have no values.
    if not token_ids.is_meta:
        if not offsets.equal(offsets.round()):
            raise ConfigError("the draft head's tensor d2t holds values that are not whole numbers")
        if not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
            raise ConfigError(f"the draft head's tensor d2t names tokens outside the model's {vocab_size}")
    return token_ids.int().to(weights.ops.device)
