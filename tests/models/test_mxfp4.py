"""gpt-oss's MXFP4 experts, against what `transformers` makes of the same bytes."""

import logging
import shutil
from contextlib import closing

import pytest
import torch

from npu_runtime import ConfigError, EngineConfig
from npu_runtime.checkpoint.architecture import Architecture
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import Mxfp4Matrix
from npu_runtime.platforms.reference.platform import ReferenceTraits
from tests.models.test_int8 import EXACT, SMALL, check, tolerance
from tests.support.checkpoints import edit_tensors
from tests.support.mxfp4 import mxfp4
from tests.support.quantised import edit_json, read_tensors
from tests.support.ranks import layout

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    return mxfp4(tiny("gpt-oss"), tmp_path_factory.mktemp("mxfp4"))


@pytest.fixture(scope="module")
def down(pair):
    return read_tensors(pair.dequantised)[DOWN].mT


def test_a_rank_reads_any_rows_and_whole_blocks(pair, down):
    rows = [9, 0, 4, 95]
    tensors = Checkpoint(pair.quantised).tensors
    matrix = tensors.read_quantised(DOWN, down.shape, ([2], rows, range(64, 160)))
    assert isinstance(matrix, Mxfp4Matrix)
    assert as_float(matrix, torch.float32).equal(down[2, rows, 64:])
    assert tensors.read(DOWN, down.shape, ()).equal(down)
    for inputs in (range(16, 48), range(32, 32)):
        with pytest.raises(ConfigError, match=r"5 blocks of 32 inputs .* 'enable_expert_parallel'"):
            tensors.read_quantised(DOWN, down.shape, ([2], rows, inputs))


@pytest.mark.parametrize("platform", ["reference", "cpu"])
def test_the_experts_load_as_they_are(pair, load, caplog, platform):
    with caplog.at_level(logging.INFO):
        llm = load(pair.quantised, platform=platform, quantization="mxfp4", **SMALL)
    assert "the experts stay in MXFP4" in caplog.text
    assert ": MXFP4 and float32," in caplog.text
    check(llm, pair.dequantised, tolerance(platform))


@pytest.mark.full
@pytest.mark.parametrize("by_expert", [False, True])
def test_two_ranks_share_five_blocks(pair, load, by_expert):
    with closing(load(pair.quantised, platform="reference", **SMALL, **layout(tp=2, ep=by_expert))) as llm:
        check(llm, pair.dequantised, EXACT)


@pytest.mark.parametrize(
    ("quantization", "dtype", "message"),
    [
        (None, torch.float32, "widened to float32"),
        ("int8", torch.int8, "quantised again, to int8"),
        ("int4", torch.uint8, "quantised again, to int4"),
    ],
)
def test_a_platform_without_mxfp4_honours_the_setting(
    pair, load, down, caplog, monkeypatch, quantization, dtype, message
):
    def widen(traits, matrix):
        return as_float(matrix, traits.dtype) if isinstance(matrix, Mxfp4Matrix) else matrix

    monkeypatch.setattr(ReferenceTraits, "fit", widen)
    with caplog.at_level(logging.INFO):
        llm = load(pair.quantised, platform="reference", quantization=quantization, enforce_eager=True)
    assert message in caplog.text
    stack = llm._engine.runner.model._layers[0][1]._mlp._experts.down
    assert stack.data.dtype == dtype
    if quantization == "int4":
        assert not stack.is_mxfp4
        restored = stack.widen(lambda all_: all_, torch.float32)
    else:
        restored = (stack.data if stack.scales is None else stack.data * stack.scales).mT
    assert (restored - down).norm() <= {None: 0, "int8": 0.01, "int4": 0.12}[quantization] * down.norm()


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("scales", lambda scales: scales.fill_(255), "down_proj_scales are not all finite"),
        ("scales", torch.Tensor.float, "is torch.float32, but MXFP4 needs torch.uint8"),
        ("blocks", lambda blocks: blocks.flatten(2), r"down_proj_blocks has shape \[\d+, 96, 80\]"),
    ],
)
def test_damaged_tensors_are_refused(pair, down, tmp_path, part, damage, message):
    folder = shutil.copytree(pair.quantised, tmp_path / "model")
    name = f"{DOWN}_{part}"
    edit_tensors(folder, lambda tensors: tensors.update({name: damage(tensors[name].clone())}))
    with pytest.raises(ConfigError, match=message):
        Checkpoint(folder).tensors.read(DOWN, down.shape, ())


def test_the_settings_must_agree_with_the_tensors(pair, load, tmp_path):
    with pytest.raises(ConfigError, match="'awq', but the checkpoint is MXFP4"):
        Architecture(pair.quantised).shape(EngineConfig(model=pair.quantised, quantization="awq"))
    folder = shutil.copytree(pair.quantised, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ConfigError, match="gate_up_proj is stored packed, but"):
        load(folder)
