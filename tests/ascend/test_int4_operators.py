"""Each form of a 4-bit matrix on the emulated chips, against a float64 product with its exact weights."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from npu_runtime import EngineConfig
from npu_runtime.platforms.operands import Experts, Int4Matrix
from npu_runtime.runner.operator_checks import INT4_CHECKS, INT8_TOLERANCE, TOLERANCES, check_operator
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL, OperatorSizes
from tests.ascend.costs.kernels import Unit

full = pytest.mark.full
MODEL = replace(TYPICAL_MODEL, hidden_size=128, int4=True)
CHIPS = [
    ("a2", "bfloat16"),
    ("a3", "float16"),
    pytest.param("a2", "float16", marks=full),
    pytest.param("a3", "bfloat16", marks=full),
]
DENSE_CALL = "npu_weight_quant_batchmatmul"


def random_matrix(outputs, inputs, group=32, zero_points=True, reordered=False, int8_inputs=False):
    """A reordered matrix also has a group of columns that only pad."""
    columns = inputs + group if reordered else inputs
    by_group = (outputs, -(-columns // group))
    values = torch.randint(16, (outputs, columns), dtype=torch.uint8)
    zeros = torch.randint(16 if reordered else 17, by_group, dtype=torch.uint8) if zero_points else None
    order = None
    if reordered:
        order = torch.randperm(columns, dtype=torch.int32)
        is_padding = order >= inputs
        order[is_padding] = 0
        values[:, is_padding] = 8 if zeros is None else zeros[:, torch.arange(columns)[is_padding] // group]
    scales = (0.5 + torch.rand(by_group)) / (6 * inputs**0.5)
    return Int4Matrix(values, scales, zeros, group, inputs, order, int8_inputs)


def times(x, matrix):
    groups = torch.arange(matrix.values.shape[1]) // matrix.group_size
    zeros = 8 if matrix.zero_points is None else matrix.zero_points[:, groups]
    weights = (matrix.values.double() - zeros) * matrix.scales[:, groups]
    return (x if matrix.order is None else x[:, matrix.order]).double() @ weights.T


def assert_close(actual, expected, share):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < share * expected.abs().max()


@pytest.fixture
def start(emulate):
    def start(chip, dtype, **keys):
        torch.manual_seed(0)
        npu = emulate(chip)
        return npu.start(EngineConfig(model="unused", dtype=dtype, **keys), MODEL), npu.emulated

    return start


def run_linear(platform, memory, matrix, has_bias=True):
    """Returns the result, the expected one, and the device memory that the weight takes."""
    ops = platform.ops
    outputs, inputs = matrix.shape
    wide = torch.randn(5, inputs + 3).to(ops.dtype)
    bias = torch.randn(outputs).to(ops.dtype) if has_bias else None
    with platform.activate():
        before = memory.allocated
        layer = ops.pack_linear(matrix, bias)
        held = memory.allocated - before
        # Its rows are strided, as those of a part of a fused projection are.
        actual = layer(ops.place(wide)[:, :inputs]).cpu()
    return actual, times(wide[:, :inputs], matrix) + (bias if has_bias else 0), held


def run_experts(platform, memory, gate_ups, downs):
    """Runs the last few of 16 experts, and returns what `run_linear` does."""
    ops = platform.ops
    held = range(16 - len(downs), 16)
    x = torch.randn(9, gate_ups[0].in_features).to(ops.dtype)
    ids = torch.rand(9, 6).argsort()[:, :3].int() + 10
    weights = torch.rand(9, 3)
    with platform.activate():
        before = memory.allocated
        stacks = [ops.pack_experts(iter(each), len(held)) for each in (gate_ups, downs)]
        held_bytes = memory.allocated - before
        routed = (ops.place(x), ops.place_exact(weights), ops.place_integers(ids))
        actual = ops.experts(*routed, Experts(*stacks, held, 16)).cpu()
    expected = torch.zeros(x.shape, dtype=torch.float64)
    for expert, gate_up, down in zip(held, gate_ups, downs, strict=True):
        gate, up = times(x, gate_up).chunk(2, 1)
        expected += times(F.silu(gate) * up, down) * (weights * (ids == expert)).sum(1, keepdim=True)
    return actual, expected, held_bytes


LINEARS = {
    "symmetric": {"outputs": 64, "inputs": 128, "zero_points": False},
    "zero points": {"outputs": 8, "inputs": 256, "group": 128},
    "whole row": {"outputs": 16, "inputs": 96, "group": 96},
    "group longer than the row": {"outputs": 16, "inputs": 37, "group": 64},
    "short last group, odd sizes": {"outputs": 21, "inputs": 101, "group": 64},
    "reordered": {"outputs": 24, "inputs": 96, "reordered": True},
    "W4A8": {"outputs": 64, "inputs": 128, "group": 128, "zero_points": False, "int8_inputs": True},
}


@pytest.mark.parametrize(("chip", "dtype"), CHIPS)
@pytest.mark.parametrize("form", LINEARS)
def test_a_dense_layer_stays_4_bit(start, chip, dtype, form):
    platform, memory = start(chip, dtype)
    matrix = random_matrix(**LINEARS[form])
    for has_bias in (True, False):
        actual, expected, held = run_linear(platform, memory, matrix, has_bias)
        assert_close(actual, expected, TOLERANCES[platform.ops.dtype] / 4)
    assert held == platform.traits.int4_footprint(matrix, is_expert=False).nbytes
    assert {call for call in memory.calls if "npu" in call} == {DENSE_CALL}
    assert memory.ran.kernels[Unit.AI_CPU] == 0


W4A8 = {"zero_points": False, "int8_inputs": True}
# The hidden and inner sizes, the form of the matrices, and whether each of the two stacks takes int8 rows.
EXPERTS = {
    "symmetric": (128, 64, {"zero_points": False}, (False, False)),
    "zero points": (256, 128, {"group": 128}, (False, False)),
    "groups cut in two": (192, 96, {"group": 128}, (False, False)),
    "padded groups, odd sizes": (76, 37, {}, (False, False)),
    "an order for each": (128, 64, {"reordered": True}, (False, False)),
    "W4A8 by output": (128, 64, {"group": 128, **W4A8}, (True, True)),
    "W4A8 by group": (256, 128, {"group": 64, **W4A8}, (True, True)),
    "W4A8 with a narrow down": (128, 32, {"group": 128, **W4A8}, (True, False)),
    "W4A8 in small groups": (128, 64, W4A8, (False, False)),
    "W4A8 with zero points": (128, 64, {"group": 64, "int8_inputs": True}, (False, False)),
}


@pytest.mark.parametrize(("chip", "dtype"), CHIPS)
@pytest.mark.parametrize("form", EXPERTS)
def test_experts_stay_4_bit(start, chip, dtype, form):
    platform, memory = start(chip, dtype)
    hidden, inner, keys, int8_rows = EXPERTS[form]
    gate_ups = [random_matrix(2 * inner, hidden, **keys) for _ in range(4)]
    downs = [random_matrix(hidden, inner, **keys) for _ in range(4)]
    actual, expected, held = run_experts(platform, memory, gate_ups, downs)
    assert_close(actual, expected, INT8_TOLERANCE if any(int8_rows) else TOLERANCES[platform.ops.dtype] / 2)
    footprints = [platform.traits.int4_footprint(each[0], is_expert=True) for each in (gate_ups, downs)]
    assert held == 4 * sum(each.nbytes for each in footprints)
    assert tuple(each.int8_arithmetic for each in footprints) == int8_rows
    assert memory.calls["npu_grouped_matmul"] == 2
    assert memory.calls["npu_dynamic_quant"] == int8_rows[1]
    assert memory.ran.kernels[Unit.AI_CPU] == 0


def test_experts_that_share_an_order_take_one_kernel_for_it(start):
    platform, memory = start("a2", "float16")
    gate_ups = [random_matrix(128, 128) for _ in range(4)]
    order = torch.randperm(64, dtype=torch.int32)
    downs = [replace(random_matrix(128, 64), order=order.clone()) for _ in range(4)]
    actual, expected, _ = run_experts(platform, memory, gate_ups, downs)
    assert_close(actual, expected, TOLERANCES[torch.float16])
    assert (memory.calls["index_select"], memory.calls["gather"]) == (1, 0)


def test_a_matrix_with_too_many_outputs_runs_in_floats(start):
    platform, memory = start("a2", "float16")
    # Padded to whole words, it would have 65,536.
    actual, expected, _ = run_linear(platform, memory, random_matrix(65529, 32))
    assert_close(actual, expected, TOLERANCES[torch.float16])
    assert DENSE_CALL not in memory.calls


def test_the_fallbacks_widen_4_bit_weights_on_the_ai_core(start):
    platform, memory = start("a2", "float16", fallback_operators=["linear", "experts"])
    matrix = random_matrix(24, 96, reordered=True)
    actual, expected, held = run_linear(platform, memory, matrix, has_bias=False)
    assert_close(actual, expected, TOLERANCES[torch.float16])
    assert held == platform.traits.int4_footprint(matrix, is_expert=False).nbytes
    stacks = [[random_matrix(128, width, reordered=True) for _ in range(4)] for width in (128, 64)]
    actual, expected, _ = run_experts(platform, memory, *stacks)
    assert_close(actual, expected, TOLERANCES[torch.float16])
    assert not {DENSE_CALL, "npu_grouped_matmul"} & memory.calls.keys()
    assert memory.ran.kernels[Unit.AI_CPU] == 0


@pytest.mark.parametrize(("inputs", "is_int8"), [(96, True), (101, False)])
def test_the_310p_requantises_to_int8_or_widens_to_floats(start, inputs, is_int8):
    platform, memory = start("310p", "float16")
    actual, expected, _ = run_linear(platform, memory, random_matrix(32, inputs, reordered=True))
    assert_close(actual, expected, INT8_TOLERANCE if is_int8 else TOLERANCES[torch.float16])
    assert memory.calls["npu_quant_grouped_matmul_dequant"] == is_int8


@pytest.mark.parametrize(("chip", "dtype"), [("a2", "bfloat16"), ("310p", "float16")])
def test_the_trial_at_load_covers_them(start, chip, dtype):
    platform, _ = start(chip, dtype)
    for name, operator in INT4_CHECKS.items():
        outcome = check_operator(name, platform, OperatorSizes.typical(MODEL))
        assert outcome.passed, (name, outcome)
        assert platform.ops.int4_calls[operator][0] in outcome.vendor_calls
