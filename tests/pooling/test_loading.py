"""Which checkpoints pool, what their settings change, and what is refused by name."""

import io
import json
import shutil

import numpy as np
import pytest

from npu_runtime import ConfigError, EngineConfig, PoolingParams
from npu_runtime.checkpoint.task import choose_task
from npu_runtime.cli.main import main
from npu_runtime.diagnostics.selftest import Selftest
from tests.support import checkpoints, pooling
from tests.support.pooling import write_json


@pytest.mark.parametrize(
    ("name", "keys", "task"),
    [
        ("bert", {}, "embed"),
        ("qwen3", {}, "embed"),
        ("xlm-roberta-reranker", {}, "classify"),
        ("qwen3-reranker", {}, "generate"),
        ("qwen3-reranker", {"runner": "Pooling"}, "embed"),
        ("qwen3-reranker", {"convert": "embed"}, "embed"),
        ("qwen3-reranker", {"task": "embed"}, "embed"),
        ("qwen3-reranker", {"hf_overrides": pooling.QWEN3_RERANKER}, "classify"),
    ],
)
def test_the_task_comes_from_the_settings_or_the_checkpoint(tiny_pooling, name, keys, task):
    assert choose_task(EngineConfig(model="unused", **keys), tiny_pooling(name)) == task


@pytest.mark.parametrize("modules", ['[{"type": "sentence_transformers.models.Pooling", "path": ""}]', "{"])
def test_a_checkpoint_that_generated_before_still_does(tiny, load, tmp_path, modules):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "modules.json").write_text(modules)
    assert load(folder, enforce_eager=True).generate("the fox")[0].token_ids


def edit_config(folder, **keys):
    """A key whose value is None goes."""
    config = json.loads((folder / "config.json").read_text()) | keys
    write_json(folder / "config.json", {key: value for key, value in config.items() if value is not None})


def test_qwen3s_embedder_pools_as_published(tiny_pooling, load, tmp_path):
    folder = shutil.copytree(tiny_pooling("qwen3"), tmp_path / "model")
    edit_config(folder, architectures=["Qwen3ForCausalLM"], tie_word_embeddings=True)
    expected = pooling.expected_vectors(tiny_pooling("qwen3"), ["a fox"])
    np.testing.assert_allclose(load(folder).embed("a fox"), expected, atol=1e-4)


def test_a_classifier_that_does_not_say_that_its_head_is_tied_has_none(tiny_pooling, tmp_path):
    folder = shutil.copytree(tiny_pooling("qwen3-reranker"), tmp_path / "model")
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    edit_config(folder, architectures=["Qwen3ForSequenceClassification"], tie_word_embeddings=None)
    assert choose_task(EngineConfig(model="unused"), folder) == "classify"


def test_a_role_without_a_prompt_does_not_get_the_default_one(tiny_pooling, load, tmp_path):
    folder = shutil.copytree(tiny_pooling("bert"), tmp_path / "model")
    settings = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings)
    llm = load(folder)
    vectors = [llm.embed("a fox")[0], llm.embed("a fox", PoolingParams(prompt_name="document"))[0]]
    expected = pooling.expected_vectors(tiny_pooling("bert"), ["query: a fox", "a fox"])
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


def test_an_instruction_comes_from_the_request_the_settings_or_the_checkpoint(tiny_pooling, load, tmp_path):
    folder = shutil.copytree(tiny_pooling("qwen3-reranker"), tmp_path / "model")
    settings = {"prompts": {"query": "Find dogs"}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings)
    plain = load(folder, hf_overrides=pooling.QWEN3_RERANKER)
    instructed = load(
        folder,
        hf_overrides=pooling.QWEN3_RERANKER,
        default_chat_template_kwargs={"instruction": "Find foxes"},
    )
    for llm, keys, instruction in (
        (plain, {}, "Find dogs"),
        (instructed, {}, "Find foxes"),
        (instructed, {"prompt_name": "query"}, "Find dogs"),
        (instructed, {"chat_template_kwargs": {"instruct": "Find zebras"}}, "Find zebras"),
    ):
        scores = llm.score("a fox", "the dog", PoolingParams(use_activation=False, **keys))
        expected = pooling.expected_logits(tiny_pooling("qwen3-reranker"), "a fox", ["the dog"], instruction)
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_pooler_config_outranks_the_checkpoint(tiny_pooling, load, tmp_path):
    folder = shutil.copytree(tiny_pooling("bert"), tmp_path / "model")
    chosen = load(folder, pooler_config={"pooling_type": "cls", "normalize": "false", "dimensions": 8}).embed(
        "a fox"
    )
    (folder / "1_Pooling" / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"pooling_mode": "cls"}')
    write_json(folder / "modules.json", json.loads((folder / "modules.json").read_text())[:-1])
    assert np.array_equal(chosen, load(folder).embed("a fox")[:, :8])
    assert np.linalg.norm(chosen) > 1.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tensor_parallel_size": 2}, "takes no 'tensor_parallel_size'"),
        ({"speculative_config": {"method": "ngram"}}, "takes no 'speculative_config'"),
        ({"max_model_len": 641}, "largest valid value .* is 640"),
        ({"runner": "generate"}, "is an encoder"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"dimensions": 99}}, "has only 72"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "'hidden_act'"),
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"convert": "classify"}, "modules.json"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(load_pooling, keys, message):
    with pytest.raises(ConfigError, match=message):
        load_pooling("bert", **keys)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "'max_tokens' is not supported"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        (
            "modules.json",
            [{"type": "custom.Transformer", "path": ""}],
            "'custom.Transformer' is not supported",
        ),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.Pooling", "path": "../x"}],
            "inside its folder",
        ),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "positive integer"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'fill-mask' is not supported"),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "other"}, "'tokenizer_name_or_path'"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}}},
            "pooler_output.* is not supported",
        ),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "'token_embeddings'"),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.Transformer", "path": "0_Transformer"}],
            "a folder of its own",
        ),
    ],
)
def test_so_is_a_file_of_the_checkpoint(tiny_pooling, load, tmp_path, file, content, message):
    folder = shutil.copytree(tiny_pooling("bert"), tmp_path / "model")
    write_json(folder / file, content)
    with pytest.raises(ConfigError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "task"), [("bert", "embedding, with MEAN"), ("qwen3", "embedding, with LAST")]
)
def test_plan_needs_no_weights(tiny_pooling, tmp_path, capsys, monkeypatch, name, task):
    folder = shutil.copytree(
        tiny_pooling(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    monkeypatch.setattr("sys.argv", ["triton-npu", "plan", str(folder), "--platform=ascend_a2", "--check"])
    assert not main()
    report = capsys.readouterr().out
    assert task in report
    assert f"{pooling.LONGEST} tokens" in report
    assert "tokens/s" in report


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_selftest_checks_the_models_operators_and_graphs(tiny_pooling, name):
    console = io.StringIO()
    selftest = Selftest(EngineConfig(model=tiny_pooling(name), platform="cpu"), io.StringIO(), console)
    selftest.run()
    assert not selftest.failed, console.getvalue()
    checked = {line.split()[0] for line in console.getvalue().splitlines() if " ok " in line}
    assert checked >= {"packed_attention", "graph", "speed", "add_layer_norm" if name == "bert" else "rotary"}
    assert "paged_attention" not in checked
