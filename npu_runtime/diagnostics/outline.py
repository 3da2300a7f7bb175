"""One rank's layers as the engine builds them, but from config.json alone and without memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.checkpoint.int4_groups import group_columns
from npu_runtime.checkpoint.integer_scheme import IntegerScheme, StoredFormat
from npu_runtime.checkpoint.mxfp4_tensors import mxfp4_outline
from npu_runtime.checkpoint.schemes import Mxfp4, Scheme, read_scheme
from npu_runtime.config import Drafting, EngineConfig
from npu_runtime.layers.weights import Part, TensorSource
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.moe.spec import MoeNames, MoeSpec
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.lora import LoraShape, LoraSlots
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix, PackedWeight, StateShape
from npu_runtime.platforms.pytorch.linear import FloatLinear
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.registry import create_traits
from npu_runtime.platforms.traits import Footprint, Traits
from npu_runtime.runner.blueprint import Blueprint, cache_spec_of
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.caches import measure_bytes
from npu_runtime.speculation.auto import resolve_auto
from npu_runtime.speculation.head_files import HeadFiles
from npu_runtime.speculation.head_kinds import usual_tensors
from npu_runtime.speculation.rotation import GAINS, rotation_to_undo
from npu_runtime.validation import read_json_object


@dataclass(frozen=True)
class AbsentTensors(TensorSource):
    """A checkpoint whose every tensor has the right shape, and no values."""

    dtype: torch.dtype
    scheme: Scheme = None
    expert_names: MoeNames = MoeNames()  # noqa: RUF009
    also_has: tuple[str, ...] = ()
    names_read: set[str] = field(default_factory=set)

    def has(self, name: str) -> bool:
        if name == GAINS:
            return isinstance(self.scheme, IntegerScheme) and self.scheme.head_needs_rotation
        present = ("model.embed_tokens.weight", *self.also_has)
        return name in present or name.endswith(("mtp.fc.weight", "eh_proj.weight"))

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        self.names_read.add(name)
        return torch.empty(*map(len, part), *shape[len(part) :], dtype=self.dtype, device="meta")

    def bits(self, name: str) -> int | None:
        if isinstance(self.scheme, Mxfp4):
            return 4 if self.scheme.holds(name) else None
        stored = self._format(name)
        return stored.bits if stored else None

    def read_quantised(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix | Int4Matrix:
        """Counts a 4-bit matrix as if its groups were not reordered, which only its tensors could tell."""
        floats = self.read(name, shape, part).flatten(0, -2)
        outputs, inputs = floats.shape
        if isinstance(self.scheme, Mxfp4):
            return mxfp4_outline(outputs, inputs)
        stored = self._format(name)
        assert stored
        if stored.bits == 8:
            return Int8Matrix(floats.to(torch.int8), floats[:, 0].float(), int8_inputs=stored.int8_inputs)
        taken = part[-1] if len(part) == len(shape) else range(inputs)
        stored_size = stored.group_size or shape[-1]
        grouping = group_columns(torch.arange(taken[0], taken[0] + inputs) // stored_size, stored_size)
        order = None if grouping.order is None else grouping.order.int()
        scales = torch.empty(outputs, len(grouping.stored_groups), device="meta")
        return Int4Matrix(
            floats.new_empty((outputs, inputs if order is None else len(order)), dtype=torch.uint8),
            scales,
            None if stored.symmetric else scales.to(torch.uint8),
            grouping.size,
            inputs,
            order,
            stored.int8_inputs,
        )

    def _format(self, name: str) -> StoredFormat | None:
        if not isinstance(self.scheme, IntegerScheme):
            return None
        # Quantisers store each expert by itself, and the first stands for all.
        gate, _, down = self.expert_names.projections
        module = re.sub(r"\bexperts\.gate_up_proj", f"experts.0.{gate}", name)
        module = re.sub(r"\bexperts\.down_proj", f"experts.0.{down}", module)
        return self.scheme.format_of(module.removesuffix(".weight"))


class Matmul(NamedTuple):
    """A weight that tokens are multiplied by."""

    elements: int
    footprint: Footprint
    # Whether it is a stack of experts, of which a token takes only some.
    is_routed: bool = False

    @classmethod
    def of(cls, weight: PackedWeight, int8_inputs: bool = False) -> "Matmul":
        """For a weight in floats or int8, whose size is the same on every platform."""
        scale_bytes = 0 if weight.scales is None else weight.scales.nbytes
        footprint = Footprint(weight.data.nbytes + scale_bytes, int8_arithmetic=int8_inputs)
        return cls(weight.data.numel(), footprint)


def _takes_int8_inputs(matrix: Matrix) -> bool:
    return isinstance(matrix, Int8Matrix) and matrix.int8_inputs


class CountingOperators(TorchOperators):
    def __init__(self, traits: Traits) -> None:
        super().__init__(torch.device("meta"), traits.dtype)
        self.placed_bytes = 0
        self.lora_bytes = 0
        self.matmuls: list[Matmul] = []
        self.linears: list[tuple[Linear, Matmul]] = []
        self._traits = traits

    def quantise(self, matrix: Tensor, bits: int) -> Matrix:
        self.placed_bytes += self._traits.extra_bytes_at_load(len(matrix), matrix.shape[1], bits)
        return super().quantise(matrix, bits)

    def place(self, constant: Tensor) -> Tensor:
        self.placed_bytes += constant.numel() * self.dtype.itemsize
        return super().place(constant)

    def place_exact(self, constant: Tensor) -> Tensor:
        self.placed_bytes += constant.numel() * torch.float32.itemsize
        return super().place_exact(constant)

    def place_integers(self, constant: Tensor) -> Tensor:
        self.placed_bytes += constant.nbytes
        return super().place_integers(constant)

    def pack_linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        if isinstance(weight, Int4Matrix):
            bias = None if bias is None else self.place(bias)
            layer: Linear = FloatLinear(self._note_int4(weight, count=1, is_routed=False), bias)
        else:
            layer = super().pack_linear(weight, bias)
            self._note(layer.weight, _takes_int8_inputs(weight))
        self.linears.append((layer, self.matmuls[-1]))
        return layer

    def pack_float32_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        layer = super().pack_float32_linear(weight, bias)
        self._note(layer.weight)
        return layer

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self._note(super().pack_heads(matrices, count))

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        """The first expert stands for all, since a large model has tens of thousands."""
        before = self.placed_bytes
        first = next(iter(matrices))
        self.placed_bytes += (count - 1) * (self.placed_bytes - before)
        if isinstance(first, Int4Matrix):
            return self._note_int4(first, count, is_routed=True)
        packed = super().pack_experts([first], 1)
        elements, each, _ = Matmul.of(packed, _takes_int8_inputs(first))
        self.placed_bytes += (count - 1) * each.nbytes
        footprint = each._replace(nbytes=count * each.nbytes)
        self.matmuls.append(Matmul(count * elements, footprint, is_routed=True))
        return packed

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        return super().pack_linear(weight, None).weight

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        if self._traits.copies_tied_head:
            embedding = replace(embedding, data=self.place(embedding.data))
        layer = super().pack_tied_head(self._note(embedding, int8_inputs=embedding.scales is not None))
        self.linears.append((layer, self.matmuls[-1]))
        return layer

    def allocate_lora(self, shape: LoraShape) -> LoraSlots:
        slots = super().allocate_lora(shape)
        self.lora_bytes += self._traits.own_lora_bytes(shape) or sum(table.nbytes for table in slots.tables)
        return slots

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        return super().allocate_matrices(shape).to(self._traits.state_dtype)

    def _note(self, weight: PackedWeight, int8_inputs: bool = False) -> PackedWeight:
        self.matmuls.append(Matmul.of(weight, int8_inputs))
        return weight

    def _note_int4(self, matrix: Int4Matrix, count: int, is_routed: bool) -> PackedWeight:
        """Counts `count` such matrices. Each platform has its own layout for them, which its traits know."""
        each = self._traits.int4_footprint(matrix, is_routed)
        footprint = each._replace(nbytes=count * each.nbytes)
        self.placed_bytes += footprint.nbytes
        self.matmuls.append(Matmul(count * matrix.shape.numel(), footprint, is_routed))
        outputs, inputs = matrix.shape
        return PackedWeight(matrix.values, outputs, inputs)


class Outline:
    """The layers of rank 0."""

    def __init__(self, config: EngineConfig, architecture: Architecture) -> None:
        config = resolve_auto(config, architecture, AbsentTensors(architecture.dtype, architecture.scheme))
        self.shape = architecture.shape(config)
        self.traits = traits = create_traits(config.on_device(0), self.shape)
        self.blueprint = Blueprint(architecture.spec, traits)
        ops = CountingOperators(traits)
        moe = architecture.spec.find(MoeSpec)
        tensors = AbsentTensors(traits.dtype, architecture.scheme, moe.names if moe else MoeNames())
        head_tensors = AbsentTensors(traits.dtype)
        head = None
        if config.head_name:
            folder = model_folder(config.head_name, ["config.json"], config.download_dir)
            scheme = read_scheme(folder, read_json_object(folder / "config.json"))
            head_tensors = AbsentTensors(traits.dtype, scheme, also_has=usual_tensors(folder))
            rotation = AbsentTensors(traits.dtype) if rotation_to_undo(config, architecture) else None
            head = HeadFiles(folder, head_tensors, rotation=rotation)
        model, proposer = self.blueprint.build(
            ops, tensors, head, lambda partition: Group(len(partition[0])), ExpertLoad(ops, 0)
        )
        self.lora = model.lora
        self.lora_bytes = ops.lora_bytes
        self.weight_bytes = ops.placed_bytes + ops.lora_bytes
        limits = self.blueprint.limits
        cache_spec = cache_spec_of(model, proposer)
        cache_bytes = measure_bytes(ops, cache_spec, limits.block_size)
        self.cache = CacheSizer(config, limits, cache_spec, cache_bytes, traits.cache_sharing)
        self.matmuls = ops.matmuls
        # Those of one draft pass.
        self.head_matmuls: list[Matmul] = []
        if self.blueprint.limits.has_draft_head:
            plain = config.model_copy(update={"speculative_config": None})
            self.matmuls = Outline(plain, architecture).matmuls
            # A separate head is built before the model, and a built-in one after it.
            count = len(self.matmuls)
            self.head_matmuls = ops.matmuls[:-count] if head else ops.matmuls[count:]
            if (
                limits.drafting is not Drafting.FROM_TOKENS
                and "lm_head.weight" not in head_tensors.names_read
            ):
                self.head_matmuls += [matmul for layer, matmul in ops.linears if layer is model.logits.linear]
