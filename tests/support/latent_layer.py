"""A layer of DeepSeek-V3.2 or GLM for one sequence, in plain formulas that share no code with the engine."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812


@dataclass
class LatentLayer:
    tensors: dict
    config: Any
    rotary: Any  # the model's rotary embedding in transformers, for its frequencies

    def __call__(self, x, last_to_choose=None):
        """The rows after `last_to_choose` attend to the positions that were chosen for it."""
        x = x + self._attention(self.norm("input_layernorm", x), last_to_choose)
        return x + self._experts(self.norm("post_attention_layernorm", x))

    def linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"])

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config.rms_norm_eps)

    def _rotate(self, heads, in_pairs):
        """Turns the first features of [tokens, heads, size], as complex numbers."""
        size = self.config.qk_rope_head_dim
        rotated = heads[..., :size]
        real, imaginary = (rotated[..., ::2], rotated[..., 1::2]) if in_pairs else rotated.chunk(2, -1)
        angles = torch.arange(len(heads))[:, None, None] * self.rotary.inv_freq
        turned = torch.complex(real, imaginary) * torch.exp(1j * angles) * self.rotary.attention_scaling
        return torch.cat([turned.real, turned.imag, heads[..., size:]], -1)

    def _attention(self, x, last_to_choose):
        config = self.config
        plain = config.qk_nope_head_dim
        by_head = (len(x), config.num_attention_heads, -1)
        compressed = self.norm("self_attn.q_a_layernorm", self.linear("self_attn.q_a_proj", x))
        queries = self.linear("self_attn.q_b_proj", compressed).view(by_head)
        latent, key_rope = self.linear("self_attn.kv_a_proj_with_mqa", x).tensor_split(
            [config.kv_lora_rank], 1
        )
        expanded = self.linear("self_attn.kv_b_proj", self.norm("self_attn.kv_a_layernorm", latent))
        keys, values = expanded.view(by_head).tensor_split([plain], 2)
        query_rope = self._rotate(queries[..., plain:], in_pairs=True)
        key_rope = self._rotate(key_rope[:, None], in_pairs=True)[:, 0]
        scores = torch.einsum("qhd,khd->hqk", queries[..., :plain], keys)
        scores += torch.einsum("qhd,kd->hqk", query_rope, key_rope)
        scale = queries.shape[-1] ** -0.5
        if config.rope_parameters["rope_type"] == "yarn":
            rope = config.rope_parameters
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
        seen = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        if hasattr(config, "index_topk"):
            seen = self._choose(x, compressed, seen)
        if last_to_choose is not None:
            seen[last_to_choose + 1 :] = seen[last_to_choose]
        shares = (scores * scale).masked_fill(~seen, -torch.inf).softmax(-1)
        return self.linear("self_attn.o_proj", torch.einsum("hqk,khd->qhd", shares, values).flatten(1))

    def _choose(self, x, compressed, causal):
        config = self.config
        in_pairs = getattr(config, "indexer_rope_interleave", False)
        queries = self.linear("self_attn.indexer.wq_b", compressed).view(len(x), config.index_n_heads, -1)
        affine = (self.tensors[f"self_attn.indexer.k_norm.{part}"] for part in ("weight", "bias"))
        keys = F.layer_norm(self.linear("self_attn.indexer.wk", x), [config.index_head_dim], *affine, 1e-6)
        products = self._rotate(queries, in_pairs) @ self._rotate(keys[:, None], in_pairs)[:, 0].T
        scores = torch.einsum("qh,qhk->qk", self.linear("self_attn.indexer.weights_proj", x), products.relu())
        best = scores.masked_fill(~causal, -torch.inf).topk(min(config.index_topk, len(x))).indices
        return torch.zeros_like(causal).scatter(1, best, True) & causal

    def _experts(self, x):
        config = self.config
        chances = self.linear("mlp.gate", x).sigmoid()
        groups = (chances + self.tensors["mlp.gate.e_score_correction_bias"]).view(len(x), config.n_group, -1)
        worst = groups.topk(2).values.sum(-1).argsort(descending=True)[:, config.topk_group :]
        groups[torch.arange(len(x))[:, None], worst] = -torch.inf
        best = groups.flatten(1).topk(config.num_experts_per_tok).indices
        shares = torch.zeros_like(chances).scatter(1, best, chances.gather(1, best))
        shares *= config.routed_scaling_factor / shares.sum(1, keepdim=True)
        routed = (share[:, None] * self._mlp(f"mlp.experts.{at}", x) for at, share in enumerate(shares.T))
        return sum(routed) + self._mlp("mlp.shared_experts", x)

    def _mlp(self, name, x):
        inner = F.silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", inner)
