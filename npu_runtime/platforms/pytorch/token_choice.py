"""The arithmetic of sampling, on float32 [B, V] logits. No shape or branch depends on a value.

Single logits are reached through flat indices, and counts are summed as floats. Some accelerators run
`scatter`, a large `gather` and casts between int64 and float on a slow, serial processor.
"""

import torch
from torch import Tensor

from npu_runtime.step import NO_TOKEN, SamplingBatch

# Penalties read as many positions of the history at a time as keep a temporary tensor to this size.
_HISTORY_ELEMENTS = 1 << 23


def add_biases(logits: Tensor, batch: SamplingBatch) -> Tensor:
    unused = torch.arange(batch.biases.shape[1], device=logits.device) >= batch.num_biases[:, None]
    biases = batch.biases.index_select(0, batch.seats).masked_fill(unused, 0)
    places = _flat_places(logits, batch.bias_ids.index_select(0, batch.seats))
    return logits.flatten().index_add(0, places, biases.flatten()).view(logits.shape)


def penalise(logits: Tensor, batch: SamplingBatch) -> Tensor:
    seen = logits.new_zeros(logits.shape)
    counts = logits.new_zeros(logits.shape)
    longest = min(batch.longest, batch.history.shape[1])
    width = max(_HISTORY_ELEMENTS // max(len(logits), len(batch.history)), 1)
    for first in range(0, longest, width):
        end = min(first + width, longest)
        places = _flat_places(logits, batch.history[:, first:end].index_select(0, batch.seats))
        positions = torch.arange(first, end, device=logits.device)
        written = positions < batch.lengths[:, None]
        generated = written & (positions >= batch.prompt_lens[:, None])
        seen.view(-1).index_add_(0, places, written.float().flatten())
        counts.view(-1).index_add_(0, places, generated.float().flatten())

    repetition = batch.repetition[:, None]
    logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - (batch.frequency[:, None] * counts + batch.presence[:, None] * (counts > 0))


def ban(logits: Tensor, batch: SamplingBatch) -> Tensor:
    banned = batch.banned.index_select(0, batch.ban_rows) & (batch.lengths < batch.ban_until)[:, None]
    return logits.masked_fill(banned, -torch.inf)


def temper(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Applies the temperature and min-p to logits whose largest is zero."""
    temperature = batch.temperature.masked_fill(batch.temperature == 0, 1)
    scaled = logits / temperature[:, None]
    if not batch.options.min_p:
        return scaled
    return scaled.masked_fill(scaled.exp() < batch.min_p[:, None], -torch.inf)


def top_k_top_p(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """For a batch with one of the two or both. Tokens that tie with the last one kept are kept too."""
    ordered = logits.sort(-1, descending=True).values
    if batch.options.top_k:
        kth = _pick(ordered, batch.top_k[:, None] - 1)
        logits = logits.masked_fill(logits < kth, -torch.inf)
        if not batch.options.top_p:
            return logits
        ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    top_p = batch.top_p[:, None]
    last_needed = _count(ordered.softmax(-1).cumsum(-1) < top_p).int()
    floor = _pick(ordered, last_needed.clamp(max=logits.shape[1] - 1)).masked_fill(top_p >= 1, -torch.inf)
    return logits.masked_fill(logits < floor, -torch.inf)


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """The first token, in id order, at which the running probability passes `uniform`."""
    probabilities = logits.softmax(-1)
    running = probabilities.cumsum(-1)
    passed = (running > uniform[:, None] * running[:, -1:]) & (probabilities > 0)
    # A parallel cumsum may round so that no kept token passes; the likeliest one then stands in.
    return probabilities.masked_fill_(passed, 2).argmax(-1)


def report(logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
    logprobs = logits.log_softmax(-1)
    index = tokens.clamp(min=0)[:, None]
    rank = _count(logits > _pick(logits, index)) + 1
    top_ids = logits.topk(batch.max_logprobs).indices.int()
    own = _pick(logprobs, index)
    # A ban may have hidden a logit that is not finite from the choice, but every logprob depends on it.
    spoilt = (own[:, 0] != own[:, 0]) & (tokens >= 0) & (batch.num_logprobs >= 0)
    columns = [tokens.masked_fill(spoilt, NO_TOKEN)[:, None], own, rank, top_ids, _pick(logprobs, top_ids)]
    return torch.cat([column.float() for column in columns], dim=1)


def _flat_places(logits: Tensor, columns: Tensor) -> Tensor:
    """Where each row's [B, n] `columns` lie in the flattened logits."""
    starts = torch.arange(0, logits.numel(), logits.shape[1], device=logits.device)
    return (starts[:, None] + columns).flatten()


def _pick(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.flatten().index_select(0, _flat_places(logits, columns)).view(columns.shape)


def _count(mask: Tensor) -> Tensor:
    """Of each row, as [B, 1]. Float32 holds any vocabulary's size exactly."""
    return mask.sum(-1, keepdim=True, dtype=torch.float32)
