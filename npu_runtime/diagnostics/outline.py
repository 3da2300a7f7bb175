"""One rank's layers as the engine builds them, but from config.json alone and without memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.checkpoint.schemes import Int8Scheme, Scheme
from npu_runtime.config import EngineConfig
from npu_runtime.layers.weights import Part, TensorSource
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.linear import Linear
from npu_runtime.platforms.operands import Int8Matrix, Matrix, PackedWeight, StateShape
from npu_runtime.platforms.pytorch.operators import TorchOperators
from npu_runtime.platforms.registry import create_traits
from npu_runtime.platforms.traits import Traits
from npu_runtime.runner.blueprint import Blueprint, cache_spec_of
from npu_runtime.runner.cache_sizing import CacheSizer
from npu_runtime.runner.caches import measure_bytes
from npu_runtime.speculation.head_files import HeadFiles


@dataclass(frozen=True)
class AbsentTensors(TensorSource):
    """A checkpoint whose every tensor has the right shape, and no values."""

    dtype: torch.dtype
    scheme: Scheme = None
    names_read: set[str] = field(default_factory=set)

    def has(self, name: str) -> bool:
        return name == "model.embed_tokens.weight" or name.endswith(("mtp.fc.weight", "eh_proj.weight"))

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        self.names_read.add(name)
        return torch.empty(*map(len, part), *shape[len(part) :], dtype=self.dtype, device="meta")

    def is_int8(self, name: str) -> bool:
        # Quantisers store each expert by itself, and the first stands for all.
        module = re.sub(r"experts\.(gate|down)\w+", r"experts.0.\1_proj", name.removesuffix(".weight"))
        return isinstance(self.scheme, Int8Scheme) and self.scheme.covers(module)

    def read_int8(self, name: str, shape: tuple[int, ...], part: Part) -> Int8Matrix:
        own = self.read(name, shape, part).shape
        return Int8Matrix(
            torch.empty(own, dtype=torch.int8, device="meta"), torch.empty(own[:-1], device="meta")
        )


class Matmul(NamedTuple):
    """A weight that tokens are multiplied by."""

    weight: PackedWeight
    # Whether it is a stack of experts, of which a token takes only some.
    is_routed: bool = False


class _CountingOperators(TorchOperators):
    def __init__(self, traits: Traits) -> None:
        super().__init__(torch.device("meta"), traits.dtype)
        self.placed_bytes = 0
        self.matmuls: list[Matmul] = []
        self._traits = traits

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
        layer = super().pack_linear(weight, bias)
        self._note(Matmul(layer.weight))
        return layer

    def pack_heads(self, matrices: Iterable[Tensor], count: int) -> PackedWeight:
        return self._note(Matmul(super().pack_heads(matrices, count)))

    def pack_experts(self, matrices: Iterable[Matrix], count: int) -> PackedWeight:
        return self._note(Matmul(super().pack_experts(matrices, count), is_routed=True))

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        return super().pack_linear(weight, None).weight

    def pack_tied_head(self, embedding: PackedWeight) -> Linear:
        if self._traits.copies_tied_head:
            embedding = replace(embedding, data=self.place(embedding.data))
        self._note(Matmul(embedding))
        return super().pack_tied_head(embedding)

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        return super().allocate_matrices(shape).to(self._traits.state_dtype)

    def _note(self, matmul: Matmul) -> PackedWeight:
        self.matmuls.append(matmul)
        return matmul.weight


class Outline:
    """The layers of rank 0."""

    def __init__(self, config: EngineConfig, architecture: Architecture) -> None:
        self.shape = architecture.shape(config)
        self.traits = traits = create_traits(config.on_device(0), self.shape)
        self.blueprint = Blueprint(architecture.spec, traits)
        ops = _CountingOperators(traits)
        tensors = AbsentTensors(traits.dtype, architecture.scheme)
        head_tensors = AbsentTensors(traits.dtype)
        head = None
        if config.head_name:
            head = HeadFiles(
                model_folder(config.head_name, ["config.json"], config.download_dir), head_tensors
            )
        model, proposer = self.blueprint.build(
            ops, tensors, head, lambda partition: Group(len(partition[0])), ExpertLoad(ops, 0)
        )
        self.weight_bytes = ops.placed_bytes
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
            if "lm_head.weight" not in head_tensors.names_read:
                self.head_matmuls.append(Matmul(model.logits.linear.weight))
