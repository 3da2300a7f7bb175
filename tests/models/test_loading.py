import json
import shutil

import pytest

from npu_runtime import LLM, ConfigError, SamplingParams
from tests.support import oracle
from tests.support.checkpoints import CONTEXT, edit_tensors


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "my 模型")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_the_sharded_test_checkpoints_are_sharded(tiny):
    assert len(list(tiny("qwen2").glob("*.safetensors"))) > 2


def test_a_path_may_hold_spaces_and_start_at_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert LLM("~/my 模型").generate("the")[0].token_ids


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported; these are: .*llama"),
        (
            {"intermediate_size": 99},
            r"gate_proj.weight has shape \[101, 72\], but config.json implies \[99, 72\]",
        ),
        ({"num_hidden_layers": 3}, "has 3 layers, but the weights have 2"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"num_key_value_heads": 0}, "config.json is not valid: 'num_key_value_heads' cannot be 0"),
        ({"max_position_embeddings": 0}, "'max_position_embeddings' cannot be 0"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "two"}}, "config.json is not valid"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_key_value_heads": 4}, "not a multiple"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "'dynamic' is not supported",
        ),
    ],
)
def test_a_config_that_cannot_be_served_is_named(folder, keys, message):
    edit_config(folder, **keys)
    with pytest.raises(ConfigError, match=message):
        LLM(folder)


def test_a_missing_folder_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(ConfigError, match=r"is not a folder$"):
        LLM(tmp_path / "absent")


def test_weights_that_overflow_float16_are_refused(folder, load):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(1e5))
    with pytest.raises(ConfigError, match=r"model\.norm\.weight overflows float16"):
        load(folder, dtype="float16")


@pytest.mark.parametrize(
    ("keys", "dropped"),
    [
        ({"tie_word_embeddings": True}, None),
        ({"tie_word_embeddings": True}, "model.embed_tokens.weight"),
        ({"partial_rotary_factor": 0.5, "dtype": "float64"}, None),
        (
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": None,
                    "original_max_position_embeddings": 64,
                }
            },
            None,
        ),
    ],
    ids=["tied with its own head", "tied with only a head", "stray keys", "yarn without a factor"],
)
def test_quirks_of_published_checkpoints_read_as_in_transformers(folder, load, keys, dropped):
    edit_config(folder, **keys)
    edit_tensors(folder, lambda tensors: tensors.pop(dropped, None))
    prompt = list(range(2, 90))
    (completion,) = load(folder).generate([prompt], SamplingParams(temperature=0, logprobs=5))
    oracle.check_greedy_completion(folder, "float32", oracle.TOLERANCES["float32"], prompt, completion)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"platform": "cpi"}, "'platform' cannot be 'cpi': the nearest valid value is 'cpu'"),
        ({"platform": "cpu", "block_size": 30}, "'block_size' cannot be 30.*nearest valid value is 32"),
        ({"max_model_len": CONTEXT + 1}, f"the largest valid value for this model and platform is {CONTEXT}"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "holds 32 tokens.*'num_gpu_blocks_override'"),
        ({"num_gpu_blocks_override": 10**15}, "the system refused .* 'num_gpu_blocks_override'"),
        ({"gpu_memory_utilization": 1e-6}, "no memory for the KV cache; raise 'gpu_memory_utilization'"),
    ],
)
def test_settings_that_do_not_fit_are_named(load, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(**keys)
