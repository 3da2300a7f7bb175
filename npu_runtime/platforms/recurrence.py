"""Gated DeltaNet's arithmetic in PyTorch, for batches of equally long sequences.

Shapes: B sequences, L tokens in each, H value heads, K and V the sizes of a key and a value.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.platforms.operands import Decay, DeltaHeads

_CHUNK = 64
_NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """In float32, with any leading dimensions."""

    query: Tensor  # [..., key heads, K] of unit length
    key: Tensor
    value: Tensor  # [..., H, V]
    log_decay: Tensor  # [..., H]
    beta: Tensor  # [..., H]


def check_conv_layout(x: Tensor, weight: Tensor, window: Tensor, tokens: int) -> None:
    """A square input would fit a transposed reading too, so the layout is never guessed."""
    taps, channels = window.shape[1] + 1, window.shape[2]
    if x.shape != (tokens, channels) or weight.shape != (taps, channels):
        raise ValueError(
            f"causal_conv1d takes [tokens, channels] and [taps, channels], here [{tokens}, {channels}] and "
            f"[{taps}, {channels}], not {list(x.shape)} and {list(weight.shape)}"
        )


def convolve(x: Tensor, weight: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:
    """[B, L, channels] inputs after their [B, taps - 1, channels] past. Returns outputs and both joined."""
    length, inputs = x.shape[1], torch.cat([window, x], dim=1)
    wide = inputs.float()
    total = wide[:, :length] * weight[0]
    for tap in range(1, len(weight)):
        total = total + wide[:, tap : tap + length] * weight[tap]
    return F.silu(total).to(x.dtype), inputs


def prepare(heads: DeltaHeads, decay: Decay) -> DeltaInputs:
    query, key, value, a, b = heads
    # That is minus the softplus, which not every graph compiler has.
    log_decay = decay.rate * F.logsigmoid(-(a.float() + decay.bias))
    return DeltaInputs(_unit(query), _unit(key), value.float(), log_decay, b.float().sigmoid())


def delta_rule(inputs: DeltaInputs, state: Tensor, by_token: bool) -> tuple[Tensor, Tensor]:
    """From [B, L, ...] inputs and a [B, H, V, K] state, the [B, L, H, V] outputs and the new state.

    With `by_token`, that is the state after each of the B * L tokens.
    """
    heads, key_size = state.shape[1], state.shape[3]
    query, key = (
        x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3) for x in inputs[:2]
    )
    inputs = inputs._replace(query=query * key_size**-0.5, key=key)
    if query.shape[1] == 1:
        return _one_token(inputs, state, 0)
    if not by_token:
        return _in_chunks(inputs, state)
    outputs, states = [], [state]
    for token in range(query.shape[1]):
        output, state = _one_token(inputs, states[-1], token)
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, dim=1), torch.stack(states[1:], dim=1).flatten(0, 1)


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + _NORM_EPSILON)


def _one_token(inputs: DeltaInputs, state: Tensor, token: int) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta = (x[:, token] for x in inputs)
    key = key[:, :, None]
    state = state * log_decay.exp()[..., None, None]
    change = beta[..., None] * (value - (state * key).sum(-1))
    state = state + change[..., None] * key
    return (state * query[:, :, None]).sum(-1)[:, None], state


def _in_chunks(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Within a chunk, the changes to the state solve one triangular system (arXiv 2412.06464)."""
    length = inputs.query.shape[1]

    def cut(x: Tensor) -> Tensor:
        """To [chunks, B, H, _CHUNK, features]. Padding neither decays the state nor changes it."""
        padded = F.pad(x if x.dim() == 4 else x[..., None], (0, 0, 0, 0, 0, -length % _CHUNK))
        return torch.unflatten(padded, 1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)

    query, key, value, log_decay, beta = map(cut, inputs)
    places = torch.arange(_CHUNK, device=state.device)
    since_start = log_decay.cumsum(-2)
    between = (since_start - since_start.mT).masked_fill(places > places[:, None], -torch.inf).exp()
    solve = _invert_unit_lower(beta * (key @ key.mT) * between, places) * beta.mT
    own_changes, recall = solve @ value, solve @ (key * since_start.exp())
    reads, decayed_query = (query @ key.mT) * between, query * since_start.exp()
    whole = since_start[..., -1:, :]
    lasting_key, whole_decay = key * (whole - since_start).exp(), whole.exp()
    outputs = []
    for chunk in range(len(query)):
        changes = own_changes[chunk] - recall[chunk] @ state.mT
        outputs.append(decayed_query[chunk] @ state.mT + reads[chunk] @ changes)
        state = state * whole_decay[chunk] + changes.mT @ lasting_key[chunk]
    return torch.cat(outputs, dim=2).transpose(1, 2)[:, :length], state


def _invert_unit_lower(matrix: Tensor, places: Tensor) -> Tensor:
    """The inverse of the identity plus the part below the diagonal, from diagonal blocks that double.

    Not every device has a triangular solver, and a power series loses all digits when keys repeat.
    """
    inverse = (places == places[:, None]).float()
    for level in range(_CHUNK.bit_length() - 1):
        block = places // (1 << level)
        joins_two = (block % 2 == 0) & (block[:, None] == block + 1)
        inverse = inverse - inverse @ (matrix * joins_two) @ inverse
    return inverse
