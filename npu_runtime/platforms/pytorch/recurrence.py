"""Gated DeltaNet's arithmetic in PyTorch, for batches of equally long sequences.

Shapes: B sequences, L tokens in each, H value heads, K and V the sizes of a key and a value.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

_CHUNK = 64
NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """With any leading dimensions. The state is float32, and so is all arithmetic on it."""

    query: Tensor  # [..., key heads, K] of length K ** -0.5
    key: Tensor  # of unit length
    value: Tensor  # [..., H, V]
    log_decay: Tensor  # [..., H] in float32
    beta: Tensor  # [..., H]


class ChunkMasks(NamedTuple):
    """The constants of a chunk, each [_CHUNK, _CHUNK]."""

    future: Tensor
    identity: Tensor
    # For diagonal blocks of 1, 2, 4 ... tokens: the blocks below the diagonal that join two of them.
    joins: list[Tensor]

    @classmethod
    def on(cls, device: torch.device) -> "ChunkMasks":
        places = torch.arange(_CHUNK, dtype=torch.int32, device=device)
        blocks = [places // (1 << level) for level in range(_CHUNK.bit_length() - 1)]
        joins = [((block % 2 == 0) & (block[:, None] == block + 1)).float() for block in blocks]
        return cls(places > places[:, None], (places == places[:, None]).float(), joins)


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
    length = x.shape[1]
    inputs = torch.cat([window, x], dim=1)
    wide = inputs.float()
    if length == 1:
        return F.silu((wide * weight).sum(1, keepdim=True)).to(x.dtype), inputs
    total = wide[:, :length] * weight[0]
    for tap in range(1, len(weight)):
        total = total + wide[:, tap : tap + length] * weight[tap]
    return F.silu(total).to(x.dtype), inputs


def scale_to_length(x: Tensor, length: float) -> Tensor:
    """Scales each vector in the last dimension to this length."""
    wide = x.float()
    return wide * (torch.rsqrt((wide * wide).sum(-1, keepdim=True) + NORM_EPSILON) * length)


def delta_rule(
    inputs: DeltaInputs, state: Tensor, by_token: bool, masks: Callable[[], ChunkMasks]
) -> tuple[Tensor, Tensor]:
    """From [B, L, ...] inputs and a [B, H, V, K] state, the [B, L, H, V] outputs and the new state.

    With `by_token`, that is the state after each of the B * L tokens.
    """
    length = inputs.query.shape[1]
    if length == 1:
        return _one_token(inputs, state, 0)
    if not by_token:
        return _in_chunks(inputs, state, masks())
    outputs = []
    states = []
    for token in range(length):
        output, state = _one_token(inputs, state, token)
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, dim=1), torch.stack(states, dim=1).flatten(0, 1)


def _one_token(inputs: DeltaInputs, state: Tensor, token: int) -> tuple[Tensor, Tensor]:
    """Sums of products, and no matmul, which some chips would compute in float16."""
    query, key, value, log_decay, beta = (x[:, token] for x in inputs)
    # Value heads are grouped under their key head, so that keys and queries broadcast without a copy.
    groups = (*key.shape[:2], -1)
    key = key[:, :, None, None]
    decayed = (state * log_decay.exp()[..., None, None]).view(*groups, *state.shape[2:])
    recalled = (decayed * key).sum(-1).flatten(1, 2)
    change = beta[..., None] * (value - recalled)
    latest = torch.addcmul(decayed, change.view(*groups, change.shape[2], 1), key)
    output = (latest * query[:, :, None, None]).sum(-1)
    return output.flatten(1, 2)[:, None], latest.flatten(1, 2)


def _in_chunks(inputs: DeltaInputs, state: Tensor, masks: ChunkMasks) -> tuple[Tensor, Tensor]:
    """Within a chunk, the changes to the state solve one triangular system (arXiv 2412.06464)."""
    length = inputs.query.shape[1]
    copies = state.shape[1] // inputs.key.shape[2]
    query, key = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in inputs[:2])

    def cut(x: Tensor) -> Tensor:
        """To [chunks, B, H, _CHUNK, features]. Padding neither decays the state nor changes it."""
        padded = F.pad(x if x.dim() == 4 else x[..., None], (0, 0, 0, 0, 0, -length % _CHUNK))
        return torch.unflatten(padded.float(), 1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)

    query, key, value, log_decay, beta = map(cut, inputs._replace(query=query, key=key))
    since_start = log_decay.cumsum(-2)
    between = (since_start - since_start.mT).masked_fill(masks.future, -torch.inf).exp()
    solve = _invert_unit_lower(beta * (key @ key.mT) * between, masks) * beta.mT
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


def _invert_unit_lower(matrix: Tensor, masks: ChunkMasks) -> Tensor:
    """The inverse of the identity plus the part below the diagonal, from diagonal blocks that double.

    Not every device has a triangular solver, and a power series loses all digits when keys repeat.
    """
    inverse = masks.identity
    for joins_two in masks.joins:
        inverse = inverse - inverse @ (matrix * joins_two) @ inverse
    return inverse
