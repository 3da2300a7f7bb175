"""The 4-bit stand-ins refuse what CANN's source refuses."""

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from tests.ascend import test_moe_stand_ins
from tests.ascend.int4_stand_ins import unpack
from tests.ascend.test_moe_stand_ins import NOT_MODELLED, Shape


def dense(inputs=128, outputs=64, group=32, groups=4, dtype=float16, **more):
    return "npu_weight_quant_batchmatmul", {
        "x": Shape(4, inputs, dtype=dtype),
        "weight": Shape(inputs, outputs // 8, dtype=int32),
        "antiquant_scale": Shape(groups, outputs, dtype=dtype),
        "antiquant_group_size": group,
        **more,
    }


def grouped(rows, nz, **more):
    return "npu_grouped_matmul", {
        "x": [rows],
        "weight": [Shape(2, rows.sizes[1], 8, dtype=int32, nz=nz)],
        "group_list": Shape(2, dtype=int64),
        "split_item": 2,
        "group_type": 0,
        "group_list_type": 1,
        **more,
    }


def w4a16(inputs=128, groups=4, nz=False, **more):
    by_group = [Shape(2, groups, 64)]
    return grouped(Shape(4, inputs), nz, **{"antiquant_scale": by_group, "antiquant_offset": by_group} | more)


def w4a8(inputs=128, groups=1, **more):
    usual = {
        "scale": [Shape(2, groups, 64, dtype=int64)],
        "bias": [Shape(2, 64, dtype=float32)],
        "per_token_scale": [Shape(4, dtype=float32)],
        "output_dtype": 15,
    }
    return grouped(Shape(4, inputs, dtype=int8), nz=True, **usual | more)


VERDICTS = [
    ("a2", dense(), None),
    ("a2", dense(inputs=100), None),
    ("a2", dense(group=0, groups=1), None),
    ("a2", dense(group=128, groups=1), "below K"),
    ("a2", dense(group=48, groups=3), "multiple of 32"),
    ("a2", dense(outputs=65536), "at most 65535"),
    ("a2", dense(antiquant_scale=Shape(4, 64, dtype=float32)), "expected one of"),
    ("a2", dense(antiquant_scale=Shape(4, 64, transposed=True)), "contiguous"),
    ("a3", dense(dtype=bfloat16, bias=Shape(64, dtype=float32)), None),
    ("a3", dense(dtype=bfloat16, bias=Shape(64, dtype=bfloat16)), "expected one of"),
    ("310p", dense(), NOT_MODELLED),
    ("a2", w4a16(), None),
    ("a2", w4a16(inputs=100, groups=3), "must divide K"),
    ("a2", w4a16(nz=True), "cannot be NZ"),
    ("a2", w4a16(antiquant_offset=None), "antiquant_offset is required"),
    ("310p", w4a16(), "no quantised weights"),
    ("a3", w4a8(), None),
    ("a3", w4a8(inputs=96), "multiple of 64"),
    ("a3", w4a8(inputs=18496), "at most 18432"),
    ("a3", w4a8(groups=4), NOT_MODELLED),
    ("a3", w4a8(group_list_type=0), "as counts"),
    ("a3", w4a8(bias=None), "bias"),
    ("a3", w4a8(scale=[Shape(2, 64, dtype=int64)]), "2 dimensions"),
]


@pytest.mark.parametrize(("chip", "call", "refusal"), VERDICTS)
def test_limits(monkeypatch, chip, call, refusal):
    test_moe_stand_ins.test_limits(monkeypatch, chip, call, refusal)


def test_a_word_holds_its_first_value_in_its_lowest_bits():
    assert unpack(torch.tensor([0x7F800021], dtype=int32)).tolist() == [1, 2, 0, 0, 0, -8, -1, 7]
