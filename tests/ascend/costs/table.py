"""Prints what a decode step costs at released sizes, beside the targets. Exits with 1 if one is missed."""

import argparse
import json
import logging
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from tests.ascend.costs import vllm_ascend
from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.measure import STREAMS, measure

MOST_BYTES_RATIO = 1.25
MOST_BYTES_RATIO_WITH_TORCH_DELTA_RULE = 1.6
LEAST_CACHED_TOKENS = 65536
_MOVERS_SHOWN = 12


class SetUp(NamedTuple):
    # A file in the folder of configs, or the keys that differ from the defaults of `transformers`.
    model: str | dict
    # All others have their defaults.
    settings: dict
    # For a quantised checkpoint, it replaces the one in the model's config.json.
    quantization_config: dict | None = None


_TWO_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
_DEEPSEEK_ON_16 = {
    "platform": "ascend_a3",
    "tensor_parallel_size": 4,
    "data_parallel_size": 4,
    "enable_expert_parallel": True,
    "speculative_config": {"method": "mtp"},
}
_W4A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "channel"},
            "input_activations": {
                "num_bits": 8,
                "type": "int",
                "symmetric": True,
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
}
_EIGHT_A2 = {"platform": "ascend_a2", "tensor_parallel_size": 8, "enable_expert_parallel": True}
_INT8_ON_16 = {"quantization": "int8", **_DEEPSEEK_ON_16}
_INT8_ON_32 = _INT8_ON_16 | {"data_parallel_size": 8}
_GLM_47 = {
    "model_type": "glm4_moe",
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "num_hidden_layers": 92,
    "first_k_dense_replace": 3,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 160,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 202752,
}
_QWEN3_NEXT = {"model_type": "qwen3_next", "max_position_embeddings": 262144}
_MISTRAL_7B = {"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 32768}
_GRANITE_8B = {
    "model_type": "granite",
    "vocab_size": 49155,
    "intermediate_size": 12800,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "attention_multiplier": 0.0078125,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 16.0,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
SET_UPS = {
    "Qwen3-8B, A2": SetUp("Qwen--Qwen3-8B.json", {"platform": "ascend_a2"}),
    "Qwen3-8B with an int8 KV cache, A2": SetUp(
        "Qwen--Qwen3-8B.json", {"platform": "ascend_a2", "kv_cache_dtype": "int8"}
    ),
    "Qwen3-8B with 8 adapters of rank 16, A2": SetUp(
        "Qwen--Qwen3-8B.json", {"platform": "ascend_a2", "enable_lora": True, "max_loras": 8}
    ),
    "Qwen3-30B-A3B, 2 x A2": SetUp(
        "Qwen--Qwen3-30B-A3B.json", {"platform": "ascend_a2", "quantization": "int8", **_TWO_RANKS}
    ),
    "Qwen3.5-35B-A3B, 2 x 310P": SetUp(
        "Qwen--Qwen3.5-35B-A3B.json", {"platform": "ascend_310p", **_TWO_RANKS}
    ),
    "Qwen3.5-35B-A3B, 2 x A2": SetUp("Qwen--Qwen3.5-35B-A3B.json", {"platform": "ascend_a2", **_TWO_RANKS}),
    "DeepSeek-V3, 16 x A3": SetUp("deepseek-ai--DeepSeek-V3.json", _INT8_ON_16),
    "DeepSeek-V3, 16 x A3, auto": SetUp(
        "deepseek-ai--DeepSeek-V3.json",
        _INT8_ON_16 | {"speculative_config": {"method": "auto", "num_speculative_tokens": 3}},
    ),
    "Qwen3-8B, A2, int4": SetUp("Qwen--Qwen3-8B.json", {"platform": "ascend_a2", "quantization": "int4"}),
    "Qwen3-30B-A3B, 2 x A2, int4": SetUp(
        "Qwen--Qwen3-30B-A3B.json", {"platform": "ascend_a2", "quantization": "int4", **_TWO_RANKS}
    ),
    "DeepSeek-V3, 16 x A3, W4A8": SetUp("deepseek-ai--DeepSeek-V3.json", _DEEPSEEK_ON_16, _W4A8),
    "Mistral-7B, A2": SetUp(_MISTRAL_7B, {"platform": "ascend_a2"}),
    "Granite-3.1-8B, A2": SetUp(_GRANITE_8B, {"platform": "ascend_a2"}),
    "Mixtral-8x7B, 2 x A2": SetUp(
        "mistralai--Mixtral-8x7B-v0.1.json", {"platform": "ascend_a2", **_TWO_RANKS}
    ),
    "gpt-oss-120b, 8 x A2": SetUp("openai--gpt-oss-120b.json", _EIGHT_A2),
    "MiniMax-M2.5, 8 x A2": SetUp("MiniMaxAI--MiniMax-M2.5.json", {"quantization": "int8", **_EIGHT_A2}),
    "Qwen3-Next-80B-A3B, 4 x A2": SetUp(_QWEN3_NEXT, _EIGHT_A2 | {"tensor_parallel_size": 4}),
    "GLM-4.7-Flash, 2 x A2": SetUp({"model_type": "glm4_moe_lite"}, {"platform": "ascend_a2", **_TWO_RANKS}),
    "GLM-4.7, 32 x A3": SetUp(_GLM_47, _INT8_ON_32 | {"quantization": None}),
    "Kimi-K2, 32 x A3": SetUp(
        "moonshotai--Kimi-K2-Instruct.json", _INT8_ON_32 | {"speculative_config": None}
    ),
    "DeepSeek-V3.2, 32 x A3": SetUp("deepseek-ai--DeepSeek-V3.2.json", _INT8_ON_32),
    "GLM-5.2, 32 x A3": SetUp("zai-org--GLM-5.2.json", _INT8_ON_32),
}
COLUMNS = (
    "AI CPU or legacy kernels",
    "Work for `max_model_len` or unused options",
    "Bytes moved / needed, at 1 and 32 streams",
    "Kernels in a layer / vllm-ascend's",
    "Tokens in a replica's cache",
)


class Cell(NamedTuple):
    text: str
    holds: bool

    def __str__(self):
        return self.text if self.holds else f"**Missed:** {self.text}"


def judge(costs, their_layers):
    """A cell for each of COLUMNS."""
    tokens = costs.memory.cached_tokens
    return [
        _slow_kernels(costs),
        _needless_work(costs),
        _bytes_moved(costs),
        _layer_kernels(costs, their_layers),
        Cell(f"{tokens:,}", tokens >= LEAST_CACHED_TOKENS),
    ]


def _slow_kernels(costs):
    most = Counter()
    for step in costs.steps.values():
        most |= Counter(
            f"`{kernel.name}` in `{operator}` ({kernel.unit.value})"
            for operator, kernel in step.kernels
            if kernel.unit in (Unit.AI_CPU, Unit.LEGACY)
        )
    return Cell(", ".join(f"{count} {name}" for name, count in most.items()) or "None", not most)


def _needless_work(costs):
    found = [f"`{operator}` grows by {_size(extra)}" for operator, extra in costs.growth.items()]
    options = {name for step in costs.steps.values() for name in step.unused_options}
    found += [f"option `{name}`" for name in sorted(options)]
    return Cell(", ".join(found) or "None", not found)


def _bytes_moved(costs):
    """The worse kind of request counts."""
    most = MOST_BYTES_RATIO_WITH_TORCH_DELTA_RULE if costs.has_torch_delta_rule else MOST_BYTES_RATIO
    ratios = [
        max(step.moved_bytes / step.needed_bytes for (own, _), step in costs.steps.items() if own == streams)
        for streams in STREAMS
    ]
    return Cell(f"{' and '.join(f'{ratio:.2f}' for ratio in ratios)} (at most {most})", max(ratios) <= most)


def _layer_kernels(costs, their_layers):
    layers = costs.steps[max(STREAMS), "greedy"].layers
    counts = {kind: (len(ours), len(their_layers[kind])) for kind, ours in layers.items()}
    text = "; ".join(f"{kind}: {ours} / {theirs}" for kind, (ours, theirs) in counts.items())
    return Cell(text, all(ours <= theirs for ours, theirs in counts.values()))


def measure_set_up(configs, name):
    given, settings, quantization_config = SET_UPS[name]
    model = (
        json.loads((configs / given).read_text()) if isinstance(given, str) else given | {"dtype": "bfloat16"}
    )
    if quantization_config:
        model["quantization_config"] = quantization_config
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model))
        return measure(EngineConfig(model=folder, **settings), Architecture(Path(folder)))


