"""Downloads from ModelScope, by its real client from a mirror on loopback."""

import json
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

from npu_runtime import LLM, ConfigError, EngineConfig, SamplingParams
from npu_runtime.checkpoint.download import checkpoint_folder, model_folder, with_downloads
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.speculation.head_files import find_head
from tests.support.kimi_tokenizer import write_kimi_tokenizer
from tests.support.mirror import Mirror, point_client_at
from tests.support.modelscope_mirror import ModelScopeMirror

MODEL = "some/model-1.5"


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Fails a test that looks up another host, or that turns to Hugging Face."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up")
        return look_up(host, *arguments, **options)

    with ModelScopeMirror() as mirror, Mirror() as hugging_face:
        point_client_at(hugging_face.server_port, tmp_path / "hugging-face", monkeypatch)
        for name, value in mirror.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        yield mirror
        assert not hugging_face.asked


@pytest.fixture
def source(tiny, tmp_path, mirror):
    """A published checkpoint in shards."""
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "source")
    mirror.publish(MODEL, folder)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def test_a_model_is_served_from_the_files_that_it_needs(mirror, source, load):
    needed = contents(source)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "configuration.json"):
        (source / name).write_text("not needed")
    mirror.publish(MODEL, source)
    params = SamplingParams(temperature=0, max_tokens=4)
    (answer,) = LLM(EngineConfig(model=MODEL, platform="cpu", max_num_seqs=2)).generate(["the fox"], params)
    assert answer.token_ids == load(source).generate(["the fox"], params)[0].token_ids
    assert sorted(mirror.sent) == sorted(needed)


@pytest.mark.full
def test_plan_takes_only_the_config(mirror, source):
    command = [sys.executable, "-m", "npu_runtime", "plan", MODEL, "--platform=cpu", "--device-memory=8"]
    assert "weights" in subprocess.check_output(command, text=True, timeout=120)
    assert mirror.sent == ["config.json"]


def test_a_model_that_cannot_be_served_is_refused_before_its_weights(mirror, source):
    (source / "config.json").write_text(json.dumps({"model_type": "t5"}))
    mirror.publish(MODEL, source)
    with pytest.raises(ConfigError, match="'t5' is not supported"):
        model_folder(MODEL)
    assert mirror.sent == ["config.json"]


def test_a_tokenizer_and_a_head_come_from_their_own_repositories(mirror, source, tmp_path):
    (tmp_path / "kimi").mkdir()
    oracle = write_kimi_tokenizer(tmp_path / "kimi", 300)
    mirror.publish("some/tokenizer", tmp_path / "kimi", "v2")
    config = EngineConfig(model=MODEL, tokenizer="some/tokenizer", tokenizer_revision="v2")
    assert Tokenizer.of(config).encode("The fox") == oracle.encode("The fox")
    assert sorted(mirror.sent) == ["chat_template.jinja", "tiktoken.model", "tokenizer_config.json"]
    head = find_head(MODEL, str(tmp_path / "heads")).folder
    assert head.is_relative_to(tmp_path / "heads")
    assert len(shards(head)) == len(shards(source))
    assert not (head / "tokenizer.json").exists()


@pytest.mark.parametrize("revision", ["v1", "release/v1"])
def test_each_revision_has_a_folder_of_its_own(mirror, source, tiny, tmp_path, monkeypatch, revision, caplog):
    mirror.publish(MODEL, tiny(), revision)
    # Here older releases of the client keep a model, whatever its revision.
    older = shutil.copytree(source, tmp_path / "downloads/models/some/model-1___5")
    config = EngineConfig(model=MODEL, download_dir=tmp_path / "downloads")
    assert checkpoint_folder(config) == older
    assert mirror.sent == []
    pinned = config.model_copy(update={"revision": revision})
    folder = checkpoint_folder(with_downloads(pinned))
    assert folder.is_relative_to(tmp_path / "downloads")
    assert (contents(folder), contents(older)) == (contents(tiny()), contents(source))
    assert "no effect" not in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checkpoint_folder(pinned) == folder
    with pytest.raises(ConfigError, match="no complete copy"):
        checkpoint_folder(config.model_copy(update={"revision": "v9"}))


def test_a_later_start_hashes_no_weights_and_takes_only_what_changed(mirror, source):
    folder = model_folder(MODEL)
    changed, other = shards(source)[:2]
    changed.write_bytes(changed.read_bytes()[::-1])
    mirror.publish(MODEL, source)
    # Only hashing this file would show that it differs.
    (folder / other.name).write_bytes(other.read_bytes()[::-1])
    mirror.sent.clear()
    assert model_folder(MODEL) == folder
    assert mirror.sent == [changed.name]
    assert (folder / changed.name).read_bytes() == changed.read_bytes()


def test_a_file_that_left_the_repository_leaves_the_folder(mirror, source, tiny):
    mirror.publish(MODEL, tiny())
    assert (model_folder(MODEL) / "model.safetensors").exists()
    mirror.publish(MODEL, source)
    assert contents(model_folder(MODEL)) == contents(source)


def test_a_complete_copy_serves_while_the_hub_is_down_or_shunned(mirror, source, monkeypatch, caplog):
    folder = model_folder(MODEL)
    mirror.on_request = lambda name: 503
    assert model_folder(MODEL) == folder
    assert "the cached copy" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    requests = mirror.requests
    assert model_folder(MODEL) == folder
    # ModelScope's own command leaves no record of the files.
    (folder / ".triton-npu-files.json").unlink()
    assert model_folder(MODEL) == folder
    shards(folder)[0].unlink()
    with pytest.raises(ConfigError, match="no complete copy, and HF_HUB_OFFLINE is set"):
        model_folder(MODEL)
    assert mirror.requests == requests


def test_a_copy_of_two_commits_is_not_served(mirror, source):
    model_folder(MODEL)
    shard = shards(source)[0]
    shard.write_bytes(shard.read_bytes()[::-1])
    mirror.publish(MODEL, source)
    model_folder(MODEL, ["config.json"])
    mirror.on_request = lambda name: 503
    with pytest.raises(ConfigError, match=r"no complete copy.* set MODELSCOPE_ENDPOINT"):
        model_folder(MODEL)


def test_failures_name_their_cause(mirror, source):
    with pytest.raises(ConfigError, match=r"does not offer it.* set MODELSCOPE_API_TOKEN"):
        model_folder("some/other")
    name = shards(source)[1].name
    mirror.on_request = lambda asked: 403 if asked == name else None
    with pytest.raises(ConfigError, match=f"from ModelScope failed: '{name}'"):
        model_folder(MODEL)
    mirror.repositories["some/quantised", "master"] = {"model.gguf": b"GGUF"}
    with pytest.raises(ConfigError, match="GGUF"):
        model_folder("some/quantised")


def test_without_the_client_hugging_face_is_asked(monkeypatch, tmp_path, caplog):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with ModelScopeMirror() as mirror, Mirror() as hugging_face:
        point_client_at(hugging_face.server_port, tmp_path, monkeypatch)
        for name, value in mirror.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ConfigError, match="set HF_TOKEN"):
            model_folder(MODEL)
    assert "pip install 'modelscope-hub" in caplog.text
