"""Runs a draft head inside the step."""

from collections.abc import Hashable

from torch import Tensor

from npu_runtime.cache_spec import HeadSpec, KvSpec
from npu_runtime.layers.sparse_attention import Choice
from npu_runtime.models.decoder import States
from npu_runtime.platforms.operators import Operators
from npu_runtime.speculation.heads import DraftHead
from npu_runtime.speculation.proposer import HeadCache, HeadProposer, HostProposer, Suggestion
from npu_runtime.step import Step


class Drafter(HeadProposer):
    """A head's keys and values depend only on its inputs, since it has one layer.

    So `observe` keeps its cache complete without running the layer, and a step of any depth can follow
    any other.
    """

    def __init__(self, head: DraftHead, ops: Operators, hidden_size: int) -> None:
        self._head = head
        self._ops = ops
        self.taps = head.taps
        kv = head.layer.mixer.cache_spec
        assert isinstance(kv, KvSpec)
        self.cache_spec = HeadSpec(kv, hidden_size)

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        assert cache is not None
        ops = self._ops
        head = self._head
        hidden = ops.select_rows(cache.hidden, step.state_slots)
        columns = [step.draft_passes[0].token_ids]
        choice = Choice()
        for draft_pass in step.draft_passes:
            x, residual = head.before_layer(columns[-1], hidden)
            features, hidden = head.after_layer(*head.layer(x, residual, cache.kv, draft_pass, choice))
            columns.append(ops.likeliest(head.logits(features), head.token_ids))
        return ops.concat([column[:, None] for column in columns]).flatten()

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        assert cache is not None
        ops = self._ops
        head = self._head
        hidden = head.initial_hidden(states)
        ops.write_rows(cache.hidden, step.row_slots, ops.select_rows(hidden, step.last_rows))
        x, _ = head.before_layer(ops.fill_in(step.next_token_ids, sampled), hidden)
        head.layer.mixer.remember(x, cache.kv, step)


class DraftsFromHead(HostProposer):
    """Tells the engine that a head always has drafts, whose tokens only the step knows."""

    def suggest(
        self, request: Hashable, token_ids: list[int], depth: int, salt: str | None = None
    ) -> Suggestion:
        return Suggestion(categories=range(depth))
