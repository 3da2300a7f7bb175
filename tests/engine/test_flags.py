"""The keys of model.json as flags, through the real command line of each command."""

import json
import re
from pathlib import Path

import pytest

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.cli.flag_errors import name_flags
from npu_runtime.cli.main import parse_command_line
from npu_runtime.cli.setting_flags import config_from, flag_of
from npu_runtime.config import read_config, vllm_keys

DOCS = Path(__file__).parents[2] / "docs"
# For each key, a value that is not its default.
VALUES = {
    "revision": "v2",
    "download_dir": "/cache",
    "hf_overrides": {"rope_theta": 5},
    "tokenizer": "c/d",
    "tokenizer_revision": "v3",
    "runner": "pooling",
    "convert": "embed",
    "task": "embed",
    "pooler_config": {"pooling_type": "CLS"},
    "enable_lora": True,
    "lora_modules": ["x=/a, b", "y=e/f"],
    "lora_folder": "/adapters",
    "max_loras": 2,
    "max_lora_rank": 8,
    "lora_dtype": "float16",
    "language_model_only": True,
    "limit_mm_per_prompt": {"image": 2},
    "mm_processor_kwargs": {"max_pixels": 65536},
    "allowed_media_domains": ["a.example", "b.example"],
    "served_model_name": ["a, b", "c"],
    "chat_template": "{{ messages }} = [1]",
    "tool_call_parser": "hermes",
    "reasoning_parser": "qwen3",
    "special_tokens_in_messages": True,
    "generation_config": "vllm",
    "override_generation_config": {"top_k": 3},
    "default_chat_template_kwargs": {"enable_thinking": False},
    "platform": "cpu",
    "dtype": "float16",
    "quantization": "int8",
    "kv_cache_dtype": "int8",
    "allow_bf16_products": False,
    "max_model_len": 100,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 50,
    "max_logprobs": -1,
    "block_size": 32,
    "gpu_memory_utilization": 0.5,
    "num_gpu_blocks_override": 9,
    "enable_prefix_caching": False,
    "disable_sliding_window": True,
    "enforce_eager": True,
    "seed": 7,
    "disable_log_stats": True,
    "tensor_parallel_size": 2,
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "nnodes": 2,
    "master_addr": "host",
    "master_port": 5,
    "device_ids": [3, 1],
    "compilation_config": {"cudagraph_mode": "NONE"},
    "speculative_config": {"method": "ngram"},
    "request_limits": {"max_n": 2},
    "fallback_operators": ["rms_norm"],
    "check_operators": False,
    "additional_config": {"enable_mc2": False},
}


def words_for(key, value):
    if isinstance(value, bool):
        return [flag_of(key if value else f"no_{key}")]
    if isinstance(value, list):
        return [flag_of(key), *map(str, value)]
    return [flag_of(key), json.dumps(value) if isinstance(value, dict) else str(value)]


def parse(*words):
    return parse_command_line(list(map(str, words)))


def configured(*words):
    return config_from(parse("plan", *words))


def refusal(*words):
    """The message that the command prints."""
    arguments = parse(*words)
    with pytest.raises(ConfigError) as caught:
        arguments.run(arguments)
    return name_flags(str(caught.value), arguments)


def write(path, **keys):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(keys))
    return path


@pytest.mark.parametrize("command", [["serve", "a/b"], ["plan", "a/b"], ["generate", "a/b", "Hi"]])
def test_every_key_is_a_flag(command):
    assert {"model", *VALUES} == EngineConfig.model_fields.keys()
    arguments = parse(*command, *(word for pair in VALUES.items() for word in words_for(*pair)))
    expected = EngineConfig(model="a/b", **VALUES)
    if command[0] == "generate":
        # This flag is older, and seeds the request.
        assert arguments.seed == 7
        expected = expected.model_copy(update={"seed": None})
    assert config_from(arguments).model_dump() == expected.model_dump()


