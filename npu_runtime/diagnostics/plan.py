"""How a model would lie on devices that are not at hand. Builds the engine's own layers, without memory."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Part, TensorSource
from npu_runtime.models.architecture import Architecture
from npu_runtime.models.download import model_folder
from npu_runtime.models.schemes import Int8Scheme, Scheme
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.moe.dispatch import DispatchPlan, describe_layout
from npu_runtime.moe.load import ExpertLoad
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Int8Matrix, Matrix, PackedWeight, StateShape
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.registry import create_traits
from npu_runtime.platforms.traits import Memory, Traits
from npu_runtime.runner.blueprint import Blueprint
from npu_runtime.runner.graph_plan import plan_depths, plan_graph_shapes
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.profile import CacheCost, fit_context, shared_caches
from npu_runtime.speculation.head_files import HeadFiles

# The ranks of one server, between which a sum in every layer is cheap.
_LARGEST_DEFAULT_TP = 8
_PARALLEL_KEYS = {"tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"}


class Assumptions(NamedTuple):
    """What only a device could tell."""

    device_bytes: int | None
    step_bytes: int


@dataclass(frozen=True)
class _AbsentTensors(TensorSource):
    dtype: torch.dtype
    scheme: Scheme = None

    def has(self, name: str) -> bool:
        return name == "model.embed_tokens.weight" or name.endswith(("mtp.fc.weight", "eh_proj.weight"))

    def read(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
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


class _CountingOperators(Operators):
    def __init__(self, traits: Traits) -> None:
        super().__init__(torch.device("meta"), traits.dtype)
        self.placed_bytes = 0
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

    def pack_embedding(self, weight: Matrix) -> PackedWeight:
        return self.pack_linear(weight, None)

    def pack_tied_head(self, embedding: PackedWeight) -> PackedWeight:
        return (
            replace(embedding, data=self.place(embedding.data))
            if self._traits.copies_tied_head
            else embedding
        )

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        return super().allocate_matrices(shape).to(self._traits.state_dtype)


def spread_over(devices: int, config: EngineConfig, spec: DecoderSpec) -> EngineConfig:
    """Fills in the parallel settings that `config` leaves out."""
    given = config.model_dump(include=config.model_fields_set & _PARALLEL_KEYS)
    if "data_parallel_size" in given:
        given.setdefault("tensor_parallel_size", max(devices // config.data_parallel_size, 1))
    sizes = [
        size for size in range(1, _LARGEST_DEFAULT_TP + 1) if devices % size == 0 and spec.splits_over(size)
    ]
    tp_size = given.setdefault("tensor_parallel_size", sizes[-1])
    dp_size = given.setdefault("data_parallel_size", max(devices // tp_size, 1))
    if tp_size * dp_size != devices:
        raise ConfigError(f"tensor parallel {tp_size} times data parallel {dp_size} is not {devices} devices")
    moe = spec.find(MoeSpec)
    given.setdefault(
        "enable_expert_parallel", bool(moe and devices > 1 and moe.routing.experts % devices == 0)
    )
    return EngineConfig.model_validate(config.model_dump(exclude_defaults=True) | given)


def plan(config: EngineConfig, architecture: Architecture, assumed: Assumptions) -> dict[str, str]:
    spec, shape = architecture.spec, architecture.shape(config)
    traits = create_traits(config.on_device(0), shape)
    device_bytes = assumed.device_bytes or traits.usual_memory
    if not device_bytes:
        raise ConfigError(f"give --device-memory, since {config.platform} has no usual size")
    blueprint = Blueprint(spec, traits)
    limits, dispatch = blueprint.limits, blueprint.dispatch

    ops, tensors, head = _CountingOperators(traits), _AbsentTensors(traits.dtype, architecture.scheme), None
    if config.head_name:
        head = HeadFiles(model_folder(config.head_name, ["config.json"]), _AbsentTensors(traits.dtype))
    model, proposer = blueprint.build(
        ops, tensors, head, lambda partition: Group(len(partition[0])), ExpertLoad(ops, 0)
    )
    size = limits.cache_size(1)
    cost = CacheCost.of(shared_caches(model, size) + proposer.allocate(size))
    memory = Memory(device_bytes, device_bytes - ops.placed_bytes, ops.placed_bytes)
    budget = traits.cache_budget(memory, assumed.step_bytes)
    blocks = config.num_gpu_blocks_override or cost.affordable_blocks(budget, limits)
    if blocks:
        limits = fit_context(limits, blocks, config, spec)

    facts = {
        "layout": describe_layout(config, dispatch) if config.world_size > 1 else "1 rank",
        "dtype": traits.describe_weights(),
        "assumed": f"{_size(device_bytes)} a device, of which a step takes {_size(assumed.step_bytes)}",
        "weights per rank": _size(ops.placed_bytes),
    }
    if cost.state_bytes:
        facts["state per rank"] = f"{_size(cost.state_bytes)} for {limits.max_num_seqs} sequences"
    per_token = cost.bytes_per_block / limits.block_size / 1024
    facts["KV cache per rank"] = f"{_size(blocks * cost.bytes_per_block)}, at {per_token:.1f} KiB a token"
    facts["tokens that fit"] = _describe_fit(blocks * limits.block_size, limits, config.data_parallel_size)
    graphs = plan_graph_shapes(traits, limits, dispatch)
    for depth in plan_depths(traits, limits):
        sizes = sorted({graph.size for graph in graphs if graph.depth == depth})
        facts[f"sizes at depth {depth}" if depth else "graph sizes"] = ", ".join(map(str, sizes)) or "none"
    if shape.routing:
        facts["MC2 capacity"] = f"{dispatch.capacity} tokens" if dispatch.uses_mc2 else "MC2 is not used"
        facts["dispatch"] = _describe_strategies(dispatch, limits.max_num_batched_tokens)
    return facts


def _describe_fit(tokens: int, limits: Limits, replicas: int) -> str:
    if not tokens:
        return "none: the model does not fit"
    where = f" in each of {replicas} replicas" if replicas > 1 else ""
    return f"{tokens:,}{where}; a request may have {limits.max_model_len:,}"


def _describe_strategies(dispatch: DispatchPlan, most_tokens: int) -> str:
    spans = [
        (strategy, list(counts)) for strategy, counts in groupby(range(1, most_tokens + 1), dispatch.strategy)
    ]
    return ", ".join(f"{strategy.value} for {counts[0]} to {counts[-1]} tokens" for strategy, counts in spans)


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
