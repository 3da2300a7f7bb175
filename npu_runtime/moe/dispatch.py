"""Chooses how tokens reach their experts. The functions are pure, so all ranks and `plan` agree."""

from dataclasses import dataclass
from enum import Enum

from npu_runtime.config import EngineConfig
from npu_runtime.platforms.traits import UNLIMITED, DispatchRules


class Strategy(Enum):
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    MC2 = "MC2"


def choose_strategy(rules: DispatchRules, ep_size: int, tokens: int, capacity: int) -> Strategy:
    """`tokens` is the most that any data-parallel replica has in the step."""
    if ep_size == 1:
        return Strategy.ALL_GATHER
    # A graph cannot hold an all-to-all, and every graph's token count is within the capacity.
    if tokens <= capacity:
        return Strategy.MC2 if ep_size in rules.mc2_sizes else Strategy.ALL_GATHER
    return Strategy.ALL_TO_ALL if ep_size in rules.all_to_all_sizes else Strategy.ALL_GATHER


def mc2_capacity(max_num_seqs: int, query_len: int, tp_size: int, tokens_per_rank: int) -> int:
    """The least multiple of `tp_size` that covers a full decode batch, within the chip's limit."""
    return min(-(-max_num_seqs * query_len // tp_size), tokens_per_rank) * tp_size


@dataclass(frozen=True)
class DispatchPlan:
    rules: DispatchRules
    ep_size: int
    capacity: int

    @property
    def uses_mc2(self) -> bool:
        return self.strategy(self.capacity) is Strategy.MC2

    def strategy(self, tokens: int) -> Strategy:
        return choose_strategy(self.rules, self.ep_size, tokens, self.capacity)


def plan_dispatch(
    config: EngineConfig,
    rules: DispatchRules,
    max_num_seqs: int,
    query_len: int = 1,
    max_verified_tokens: int = UNLIMITED,
) -> DispatchPlan:
    ep_size = config.world_size if config.enable_expert_parallel else 1
    # MC2's buffers grow with the capacity, so the capacity covers only the largest decode step.
    per_rank = -(-max(max_num_seqs, max_verified_tokens) // config.tensor_parallel_size)
    if ep_size in rules.mc2_sizes:
        per_rank = min(per_rank, rules.mc2_tokens_per_rank)
    capacity = mc2_capacity(max_num_seqs, query_len, config.tensor_parallel_size, per_rank)
    return DispatchPlan(rules, ep_size, capacity)


def describe_layout(config: EngineConfig, plan: DispatchPlan) -> str:
    layout = (
        f"{config.world_size} ranks: tensor parallel {config.tensor_parallel_size}, "
        f"data parallel {config.data_parallel_size}"
    )
    if plan.ep_size == 1:
        return layout
    small = plan.strategy(plan.capacity)
    large = plan.strategy(plan.capacity + 1)
    above = "" if small is large else f" up to {plan.capacity} tokens, and {large.value} above"
    return f"{layout}, expert parallel {plan.ep_size} with {small.value}{above}"
