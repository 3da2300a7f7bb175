"""The sizes at which one rank calls its operators, found by building its layers without memory."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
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
from npu_runtime.layers.weights import Part, TensorSource, Weights, whole_part
from npu_runtime.models.decoder import Decoder
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.moe.strategies import Dispatcher
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, Mxfp4Matrix, PackedWeight, Routing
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
    WEIGHT_ONLY_INT8 = auto()
    MXFP4 = auto()


class Int4Format(NamedTuple):
    """Each of these fields may lead a platform to another call or kernel."""

    group_size: int | None  # None if a whole row is one group
    has_zero_points: bool
    is_reordered: bool = False
    int8_inputs: bool = False


WeightFormat = Format | Int4Format


def format_of(matrix: Matrix) -> WeightFormat:
    if isinstance(matrix, Tensor):
        return Format.FLOAT
    if isinstance(matrix, Mxfp4Matrix):
        return Format.MXFP4
    if isinstance(matrix, Int4Matrix):
        return Int4Format(
            matrix.group_size if matrix.scales.shape[1] > 1 else None,
            has_zero_points=matrix.zero_points is not None,
            is_reordered=matrix.order is not None,
            int8_inputs=matrix.int8_inputs,
        )
    if not matrix.int8_inputs:
        return Format.WEIGHT_ONLY_INT8
    return Format.STATIC_INT8 if matrix.static_input else Format.DYNAMIC_INT8


def bits_of(weight_format: WeightFormat) -> int | None:
    """Returns None for floats."""
    if isinstance(weight_format, Int4Format) or weight_format is Format.MXFP4:
        return 4
    return None if weight_format is Format.FLOAT else 8


class LinearSize(NamedTuple):
    out_features: int
    in_features: int
    format: WeightFormat
    bias: bool = False


class ExpertsSize(NamedTuple):
    held: int
    inner_size: int
    format: WeightFormat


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
    caches: tuple[Format, ...] = (Format.FLOAT,)

    @classmethod
    def typical(cls, model: ModelShape) -> "OperatorSizes":
        """For want of a checkpoint, with each format that a model of this shape may have."""
        width = model.hidden_size
        formats: list[WeightFormat] = [Format.FLOAT]
        if model.int8:
            formats += [Format.DYNAMIC_INT8, Format.STATIC_INT8]
        if model.int4:
            formats += [Int4Format(64, has_zero_points=True), Int4Format(None, False, int8_inputs=True)]
        linears = [LinearSize(2 * width, width, each, bias) for each in formats for bias in (False, True)]
        held = min(_TYPICAL_HELD_EXPERTS, model.routing.experts) if model.routing else 0
        expert_formats = [each for each in formats if held and each is not Format.STATIC_INT8]
        experts = [ExpertsSize(held, _TYPICAL_EXPERT_SIZE, each) for each in expert_formats]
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
        # Each layer packs its gate and up projections, then its down projections, whose format may differ.
        pairs = zip(ops.stacks[::2], ops.stacks[1::2], strict=True)
        sizes = (down._replace(format=each.format) for gate_up, down in pairs for each in (down, gate_up))
        experts = list(dict.fromkeys(sizes))
        widths = [len(groups.tensor.share(size)) for size in _mlp_sizes(spec)]
        widths += [each.inner_size for each in experts]
        return cls(
            model,
            list(dict.fromkeys(ops.linears)),
            experts,
            norm_shapes(spec, model),
            list(dict.fromkeys(widths)),
            blueprint.limits.max_depth,
            any(layer.window for layer in spec.layers),
            cache_formats(traits, checkpoint.has_cache_scales),
        )


def linear_sizes(
    build: Callable[[Weights], object], tensors: TensorSource, traits: Traits
) -> list[LinearSize]:
    """Those of the layers that `build` makes."""
    ops = _NotingOperators(traits.dtype)
    build(Weights.of(_Outlines(tensors, traits.dtype), ops, form_groups(traits.config, _own_group), traits))
    return list(dict.fromkeys(ops.linears))


def cache_formats(traits: Traits, has_static_scales: bool) -> tuple[Format, ...]:
    """Static scales may leave some layers out, such as a draft head's, so both int8 formats are tried."""
    if not traits.config.wants_int8_cache:
        return (Format.FLOAT,)
    if has_static_scales and traits.layers_prepare_int8_cache:
        return (Format.DYNAMIC_INT8, Format.STATIC_INT8)
    return (Format.DYNAMIC_INT8,)


class _Outlines(TensorSource):
    """A checkpoint's tensors, with their shapes and formats but without their values."""

    def __init__(self, stored: TensorSource, dtype: torch.dtype) -> None:
        self._stored = stored
        self._dtype = dtype
        # Opening files takes time, so one layer's projection answers for the same one in all layers.
        self._first_rows: dict[Hashable, Int8Matrix | Int4Matrix] = {}

    def has(self, name: str) -> bool:
        # A tied head that is stored too would be compared with the embedding, by value.
        return name != "lm_head.weight" and self._stored.has(name)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._stored.stored_shape(name)

    def bits(self, name: str) -> int | None:
        return self._stored.bits(name)

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        return torch.empty(*map(len, part), *shape[len(part) :], dtype=self._dtype, device=_META)

    def inputs_by_group(self, name: str, shape: tuple[int, ...], part: Part) -> Sequence[int]:
        return self._stored.inputs_by_group(name, shape, part)

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        *stack, rows, inputs = whole_part(part, shape)
        projection = (re.sub(r"\d+", "", name), shape, self.bits(name))
        if projection not in self._first_rows:
            self._first_rows[projection] = self._stored.read_quantised(
                name, shape, (*stack, rows[:1], inputs)
            )
        first_row = self._first_rows[projection]

        def outline(row: Tensor) -> Tensor:
            return row.new_empty((len(rows), *row.shape[1:]), device=_META)

        matrix = replace(first_row, values=outline(first_row.values), scales=outline(first_row.scales))
        if isinstance(matrix, Int4Matrix) and matrix.zero_points is not None:
            return replace(matrix, zero_points=outline(matrix.zero_points))
        return matrix


class _NotingOperators(TorchOperators):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(_META, dtype)
        self.linears: list[LinearSize] = []
        self.stacks: list[ExpertsSize] = []

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        outputs, inputs = weight.shape
        self.linears.append(LinearSize(outputs, inputs, format_of(weight), bias is not None))
        return super().pack_linear(weight, bias)

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        return self.pack_linear(embedding.data, None)

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        first = next(iter(matrices))
        self.stacks.append(ExpertsSize(count, first.shape[1], format_of(first)))
        return super().pack_experts([first], 1)


def _own_group(partition: list[list[int]]) -> Group:
    rank = peers.own_rank()
    (members,) = (group for group in partition if rank in group)
    return Group(len(members), members.index(rank))


def _mlp_sizes(spec: DecoderSpec) -> list[int]:
    dense = spec.find(MlpSpec)
    moe = spec.find(MoeSpec)
    return [mlp.inner_size for mlp in (dense, moe.shared if moe else None) if mlp]


def norm_shapes(spec: DecoderSpec, model: ModelShape) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = [(model.hidden_size,)]
    if (attention := spec.find(AttentionSpec)) and attention.qk_norm:
        shapes += [(model.heads, model.head_size), (model.kv_heads, model.head_size)]
    if latent := spec.find(LatentAttentionSpec):
        shapes += [(width,) for width in (latent.query_rank, latent.latent_size) if width]
    if recurrent := model.recurrent:
        shapes.append((recurrent.value_heads, recurrent.value_size))
    return list(dict.fromkeys(shapes))
