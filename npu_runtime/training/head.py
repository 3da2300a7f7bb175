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
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        query, key, value = (
            self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, size)).transpose(1, 2) for name in "qkv"
        )
        context, visible = Context(rotate(key), value), None
        if earlier:
            before = torch.arange(earlier.keys.shape[2], device=x.device) < positions[:, None]
            visible = torch.cat([before, positions == positions[:, None]], dim=1)
            context = Context(*(torch.cat(pair, dim=2) for pair in zip(earlier, context, strict=True)))
        attended = F.scaled_dot_product_attention(
            rotate(query), *context, attn_mask=visible, is_causal=not earlier, enable_gqa=True
        )
        return attended, context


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

    def forward(
        self, next_embeddings: Tensor, hidden: Tensor, positions: Tensor, earlier: Context | None = None
    ) -> tuple[Tensor, Context]:
        """From [B, L, width] inputs, its guess at the model's hidden state one position on.

        With `earlier`, each row is a second draft: it sees the first pass before its position, and itself.
        """
        both = torch.cat([self.embedding_norm(next_embeddings), self.hidden_norm(hidden)], dim=-1)
        x, context = self.layer(self.fc(both), positions, earlier)
        return self.norm(x), context
