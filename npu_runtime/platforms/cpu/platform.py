"""The CPU, on the project's own kernels."""

import logging
from collections.abc import Callable

import torch

from npu_runtime.cache_spec import Sharing
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms import host
from npu_runtime.platforms.capture_rules import NoHostReads
from npu_runtime.platforms.cpu.attention import ATTENTION_OPERATORS
from npu_runtime.platforms.cpu.graph import DeferredGraph, NativeGraph, RecordableGroup
from npu_runtime.platforms.cpu.kv_layout import float_dtype
from npu_runtime.platforms.cpu.library import Kernels, chosen_instruction_set
from npu_runtime.platforms.cpu.lora import slot_elements
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.cpu.packing import GROUP_AT_LOAD, LANES, int4_bytes
from npu_runtime.platforms.cpu.piecewise_graph import NativePiecewiseGraph
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.lora import LoraShape
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Int4Matrix, Int8Matrix, Matrix
from npu_runtime.platforms.platform import Platform, Result, Run
from npu_runtime.platforms.traits import Footprint, ModelShape, StepMemory, spaced_sizes
from npu_runtime.step import GREEDY, Cut, Step

logger = logging.getLogger(__name__)

_SAMPLING_OPERATORS = frozenset({"top_k_top_p", "sample", "report"})
# An estimate of what the activation pool keeps for PyTorch's results in graphs, over their eager peak.
# It rounds sizes up to powers of two, keeps each size apart, and holds the smaller graphs' sizes too.
_POOL_OVERHEAD = 4
# In a longer step, the Python that pieces save is too small a share of the time to matter.
_MOST_PIECEWISE_TOKENS = 64