def test_every_key_has_help_and_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        parse("serve", "--help")
    help_text = capsys.readouterr().out
    manual = (DOCS / "configuration.md").read_text()
    for key, field in EngineConfig.model_fields.items():
        assert field.description
        assert flag_of(key) in help_text
        assert f"`{key}`" in manual
    assert not vllm_keys.ALL - set(re.findall(r"`(\w+)`", (DOCS / "from-vllm.md").read_text()))


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (
            "--max_model_len=32k --max-num-batched-tokens 2K",
            {"max_model_len": 32000, "max_num_batched_tokens": 2048},
        ),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("-tp 2 -dp=4 -q int8", {"tensor_parallel_size": 2, "data_parallel_size": 4, "quantization": "int8"}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        (
            "--enable-prefix-caching=False --enforce-eager=true",
            {"enable_prefix_caching": False, "enforce_eager": True},
        ),
        ("--device-ids 2,3", {"device_ids": [2, 3]}),
        ("--device-ids [2,3]", {"device_ids": [2, 3]}),
        ("--served-model-name one_name", {"served_model_name": "one_name"}),
        ("--seed 1 --seed 2", {"seed": 2}),
        (
            "--speculative-config.method ngram --speculative_config.num-speculative-tokens=3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
        (
            '-cc.cudagraph_capture_sizes [1,2] -cc {"cudagraph_mode":"FULL"}',
            {"compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2]}},
        ),
        ("--cudagraph-capture-sizes 1 2", {"compilation_config": {"cudagraph_capture_sizes": [1, 2]}}),
        (
            "--hf-overrides.text_config.tie_word_embeddings False --rope-theta 5e5",
            {"hf_overrides": {"text_config": {"tie_word_embeddings": False}, "rope_theta": 5e5}},
        ),
        ("--speculative-model [ngram]", {"speculative_config": {"method": "ngram"}}),
        ("--trust-remote-code --async-scheduling --enable-auto-tool-choice --swap-space 4 -O3 -pp 1", {}),
        ("--no-headless --kv-cache-dtype auto --mm-processor-cache-gb 0", {}),
        (
            "--limit-mm-per-prompt.image 2 --allowed-media-domains a.example https://B.example/",
            {"limit_mm_per_prompt": {"image": 2}, "allowed_media_domains": ["a.example", "b.example"]},
        ),
    ],
)
def test_flags_as_vllm_spells_them(words, keys):
    assert configured("a/b", *words.split()).model_dump() == EngineConfig(model="a/b", **keys).model_dump()


def test_the_model_and_the_prompt_may_stand_among_the_flags():
    arguments = parse("generate", "--enforce-eager", "a/b", "--raw", "--my_words. are=no flag", "-tp", "2")
    assert (arguments.model, arguments.prompt) == ("a/b", "--my_words. are=no flag")
    assert parse("generate", "a/b", "--", "--max_model_len").prompt == "--max_model_len"
    assert parse("serve", "--seed", "1", "--", "--log_info=1").triton_arguments == ["--log_info=1"]
    assert configured("--model", "a/b").model == "a/b"
    assert config_from(parse("serve", "--seed", "1"), has_default_model=True).seed == 1


def test_a_flag_overrides_the_file(tmp_path):
    stored = {"max_num_seqs": 2, "seed": 1, "enforce_eager": True, "enable_lora": True}
    path = write(tmp_path / "model.json", model="a/b", speculative_model="[ngram]", **stored)
    flags = "--max-num-seqs 3 --no-enforce-eager --no-enable-lora --model c/d -sc.prompt_lookup_max 5"
    speculation = {"method": "ngram", "prompt_lookup_max": 5}
    expected = EngineConfig(model="c/d", max_num_seqs=3, seed=1, speculative_config=speculation)
    assert configured(path, *flags.split()).model_dump() == expected.model_dump()
    assert configured(path, "--no-enable-lora", "--speculative-config", "null").speculative_config is None


def test_paths_are_found_beside_the_file_and_survive_init(tmp_path, monkeypatch):
    folder = tmp_path / "my 设置"
    paths = {"model": "m", "tokenizer": "t", "generation_config": "g", "chat_template": "c.jinja"}
    path = write(folder / "model.json", **paths, download_dir="new")
    for name in ("m", "t", "g", "auto", "../t"):
        (folder / name).mkdir()
    (folder / "c.jinja").touch()
    monkeypatch.chdir(tmp_path)

    def written_by_init(target, *flags):
        arguments = parse("init", target, path.relative_to(tmp_path), *flags)
        arguments.run(arguments)
        return read_config(tmp_path / target / "llm" / "1" / "model.json").model_dump(exclude_defaults=True)

    expected = {key: str(folder / name) for key, name in (paths | {"download_dir": "new"}).items()}
    assert written_by_init("first") == expected
    # A flag's path is the shell's, and "auto" is no folder.
    del expected["generation_config"]
    expected |= {"tokenizer": str(tmp_path / "t"), "chat_template": "{{ a }}/" * 999}
    flags = ["--tokenizer=t", "--generation-config=auto", "--chat-template", expected["chat_template"]]
    assert written_by_init("second", *flags) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-num-seqs 0", "--max-num-seqs cannot be '0': "),
        ("--dtype bflot16", "--dtype cannot be 'bflot16': the nearest valid value is 'bfloat16'"),
        ("--max-model-len 8kb", "--max-model-len cannot be '8kb'"),
        ("-tp 2 --nnodes 2", "--nnodes needs --master-addr"),
        ("-sc.method ngrm", "--speculative-config: 'method' cannot be 'ngrm'"),
        (
            "-sc.method eagle",
            "--speculative-config cannot be {'method': 'eagle'}: method 'eagle' needs 'model'",
        ),
        (
            "--seed dtype --block-size 0",
            "--block-size cannot be '0': input should be greater than or equal to 1; --seed cannot be",
        ),
        ("--headless", "--headless can only be false: "),
        ("--hf-token secret", "--hf-token can only be true: set HF_TOKEN"),
        ("--port 8000", "--port is not supported: use --openai-port"),
        ("--model c/d", "give the model either as MODEL or as --model"),
        ("--platform ascend_a2 -tp 5", "--tensor-parallel-size cannot be 5"),
        ("--platform cpu --hf-overrides.vocab_sise 5", "--hf-overrides has 'vocab_sise'"),
    ],
)
def test_an_error_names_the_flag(tiny, words, message):
    assert refusal("plan", tiny(), *words.split()).startswith(message)


