"""Random DFlash and DSpark heads in the published layouts, and draft models, each with its oracle.

The arithmetic follows z-lab (dflash/model.py) and DeepSpec (modeling/dspark/). The masks of sliding layers
follow SpecForge (dflash_family_model.py), and in both directions `speculators` (models/dflash/attention.py).
"""

import torch

from tests.support import checkpoints, oracle
from tests.support.heads import Head
from tests.support.published_heads import SMALL_VOCABULARY, PublishedHead

METHODS = ["dflash", "dspark", "draft_model"]
MASK_TOKEN = 7
MARKOV_RANK = 32
WINDOW = 20
LAYERS = 3


class BlockHead(PublishedHead):
    """`layout` is "z-lab", which SpecForge shares, "speculators" or "deepspec". `keys` are its own."""

    def __init__(self, model_folder, layout="z-lab", markov=None, slides=False, width=None, **keys):
        super().__init__(model_folder, width)
        self.method = "dspark" if markov or layout == "deepspec" else "dflash"
        self.markov = markov
        self.keys = keys
        self.from_anchor = keys.get("sample_from_anchor", self.method == "dspark")
        self.sliding = [slides, slides, False]
        self.taps = [1, 3, 4] if len(self.target[0].model.layers) > 4 else [0, 1]
        self._write_config(layout)
        for index in range(LAYERS):
            self.add_layer(f"layers.{index}", self.width, has_qk_norms=True)
        self.add("fc", self.width, len(self.taps) * self.tap_width)
        self.add("hidden_norm", self.width)
        self.add("norm", self.width)
        if layout != "z-lab":
            self.add("embed_tokens", self.vocab_size, self.width)
            self.add("lm_head", self.vocab_size, self.width)
        if layout == "speculators":
            self.add_small_vocabulary()
        if markov:
            self._add_markov(SMALL_VOCABULARY if layout == "speculators" else self.vocab_size)

    def _write_config(self, layout):
        # Heads of `speculators` may call their Qwen3 layers Llama's.
        layers = self.layer_keys("llama" if layout == "speculators" else "qwen3", LAYERS)
        if any(self.sliding):
            kinds = ["sliding_attention" if each else "full_attention" for each in self.sliding]
            layers |= {"layer_types": kinds, "sliding_window": WINDOW, "use_sliding_window": True}
        own = {"mask_token_id": MASK_TOKEN, **self.keys}
        if self.markov:
            own |= {
                "markov_rank": MARKOV_RANK,
                "markov_head_type": self.markov,
                "enable_confidence_head": True,
            }
        outputs = {"target_layer_ids": [tap - 1 for tap in self.taps]}
        if layout == "speculators":
            self.config = own | {
                "speculators_model_type": self.method,
                "transformer_layer_config": layers,
                "aux_hidden_state_layer_ids": self.taps,
                "draft_vocab_size": SMALL_VOCABULARY,
                "target_hidden_size": self.tap_width,
            }
        elif layout == "deepspec":
            self.config = layers | own | outputs | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
        else:
            name = "DSparkDraftModel" if self.markov else "DFlashDraftModel"
            self.config = layers | {
                "architectures": [name],
                "auto_map": {"AutoModel": f"dflash.{name}"},
                "num_target_layers": len(self.target[0].model.layers),
                "dflash_config": own | outputs,
            }
        self.config["block_size"] = 6

    def _add_markov(self, draft_vocab_size):
        self.add("markov_head.markov_w1", self.vocab_size, MARKOV_RANK)
        self.stored["markov_head.markov_w1.weight"] *= MARKOV_RANK**0.5
        self.add("markov_head.markov_w2", draft_vocab_size, MARKOV_RANK)
        self.add("confidence_head.proj", 1, self.width + MARKOV_RANK)
        self.stored["confidence_head.proj.bias"] = torch.ones(1)
        if self.markov == "gated":
            self.add("markov_head.gate_proj", MARKOV_RANK, self.width + MARKOV_RANK)
            self.stored["markov_head.gate_proj.bias"] = torch.linspace(-1, 1, MARKOV_RANK)

    def _visible(self, layer, anchor, rows):
        queries = anchor + torch.arange(rows)[:, None]
        keys = torch.arange(anchor + rows).expand(rows, -1)
        is_causal = self.sliding[layer] and not self.keys.get("sliding_window_non_causal")
        is_causal = self.keys.get("causal", self.keys.get("is_causal", is_causal))
        visible = keys <= queries if is_causal else keys >= 0
        if self.sliding[layer] or self.keys.get("use_swa"):
            window = self.keys.get("swa_window_size", WINDOW)
            visible &= keys > queries - window if is_causal else keys >= anchor - window
        return visible

    @torch.no_grad()
    def draft_logits(self, token_ids, drafts):
        *context_ids, anchor = token_ids
        states = self.target[0](torch.tensor([context_ids]), output_hidden_states=True).hidden_states
        tapped = torch.cat([states[tap][0] for tap in self.taps], -1)
        context = self.norm(self.linear(tapped, "fc"), "hidden_norm")
        x = self.embed(torch.tensor([anchor] + [MASK_TOKEN] * (len(drafts) - self.from_anchor)))
        for index in range(LAYERS):
            layer = f"layers.{index}"
            inputs = torch.cat([context, self.norm(x, f"{layer}.input_layernorm")])
            x = x + self.attention(layer, inputs, self._visible(index, len(context), len(x)))
            x = x + self.mlp(layer, x)
        hidden = self.norm(x, "norm")[-len(drafts) :]
        if not self.markov:
            return self.logits(hidden)
        before = self.stored["markov_head.markov_w1.weight"][[anchor, *drafts[:-1]]]
        if self.markov == "gated":
            before = before * self.linear(torch.cat([hidden, before], -1), "markov_head.gate_proj").sigmoid()
        return self.logits(hidden) + self.linear(before, "markov_head.markov_w2")


class SmallModel(Head):
    """A draft model, computed by transformers."""

    def __init__(self, folder, variant="qwen3", **keys):
        super().__init__()
        sizes = {"hidden_size": 48, "head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        checkpoints.write(folder, variant, **sizes | keys)
        self.target = [oracle.load_model(folder, attn_implementation="eager")]
        self.settings = {"method": "draft_model", "model": folder}

    def tokens_of(self, logits):
        return logits.argmax(-1).tolist()

    @torch.no_grad()
    def draft_logits(self, token_ids, drafts):
        return self.target[0](torch.tensor([token_ids + drafts[:-1]])).logits[0, -len(drafts) :]


def write_drafter(model_folder, folder, method):
    """Returns the oracle and the `speculative_config` of a drafter that takes most paths of its method."""
    if method == "draft_model":
        model = SmallModel(folder)
        return model, model.settings
    keys = {"layout": "speculators", "markov": "gated", "sliding_window_non_causal": True}
    head = BlockHead(model_folder, slides=True, **keys if method == "dspark" else {})
    return head, head.save(folder)
