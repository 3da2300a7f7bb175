"""Downloads by name, with the hub's real client and a mirror on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import checkpoint_folder, model_folder, tokenizer_folder, with_downloads
from npu_runtime.checkpoint.file_names import TOKENIZER_FILES
from npu_runtime.checkpoint.schemes import MODELSLIM_DESCRIPTION
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.speculation.head_files import find_head
from tests.support.mirror import MODEL, Mirror, point_client_at
from tests.support.quantised import edit_json

INDEX = "model.safetensors.index.json"
with_and_without_api = pytest.mark.parametrize("has_api", [False, True], ids=["files only", "with API"])


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path / "hub", monkeypatch)
        yield mirror


@pytest.fixture
def source(tiny, tmp_path):
    """A checkpoint whose shards are called layers-N.safetensors."""
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "source")
    index = (folder / INDEX).read_text()
    for number, shard in enumerate(sorted(folder.glob("*.safetensors"))):
        index = index.replace(shard.name, shard.rename(folder / f"layers-{number}.safetensors").name)
    (folder / INDEX).write_text(index)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights_among(names):
    return [name for name in names if "safetensors" in name]


def add_to_index(source, file_name):
    edit_json(source / INDEX, lambda index: index["weight_map"].update({"visual.weight": file_name}))


@with_and_without_api
def test_a_download_takes_what_the_checkpoint_needs_and_nothing_else(mirror, source, has_api):
    (source / "vision").mkdir()
    (source / "vision" / "part [1].safetensors").write_text("a tower")
    add_to_index(source, "vision/part [1].safetensors")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    needed = contents(source)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model-old.safetensors", "results.json"):
        (source / name).write_text("unused")
    mirror.has_api = has_api
    mirror.publish(source)
    folder = model_folder(MODEL)
    assert contents(folder) == needed
    assert Checkpoint(folder).tensors.has("model.norm.weight")
    assert model_folder(MODEL) == folder
    assert sorted(mirror.sent) == sorted(needed)


def test_a_single_file_of_weights(mirror, source):
    (source / INDEX).unlink()
    (source / "layers-0.safetensors").rename(source / "model.safetensors")
    mirror.publish(source)
    assert weights_among(contents(model_folder(MODEL))) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "gpt2"}, "model type 'gpt2' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "the method 'hqq', which is not supported"),
        ({"quantize": "w8a8sc"}, "ModelSlim's 'W8A8SC'"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(mirror, source, keys, message):
    edit_json(source / "config.json", lambda config: config.update(keys))
    (source / "quant_model_description_w8a8sc.json").write_text('{"lm_head.weight": "W8A8SC"}')
    mirror.publish(source)
    with pytest.raises(ConfigError, match=message):
        model_folder(MODEL)
    assert not weights_among(mirror.asked)


@pytest.mark.parametrize(
    ("has_api", "description", "entry"),
    [
        (False, "quant_model_description.json", "quant_model_weights.safetensors.index.json"),
        (False, "quant_model_description.json", "quant_model_weight_w8a8_dynamic.safetensors.index.json"),
        (False, "quant_model_description_w8a8.json", "quant_model_weight_w8a8.safetensors"),
        (True, "quant_model_description_own.json", "quant_model_weight_own.safetensors.index.json"),
    ],
)
def test_modelslims_files_win_over_the_index_of_the_original(mirror, source, has_api, description, entry):
    (source / description).write_text('{"lm_head.weight": "W8A8"}')
    shutil.copy(source / "layers-0.safetensors", source / "int8.safetensors")
    if entry.endswith(".json"):
        (source / entry).write_text(json.dumps({"weight_map": {"lm_head.weight": "int8.safetensors"}}))
        weights = {entry, "int8.safetensors"}
    else:
        (source / "int8.safetensors").rename(source / entry)
        weights = {entry}
    mirror.has_api = has_api
    mirror.publish(source)
    assert set(contents(model_folder(MODEL, ["config.json", MODELSLIM_DESCRIPTION]))) == {
        "config.json",
        description,
    }
    assert set(weights_among(contents(model_folder(MODEL)))) == weights


@with_and_without_api
def test_quarots_rotation_comes_with_the_weights(mirror, source, has_api):
    quarot = {"rotation_map": {"global_rotation": "optional/q.safetensors"}}
    (source / "quant_model_description.json").write_text(json.dumps({"optional": {"quarot": quarot}}))
    (source / "optional").mkdir()
    shutil.copy(source / "layers-0.safetensors", source / "optional" / "q.safetensors")
    mirror.has_api = has_api
    mirror.publish(source)
    assert (model_folder(MODEL) / "optional" / "q.safetensors").is_file()


@pytest.mark.parametrize("name", ["../other.safetensors", "/absent/other.safetensors", "", 7])
def test_an_index_cannot_name_a_file_outside_its_folder(mirror, source, name):
    add_to_index(source, name)
    mirror.publish(source)
    with pytest.raises(ConfigError, match="not a file inside its folder"):
        model_folder(MODEL)
    assert weights_among(mirror.sent) == [INDEX]


def test_a_shard_that_was_never_published_is_left_to_the_loader(mirror, source, monkeypatch):
    add_to_index(source, "vision.safetensors")
    mirror.has_api = True
    mirror.publish(source)
    folder = model_folder(MODEL)
    assert contents(folder) == contents(source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert model_folder(MODEL) == folder


@with_and_without_api
def test_all_files_come_from_one_commit(mirror, source, has_api):
    expected = contents(source)
    first = mirror.publish(source)
    (source / "layers-0.safetensors").write_text("newer")
    (source / "generation_config.json").unlink()
    second = mirror.publish(source)

    def push_once_the_config_is_asked_for_again(name):
        # The first request only checks the mirror, and the second one settles the commit.
        if len(mirror.asked) > 2:
            mirror.main = second

    mirror.main = first
    mirror.has_api = has_api
    mirror.on_request = push_once_the_config_is_asked_for_again
    assert contents(model_folder(MODEL)) == expected
    assert contents(model_folder(MODEL)) == contents(source)


def test_a_mirror_that_answers_from_another_commit_is_refused(mirror, source):
    first = mirror.publish(source)

    def replace_the_commit(name):
        if name == INDEX and mirror.main == first:
            mirror.publish(source)
            del mirror.commits[first]

    mirror.on_request = replace_the_commit
    with pytest.raises(ConfigError, match=f"'{INDEX}' came from another commit"):
        model_folder(MODEL)


def test_a_tokenizer_comes_with_its_templates_and_without_weights(mirror, source):
    (source / "chat_template.jinja").write_text("plain")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    mirror.has_api = True
    mirror.publish(source)
    assert Tokenizer.of(EngineConfig(model=MODEL)).chat_templates == {"default": "plain", "tool_use": "tools"}
    assert not weights_among(mirror.asked)


def test_a_draft_head_needs_no_model_type_and_no_tokenizer(mirror, source):
    (source / "config.json").write_text('{"format": "triton-npu-mtp"}')
    mirror.publish(source)
    head = find_head(MODEL)
    assert head.tensors.has("model.norm.weight")
    assert set(contents(head.folder)) == {"config.json", *weights_among(contents(source))}


@with_and_without_api
def test_a_name_that_the_hub_lacks(mirror, has_api):
    mirror.has_api = has_api
    with pytest.raises(ConfigError, match=f"is not a folder, and {constants.ENDPOINT} does not offer it"):
        model_folder("modles/llama")


def test_a_repository_without_a_config(mirror, source):
    (source / "config.json").unlink()
    mirror.has_api = True
    mirror.publish(source)
    with pytest.raises(ConfigError, match=r"it has no config\.json"):
        model_folder(MODEL)


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "If it is gated or private, set HF_TOKEN"), (403, "set HF_TOKEN"), (503, "with error 503")],
)
def test_a_hub_that_refuses_fails_only_without_a_cached_copy(mirror, source, caplog, status, message):
    mirror.publish(source)
    mirror.on_request = lambda name: status
    with pytest.raises(ConfigError, match=message):
        model_folder(MODEL)
    mirror.on_request = lambda name: None
    folder = model_folder(MODEL)
    mirror.on_request = lambda name: status
    assert model_folder(MODEL) == folder
    assert f"so the cached copy of {MODEL} is used" in caplog.text


def test_one_failed_reply_does_not_refuse_a_first_download(mirror, source):
    mirror.publish(source)
    mirror.on_request = lambda name: 504 if len(mirror.asked) == 1 else None
    assert contents(model_folder(MODEL)) == contents(source)


@pytest.mark.parametrize("lost", ["generation_config.json", "tokenizer.json", INDEX, "layers-1.safetensors"])
def test_a_download_that_broke_off_is_no_copy_until_it_is_resumed(mirror, source, monkeypatch, lost):
    mirror.publish(source)
    mirror.on_request = lambda name: 403 if name == lost else None
    with pytest.raises(ConfigError, match=f"its download from Hugging Face failed: '{lost}': .*403"):
        model_folder(MODEL)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ConfigError, match="the cache has no complete copy"):
            model_folder(MODEL)
    mirror.on_request = lambda name: None
    assert contents(model_folder(MODEL)) == contents(source)
    assert sorted(mirror.sent) == sorted(contents(source))


@pytest.mark.parametrize("wanted", [None, TOKENIZER_FILES, ["config.json"]], ids=["all", "tokenizer", "plan"])
def test_offline_mode_uses_the_cache_in_silence(mirror, source, monkeypatch, caplog, wanted):
    mirror.publish(source)
    folder = model_folder(MODEL, wanted)
    mirror.asked.clear()
    caplog.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert model_folder(MODEL, wanted) == folder
    assert not mirror.asked
    assert not caplog.messages


def test_a_download_imports_no_torch(mirror, source):
    mirror.publish(source)
    program = (
        "import sys; from npu_runtime.checkpoint.download import model_folder\n"
        f"model_folder({MODEL!r}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert sorted(mirror.sent) == sorted(contents(source))


@with_and_without_api
def test_a_revision_goes_into_the_download_folder_and_is_found_offline(
    mirror, source, tmp_path, monkeypatch, has_api
):
    mirror.has_api = has_api
    mirror.tags["v1"] = mirror.publish(source)
    tagged = contents(source)
    edit_json(source / "config.json", lambda keys: keys.update(rms_norm_eps=0.5))
    mirror.publish(source)
    config = EngineConfig(model=MODEL, revision="v1", download_dir=tmp_path / "mine")
    folder = checkpoint_folder(config)
    assert contents(folder) == tagged
    assert folder.is_relative_to(tmp_path / "mine")
    assert not list((tmp_path / "hub").rglob("*.json"))
    with pytest.raises(ConfigError, match="at revision 'v9'"):
        checkpoint_folder(config.model_copy(update={"revision": "v9"}))

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.of(config).folder == folder
    assert tokenizer_folder(config) == folder
    assert checkpoint_folder(config.model_copy(update={"revision": mirror.tags["v1"]})) == folder
    with pytest.raises(ConfigError, match="no complete copy"):
        checkpoint_folder(config.model_copy(update={"revision": None}))


def test_a_tokenizer_from_a_commit_without_a_model(mirror, source, tmp_path, monkeypatch, load):
    (only_tokenizer := tmp_path / "tokenizer").mkdir()
    for path in [*source.glob("tokenizer*"), *source.glob("*.jinja")]:
        path.rename(only_tokenizer / path.name)
    mirror.tags["words"] = mirror.publish(only_tokenizer)
    mirror.publish(source)
    config = EngineConfig(model=MODEL, tokenizer_revision="words", served_model_name="mine")
    served = with_downloads(config)
    assert contents(Path(served.tokenizer)) == contents(only_tokenizer)
    assert contents(Path(served.model)) == contents(source)
    assert served.served_model_name == ("mine", MODEL)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert with_downloads(config) == served
    assert load(source, tokenizer=MODEL, tokenizer_revision="words", enforce_eager=True).generate("the")


def test_a_revision_of_a_folder_gives_a_warning(tiny, caplog):
    checkpoint_folder(EngineConfig(model=tiny(), revision="v1"))
    assert caplog.messages == [f"{tiny()} is a folder, so the revision 'v1' has no effect"]
