"""Checkpoints in which fused projections, or the two stacks of a layer's experts, differ in format."""

from functools import partial

import pytest

from tests.ascend.conftest import MODELS
from tests.ascend.test_int8 import ONE_SIZE, check
from tests.support import checkpoints, int4
from tests.support.int4 import Rule

_ORDERS = {"k_proj": Rule(shuffle=1), r"experts\.1\.up": Rule(shuffle=2)}
WRITERS = {
    "W4A8, then int8": partial(int4.modelslim, rules={"self_attn|down_proj": 8}),
    "int8, then W4A8": partial(int4.modelslim, rules={"(gate|up)_proj": 8}),
    "W4A16, then floats": partial(int4.gptq, rules=_ORDERS | {"down_proj": None}),
    "int8, then W4A16": partial(int4.compressed, rules={"(gate|up)_proj": 8, "v_proj": None}),
}


@pytest.mark.full
@pytest.mark.parametrize("name", WRITERS)
def test_they_run_on_the_fused_calls(emulate, load_emulated, tmp_path, caplog, name):
    emulate("a2")
    keys = MODELS["qwen3-moe"][1] | {"moe_intermediate_size": 64}
    pair = WRITERS[name](checkpoints.write(tmp_path / "source", "qwen3-moe", **keys), tmp_path)
    check(load_emulated(pair.quantised, dtype="bfloat16", **ONE_SIZE), pair.dequantised)
    assert "fallback" not in caplog.text
