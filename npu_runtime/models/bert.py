"""BERT and RoBERTa: post-norm encoders with learned positions, in which a token sees its whole text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.layers.vocabulary import Embedding
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.step import TextStep
from npu_runtime.validation import quote

# For each key that would change the arithmetic, the only value that is computed.
_FIXED_KEYS = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
}
# A checkpoint with a head keeps its encoder one level down.
_BODY_NAMES = ("bert", "roberta")


@dataclass(frozen=True)
class EncoderSpec:
    vocab_size: int
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    epsilon: float
    stored_positions: int
    first_position: int  # the row of the position table at which a text starts
    token_types: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def max_context(self) -> int:
        return self.stored_positions - self.first_position


def describe(config: Any) -> EncoderSpec:
    return _describe(config, first_position=0)


def describe_roberta(config: Any) -> EncoderSpec:
    return _describe(config, first_position=config.pad_token_id + 1)


def _describe(config: Any, first_position: int) -> EncoderSpec:
    for key, computed in _FIXED_KEYS.items():
        if (value := getattr(config, key, None)) not in (None, computed):
            raise ConfigError(f"config.json has {key!r}: {quote(value)}, but only {computed!r} is supported")
    spec = EncoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        epsilon=config.layer_norm_eps,
        stored_positions=config.max_position_embeddings,
        first_position=first_position,
        token_types=config.type_vocab_size,
    )
    if min(spec.vocab_size, spec.inner_size, spec.layers, spec.heads, spec.max_context, spec.token_types) < 1:
        raise ValueError("its sizes must be positive")
    if spec.hidden_size < 1 or spec.hidden_size % spec.heads:
        raise ValueError(f"its {spec.heads} heads do not divide the hidden size of {spec.hidden_size}")
    return spec


def body_of(weights: Weights) -> Weights:
    nested = (weights.under(name) for name in _BODY_NAMES)
    return next((body for body in nested if body.has("embeddings.word_embeddings.weight")), weights)


class _AddLayerNorm:
    def __init__(self, weights: Weights, spec: EncoderSpec) -> None:
        self._ops = weights.ops
        # Checkpoints that came from TensorFlow have its names.
        names = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")
        self._weight, self._bias = (
            weights.ops.place(weights.exact(name, spec.hidden_size)) for name in names
        )
        self._epsilon = spec.epsilon

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._ops.add_layer_norm(x, residual, self._weight, self._bias, self._epsilon)


class _EncoderLayer:
    def __init__(self, weights: Weights, spec: EncoderSpec) -> None:
        self._ops = weights.ops
        self._spec = spec
        width = spec.hidden_size
        projections = [Outputs.all(f"attention.self.{name}", width) for name in ("query", "key", "value")]
        self._qkv = weights.linear(projections, width, bias=True)
        self._output = weights.linear([Outputs.all("attention.output.dense", width)], width, bias=True)
        self._attention_norm = _AddLayerNorm(weights.under("attention.output.LayerNorm"), spec)
        self._up = weights.linear([Outputs.all("intermediate.dense", spec.inner_size)], width, bias=True)
        self._down = weights.linear([Outputs.all("output.dense", width)], spec.inner_size, bias=True)
        self._mlp_norm = _AddLayerNorm(weights.under("output.LayerNorm"), spec)

    def __call__(self, x: Tensor, step: TextStep, wanted_rows: Tensor | None) -> Tensor:
        ops = self._ops
        heads = self._qkv(x).view(len(x), -1, self._spec.head_size)
        attended = step.run_on_texts(self._attend, ops.split(heads, [self._spec.heads] * 3)).flatten(1)
        if wanted_rows is not None:
            attended = ops.select_rows(attended, wanted_rows)
            x = ops.select_rows(x, wanted_rows)
        x = self._attention_norm(self._output(attended), x)
        return self._mlp_norm(self._down(ops.linear_gelu(x, self._up)), x)

    def _attend(self, step: TextStep, inputs: Sequence[Tensor]) -> Tensor:
        query, key, value = inputs
        return self._ops.packed_attention(
            query, key, value, step, self._spec.head_size**-0.5, is_causal=False
        )


class Encoder:
    def __init__(self, weights: Weights, spec: EncoderSpec, max_positions: int) -> None:
        self._ops = weights.ops
        weights = body_of(weights)
        tables = weights.under("embeddings")
        width = spec.hidden_size
        self._words = Embedding.load(tables, "word_embeddings.weight", (spec.vocab_size, width))
        rows = range(spec.first_position, spec.first_position + max_positions)
        positions = tables.exact("position_embeddings.weight", spec.stored_positions, width, part=(rows,))
        types = tables.exact("token_type_embeddings.weight", spec.token_types, width)[:2]
        # One table holds each position's sum with each token type, so a step looks both up at once.
        sums = torch.cat([positions + row for row in types])
        self._places = weights.ops.pack_embedding(sums.to(weights.ops.dtype))
        # What the positions in the second text of a pair are increased by.
        self.second_offset = len(sums) - max_positions
        self._norm = _AddLayerNorm(tables.under("LayerNorm"), spec)
        self._layers = [
            _EncoderLayer(weights.under(f"encoder.layer.{index}"), spec) for index in range(spec.layers)
        ]

    def forward(self, step: TextStep, wanted_rows: Tensor | None = None) -> Tensor:
        """With `wanted_rows`, the last layer finishes only those rows."""
        x = self._norm(self._words(step.token_ids), self._ops.embed(step.positions, self._places))
        for layer in self._layers:
            x = layer(x, step, wanted_rows if layer is self._layers[-1] else None)
        return x