def label(name, costs):
    int8 = ", int8" if SET_UPS[name].settings.get("quantization") == "int8" else ""
    drafts = f", {costs.depth} MTP drafts" if costs.depth else ""
    return name + int8 + drafts


def markdown(rows):
    """`rows` has the cells of each set-up by its label."""
    lines = [("Set-up", *COLUMNS), *((name, *map(str, cells)) for name, cells in rows.items())]
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def print_details(name, costs):
    print(f"## {name}\n")
    *sizes, _ = costs.memory._asdict().items()
    print("Memory:", ", ".join(f"{use.replace('_', ' ')} {_size(size)}" for use, size in sizes))
    for kind, kernels in costs.steps[max(STREAMS), "greedy"].layers.items():
        print(f"\n{kind}, at {max(STREAMS)} streams:")
        for number, (operator, kernel) in enumerate(kernels, start=1):
            unit = kernel.unit.value
            print(f"  {number:3} {operator:36} {kernel.name:36} {unit:10} {_size(kernel.bytes):>10}")
    for (streams, request), step in costs.steps.items():
        print(
            f"\nStreams: {streams}, {request}, {'replayed' if step.is_replayed else 'eager'}. "
            f"{len(step.kernels)} kernels move {_size(step.moved_bytes)}; needed: {_size(step.needed_bytes)}"
        )
        moved, launches = Counter(), Counter()
        for operator, kernel in step.kernels:
            moved[operator, kernel.name] += kernel.bytes
            launches[operator, kernel.name] += 1
        for names, size in moved.most_common(_MOVERS_SHOWN):
            print(f"  {launches[names]:5} {names[0]:36} {names[1]:36} {_size(size):>10}")
    print(flush=True)


