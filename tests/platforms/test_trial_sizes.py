"""Which operators the trial at load covers, and at which sizes."""

import pytest

from npu_runtime import EngineConfig
from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.runner import operator_trial
from npu_runtime.runner.operator_bench import Bench
from npu_runtime.runner.operator_sizes import Format, OperatorSizes, format_of
from tests.support import quantised


def test_every_operator_has_a_check():
    assert [name for name in OPERATOR_NAMES if not hasattr(Bench, name)] == []


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_nothing_is_tried_on_the_host(load, monkeypatch, platform):
    monkeypatch.delattr(operator_trial, "OperatorSizes")
    assert load(platform=platform, enforce_eager=True).generate("the")[0].finish_reason


@pytest.mark.parametrize(("model", "kind"), [("deepseek-v3", None), ("qwen3-moe", "W8A8")])
def test_the_sizes_are_those_that_a_load_packs(tiny, load, tmp_path, monkeypatch, model, kind):
    folder = quantised.modelslim(tiny(model), tmp_path, kind=kind)[0] if kind else tiny(model)
    packed = set()
    pack = CpuOperators.pack_linear

    def noting(ops, weight, bias):
        packed.add((*weight.shape, format_of(weight)))
        return pack(ops, weight, bias)

    monkeypatch.setattr(CpuOperators, "pack_linear", noting)
    traits = load(folder, enforce_eager=True)._engine.runner.platform.traits
    checkpoint = Checkpoint(folder)
    shape = checkpoint.architecture.shape(EngineConfig(model=folder))
    sizes = OperatorSizes.of(checkpoint, shape, traits)
    assert {each[:3] for each in sizes.linears} == packed
    assert (Format.STATIC_INT8 in {each.format for each in sizes.linears}) == bool(kind)
    assert [each[:2] for each in sizes.experts] == [(shape.routing.experts, shape.expert_size)]
