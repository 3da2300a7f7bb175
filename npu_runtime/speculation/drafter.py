"""Runs a draft head inside the step."""

from torch import Tensor

from npu_runtime.cache_spec import HeadSpec, KvSpec
from npu_runtime.layers.sparse_attention import Choice
from npu_runtime.models.decoder import Decoder, States
from npu_runtime.platforms.operators import Operators
from npu_runtime.speculation.heads import DraftHead
from npu_runtime.speculation.proposer import HeadCache, HeadProposer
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
        self.reads_last_layer = head.reads_last_layer
        kv = head.layer.mixer.cache_spec
        assert isinstance(kv, KvSpec)
        self.cache_spec = HeadSpec(kv, hidden_size)

    def attach(self, model: Decoder) -> None:
        self._head.attach(model)

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        assert cache is not None
        assert cache.hidden is not None
        (kv,) = cache.layers
        ops = self._ops
        head = self._head
        hidden = ops.select_rows(cache.hidden, step.state_slots)
        token_ids = step.draft_passes[0].token_ids
        drafts = []
        choice = Choice()
        for draft_pass in step.draft_passes:
            x, residual = head.before_layer(token_ids, hidden)
            features, hidden = head.after_layer(*head.layer(x, residual, kv, draft_pass, choice))
            token_ids = ops.likeliest(head.logits(features), head.token_ids)
            drafts.append(token_ids[:, None])
        return ops.fill_in(step.token_ids, ops.concat(drafts).flatten())

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> Tensor | None:
        """It keeps the state that the next step's first pass starts from, for each token that may be kept."""
        assert cache is not None
        assert cache.hidden is not None
        (kv,) = cache.layers
        ops = self._ops
        head = self._head
        hidden = head.initial_hidden(states)
        if step.guess_pass is None:
            ops.write_rows(cache.hidden, step.row_slots, ops.select_rows(hidden, step.last_rows))
        x, residual = head.before_layer(ops.fill_in(step.next_token_ids, sampled), hidden)
        if step.guess_pass is None:
            head.layer.mixer.remember(x, kv, step)
            return None
        # Only the host will know which row is the last to be kept, so every row guesses.
        features, hidden = head.after_layer(*head.layer(x, residual, kv, step.guess_pass, Choice()))
        if step.num_prefills:
            features = ops.select_rows(features, step.last_rows)
            hidden = ops.select_rows(hidden, step.last_rows)
        ops.write_rows(cache.hidden, step.row_slots, hidden)
        return ops.guess(head.logits(features), head.token_ids)
