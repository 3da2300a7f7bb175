"""Random heads in the published layouts, computed in plain arithmetic straight from their stored tensors.

They share no layer with the engine or with transformers. EAGLE-3.1 follows `speculators`
(models/eagle3/core.py) and DeepSpec (modeling/eagle3/qwen3/modeling.py).
"""

import json

import torch
import torch.nn.functional as F  # noqa: N812
from safetensors.torch import save_file

from tests.support import oracle
from tests.support.heads import Head

HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 64
INNER_SIZE = 48
THETA = 500.0
EPSILON = 1e-3
SMALL_VOCABULARY = 100


class PublishedHead(Head):
    def __init__(self, model_folder, width=None):
        super().__init__()
        self.target = [oracle.load_model(model_folder, attn_implementation="eager")]
        model = self.target[0].config
        self.vocab_size = model.vocab_size
        self.tap_width = model.hidden_size
        self.width = width or model.hidden_size
        self.rotary_size = HEAD_SIZE
        self.stored = {}
        self._generator = torch.Generator().manual_seed(1)

    def layer_keys(self, model_type, layers):
        return {
            "model_type": model_type,
            "num_hidden_layers": layers,
            "vocab_size": self.vocab_size,
            "hidden_size": self.width,
            "intermediate_size": INNER_SIZE,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "rope_theta": THETA,
            "rms_norm_eps": EPSILON,
        }

    def add(self, module, *shape):
        noise = torch.randn(shape, generator=self._generator)
        self.stored[f"{module}.weight"] = 1 + 0.3 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5

    def add_layer(self, layer, input_size, has_qk_norms):
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
            self.add(f"{layer}.self_attn.{name}_proj", heads * HEAD_SIZE, input_size)
        self.add(f"{layer}.self_attn.o_proj", self.width, HEADS * HEAD_SIZE)
        for name in ("q_norm", "k_norm") if has_qk_norms else ():
            self.add(f"{layer}.self_attn.{name}", HEAD_SIZE)
        for name in ("gate_proj", "up_proj"):
            self.add(f"{layer}.mlp.{name}", INNER_SIZE, self.width)
        self.add(f"{layer}.mlp.down_proj", self.width, INNER_SIZE)
        for name in ("input_layernorm", "post_attention_layernorm"):
            self.add(f"{layer}.{name}", self.width)

    def add_small_vocabulary(self):
        self.add("lm_head", SMALL_VOCABULARY, self.width)
        self.stored["d2t"] = 2 * torch.arange(SMALL_VOCABULARY)
        self.stored["t2d"] = torch.zeros(self.vocab_size, dtype=torch.bool)

    def save(self, folder):
        """Returns its `speculative_config`."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.stored, folder / "model.safetensors")
        return {"method": self.method, "model": folder}

    def round_to(self, dtype):
        super().round_to(dtype)
        for name, tensor in self.stored.items():
            self.stored[name] = tensor.to(dtype).float() if tensor.is_floating_point() else tensor

    def tokens_of(self, logits):
        best = logits.argmax(-1)
        return (best + self.stored["d2t"][best] if "d2t" in self.stored else best).tolist()

    def embed(self, token_ids):
        return self.stored.get("embed_tokens.weight", self.target[0].model.embed_tokens.weight)[token_ids]

    def logits(self, x):
        return F.linear(x, self.stored.get("lm_head.weight", self.target[0].lm_head.weight))

    def linear(self, x, module):
        return F.linear(x, self.stored[f"{module}.weight"], self.stored.get(f"{module}.bias"))

    def norm(self, x, module):
        return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * self.stored[f"{module}.weight"]

    def rotate(self, heads, first_position):
        pairs = self.rotary_size // 2
        positions = first_position + torch.arange(len(heads))
        angles = positions[:, None, None] * THETA ** -(torch.arange(pairs) / pairs)
        turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    def attention(self, layer, inputs, visible):
        """The last rows of `inputs` are the queries. `visible` is [queries, inputs]."""
        module = f"{layer}.self_attn"
        first_query = len(inputs) - len(visible)
        query, key, value = (
            self.linear(inputs, f"{module}.{name}_proj").view(len(inputs), -1, HEAD_SIZE) for name in "qkv"
        )
        if f"{module}.q_norm.weight" in self.stored:
            query = self.norm(query, f"{module}.q_norm")
            key = self.norm(key, f"{module}.k_norm")
        query = self.rotate(query[first_query:], first_query)
        key, value = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (self.rotate(key, 0), value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / HEAD_SIZE**0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return self.linear(torch.einsum("hqk,khd->qhd", weights, value).flatten(1), f"{module}.o_proj")

    def mlp(self, layer, x):
        x = self.norm(x, f"{layer}.post_attention_layernorm")
        inner = F.silu(self.linear(x, f"{layer}.mlp.gate_proj")) * self.linear(x, f"{layer}.mlp.up_proj")
        return self.linear(inner, f"{layer}.mlp.down_proj")


class Eagle31(PublishedHead):
    """`keys` are those of `speculators`. With `deepspec`, it is a Qwen3Eagle3Model."""

    method = "eagle3"

    def __init__(self, model_folder, width=None, window=0, rotary_share=1, deepspec=False, **keys):
        super().__init__(model_folder, width)
        self.keys = keys
        self.window = window
        self.rotary_size = int(HEAD_SIZE * rotary_share)
        self.taps = [1, 2, 3, 4] if deepspec else [0, 2, 3]
        layer = self.layer_keys("qwen3" if deepspec else "llama", 1) | {"partial_rotary_factor": rotary_share}
        if window:
            layer |= {"layer_types": ["sliding_attention"], "sliding_window": window}
        if deepspec:
            self.config = layer | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 2, 3]}
            self.add("lm_head", self.vocab_size, self.width)
        else:
            self.config = keys | {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                "draft_vocab_size": SMALL_VOCABULARY,
                "target_hidden_size": width and self.tap_width,
                "eagle_aux_hidden_state_layer_ids": self.taps,
            }
            self.add_small_vocabulary()
        if width or deepspec:
            self.add("embed_tokens", self.vocab_size, self.width)
        self.add_layer("layers.0", 2 * self.width, has_qk_norms=deepspec)
        self.add("layers.0.hidden_norm", self.width)
        self.add("norm", self.width)
        self.add("fc", self.width, len(self.taps) * self.tap_width)
        if keys.get("norm_before_fc"):
            self.add("input_norm", len(self.taps) * self.tap_width)
        for index in range(len(self.taps)) if keys.get("fc_norm") else ():
            self.add(f"fc_norm.{index}", self.tap_width)

    def condition(self, outputs):
        if self.keys.get("use_aux_hidden_state") is False:
            return outputs.hidden_states[-1]
        tapped = [outputs.hidden_states[tap] for tap in self.taps]
        if self.keys.get("fc_norm"):
            tapped = [self.norm(state, f"fc_norm.{index}") for index, state in enumerate(tapped)]
        joined = torch.cat(tapped, -1)
        if self.keys.get("norm_before_fc"):
            joined = self.norm(joined, "input_norm")
        return self.linear(joined, "fc")

    def forward(self, token_ids, hidden):
        normed = self.norm(hidden[0], "layers.0.hidden_norm")
        inputs = torch.cat([self.norm(self.embed(token_ids[0]), "layers.0.input_layernorm"), normed], -1)
        distances = torch.arange(len(inputs))[:, None] - torch.arange(len(inputs))
        visible = (distances >= 0) & (distances < (self.window or len(inputs)))
        x = normed if self.keys.get("norm_before_residual") else hidden[0]
        x = x + self.attention("layers.0", inputs, visible)
        x = x + self.mlp("layers.0", x)
        features = self.norm(x, "norm")
        return self.logits(features)[None], (features if self.keys.get("norm_output") else x)[None]