class CpuTraits(host.HostTraits):
    int8_vocabulary = True
    quantises_draft_heads = True
    cache_sharing = Sharing.ON_DEMAND
    most_useful_verified_tokens = 48
    default_piecewise_sizes = (_MOST_PIECEWISE_TOKENS,)

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self.block_size = config.block_size or LANES
        if self.block_size % LANES:
            raise ConfigError(
                f"model.json: 'block_size' cannot be {self.block_size}: a CPU needs a multiple "
                f"of {LANES}, the nearest valid value is {max(round(self.block_size / LANES), 1) * LANES}"
            )
        if _SAMPLING_OPERATORS.intersection(config.fallback_operators):
            # Unlike the kernels, PyTorch cannot skip an option that no row uses. As on a device, a batch
            # that is not plainly greedy replays the model alone, and then samples eagerly.
            self.graph_variants = (GREEDY, None)
        if config.fallback_operators and config.compilation_config.wants_whole_graphs:
            # Pieces are captured while requests wait, and capturing PyTorch calls is slow.
            self.captures_pieces = False
        self.captures_whole_texts = self.captures_graphs and not config.fallback_operators
        attends_in_torch = ATTENTION_OPERATORS.intersection(config.fallback_operators)
        self.encodes_int8_cache = not attends_in_torch
        if config.wants_int8_cache and model.latent and not attends_in_torch:
            raise ConfigError(
                "model.json: 'kv_cache_dtype' cannot be int8 for this model on a CPU, whose kernels keep the "
                "cache of latent attention (MLA) in floats; choose auto"
            )
        if attends_in_torch and self.captures_graphs and not self.requested_graph_sizes:
            logger.warning(
                "decoding eagerly: in a graph, the fallback for attention reads 'max_model_len' tokens of "
                "cache for every sequence; list 'cudagraph_capture_sizes' to capture graphs anyway"
            )
            self.captures_graphs = False

    def fit(self, matrix: Matrix) -> Matrix:
        # The integer kernels always round their inputs, which W8A16 rules out.
        is_weight_only = isinstance(matrix, Int8Matrix) and not matrix.int8_inputs
        return as_float(matrix, self.dtype) if is_weight_only else matrix

    def extra_bytes_at_load(self, outputs: int, inputs: int, bits: int) -> int:
        if {"linear", "experts"}.intersection(self.config.fallback_operators):
            return 0
        groups = outputs * -(-inputs // GROUP_AT_LOAD)
        # A group of int8 has a float16 scale. 4 bits have a scale for each input, and no zero points.
        return 2 * groups if bits == 8 else 4 * inputs - groups

    def own_lora_bytes(self, shape: LoraShape) -> int | None:
        if "add_lora" in self.config.fallback_operators:
            return None
        return shape.slots * slot_elements(shape) * self.dtype.itemsize

    def int4_footprint(self, matrix: Int4Matrix, is_expert: bool) -> Footprint:
        return Footprint(int4_bytes(matrix), int8_arithmetic=True)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def float_cache_dtype(self) -> torch.dtype:
        if ATTENTION_OPERATORS.intersection(self.config.fallback_operators):
            return self.dtype
        return float_dtype(self.dtype, chosen_instruction_set(), self.config.allow_bf16_products)

    def default_graph_sizes(self, max_sequences: int) -> list[int]:
        # A padding row costs as much arithmetic as a real one, so the sizes lie close together.
        return spaced_sizes(max_sequences, per_doubling=8)

    def plan_piecewise_sizes(self, max_tokens: int, whole_graphs: int) -> list[int]:
        # Every count has a graph, since one padding token costs a large model more than the pieces save.
        sizes = super().plan_piecewise_sizes(min(max_tokens, _MOST_PIECEWISE_TOKENS), whole_graphs)
        return list(range(1, max(sizes, default=0) + 1))


class CpuPlatform(Platform):
    ops: CpuOperators

    def __init__(self, config: EngineConfig, model: ModelShape) -> None:
        self.traits = CpuTraits(config, model)
        self._kernels = Kernels(
            chosen_instruction_set(), max(host.usable_threads() // config.ranks_per_node, 1)
        )
        operators = with_fallbacks(CpuOperators, config.fallback_operators)
        self.ops = operators(self._kernels, self.traits.dtype, config.allow_bf16_products)
        self._has_torch_operators = any(name not in self.ops.calls for name in model.operator_names)

    def describe(self) -> str:
        return f"cpu ({self._kernels.instruction_set}, {self._kernels.threads} threads)"

    def measure(self, largest_steps: Run, decode_steps: Run) -> StepMemory:
        if self._has_torch_operators:
            # PyTorch needs the kernels' real results, so the steps have to run.
            torch_bytes = host.peak_tensor_bytes(largest_steps)
            torch_bytes += _POOL_OVERHEAD * host.peak_tensor_bytes(decode_steps)
        else:
            # Recording allocates all that running would, without minutes of arithmetic on a large model.
            with self._kernels.recording():
                torch_bytes = host.peak_tensor_bytes(largest_steps)
        # Piecewise graphs have activations of their own, which are no larger than an eager step's.
        copies = 2 if self.traits.captures_graphs and self.traits.captures_pieces else 1
        step_bytes = copies * self._kernels.activations.num_bytes + torch_bytes
        step_bytes += self._kernels.scratch_bytes(self.ops.most_in_features)
        return StepMemory(step_bytes)

    def cache_budget(self, step: StepMemory) -> int:
        return self.traits.cache_budget(host.memory(self.traits.config.ranks_per_node), step)

    def capture(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        with NoHostReads():
            return NativeGraph(self._kernels, forward, step)

    def capture_on_demand(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        if self._has_torch_operators:
            # Capturing PyTorch calls is too slow to let a request wait for it.
            return self.capture(forward, step)
        return DeferredGraph(self._kernels, forward, step)

    def capture_pieces(self, forward: Callable[[Cut], Result]) -> Callable[[Step], Result]:
        return NativePiecewiseGraph(self._kernels, forward)

    def run_once(self, forward: Callable[[Step], Result], step: Step) -> Result:
        # Several ranks may need an all-to-all, which cannot be recorded.
        if self._has_torch_operators or self.traits.config.world_size > 1 or not self.traits.captures_graphs:
            return forward(step)
        # Each kernel evicts Python from the caches, so it is quicker to record all calls and then run them.
        return NativeGraph(self._kernels, forward, step)(step)

    def form_group(self, partition: list[list[int]]) -> Group:
        group = super().form_group(partition)
        return RecordableGroup(group.size, group.rank, group.name, kernels=self._kernels)
