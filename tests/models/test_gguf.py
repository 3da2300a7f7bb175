"""GGUF is not loaded. However a user names such a model, the message says what to use."""

import shutil

import pytest

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.download import model_folder
from tests.support import mirror as mirrors
from tests.support.mirror import Mirror, point_client_at

ADVICE = r'GGUF.* not loaded\. Name the original safetensors checkpoint, with "quantization": "int4"'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "model-Q4_K_M.GGUF").write_bytes(b"GGUF")
    return tmp_path / "gguf"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with Mirror() as mirror:
        point_client_at(mirror.server_port, tmp_path / "hub", monkeypatch)
        yield mirror


def test_a_file_a_folder_and_a_repository_with_a_type(folder, mirror):
    for name in (folder, folder / "model-Q4_K_M.GGUF", "a/b-GGUF:Q4_K_M", "a/b:iq4_xs", "a/b/model.gguf"):
        with pytest.raises(ConfigError, match=ADVICE):
            model_folder(str(name))
    assert not mirror.asked


@pytest.mark.parametrize("method", ["GGUF", "Q4_K_M", "q8_0"])
def test_the_setting(method):
    with pytest.raises(ConfigError, match=ADVICE):
        EngineConfig(model="a/b", quantization=method)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(("has_api", "name"), [(True, "some/model"), (False, "some/model-GGUF")])
def test_a_repository_of_gguf_files(tiny, folder, mirror, monkeypatch, has_config, has_api, name):
    if has_config:
        shutil.copy(tiny("llama") / "config.json", folder)
    monkeypatch.setattr(mirrors, "MODEL", name)
    mirror.has_api = has_api
    mirror.publish(folder)
    with pytest.raises(ConfigError, match=ADVICE):
        model_folder(name)
    assert set(mirror.sent) <= {"config.json"}


def test_a_gguf_file_beside_safetensors_does_no_harm(tiny, folder):
    shutil.copytree(tiny("llama"), folder, dirs_exist_ok=True)
    assert model_folder(str(folder)) == folder
