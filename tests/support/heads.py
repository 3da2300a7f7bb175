"""Random draft heads in the published layouts, computed by transformers' layers."""

import copy
import json
import shutil

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

from tests.support import checkpoints, latent_layer, oracle


def _randomise(module, norm_weight=1):
    torch.manual_seed(1)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("inv_freq"):
            # Matrices keep their input's scale. EAGLE has no norm, so a gain would compound with each pass.
            noise = torch.randn_like(tensor)
            tensor.copy_(
                noise * 0.15 + norm_weight if tensor.dim() == 1 else noise * tensor.shape[-1] ** -0.5
            )
    return module.eval()


def _causal(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


class Head(nn.Module):
    """`forward` takes next tokens and hidden states from position 0 on, and gives logits and next states."""

    def round_to(self, dtype):
        """Its weights and the model's, as the engine holds them."""
        for parameter in (*self.parameters(), *self.target[0].parameters()):
            parameter.data = parameter.data.to(dtype).float()

    def condition(self, outputs):
        return outputs.hidden_states[-1]

    @torch.no_grad()
    def draft_logits(self, token_ids, drafts):
        """For each of these drafts in turn, what the head computes after `token_ids`."""
        hidden = self.condition(self.target[0](torch.tensor([token_ids[:-1]]), output_hidden_states=True))
        following, logits = list(token_ids[1:]), []
        for draft in drafts:
            scores, states = self(torch.tensor([following]), hidden)
            logits.append(scores[0, -1])
            following, hidden = [*following, draft], torch.cat([hidden, states[:, -1:]], 1)
        return torch.stack(logits)


class DeepseekMtp(Head):
    def __init__(self, target):
        super().__init__()
        self.target, self.mtp = [target], MtpModel(target, 1)
        self.mtp.layers[0].mtp_block = copy.deepcopy(target.model.layers[-1])
        _randomise(self.mtp.layers)

    def forward(self, token_ids, hidden):
        states = self.mtp.forward_layer(0, hidden, torch.arange(hidden.shape[1])[None], None, token_ids)
        return self.mtp._project_to_logits(states), states

    def tensors(self):
        prefix, tensors = f"model.layers.{self.target[0].config.num_hidden_layers}.", {}
        for name, tensor in self.mtp.layers[0].state_dict().items():
            name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            tensors |= per_expert(prefix + name, tensor)
        return tensors


class LatentMtp(Head):
    """Computes as vLLM's heads do, from the tensors by their released names.

    vLLM also zeroes the embedding at position 0, and in GLM-4.7-Flash it passes on the state before the last
    norm. Here both are as in the head that transformers has for DeepSeek-V3.
    """

    def __init__(self, target):
        super().__init__()
        self.target = [target]
        body = target.model
        width = target.config.hidden_size
        # The layer only holds the tensors. It is one with experts, and with an indexer if the model has any.
        self.layer = copy.deepcopy(body.layers[-1])
        self.layer.self_attn = copy.deepcopy(body.layers[0].self_attn)
        self.layer.enorm = copy.deepcopy(body.norm)
        self.layer.hnorm = copy.deepcopy(body.norm)
        self.layer.shared_head = nn.ModuleDict({"norm": copy.deepcopy(body.norm)})
        self.layer.eh_proj = nn.Linear(2 * width, width, bias=False)
        _randomise(self)
        self._last_to_choose = None

    def draft_logits(self, token_ids, drafts):
        shares_choice = getattr(self.target[0].config, "index_share_for_mtp_iteration", False)
        self._last_to_choose = len(token_ids) - 2 if shares_choice else None
        return super().draft_logits(token_ids, drafts)

    def forward(self, token_ids, hidden):
        target = self.target[0]
        layer = latent_layer.LatentLayer(self._stored(), target.config, target.model.rotary_emb)
        embedded = layer.norm("enorm", target.model.embed_tokens(token_ids[0]))
        x = layer.linear("eh_proj", torch.cat([embedded, layer.norm("hnorm", hidden[0])], -1))
        states = layer.norm("shared_head.norm", layer(x, self._last_to_choose))[None]
        return target.lm_head(states), states

    def tensors(self):
        prefix = f"model.layers.{self.target[0].config.num_hidden_layers}."
        return {prefix + name: tensor for name, tensor in self._stored().items()}

    def _stored(self):
        parts = (per_expert(name, tensor) for name, tensor in self.layer.state_dict().items())
        return {name: tensor for part in parts for name, tensor in part.items()}


def per_expert(name, tensor):
    stem, _, last = name.rpartition(".")
    if not stem.endswith(".experts"):
        return {name: tensor}
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return {
        f"{stem}.{expert}.{part}.weight": piece
        for expert, matrix in enumerate(tensor)
        for part, piece in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


class QwenMtp(Head):
    def __init__(self, target):
        super().__init__()
        self.target, body, width = [target], target.model, target.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(body.norm) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList(
            [copy.deepcopy(body.layers[target.config.layer_types.index("full_attention")])]
        )
        _randomise(self, norm_weight=0)

    def forward(self, token_ids, hidden):
        body, length = self.target[0].model, hidden.shape[1]
        x = self.fc(
            torch.cat(
                [self.pre_fc_norm_embedding(body.embed_tokens(token_ids)), self.pre_fc_norm_hidden(hidden)],
                -1,
            )
        )
        angles = body.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
        states = self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=_causal(length)))
        return self.target[0].lm_head(states), states

    def tensors(self):
        """As released: the head's experts are not fused, though the model's are."""
        parts = (per_expert(f"mtp.{name}", tensor) for name, tensor in self.state_dict().items())
        return {name: tensor for part in parts for name, tensor in part.items()}


