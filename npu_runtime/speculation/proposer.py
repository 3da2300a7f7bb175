"""The interface of all that guesses tokens. A wrong guess costs time, and never changes the output."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from npu_runtime.layers.mixer import Cache, CacheSize
from npu_runtime.models.decoder import States
from npu_runtime.step import Step


class Suggestion(NamedTuple):
    # A class for each draft. How often a class is right is learnt while serving.
    kinds: Sequence[int] = ()
    # Empty if the drafts are made inside the step.
    token_ids: Sequence[int] = ()


class Proposer:
    """Guesses nothing. `draft` and `observe` are part of every step: eager, captured or profiled."""

    # The layers whose inputs `observe` needs.
    taps: tuple[int, ...] = ()

    # On the host, in rank 0.

    def suggest(self, request: Hashable, token_ids: list[int], depth: int) -> Suggestion:
        return Suggestion()

    def finish(self, request: Hashable, output_ids: list[int]) -> None:
        """The request has ended."""

    # On the device, in every rank.

    def allocate(self, size: CacheSize) -> list[Cache]:
        """Replaces the proposer's own caches, and returns them."""
        return []

    def draft(self, step: Step) -> Tensor:
        """The [T] tokens to verify: each sequence's last one, and `step.depth` drafts."""
        return step.token_ids

    def observe(self, step: Step, states: States, sampled: Tensor) -> None:
        """Sees what the model computed, at any depth and in prompts too."""
