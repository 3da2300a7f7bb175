"""What the engine needs from a kind of hardware: operators, graph capture, memory and collectives."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Experts
from npu_runtime.platforms.operators import Operators
from npu_runtime.platforms.pieces import rehearse
from npu_runtime.platforms.traits import StepMemory, Traits
from npu_runtime.step import Cut, Step

Forward = Callable[[Step], Tensor]
# A tensor, or tuples and lists of them.
Result = TypeVar("Result")
Run = Callable[[], object]

# Long enough for the slowest rank to compile a graph. A dead rank is noticed by other means.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Mc2(Protocol):
    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, experts: Experts, active: Tensor) -> Tensor:
        """As `Operators.experts`, but runs each token's experts on whichever rank holds them.

        Tokens that are not `active`, which come last, are not sent. Their outputs may be anything.
        """


class Survey(NamedTuple):
    facts: dict[str, str]
    problems: list[str]


class Platform(ABC):
    traits: Traits
    ops: Operators
    collective_backend = "gloo"
    # Whether a replay returns while the device is still at work.
    is_asynchronous = False

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up log."""

    @abstractmethod
    def measure(self, largest_steps: Run, decode_steps: Run) -> StepMemory:
        """Runs the largest steps of all and, where graphs have a pool of their own, those that they hold."""

    @abstractmethod
    def cache_budget(self, step: StepMemory) -> int:
        """The bytes left for the caches, with the weights loaded."""

    @abstractmethod
    def capture(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        """Records `forward(step)` and returns its replay.

        A replay takes a step with the same tensors, refilled. Its result is valid until the next step.
        """

    def capture_on_demand(self, forward: Callable[[Step], Result], step: Step) -> Callable[[Step], Result]:
        """Like `capture`, for a `forward` that has already been captured for a larger step.

        A platform whose captures take only milliseconds may put this one off until its first replay.
        """
        return self.capture(forward, step)

    @abstractmethod
    def capture_pieces(self, forward: Callable[[Cut], Result]) -> Callable[[Step], Result]:
        """Records `forward` as the pieces between its cuts, and returns their replay.

        A replay takes any step with no more tokens than the pieces have, and gives it to the eager work
        between them. Its result is valid until the next step.
        """

    def run_once(self, forward: Callable[[Step], Result], step: Step) -> Result:
        """Runs a step that no graph fits."""
        return forward(step)

    def rehearse_pieces(self, forwards: list[Callable[[Cut], object]]) -> None:
        """Takes as much memory as their graphs would. The first is the largest, and the others reuse it."""
        rehearse(forwards[0])

    def form_group(self, partition: list[list[int]]) -> Group:
        """This rank's group among these. Every rank must ask for the same partitions in the same order."""
        return self._form_group(partition, None)

    def _form_group(self, partition: list[list[int]], backend_options: object) -> Group:
        if len(partition[0]) == 1:
            return Group()
        own, _ = dist.new_subgroups_by_enumeration(
            partition, COLLECTIVE_TIMEOUT, self.collective_backend, backend_options
        )
        return Group(own.size(), own.rank(), own.group_name)

    def open_mc2(self, tokens_per_rank: int) -> Mc2:
        """Connects all ranks for the vendor's fused dispatch, where `traits.dispatch` offers it."""
        raise NotImplementedError

    def activate(self) -> AbstractContextManager[object]:
        """Makes the device current for the calling thread. All work on its tensors happens inside."""
        return nullcontext()

    def staging_buffer(self, count: int, dtype: torch.dtype) -> Tensor:
        """Zeroed host memory from which the device copies without making the host wait."""
        return torch.zeros(count, dtype=dtype)

    def mirror(self, staging: Tensor) -> Tensor:
        """The device's side of a staging buffer: the buffer itself where the device is the host."""
        return staging

    def fence(self) -> Callable[[], object]:
        """Returns a function that waits for what the device has been given so far, and for nothing later."""
        return lambda: None

    def release_unused_memory(self) -> None:  # noqa: B027
        """Hands the allocator's cached blocks back to the driver, where there is one."""

    def survey(self) -> dict[str, str]:
        """Facts about the device for a bug report."""
        return {}
