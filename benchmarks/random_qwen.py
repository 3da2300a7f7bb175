"""Writes a Qwen3.5 of 0.55 billion random weights, to measure Gated DeltaNet without a large download."""

import argparse
import shutil
from pathlib import Path

from benchmarks.workloads import SMOLLM2

# Those of the released models: three Gated DeltaNet layers to one of attention, their head sizes and RoPE,
# and an MLP 3.5 times as wide as the model.
_CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]


def write_random_qwen(folder: Path) -> None:
    """It gets SmolLM2's vocabulary, since llama.cpp's converter accepts only tokenizers that it knows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from npu_runtime.checkpoint.download import model_folder

    source = model_folder(SMOLLM2, _TOKENIZER_FILES)
    smollm2 = AutoConfig.from_pretrained(source)
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=smollm2.vocab_size, eos_token_id=smollm2.eos_token_id, **_CONFIG
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        # Untrained heads all forget within a token. Trained ones range from a short memory to a long one.
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-5, 1, len(parameter)))
    model.save_pretrained(folder, save_original_format=False)
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_random_qwen(parser.parse_args().folder)


if __name__ == "__main__":
    main()
