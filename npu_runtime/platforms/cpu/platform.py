"""The CPU, on the project's own kernels."""

import logging
from collections.abc import Callable

from npu_runtime.cache_spec import Sharing
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms import host
from npu_runtime.platforms.capture_rules import NoHostReads
from npu_runtime.platforms.cpu.graph import NativeGraph, RecordableGroup
from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import LANES, CpuOperators
from npu_runtime.platforms.cpu.piecewise_graph import NativePiecewiseGraph
from npu_runtime.platforms.fallback import with_fallbacks
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.platform import Platform, Result, Run
from npu_runtime.platforms.traits import ModelShape, StepMemory, spaced_sizes
from npu_runtime.step import GREEDY, Cut, Step

logger = logging.getLogger(__name__)

_ATTENTION_OPERATORS = frozenset({"write_kv", "paged_attention", "latent_attention"})
_SAMPLING_OPERATORS = frozenset({"top_k_top_p", "sample", "report"})
# An estimate of what the activation pool keeps for PyTorch's results in graphs, over their eager peak.
# It rounds sizes up to powers of two, keeps each size apart, and holds the smaller graphs' sizes too.
_POOL_OVERHEAD = 4
# In a longer step, the Python that pieces save is too small a share of the time to matter.
_MOST_PIECEWISE_TOKENS = 64


class CpuTraits(host.HostTraits):
    int8_vocabulary = True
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
        attends_in_torch = _ATTENTION_OPERATORS.intersection(config.fallback_operators)
        if attends_in_torch and self.captures_graphs and not self.requested_graph_sizes:
            logger.warning(
                "decoding eagerly: in a graph, the fallback for attention reads 'max_model_len' tokens of "
                "cache for every sequence; list 'cudagraph_capture_sizes' to capture graphs anyway"
            )
            self.captures_graphs = False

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
            best_instruction_set(), max(host.usable_threads() // config.ranks_per_node, 1)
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

    def capture_pieces(self, forward: Callable[[Cut], Result]) -> Callable[[Step], Result]:
        return NativePiecewiseGraph(self._kernels, forward)

    def form_group(self, partition: list[list[int]]) -> Group:
        group = super().form_group(partition)
        return RecordableGroup(group.size, group.rank, group.name, kernels=self._kernels)
