"""Products with int8 and int4 weights, as checkpoints store them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import KernelError
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import MXFP4_VALUES, Experts, Int4Matrix, Int8Matrix, Mxfp4Matrix

SHAPES = [(1, 1), (15, 7), (17, 33), (64, 64), (203, 129), (37, 1601)]
ROW_COUNTS = (*range(1, 14), 16, 17, 33)


def int8_matrix(outputs, inputs):
    values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    return Int8Matrix(values, (torch.rand(outputs) + 0.5) / 128 / inputs**0.5)


def int4_matrix(outputs, inputs, group_size, symmetric=False, reordered=False):
    groups = (outputs, -(-inputs // group_size))
    values = torch.randint(0, 16, (outputs, inputs), dtype=torch.uint8)
    # Too small for float16, and of both signs.
    magnitudes = (torch.rand(groups) + 0.5).bfloat16().float() * 2.0**-30
    scales = magnitudes * torch.randn(groups).sign()
    zero_points = None if symmetric else torch.randint(0, 17, groups, dtype=torch.uint8)
    order = torch.randperm(inputs).int() if reordered else None
    return Int4Matrix(values, scales, zero_points, group_size, inputs, order)


def mxfp4_matrix(outputs, inputs):
    values = torch.randint(0, 16, (outputs, inputs), dtype=torch.uint8)
    return Mxfp4Matrix(values, 2.0 ** torch.randint(-12, -3, (outputs, -(-inputs // 32))), None, 32, inputs)


# Each format, and the size of the groups in which it rounds its inputs.
FORMATS = {
    "int8": (int8_matrix, 32),
    "int4-symmetric-32": (partial(int4_matrix, group_size=32, symmetric=True), 32),
    "int4-64": (partial(int4_matrix, group_size=64), 64),
    "int4-reordered-128": (partial(int4_matrix, group_size=128, reordered=True), 128),
    "int4-192": (partial(int4_matrix, group_size=192), 64),
    "int4-whole-rows": (partial(int4_matrix, group_size=1632), 128),
    "mxfp4": (mxfp4_matrix, 32),
}


def rounded(x, matrix, group_size, instruction_set):
    """As the manual says: each group of inputs becomes integers from -127 to 127, times a scale."""
    is_narrow = isinstance(matrix, Int8Matrix) and instruction_set in ("avx2", "avx512")
    largest = torch.tensor(64.0 if is_narrow else 127.0)
    if isinstance(matrix, Int4Matrix) and matrix.group_size >= x.shape[1]:
        group_size = 128
    order = getattr(matrix, "order", None)
    order = torch.arange(x.shape[1]) if order is None else order.long()
    groups = F.pad(x[:, order], (0, -x.shape[1] % group_size)).unflatten(1, (-1, group_size))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((groups * (largest / peaks)).round() * (peaks / largest)).flatten(1)[:, order.argsort()]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_linear_is_the_product_of_rounded_inputs_whatever_the_row_count(kernels, ops, name, shape):
    make, group_size = FORMATS[name]
    matrix = make(*shape)
    weights = as_float(matrix, torch.float32)
    x = torch.randn(141, shape[1] + 3)[:, :-3]
    x[0] = 0
    size = weights.norm(dim=1).max().item()
    bias = torch.randn(shape[0]) * size if shape[0] % 2 else None
    linear = ops.pack_linear(matrix, bias)
    whole = linear(x)
    expected = F.linear(rounded(x, matrix, group_size, kernels.instruction_set), weights, bias)
    assert_close(whole, expected, atol=1e-5 * size, rtol=1e-5)
    for rows in ROW_COUNTS:
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_the_largest_products_do_not_saturate(ops):
    x = torch.tensor([1.0, -1.0])[:, None].repeat(4, 128)
    int8 = Int8Matrix(torch.tensor([127, -128], dtype=torch.int8)[:, None].repeat(1, 128), torch.ones(2))
    values = torch.tensor([15, 0], dtype=torch.uint8)[:, None].repeat(1, 128)
    int4 = Int4Matrix(values, torch.ones(2, 1), torch.tensor([[0], [16]], dtype=torch.uint8), 128, 128)
    for matrix in (int8, int4):
        assert_close(ops.pack_linear(matrix, None)(x), x @ as_float(matrix, torch.float32).T)


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["int8", "int4-64"])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(ops, name, spoilt):
    x = torch.randn(7, 70)
    x[1, 41] = spoilt
    finite = ops.pack_linear(FORMATS[name][0](20, 70), None)(x).isfinite()
    assert finite.sum(1).tolist() == [20, 0, 20, 20, 20, 20, 20]


@pytest.mark.parametrize("name", FORMATS)
def test_embed_reads_every_row_back(ops, name):
    table = FORMATS[name][0](77, 205)
    tokens = torch.randperm(77).int()
    assert torch.equal(ops.embed(tokens, ops.pack_embedding(table)), as_float(table, torch.float32)[tokens])


def test_mxfp4_codes_stand_for_the_4_bit_floats(ops):
    table = Mxfp4Matrix(torch.arange(16, dtype=torch.uint8).repeat(1, 2), torch.ones(1, 1), None, 32, 32)
    assert ops.embed(torch.zeros(1).int(), ops.pack_embedding(table)).tolist() == [[*MXFP4_VALUES] * 2]


def test_int4_weights_stay_at_four_bits(ops):
    packed = ops.pack_linear(int4_matrix(64, 4096, group_size=128), None).weight
    assert 8 * packed.data.nbytes / (64 * 4096) < 4.2


def test_an_order_that_names_no_input_is_refused(ops):
    matrix = int4_matrix(16, 64, group_size=32, reordered=True)
    matrix.order[5] = 65
    with pytest.raises(KernelError, match="names no input"):
        ops.pack_linear(matrix, None)


@pytest.mark.parametrize(("tokens", "count", "inner"), [(1, 6, 32), (9, 6, 21), (300, 40, 64)])
@pytest.mark.parametrize("name", ["int8", "int4", "int4-at-load"])
def test_experts_equal_their_own_products(ops, name, tokens, count, inner):
    def make(*shape):
        if name == "int4-at-load":
            return ops.quantise(torch.randn(shape) / 8, 4)
        if name == "int8":
            return int8_matrix(*shape)
        # Only some experts have an order.
        matrix = int4_matrix(*shape, group_size=32, reordered=bool(torch.rand(()) < 0.5))
        matrix.scales.mul_(2.0**25)
        return matrix

    ups = [make(2 * inner, 70) for _ in range(count)]
    downs = [make(70, inner) for _ in range(count)]
    experts = Experts(ops.pack_experts(ups, count), ops.pack_experts(downs, count), range(count), count)
    x = torch.randn(tokens, 70)
    weights = torch.rand(tokens, 3)
    ids = torch.rand(tokens, count).topk(3).indices
    expected = torch.zeros_like(x)
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        if len(rows):
            output = ops.pack_linear(down, None)(ops.swiglu(ops.pack_linear(up, None)(x[rows])))
            expected[rows] += output * weights[rows, choices, None]
    assert_close(ops.experts(x, weights, ids.int(), experts), expected)
