"""DSpark's serial step, which corrects each position's logits for the token that was drafted before it."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.layers.vocabulary import Embedding, LogitHead
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.platforms.group import Group
from npu_runtime.speculation.block_keys import BlockKeys


class MarkovBias:
    def __init__(self, weights: Weights, keys: BlockKeys, vocab_size: int, width: int) -> None:
        # Early heads of SpecForge have it one level down.
        is_nested = weights.has("logit_head.markov_head.markov_w1.weight")
        weights = weights.under("logit_head.markov_head" if is_nested else "markov_head")
        # Every rank holds these small matrices whole, or each draft would take two collectives.
        weights = replace(weights, groups=weights.groups._replace(tensor=Group()))
        rank = keys.markov_rank
        self._ops = weights.ops
        self._embedding = Embedding.load(weights, "markov_w1.weight", (vocab_size, rank))
        self._bias = LogitHead.load(weights, "markov_w2.weight", (keys.draft_vocab_size or vocab_size, rank))
        self._gate = None
        if keys.markov_head_type == "gated":
            self._gate = weights.linear([Outputs.all("gate_proj", rank)], width + rank, bias=True)

    def __call__(self, previous_ids: Tensor, hidden: Tensor) -> Tensor:
        ops = self._ops
        features = self._embedding(previous_ids)
        if self._gate:
            features = ops.gate(features, self._gate(ops.concat([hidden, features])), silu=False)
        return self._bias(features)
