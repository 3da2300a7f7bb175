"""The arithmetic of sampling, on float32 [B, V] logits. No shape or branch depends on a value."""

import torch
from torch import Tensor

from npu_runtime.step import NO_TOKEN, SamplingBatch

# Penalties read as many positions of the history at a time as keep a temporary tensor to this size.
_HISTORY_ELEMENTS = 1 << 23


def add_biases(logits: Tensor, batch: SamplingBatch) -> Tensor:
    unused = torch.arange(batch.biases.shape[1], device=logits.device) >= batch.num_biases[:, None]
    biases = batch.biases.index_select(0, batch.seats).masked_fill(unused, 0)
    return logits.scatter_add(1, batch.bias_ids.index_select(0, batch.seats).long(), biases)


def penalise(logits: Tensor, batch: SamplingBatch) -> Tensor:
    seen, counts = torch.zeros_like(logits), torch.zeros_like(logits)
    width = max(_HISTORY_ELEMENTS // max(len(logits), len(batch.history)), 1)
    for first in range(0, batch.history.shape[1], width):
        history = batch.history[:, first : first + width].index_select(0, batch.seats).long()
        positions = torch.arange(first, first + history.shape[1], device=logits.device)
        written = positions < batch.lengths[:, None]
        generated = written & (positions >= batch.prompt_lens[:, None])
        seen.scatter_add_(1, history, written.float())
        counts.scatter_add_(1, history, generated.float())

    repetition = batch.repetition[:, None]
    logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - (batch.frequency[:, None] * counts + batch.presence[:, None] * (counts > 0))


def ban(logits: Tensor, batch: SamplingBatch) -> Tensor:
    banned = batch.banned.index_select(0, batch.seats) & (batch.lengths < batch.ban_until)[:, None]
    return logits.masked_fill(banned, -torch.inf)


def temper(logits: Tensor, batch: SamplingBatch) -> Tensor:
    """Applies the temperature and min-p to logits whose largest is zero."""
    temperature = batch.temperature.masked_fill(batch.temperature == 0, 1)
    scaled = logits / temperature[:, None]
    return scaled.masked_fill(scaled.exp() < batch.min_p[:, None], -torch.inf)


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Tokens that tie with the last one kept are kept too."""
    ordered = logits.sort(-1, descending=True).values
    kth = ordered.gather(1, top_k[:, None].long() - 1)
    probabilities = ordered.masked_fill(ordered < kth, -torch.inf).softmax(-1)
    last_needed = (probabilities.cumsum(-1) < top_p[:, None]).sum(-1, keepdim=True)
    pth = ordered.gather(1, last_needed.clamp(max=logits.shape[1] - 1))
    floor = torch.where(top_p[:, None] < 1, torch.maximum(kth, pth), kth)
    return logits.masked_fill(logits < floor, -torch.inf)


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """The first token, in id order, at which the running probability passes `uniform`."""
    probabilities = logits.softmax(-1)
    running = probabilities.cumsum(-1)
    passed = (running > uniform[:, None] * running[:, -1:]) & (probabilities > 0)
    # A parallel cumsum may round so that no kept token passes; the likeliest one then stands in.
    return probabilities.masked_fill(passed, 2).argmax(-1)


def report(logits: Tensor, tokens: Tensor, batch: SamplingBatch) -> Tensor:
    logprobs = logits.log_softmax(-1)
    index = tokens.clamp(min=0).long()[:, None]
    rank = (logits > logits.gather(1, index)).sum(-1, keepdim=True) + 1
    top_ids, own = logits.topk(batch.max_logprobs).indices, logprobs.gather(1, index)
    # A ban may have hidden a logit that is not finite from the choice, but every logprob depends on it.
    spoilt = (own[:, 0] != own[:, 0]) & (tokens >= 0) & (batch.num_logprobs >= 0)
    columns = [tokens.masked_fill(spoilt, NO_TOKEN)[:, None], own, rank, top_ids, logprobs.gather(1, top_ids)]
    return torch.cat([column.float() for column in columns], dim=1)
