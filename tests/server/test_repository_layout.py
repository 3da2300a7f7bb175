"""Folders that people give to --model-repository by mistake, and unusual ones that are right."""

import pytest

from npu_runtime import ConfigError
from npu_runtime.triton.repository import link_repository

MODEL = ["llm/config.pbtxt", "llm/1/model.json"]
CHECKPOINT = ["config.json", "model.safetensors", "onnx/model.onnx", "1_Pooling/config.json"]
EXPLICIT = ["--model-control-mode=explicit"]


def link(tmp_path, files, given, arguments):
    folder = tmp_path / "given"
    folder.mkdir()
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    link_repository(tmp_path / "link", folder / given, arguments)
    return (tmp_path / "link").resolve() == (folder / given).resolve()


@pytest.mark.parametrize(
    ("files", "given", "arguments", "message"),
    [
        (CHECKPOINT, ".", [], "is a checkpoint.*without --model-repository"),
        (CHECKPOINT, ".", EXPLICIT, "is a checkpoint"),
        (["weights.gguf"], ".", [], "is a checkpoint"),
        (["snapshots/abc/config.json", "refs/main"], ".", [], "snapshots/abc is a checkpoint"),
        (["qwen/config.json"], ".", [], "qwen is a checkpoint"),
        ([], ".", [], "holds no model; `triton-npu init`"),
        ([".git/HEAD", "README.md"], ".", ["--model-control-mode=none"], "holds no model"),
        (MODEL, "llm", [], "is one model"),
        (["1/model.json"], ".", [], "is one model"),
        (MODEL, "llm/1", EXPLICIT, "is one version of a model"),
        (MODEL, "llm/1/model.json", [], "is not a folder; to serve"),
        ([f"models/{name}" for name in MODEL], ".", [], r"did you mean .*given/models\?"),
        (["llm/model.json"], ".", [], "a model.json belongs in NAME/1/"),
    ],
)
def test_a_mistake_is_named(tmp_path, files, given, arguments, message):
    with pytest.raises(ConfigError, match=message):
        link(tmp_path, files, given, arguments)


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        (MODEL, []),
        ([*MODEL, "config.json", "model.json"], []),
        (["2024/config.pbtxt", "2024/1/model.json"], []),
        (["classifier/1/model.onnx"], []),
        (["classifier/1/weights.bin", "classifier/configs/small.pbtxt"], []),
        ([], EXPLICIT),
        ([], ["--model-control-mode", "POLL"]),
        ([], ["--model-repository=/elsewhere"]),
    ],
)
def test_what_triton_can_serve_is_accepted(tmp_path, files, arguments):
    assert link(tmp_path, files, ".", arguments)
