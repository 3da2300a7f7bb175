"""Whatever keeps a model from starting gives one message, from the Python API and from the commands."""

import io
import json
import logging
import os
import shutil
import signal
import socket
import sys

import pytest
import torch

from npu_runtime import LLM, ConfigError
from npu_runtime.checkpoint import checkpoint
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.cli.main import main
from npu_runtime.config import read_config
from npu_runtime.engine.tokenizer import Tokenizer
from tests.models.test_loading import edit_config
from tests.server.harness import PATIENCE, Server
from tests.support.mirror import point_client_at

INDEX = "model.safetensors.index.json"
LAST_SHARD = "model-*.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def last(folder, pattern):
    return max(folder.glob(pattern), default=folder / pattern)


def removed(name):
    return lambda folder: last(folder, name).unlink()


def halved(name):
    return lambda folder: os.truncate(last(folder, name), last(folder, name).stat().st_size // 2)


def written(name, text):
    return lambda folder: last(folder, name).write_text(text)


def with_keys(name, **keys):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | keys))

    return edit


def indexed_as(file_name):
    def edit(folder):
        files = json.loads((folder / INDEX).read_text())["weight_map"]
        with_keys(INDEX, weight_map=files | {"model.norm.weight": file_name})(folder)

    return edit


FAULTS = {
    "no config": (removed("config.json"), r"cannot read .*config\.json: No such file"),
    "half a config": (halved("config.json"), r"config\.json is not valid JSON"),
    "a config of another size": (with_keys("config.json", vocab_size=400), r"implies \[400, 72\]"),
    "half a generation config": (halved("generation_config.json"), r"generation_config\.json is not valid"),
    "a stop token in words": (
        with_keys("generation_config.json", eos_token_id="</s>"),
        r"generation_config\.json: 'eos_token_id' must be a token id",
    ),
    "no shard": (removed(LAST_SHARD), r"cannot read .*-of-\d+\.safetensors: No such file"),
    "half a shard": (halved(LAST_SHARD), r"-of-\d+\.safetensors is cut short"),
    "a pointer for a shard": (written(LAST_SHARD, LFS_POINTER), r"safetensors is only a Git LFS pointer"),
    "an empty single file": (written("model.safetensors", ""), r"model\.safetensors is cut short"),
    "no index": (removed(INDEX), "has neither model.safetensors nor"),
    "half an index": (halved(INDEX), r"index\.json is not valid JSON"),
    "an index without a map": (with_keys(INDEX, weight_map=[1]), r"index\.json has no 'weight_map'"),
    "an index with a number": (indexed_as(7), r"index\.json names 7, which is not a file"),
    "an index that climbs": (indexed_as("../other.safetensors"), "not a file inside its folder"),
    "an absolute index": (indexed_as("/absent/other.safetensors"), "not a file inside its folder"),
    "no tokenizer": (removed("tokenizer.json"), r"tokenizer\.json is missing"),
    "half a tokenizer": (halved("tokenizer.json"), r"tokenizer\.json is not valid JSON"),
    "an empty tokenizer": (written("tokenizer.json", "{}"), r"tokenizer from .*tokenizer\.json"),
    "a pointer for a tokenizer": (written("tokenizer.json", LFS_POINTER), r"json is only a Git LFS pointer"),
    "half a tokenizer config": (halved("tokenizer_config.json"), r"tokenizer_config\.json is not valid JSON"),
    "half a token map": (written("special_tokens_map.json", "{"), r"tokens_map\.json is not valid JSON"),
    "a tokenizer larger than the model": (
        with_keys("config.json", vocab_size=99),
        r"the tokenizer has \d+ tokens, but 'vocab_size' in config.json is 99",
    ),
    "a small cache": (
        with_keys("model.json", max_model_len=100, num_gpu_blocks_override=2),
        r"holds 32 tokens, fewer than 'max_model_len' \(100\)",
    ),
}


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "my 模型")
    (folder / "model.json").write_text('{"model": ".", "platform": "cpu", "max_num_seqs": 1}')
    return folder


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs a command in this process, which saves importing torch, and returns its standard error."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    logger = logging.getLogger("npu_runtime")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def run(*arguments, status=1):
        monkeypatch.setattr(sys, "argv", ["triton-npu", *map(str, arguments)])
        capfd.readouterr()
        assert main() == status
        return capfd.readouterr().err

    yield run
    logger.setLevel(level)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_api_and_generate_name_a_fault_in_one_line(folder, command, fault):
    damage, message = FAULTS[fault]
    damage(folder)
    with pytest.raises(ConfigError, match=message) as refusal:
        LLM(read_config(folder / "model.json"))
    assert "\n" not in str(refusal.value)
    assert command("generate", folder / "model.json", "the") == f"triton-npu: {refusal.value}\n"


