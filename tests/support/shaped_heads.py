"""Random draft heads of any shape, whose tensors agree with their config.json."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints

DRAFT_VOCAB_SIZE = 100


def write_head(folder, method, hidden_size=72, heads=4, kv_heads=2, head_size=32, inner_size=64):
    """Returns the `speculative_config` of a head with one Llama layer."""
    width, vocab_size = hidden_size, checkpoints.VOCAB_SIZE
    input_size = 2 * width if method == "eagle3" else width
    layer = {
        "self_attn.q_proj": (heads * head_size, input_size),
        "self_attn.k_proj": (kv_heads * head_size, input_size),
        "self_attn.v_proj": (kv_heads * head_size, input_size),
        "self_attn.o_proj": (width, heads * head_size),
        "mlp.gate_proj": (inner_size, width),
        "mlp.up_proj": (inner_size, width),
        "mlp.down_proj": (width, inner_size),
        "post_attention_layernorm": (width,),
    }
    shapes = {"fc": (width, 2 * width)}
    config = {"vocab_size": vocab_size, "hidden_size": width}
    if method != "eagle":
        layer["input_layernorm"] = (width,)
        shapes |= {"norm": (width,), "lm_head": (DRAFT_VOCAB_SIZE, width)}
        config["draft_vocab_size"] = DRAFT_VOCAB_SIZE
    if method == "mtp":
        shapes |= {"embedding_norm": (width,), "hidden_norm": (width,)}
        config |= {"format": "triton-npu-mtp", "version": 1, "trained_for": "a/model", "rope_theta": 1e4}
        config |= {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "inner_size": inner_size}
        config["epsilon"] = 1e-6
    else:
        config |= {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": inner_size}
        config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}
    if method == "eagle3":
        layer["hidden_norm"] = (width,)
        config["eagle_aux_hidden_state_layer_ids"] = [0, 1]
    prefix = "layer" if method == "mtp" else "layers.0"
    shapes |= {f"{prefix}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(shape) * 0.1 for name, shape in shapes.items()}
    if method != "eagle":
        tensors["d2t"] = torch.arange(DRAFT_VOCAB_SIZE)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return {"method": method, "model": folder, "adaptive_depth": False}


def write_eagle_with_layer_of(folder, variant, **keys):
    """An EAGLE head whose layer is that of any architecture."""
    model = checkpoints.write(folder / "model", variant, num_hidden_layers=1, **keys)
    shutil.copy(model / "config.json", folder)
    stored = {name: each for path in model.glob("*.safetensors") for name, each in load_file(path).items()}
    tensors = {name.removeprefix("model."): each for name, each in stored.items() if ".layers." in name}
    width = len(tensors["layers.0.post_attention_layernorm.weight"])
    save_file(tensors | {"fc.weight": torch.randn(width, 2 * width) * 0.1}, folder / "model.safetensors")
    return {"method": "eagle", "model": folder, "adaptive_depth": False}


def edit_head(settings, config=None, tensors=None):
    """Replaces keys of its config.json, and tensors. None removes a tensor."""
    folder = settings["model"]
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | (config or {})))
    edited = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in edited.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    return settings
