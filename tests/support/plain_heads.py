"""The MTP heads of GLM-4.5 and Qwen3-Next in plain arithmetic, straight from the stored tensors.

They follow vLLM's glm4_moe_mtp.py and qwen3_next_mtp.py, and share no layer with the engine or with
transformers. For GLM, vLLM also zeroes the first embedding, and passes on the state before the last norm.
Here both are as in SGLang's glm4_moe_nextn.py.
"""

import shutil

import torch
import torch.nn.functional as F  # noqa: N812
from transformers import AutoModelForCausalLM

from tests.support import checkpoints
from tests.support.heads import Head
from tests.support.quantised import read_tensors


class PlainHead(Head):
    """A subclass names its layer and its tensors, and supplies `project`, `gated_queries` and `experts`."""

    norm_offset = 0

    def __init__(self, source, folder):
        """Copies the checkpoint in `source` to `folder`, with a random head. Layer 1 gives the shapes."""
        super().__init__()
        self.target = [AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")]
        self.config = self.target[0].config
        self.stored = read_tensors(source)
        shapes = {
            name.replace("model.layers.1", self.layer): tensor.shape
            for name, tensor in self.stored.items()
            if name.startswith("model.layers.1.")
        }
        generator = torch.Generator().manual_seed(1)
        own = {}
        for name, shape in (shapes | self.other_shapes(self.config.hidden_size)).items():
            noise = torch.randn(shape, generator=generator)
            own[name] = noise * (shape[-1] ** -0.5 if len(shape) > 1 else 0.15)
            if name.endswith(".weight") and len(shape) == 1:
                own[name] += 1 - self.norm_offset
        self.stored |= own
        shutil.copytree(source, folder)
        checkpoints.edit_tensors(folder, lambda tensors: tensors.update(own))

    def forward(self, token_ids, hidden):
        x = self.project(token_ids[0], hidden[0])
        x = x + self.attention(self.norm(x, f"{self.layer}.input_layernorm"))
        x = x + self.experts(self.norm(x, f"{self.layer}.post_attention_layernorm"))
        x = self.norm(x, self.last_norm)
        return self.linear(x, self.logit_head)[None], x[None]

    def linear(self, x, name):
        return F.linear(x, self.stored[f"{name}.weight"], self.stored.get(f"{name}.bias"))

    def norm(self, x, name):
        spread = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
        return x / spread * (self.stored[f"{name}.weight"] + self.norm_offset)

    def rotate(self, heads):
        rope = self.config.rope_parameters
        pairs = int(self.config.head_dim * rope["partial_rotary_factor"]) // 2
        angles = torch.arange(len(heads))[:, None, None] * rope["rope_theta"] ** -(
            torch.arange(pairs) / pairs
        )
        turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    def attention(self, x):
        module = f"{self.layer}.self_attn"
        size = self.config.head_dim
        query, gate = self.gated_queries(
            self.linear(x, f"{module}.q_proj").view(len(x), self.config.num_attention_heads, -1)
        )
        key, value = (self.linear(x, f"{module}.{name}_proj").view(len(x), -1, size) for name in "kv")
        query = self.rotate(self.norm(query, f"{module}.q_norm"))
        key = self.rotate(self.norm(key, f"{module}.k_norm"))
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / size**0.5
        scores += torch.full((len(x), len(x)), -torch.inf).triu(1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value) * gate
        return self.linear(attended.flatten(1), f"{module}.o_proj")

    def mlp(self, x, name):
        module = f"{self.layer}.mlp.{name}"
        inner = F.silu(self.linear(x, f"{module}.gate_proj")) * self.linear(x, f"{module}.up_proj")
        return self.linear(inner, f"{module}.down_proj")

    def routed(self, x, scores, preferences):
        chosen = preferences.topk(self.config.num_experts_per_tok).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        if self.config.norm_topk_prob:
            weights /= weights.sum(1, keepdim=True)
        return sum(own[:, None] * self.mlp(x, f"experts.{expert}") for expert, own in enumerate(weights.T))


class GlmHead(PlainHead):
    layer = "model.layers.3"
    last_norm = f"{layer}.shared_head.norm"
    logit_head = f"{layer}.shared_head.head"

    def other_shapes(self, width):
        table = (self.config.vocab_size, width)
        shapes = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (width,))
        shapes |= {"eh_proj": (width, 2 * width), "embed_tokens": table, "shared_head.head": table}
        return {f"{self.layer}.{name}.weight": shape for name, shape in shapes.items()}

    def project(self, token_ids, hidden):
        embedded = self.stored[f"{self.layer}.embed_tokens.weight"][token_ids]
        both = [self.norm(embedded, f"{self.layer}.enorm"), self.norm(hidden, f"{self.layer}.hnorm")]
        return self.linear(torch.cat(both, -1), f"{self.layer}.eh_proj")

    def gated_queries(self, heads):
        return heads, 1

    def experts(self, x):
        scores = self.linear(x, f"{self.layer}.mlp.gate").sigmoid()
        routed = self.routed(
            x, scores, scores + self.stored[f"{self.layer}.mlp.gate.e_score_correction_bias"]
        )
        return routed * self.config.routed_scaling_factor + self.mlp(x, "shared_experts")


class QwenNextHead(PlainHead):
    layer = "mtp.layers.0"
    last_norm = "mtp.norm"
    logit_head = "lm_head"
    norm_offset = 1

    def other_shapes(self, width):
        shapes = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], (width,))
        return {f"mtp.{name}.weight": shape for name, shape in (shapes | {"fc": (width, 2 * width)}).items()}

    def project(self, token_ids, hidden):
        embedded = self.stored["model.embed_tokens.weight"][token_ids]
        both = [self.norm(embedded, "mtp.pre_fc_norm_embedding"), self.norm(hidden, "mtp.pre_fc_norm_hidden")]
        return self.linear(torch.cat(both, -1), "mtp.fc")

    def gated_queries(self, heads):
        query, gate = heads.chunk(2, -1)
        return query, gate.sigmoid()

    def experts(self, x):
        scores = self.linear(x, f"{self.layer}.mlp.gate").softmax(-1)
        shared_weight = self.linear(x, f"{self.layer}.mlp.shared_expert_gate").sigmoid()
        return self.routed(x, scores, scores) + shared_weight * self.mlp(x, "shared_expert")


PLAIN_HEADS = {"glm4-moe": GlmHead, "qwen3-next": QwenNextHead}
