"""The interfaces of what guesses tokens. A wrong guess costs time, and never changes the output.

A host proposer looks drafts up before a step. A head proposer computes them inside the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from npu_runtime.cache_spec import HeadSpec
from npu_runtime.models.decoder import States
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import Step


class Suggestion(NamedTuple):
    # A class for each draft. How often a class is right is learnt while serving.
    kinds: Sequence[int] = ()
    # Empty if the drafts are made inside the step.
    token_ids: Sequence[int] = ()


class HostProposer:
    """Runs in the engine, on rank 0. This base class guesses nothing."""

    def suggest(self, request: Hashable, token_ids: list[int], depth: int) -> Suggestion:
        return Suggestion()

    def finish(self, request: Hashable, output_ids: list[int]) -> None:
        """The request has ended."""


class HeadCache(NamedTuple):
    kv: KvCache  # with the blocks of the model's first table
    hidden: Tensor  # by state slot, so the row of the last accepted token is found as recurrent state is


class HeadProposer(ABC):
    """Runs on the device, in every rank, as part of every step: eager, captured or profiled."""

    # The layers whose inputs `observe` needs.
    taps: tuple[int, ...] = ()
    # What it keeps between steps. The methods get a cache only if this is set.
    cache_spec: HeadSpec | None = None

    @abstractmethod
    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        """The [T] tokens to verify: each sequence's last one, and `step.depth` drafts."""

    @abstractmethod
    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        """Sees what the model computed, at any depth and in prefills too."""
