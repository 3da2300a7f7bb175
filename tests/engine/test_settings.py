import json

import pytest

from npu_runtime import ConfigError, InvalidRequestError, SamplingParams
from npu_runtime.config import EngineConfig, config_for, local_folder, read_config


def read(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(tmp_path / "model.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_model_json_as_people_write_it(tmp_path, encoding):
    text = (
        '{"model": "a/b",\r\n"dtype": "BF16", "enforce_eager": "True", "enable_prefix_caching": "false",\r\n'
    )
    text += '"max_num_seqs": "4", "seed": null}'
    assert read(tmp_path, text.encode(encoding)) == EngineConfig(
        model="a/b", dtype="bfloat16", enforce_eager=True, enable_prefix_caching=False, max_num_seqs=4
    )


def test_nested_settings_and_lists_as_people_write_them(tmp_path):
    written = {
        "model": "a/b",
        "gpu_memory_utilization": "0.5",
        "max_model_len": 2048.0,
        "device_ids": "0, 1",
        "compilation_config": {"cudagraph_mode": "none", "cudagraph_capture_sizes": ["2"]},
        "speculative_config": {"method": " NGram", "adaptive_depth": "no"},
    }
    assert read(tmp_path, json.dumps(written)) == EngineConfig(
        model="a/b",
        gpu_memory_utilization=0.5,
        max_model_len=2048,
        device_ids=(0, 1),
        compilation_config={"cudagraph_mode": "NONE", "cudagraph_capture_sizes": [2]},
        speculative_config={"method": "ngram", "adaptive_depth": False},
    )


@pytest.mark.parametrize("model", ["my 模型", "./my 模型/", "~/settings/my 模型", "settings/my 模型"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_folder_is_found_beside_the_file_at_home_or_in_the_working_directory(
    tmp_path, monkeypatch, model, encoding
):
    (folder := tmp_path / "settings" / "my 模型").mkdir(parents=True)
    (folder.parent / "model.json").write_text(f'{{"model": "{model}"}}', encoding)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert local_folder(config_for("~/settings/model.json").model) == folder


def test_a_repeated_key_is_named_and_the_last_counts(tmp_path, caplog):
    assert read(tmp_path, '{"model": "m", "seed": 1, "seed": 2}').seed == 2
    assert caplog.messages == [f"{tmp_path / 'model.json'} has the key 'seed' 2 times, and the last counts"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"model": "m", "max_model_length": 5}',
            "'max_model_length', the nearest valid key is 'max_model_len'",
        ),
        (
            '{"model": "m", "dtype": "bflot16"}',
            "'dtype' cannot be 'bflot16': the nearest valid value is 'bfloat16'",
        ),
        ('{"model": "m", "max_num_seqs": 0}', "'max_num_seqs' cannot be 0: .* greater than or equal to 1"),
        ('{"model": "m", "gpu_memory_utilization": 90}', "cannot be 90: .* less than or equal to 1"),
        ('{"model": "m", "enforce_eager": "maybe"}', "'enforce_eager' cannot be 'maybe'"),
        ('{"model": "m", "max_num_seqs": 9, "max_num_batched_tokens": 8}', "must be at least 'max_num_seqs'"),
        ("{}", "'model' is required"),
        ("[]", "must be a JSON object"),
        ('{"model": "m",}', "not valid JSON.*line 1"),
        ('{"model": "m",\n}', "trailing comma"),
        ('{"model": "m", "device_ids": [0, ]}', "trailing comma"),
        ('{"model": "m", // mine\n"seed": 1}', "line 1 .*JSON has no comments"),
        ('# mine\n{"model": "m"}', "JSON has no comments"),
        ('{"model": "m", "enforce_eager": True}', "at 'True}'"),
        ("{“model”: “m”}", "at '“model”"),
        ('{"model": "m"', "it ends too early"),
        ("\r\n", "it is empty"),
        ('{"model": "模型"}'.encode("gbk"), "'utf-8' codec can't decode"),
    ],
)
def test_a_wrong_model_json_is_explained(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, text)


def test_sampling_defaults_are_those_of_vllm():
    params = SamplingParams()
    assert (params.max_tokens, params.temperature, params.top_p, params.top_k, params.seed) == (
        16,
        1,
        1,
        0,
        None,
    )


def test_sampling_parameters_as_clients_send_them():
    given = {"temperature": "0.001", "max_tokens": "9", "ignore_eos": "false", "stop": "x", "seed": -1}
    given |= {"top_p": None, "n": 1, "logit_bias": None, "bad_words": []}
    assert SamplingParams(**given) == SamplingParams(temperature=0.01, max_tokens=9, stop=["x"])
    assert SamplingParams(temperature=1e-6).temperature == 0
    assert SamplingParams(max_tokens=None).max_tokens is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temprature": 1}, "the nearest valid key is 'temperature'"),
        ({"temperature": "nan"}, "'temperature' cannot be 'nan'"),
        ({"top_p": 0}, "'top_p' cannot be 0"),
        ({"max_tokens": 1.5}, "'max_tokens' cannot be 1.5"),
        ({"stop": ["a", ""]}, "'stop' cannot be ''"),
        ({"stop_token_ids": [-2]}, "'stop_token_ids' cannot be -2"),
        ({"min_tokens": 17}, r"'min_tokens' \(17\) exceeds 'max_tokens' \(16\)"),
        ({"stop": "a", "detokenize": False}, "needs 'detokenize'"),
        ({"stop": ["a"] * 257}, "'max_stop_strings' is 256"),
        ({"logprobs": False}, "'logprobs' cannot be False"),
        ({"best_of": 1}, "no such setting, so remove it"),
        ({"x" * 100_000: 1}, r"^.{,300}$"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_wrong_sampling_parameters_are_explained(given, message):
    with pytest.raises(InvalidRequestError, match=message):
        SamplingParams(**given)


def test_keys_of_the_vllm_backend_without_effect_take_one_log_line(tmp_path, caplog):
    idle = {
        "disable_log_requests": "true",
        "distributed_executor_backend": "ray",
        "headless": "false",
        "max_lora_rank": 32,
        "pipeline_parallel_size": 1,
        "trust_remote_code": True,
        "enable_chunked_prefill": False,
    }
    with caplog.at_level("INFO", "npu_runtime"):
        config = read(tmp_path, json.dumps({"model": "a/b", "disable_log_stats": "true", **idle}))
    assert config == EngineConfig(model="a/b", disable_log_stats=True)
    assert caplog.messages == [f"these keys of model.json have no effect here: {', '.join(idle)}"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"headless": "true"}, "triton-npu worker"),
        ({"pipeline_parallel_size": 2}, "use 'tensor_parallel_size'"),
        ({"num_speculative_tokens": 2}, "inside 'speculative_config'"),
    ],
)
def test_other_keys_of_the_vllm_backend_are_refused_with_the_reason(keys, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig(model="a/b", **keys)


@pytest.mark.parametrize(
    ("name", "method"),
    [("[ngram]", "ngram"), ("a/EAGLE-b", "eagle"), ("a/EAGLE3-b", "eagle3"), ("a/b-1B", "auto")],
)
def test_the_older_keys_of_speculation(name, method):
    settings = EngineConfig(
        model="a/b", speculative_model=name, num_speculative_tokens="5"
    ).speculative_config
    assert (settings.method, settings.num_speculative_tokens) == (method, 5)
    assert (settings.suffix_decoding_max_cached_requests == 0) == (method == "auto")
