"""The sizes at which one rank calls its operators, found by building its layers without memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.distributed import peers
from npu_runtime.distributed.groups import form_groups
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.layers.weights import Part, TensorSource, Weights
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int8Matrix, Matrix, PackedWeight, Routing, StaticInput
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.traits import ModelShape, RecurrentShape, Traits
from npu_runtime.runner.blueprint import Blueprint

_META = torch.device("meta")
_TYPICAL_EXPERT_SIZE = 64
_TYPICAL_HELD_EXPERTS = 8

# For when there is no checkpoint.
TYPICAL_MODEL = ModelShape(
    torch.bfloat16,
    layers=28,
    hidden_size=1024,
    heads=16,
    kv_heads=8,
    head_size=128,
    vocab_size=32000,
    routing=Routing(experts=32, top_k=4),
    recurrent=RecurrentShape(taps=4, key_heads=2, key_size=128, value_heads=4, value_size=128),
)


class Format(Enum):
    FLOAT = auto()
    DYNAMIC_INT8 = auto()
    STATIC_INT8 = auto()  # its input has a calibrated scale

    @classmethod
    def of(cls, matrix: Matrix) -> "Format":
        if isinstance(matrix, Tensor):
            return cls.FLOAT
        return cls.STATIC_INT8 if matrix.static_input else cls.DYNAMIC_INT8


class LinearSize(NamedTuple):
    out_features: int
    in_features: int
    format: Format
    bias: bool = False


class ExpertsSize(NamedTuple):
    held: int
    inner_size: int
    format: Format


@dataclass(frozen=True)
class OperatorSizes:
    """Each list holds its distinct sizes once."""

    model: ModelShape
    linears: list[LinearSize]
    experts: list[ExpertsSize]
    norms: list[tuple[int, ...]]  # the shape of one token's input
    mlp_widths: list[int]
    depth: int = 0  # of the deepest step with drafts
    has_sliding_window: bool = False

    @classmethod
    def typical(cls, model: ModelShape) -> "OperatorSizes":
        """For want of a checkpoint, with each format that a model of this shape may have."""
        width = model.hidden_size
        formats = list(Format) if model.int8 else [Format.FLOAT]
        linears = [LinearSize(2 * width, width, each, bias) for each in formats for bias in (False, True)]
        held = min(_TYPICAL_HELD_EXPERTS, model.routing.experts) if model.routing else 0
        experts = [ExpertsSize(held, _TYPICAL_EXPERT_SIZE, each) for each in formats[:2] if held]
        return cls(model, linears, experts, [(width,), (model.heads, model.head_size)], [2 * width])

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: ModelShape, traits: Traits) -> "OperatorSizes":
        """Without those of a draft head, whose layer is like the model's."""
        spec = checkpoint.architecture.spec.as_served(traits.config)
        blueprint = Blueprint(spec, traits)
        ops = _NotingOperators(traits.dtype)
        groups = form_groups(traits.config, _own_group)
        weights = Weights.of(_Outlines(checkpoint.tensors, traits.dtype), ops, groups, traits)
        Decoder(weights, spec, 1, Dispatcher(blueprint.dispatch, ops, groups, None, ExpertLoad(ops, 0)))
        # Each layer packs its gate and up projections, and then its down projections.
        experts = list(dict.fromkeys(ops.stacks[1::2]))
        widths = [len(groups.tensor.share(size)) for size in _mlp_sizes(spec)]
        widths += [each.inner_size for each in experts]
        return cls(
            model,
            list(dict.fromkeys(ops.linears)),
            experts,
            list(dict.fromkeys(_norm_shapes(spec, model))),
            list(dict.fromkeys(widths)),
            blueprint.limits.max_depth,
            any(layer.window for layer in spec.layers),
        )


class _Outlines(TensorSource):
    """A checkpoint's tensors, with their shapes and formats but without their values."""

    def __init__(self, stored: TensorSource, dtype: torch.dtype) -> None:
        self._stored = stored
        self._dtype = dtype
        self._static_inputs: dict[str, StaticInput | None] = {}

    def has(self, name: str) -> bool:
        # A tied head that is stored too would be compared with the embedding, by value.
        return name != "lm_head.weight" and self._stored.has(name)

    def is_int8(self, name: str) -> bool:
        return self._stored.is_int8(name)

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        return torch.empty(*map(len, part), *shape[len(part) :], dtype=self._dtype, device=_META)

    def read_int8(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix:
        own = self.read(name, shape, part).shape
        values = torch.empty(own, dtype=torch.int8, device=_META)
        return Int8Matrix(values, torch.empty(own[:-1], device=_META), self._static_input(name, shape))

    def _static_input(self, name: str, shape: tuple[int, ...]) -> StaticInput | None:
        """Opening files takes time, so one layer's projection answers for the same one in all layers."""
        if not self._stored.is_int8(name):
            return None
        projection = re.sub(r"\d+", "", name)
        if projection not in self._static_inputs:
            self._static_inputs[projection] = self._stored.read_int8(name, shape, (range(1),)).static_input
        return self._static_inputs[projection]


class _NotingOperators(TorchOperators):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(_META, dtype)
        self.linears: list[LinearSize] = []
        self.stacks: list[ExpertsSize] = []

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.shape
        self.linears.append(LinearSize(outputs, inputs, Format.of(weight), bias is not None))
        return super().pack_linear(weight, bias)

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return self.pack_linear(embedding.data, None)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        first = next(iter(matrices))
        self.stacks.append(ExpertsSize(count, first.shape[1], Format.of(first)))
        return super().pack_experts([first], 1)


def _own_group(partition: list[list[int]]) -> Group:
    rank = peers.own_rank()
    (members,) = (group for group in partition if rank in group)
    return Group(len(members), members.index(rank))


def _mlp_sizes(spec: DecoderSpec) -> list[int]:
    dense = spec.find(MlpSpec)
    moe = spec.find(MoeSpec)
    return [mlp.inner_size for mlp in (dense, moe.shared if moe else None) if mlp]


def _norm_shapes(spec: DecoderSpec, model: ModelShape) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [(model.hidden_size,)]
    if (attention := spec.find(AttentionSpec)) and attention.qk_norm:
        shapes += [(model.heads, model.head_size), (model.kv_heads, model.head_size)]
    if latent := spec.find(LatentAttentionSpec):
        shapes += [(width,) for width in (latent.query_rank, latent.latent_size) if width]
    if recurrent := model.recurrent:
        shapes.append((recurrent.value_heads, recurrent.value_size))
    return shapes
