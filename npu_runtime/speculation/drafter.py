"""Runs a draft head inside the step."""

from collections.abc import Hashable

from torch import Tensor

from npu_runtime.layers.mixer import Cache, CacheSize
from npu_runtime.models.decoder import States
from npu_runtime.platforms.operators import Operators
from npu_runtime.speculation.heads import DraftHead
from npu_runtime.speculation.proposer import Proposer, Suggestion
from npu_runtime.step import Step


class Drafter(Proposer):
    """A head's keys and values depend only on its inputs, since it has one layer.

    So `observe` keeps its cache complete without running the layer, and a step of any depth can follow
    any other. The head's cache has the model's blocks and slots.
    """

    def __init__(self, head: DraftHead, ops: Operators, hidden_size: int) -> None:
        self._head, self._ops, self._hidden_size = head, ops, hidden_size
        self.taps = head.taps

    def suggest(self, request: Hashable, token_ids: list[int], depth: int) -> Suggestion:
        return Suggestion(kinds=range(depth))

    def allocate(self, size: CacheSize) -> list[Cache]:
        self._cache = self._head.block.mixer.allocate(size)
        # By state slot, so that the state of the last accepted token is found as recurrent state is.
        self._hidden = self._ops.allocate_rows(size.state_slots, self._hidden_size)
        return [self._cache]

    def draft(self, step: Step) -> Tensor:
        ops, head = self._ops, self._head
        hidden, columns = ops.select_rows(self._hidden, step.state_slots), [step.draft_passes[0].token_ids]
        for draft_pass in step.draft_passes:
            features, hidden = head.leave(
                *head.block(*head.enter(columns[-1], hidden), self._cache, draft_pass)
            )
            columns.append(ops.likeliest(head.logits(features), head.token_ids))
        return ops.concat([column[:, None] for column in columns]).flatten()

    def observe(self, step: Step, states: States, sampled: Tensor) -> None:
        ops, head = self._ops, self._head
        hidden = head.condition(states)
        ops.write_rows(self._hidden, step.row_slots, ops.select_rows(hidden, step.last_rows))
        x, _ = head.enter(ops.fill_in(step.next_token_ids, sampled), hidden)
        head.block.mixer.remember(x, self._cache, step)
