"""4-bit checkpoints that AutoAWQ, GPTQModel, compressed-tensors and ModelSlim have packed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.models.test_int4 import SMALL, TOLERANCES, check
from tests.support import checkpoints
from tests.support.library_packers import COMPARED, WHOLE
from tests.support.quantised import read_tensors
from tests.support.ranks import ROOT

PYTHON = Path(f"{sys.prefix}-packers", "bin", "python")
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-full` installs the formats' libraries"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The libraries take only whole groups, and those of compressed-tensors' presets have 128 weights."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "num_attention_heads": 4,
        "initializer_range": 0.08,
    }
    folder = checkpoints.write(tmp_path_factory.mktemp("source"), "llama", attention_bias=True, **sizes)
    # These rows get a zero point of 0, which GPTQ's first layout cannot hold in its 4 bits.
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][::5].abs_())
    return folder


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    command = [PYTHON, "-m", "tests.support.library_packers", source, folder]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("name", COMPARED)
def test_our_packers_write_what_the_libraries_do(source, written, tmp_path, name):
    theirs = read_tensors(written / name / "quantised")
    ours = read_tensors(COMPARED[name](source, tmp_path).quantised)
    assert {key for key in theirs if not key.endswith("scale_bias")} == ours.keys()
    for key, tensor in ours.items():
        assert tensor.dtype == theirs[key].dtype, key
        assert tensor.equal(theirs[key]), key


@pytest.mark.parametrize("platform", TOLERANCES)
@pytest.mark.parametrize("name", [*COMPARED, *WHOLE])
def test_their_checkpoints_load_as_they_are(written, load, name, platform):
    llm = load(written / name / "quantised", platform=platform, **SMALL)
    assert llm._engine.runner.platform.traits.describe_weights() == "int4 and float32"
    check(llm, written / name / "dequantised", TOLERANCES[platform])
