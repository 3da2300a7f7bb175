"""The interfaces of proposers, which draft tokens. A wrong draft costs time, but never changes the output.

A host proposer looks drafts up before a step. A head proposer computes them inside the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from npu_runtime.cache_spec import HeadSpec
from npu_runtime.models.decoder import Decoder, States
from npu_runtime.platforms.operands import KvCache
from npu_runtime.step import Step

# Longer matches count as this long.
LONGEST_MATCH = 16


class Suggestion(NamedTuple):
    """The drafts that a lookup has found for one sequence."""

    # For each draft, the length of the match that it continues, up to LONGEST_MATCH. A lookup may report less
    # for a match that it trusts less. The engine learns how often the drafts of each length are accepted.
    match_lengths: Sequence[int] = ()
    token_ids: Sequence[int] = ()


class HostProposer:
    """Runs in the engine, on rank 0. This base class drafts nothing."""

    def suggest(
        self,
        request: Hashable,
        token_ids: list[int],
        depth: int,
        salt: str | None = None,
        assumed: Sequence[int] = (),
    ) -> Suggestion:
        """Up to `depth` drafts, to follow the request's tokens and then the `assumed` ones.

        They may come from other requests only if those had the same `cache_salt`.
        """
        return Suggestion()

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        """Called once when a request leaves the engine. `output_ids` is empty if the request failed."""


class HeadCache(NamedTuple):
    layers: list[KvCache]  # with the blocks of the model's first table
    # By state slot, so the row of the last accepted token is found as recurrent state is.
    hidden: Tensor | None


class HeadProposer(ABC):
    """Runs on the device, in every rank, as part of every step: eager, captured or profiled."""

    # The layers whose inputs `observe` needs.
    taps: tuple[int, ...] = ()
    # Whether it needs the state after the last norm too.
    reads_last_layer = True
    # What it keeps between steps. The methods get a cache only if this is set.
    cache_spec: HeadSpec | None = None

    def attach(self, model: Decoder) -> None:  # noqa: B027
        """Called once the model has loaded, for a head that shares some of its weights."""

    @abstractmethod
    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        """The step's [T] tokens, with a draft in place of each placeholder."""

    def read_tokens(self, token_ids: Tensor, step: Step, cache: HeadCache | None) -> None:  # noqa: B027
        """Sees the tokens that the model is about to compute, at any depth and in prefills too."""

    @abstractmethod
    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> Tensor | None:
        """Sees what the model computed, at any depth and in prefills too.

        In a step with a `guess_pass`, it returns the [R, 2] guesses of `Operators.guess`.
        """