def _eagle_config(target):
    own = target.config
    keys = {
        "hidden_size": own.hidden_size,
        "vocab_size": own.vocab_size,
        "intermediate_size": 64,
        "head_dim": 64,
    }
    return LlamaConfig(
        **keys, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )


class Eagle(Head):
    def __init__(self, target):
        super().__init__()
        self.target, self.config = [target], _eagle_config(target)
        self.embed_tokens = nn.Embedding(self.config.vocab_size, self.config.hidden_size)
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size)
        self.layers = nn.ModuleList([llama.LlamaDecoderLayer(self.config, 0)])
        self.layers[0].input_layernorm = nn.Identity()
        _randomise(self)

    def forward(self, token_ids, hidden):
        x, length = self.fc(torch.cat([self.embed_tokens(token_ids), hidden], -1)), hidden.shape[1]
        angles = llama.LlamaRotaryEmbedding(self.config)(x, torch.arange(length)[None])
        states = self.layers[0](x, position_embeddings=angles, attention_mask=_causal(length))
        return self.target[0].lm_head(states), states


class Eagle3(Head):
    DRAFT_VOCAB_SIZE = 100

    def __init__(self, target):
        super().__init__()
        self.target, self.config = [target], _eagle_config(target)
        width, layers = self.config.hidden_size, target.config.num_hidden_layers
        self.config.draft_vocab_size, self.taps = self.DRAFT_VOCAB_SIZE, [2, layers // 2, layers - 3]
        self.fc = nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(self.config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn,
                name,
                nn.Linear(2 * width, getattr(layer.self_attn, name).out_features, bias=False),
            )
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(width), llama.LlamaRMSNorm(width)
        self.lm_head = nn.Linear(width, self.DRAFT_VOCAB_SIZE, bias=False)
        self.register_buffer("d2t", 2 * torch.arange(self.DRAFT_VOCAB_SIZE))
        _randomise(self)

    def condition(self, outputs):
        return self.fc(torch.cat([outputs.hidden_states[tap] for tap in self.taps], -1))

    def forward(self, token_ids, hidden):
        layer, length = self.midlayer, hidden.shape[1]
        x = torch.cat(
            [layer.input_layernorm(self.target[0].model.embed_tokens(token_ids)), layer.hidden_norm(hidden)],
            -1,
        )
        angles = llama.LlamaRotaryEmbedding(self.config)(x, torch.arange(length)[None])
        states = hidden + layer.self_attn(x, angles, _causal(length))[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.lm_head(self.norm(states)), states


_BUILT_IN = {
    "deepseek_v3": DeepseekMtp,
    **dict.fromkeys(("glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"), LatentMtp),
}


def add_head(source, folder, method):
    """Copies the checkpoint into `folder` with a head. Returns that, and its `speculative_config`."""
    shutil.copytree(source, folder)
    target = oracle.load_model(folder, attn_implementation="eager")
    if method == "mtp":
        head = _BUILT_IN.get(target.config.model_type, QwenMtp)(target)
        checkpoints.edit_tensors(
            folder, lambda all_: all_.update({name: each.clone() for name, each in head.tensors().items()})
        )
        return head, {"method": method}
    head, own_folder = {"eagle": Eagle, "eagle3": Eagle3}[method](target), folder / "head"
    own_folder.mkdir()
    (own_folder / "config.json").write_text(json.dumps(head.config.to_dict()))
    save_file(head.state_dict(), own_folder / "model.safetensors")
    return head, {"method": method, "model": own_folder}