def test_a_path_under_an_unknown_user_gets_a_message(folder, command):
    errors = command("train-mtp", folder, "~no-such-user/head", "--prompts", "~no-such-user/prompts")
    assert errors.startswith("triton-npu: cannot read ~no-such-user/prompts")


def test_generate_writes_to_a_terminal_that_lacks_a_character(folder, command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    command("generate", folder / "model.json", "the", "--temperature=2", "--seed=0", status=0)
    assert b"??" in terminal.buffer.getvalue()


@pytest.mark.full
@pytest.mark.parametrize("fault", ["half a shard", "no tokenizer", "a small cache"])
def test_serve_ends_with_the_same_line(folder, fault):
    FAULTS[fault][0](folder)
    with pytest.raises(ConfigError) as refusal:
        LLM(read_config(folder / "model.json"))
    with Server(folder / "model.json") as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.output.endswith(f"triton-npu: model 'llm' failed to load: {refusal.value}\n")
        assert "Traceback" not in server.output
        assert server.output.count("TritonModelException") == 1


def test_a_damaged_shard_shows_before_any_weight_is_loaded(folder):
    halved(LAST_SHARD)(folder)
    with pytest.raises(ConfigError, match="is cut short"):
        checkpoint.Checkpoint(folder)


def test_a_file_that_only_an_unused_head_needs_may_be_absent(folder, load):
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    with_keys(INDEX, weight_map=files | {"model.layers.2.eh_proj.weight": "absent.safetensors"})(folder)
    assert load(folder).generate("the")[0].token_ids


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "has 1 layers, but the weights have 2"),
        ({"model_type": "llama"}, "has no use for tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_leaves_weights_out_loads_with_a_warning(folder, load, caplog, keys, warning):
    edit_config(folder, **keys)
    load(folder)
    assert warning in caplog.text


def test_a_tokenizer_may_exceed_the_vocabulary_only_by_added_tokens(folder):
    tokenizer = Tokenizer(folder)
    size = len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    tokenizer._backend.add_special_tokens(["[PAD]"])
    tokenizer.check_fits(size)
    with pytest.raises(ConfigError, match=f"has {size} tokens, but 'vocab_size' in config.json is"):
        tokenizer.check_fits(size - 1)


def test_a_checkpoints_code_is_not_run(folder, load, tmp_path, monkeypatch):
    # transformers would ask whether to run it.
    monkeypatch.setattr("builtins.input", lambda question: "y")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    own_tokenizer = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    with_keys("tokenizer_config.json", **own_tokenizer)(folder)
    assert load(folder, trust_remote_code=True).generate("the")[0].token_ids
    edit_config(folder, model_type="own")
    with pytest.raises(ConfigError, match="model type 'own' is not supported"):
        load(folder, trust_remote_code=True)
    # The gateway and the ensembles load the tokenizer alone. Only a bare vocabulary would need the code.
    assert Tokenizer(folder).encode("the")
    (folder / "tokenizer.json").rename(folder / "vocab.json")
    with pytest.raises(ConfigError, match="custom code"):
        Tokenizer(folder)
    assert not (tmp_path / "ran").exists()


def test_no_pickle_is_loaded(folder, monkeypatch):
    loads = []
    monkeypatch.setattr(torch, "load", lambda *arguments, **options: loads.append(arguments))
    (folder / INDEX).unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="other weight formats are not loaded"):
        LLM(folder)
    with_keys("tokenizer_config.json", tokenizer_class="Qwen2ForCausalLM", auto_map={})(folder)
    edit_config(folder, model_type="llama")
    with pytest.raises(ConfigError) as refusal:
        Tokenizer(folder)
    assert not loads
    assert "'tokenizer_class' is 'Qwen2ForCausalLM'" in str(refusal.value)


@pytest.fixture(params=["refusing", pytest.param("silent", marks=pytest.mark.full)])
def dead_hub(request, tmp_path, monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param == "silent":
            port.listen()
        yield point_client_at(port.getsockname()[1], tmp_path / "hub", monkeypatch)


@pytest.mark.timeout(60)
def test_no_network_and_no_cached_copy(dead_hub, command):
    with pytest.raises(ConfigError, match=f"no complete copy, and {dead_hub} cannot be reached") as refusal:
        LLM("some/model")
    assert command("generate", "some/model", "the") == f"triton-npu: {refusal.value}\n"
    with Server("some/model") as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.output == f"triton-npu: {refusal.value}\n"


@pytest.mark.timeout(60)
def test_no_network_with_a_cached_copy(dead_hub, tiny, tmp_path, caplog):
    cached, commit = tmp_path / "hub" / "models--some--model", "a" * 40
    snapshot = shutil.copytree(tiny(), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert model_folder("some/model") == snapshot
    (warning,) = caplog.messages
    assert warning.endswith("so the cached copy of some/model is used")