def _size(num_bytes):
    units = ("B", "KiB", "MiB", "GiB")
    power = min(max(int(num_bytes).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{num_bytes / 1024**power:.{2 if power else 0}f} {units[power]}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.ascend.costs.table", description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder of config.json files, named OWNER--MODEL.json")
    parser.add_argument("set_up", nargs="?", default="", help="only the set-ups with this in their names")
    parser.add_argument("--kernels", action="store_true", help="also list kernels, and what moves most bytes")
    arguments = parser.parse_args(argv)
    names = [name for name in SET_UPS if arguments.set_up.lower() in name.lower()]
    if not names:
        parser.error(f"no set-up has {arguments.set_up!r} in its name; these are: {'; '.join(SET_UPS)}")
    for name in names:
        model = SET_UPS[name].model
        if isinstance(model, str) and not (path := arguments.configs / model).is_file():
            parser.error(f"{path} is missing")
    rows = {}
    for name in names:
        try:
            costs = measure_set_up(arguments.configs, name)
        except (ConfigError, RuntimeError) as error:
            logging.exception("%s fails", name)
            rows[name] = [Cell(f"it fails: {str(error).splitlines()[0]}", False)]
            continue
        rows[label(name, costs)] = judge(costs, vllm_ascend.LAYERS[name])
        if arguments.kernels:
            print_details(name, costs)
    print(markdown(rows))
    return 0 if all(cell.holds for cells in rows.values() for cell in cells) else 1


if __name__ == "__main__":
    sys.exit(main())