def test_an_error_in_the_file_names_the_file(tmp_path):
    path = write(tmp_path / "model.json", model="a/b", max_num_seqs=0)
    assert refusal("plan", path, "--seed=1").startswith("model.json: 'max_num_seqs' cannot be 0")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-model-length 5", "the nearest flag is --max-model-len"),
        ("--hf-overrides {a:1}", "--hf-overrides is not valid JSON"),
        ("--hf-overrides [1]", "--hf-overrides must be a JSON object"),
        ("--dtype.a 1", "--dtype takes no JSON object"),
    ],
)
def test_a_flag_that_cannot_be_read_is_explained(words, message, capsys):
    with pytest.raises(SystemExit):
        parse("serve", *words.split())
    assert message in capsys.readouterr().err


def test_a_repository_takes_no_flags(tmp_path):
    message = refusal("serve", "--model-repository", tmp_path, "-tp", "2")
    assert message.startswith("--tensor-parallel-size cannot be used with --model-repository")


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("a", ("a",)),
        (["a", "b", "a"], ("a", "b")),
        (7, ("7",)),
        (["", None, "a"], ("a",)),
        ({"a": 1}, ()),
        (True, ()),
    ],
)
def test_any_served_model_name_starts(given, names):
    assert EngineConfig(model="m", served_model_name=given).served_model_name == names


def test_numbers_and_booleans_may_be_text_inside_open_objects():
    written = {"a": "False", "b": {"c": ["4", "4.5", "1e-6"], "d": "yarn"}}
    config = EngineConfig(
        model="m", hf_overrides=written, default_chat_template_kwargs={"a": "false", "b": "4"}
    )
    assert json.dumps(config.hf_overrides) == json.dumps(
        {"a": False, "b": {"c": [4, 4.5, 1e-6], "d": "yarn"}}
    )
    assert config.default_chat_template_kwargs == {"a": False, "b": "4"}
    for wrong in ({"rope_theta": float("inf")}, {"a": json.loads("[" * 800 + "]" * 800)}, {"a": print}):
        with pytest.raises(ConfigError, match="'hf_overrides' cannot be"):
            EngineConfig(model="m", hf_overrides=wrong)
