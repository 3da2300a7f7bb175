"""The MTP head as a trainable module. Its parameters have the names that the engine loads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from npu_runtime.layers.rotary import rotary_table
from npu_runtime.speculation.head_format import HeadConfig


class Context(NamedTuple):
    keys: Tensor
    values: Tensor
    # For each row of a later pass, which of these it sees. None after the first pass, which is causal.
    visible: Tensor | None = None


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self._config, width, inner = config, config.hidden_size, config.inner_size
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.input_layernorm = nn.RMSNorm(width, config.epsilon)
        self.self_attn = _linears(
            q_proj=(width, queries), k_proj=(width, keys), v_proj=(width, keys), o_proj=(queries, width)
        )
        self.post_attention_layernorm = nn.RMSNorm(width, config.epsilon)
        self.mlp = _linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width))
        # It grows to the longest text so far.
        self._cos_sin = torch.empty(0)

    def forward(self, x: Tensor, positions: Tensor, earlier: Context | None) -> tuple[Tensor, Context]:
        attended, context = self._attend(self.input_layernorm(x), positions, earlier)
        x = x + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        inner = F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + self.mlp["down_proj"](inner), context

    def _attend(self, x: Tensor, positions: Tensor, earlier: Context | None) -> tuple[Tensor, Context]:
        size, length = self._config.head_size, int(positions[-1]) + 1
        if length > len(self._cos_sin):
            self._cos_sin = rotary_table(self._config.rope, size, length).to(x.device)
        cos, sin = self._cos_sin[positions].chunk(2, dim=-1)

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        query, key, value = (
            self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, size)).transpose(1, 2) for name in "qkv"
        )
        key = rotate(key)
        visible = None
        if earlier:
            visible = earlier.visible
            if visible is None:
                visible = torch.arange(earlier.keys.shape[2], device=x.device) < positions[:, None]
            visible = torch.cat([visible, positions == positions[:, None]], dim=1)
            key = torch.cat([earlier.keys, key], dim=2)
            value = torch.cat([earlier.values, value], dim=2)
        attended = F.scaled_dot_product_attention(
            rotate(query), key, value, attn_mask=visible, is_causal=not earlier, enable_gqa=True
        )
        return attended, Context(key, value, visible)


class TrainableHead(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.embedding_norm, self.hidden_norm = (
            nn.RMSNorm(width, config.epsilon),
            nn.RMSNorm(width, config.epsilon),
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layer = _Layer(config)
        self.norm = nn.RMSNorm(width, config.epsilon)
        self._has_taps = bool(config.taps)
        if config.taps:
            self.tap_norms = nn.ModuleList(nn.RMSNorm(width, config.epsilon) for _ in config.taps)
            self.tap_fc = nn.Linear(len(config.taps) * width, width, bias=False)
            # Only training has this one. The engine gets its results, as the head's own embedding.
            self.token_state_fc = nn.Linear(width, width, bias=False)
            nn.init.zeros_(self.tap_fc.weight)

    def embed(self, embeddings: Tensor, token_states: Tensor) -> Tensor:
        """Adds to each token's embedding what the model makes of that token alone."""
        if not self._has_taps:
            return embeddings
        width = embeddings.shape[-1:]
        own: Tensor = self.token_state_fc(F.rms_norm(token_states, width))
        return F.rms_norm(embeddings, width) + own

    def initial_hidden(self, hidden: Tensor, tapped: Tensor) -> Tensor:
        """From the model's [..., width] final states, and the [..., taps, width] inputs of earlier layers."""
        if not self._has_taps:
            return hidden
        normed = [norm(tap) for norm, tap in zip(self.tap_norms, tapped.unbind(-2), strict=True)]
        added: Tensor = self.tap_fc(torch.cat(normed, dim=-1))
        return hidden + added

    def forward(
        self, next_embeddings: Tensor, hidden: Tensor, positions: Tensor, earlier: Context | None = None
    ) -> tuple[Tensor, Context]:
        """From [B, L, width] inputs, its guess at the model's hidden state one position on.

        With `earlier`, each row is a later draft. It sees the first pass up to its run's first draft, then
        that run's other drafts, and itself.
        """
        both = torch.cat([self.embedding_norm(next_embeddings), self.hidden_norm(hidden)], dim=-1)
        x, context = self.layer(self.fc(both).float(), positions, earlier)
        return self.norm(x), context
