import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

from npu_runtime.platforms.operands import Experts, Int8Matrix

SHAPES = [(1, 1), (15, 7), (17, 33), (64, 64), (203, 129), (37, 1601)]


def random_matrix(outputs, inputs):
    values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    return Int8Matrix(values, (torch.rand(outputs) + 0.5) / 128 / inputs**0.5)


def widened(matrix):
    return matrix.values * matrix.scales[:, None]


def rounded(x):
    """As the manual says: each 32 inputs become integers from -64 to 64, times a scale."""
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((groups * (torch.tensor(64.0) / peaks)).round() * (peaks / 64)).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_is_the_product_of_rounded_inputs_whatever_the_row_count(ops, shape):
    matrix, x = random_matrix(*shape), torch.randn(141, shape[1] + 3)[:, :-3]
    x[0] = 0
    for bias in (None, torch.randn(shape[0])):
        linear = ops.pack_linear(matrix, bias)
        whole = linear(x)
        assert_close(whole, F.linear(rounded(x), widened(matrix), bias), atol=1e-5, rtol=1e-5)
        for rows in (1, 2, 3, 7, 8, 64, 65):
            assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_the_largest_products_do_not_saturate(ops):
    values = torch.tensor([127, -128], dtype=torch.int8)[:, None].repeat(1, 64)
    x = torch.tensor([1.0, -1.0])[:, None].repeat(1, 64)
    result = ops.pack_linear(Int8Matrix(values, torch.ones(2)), None)(x)
    assert torch.equal(result, x @ values.T.float())


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(ops, spoilt):
    x = torch.randn(3, 70)
    x[1, 41] = spoilt
    finite = ops.pack_linear(random_matrix(20, 70), None)(x).isfinite()
    assert finite.sum(1).tolist() == [20, 0, 20]


def test_embed_reads_every_row_back(ops):
    table, order = random_matrix(77, 45), torch.randperm(77).int()
    assert torch.equal(ops.embed(order, ops.pack_embedding(table)), widened(table)[order])


@pytest.mark.parametrize(("tokens", "count"), [(1, 6), (9, 6), (300, 40)])
def test_experts_equal_their_own_products(ops, tokens, count):
    ups, downs = ([random_matrix(*shape) for _ in range(count)] for shape in ((42, 70), (70, 21)))
    experts = Experts(ops.pack_experts(ups, count), ops.pack_experts(downs, count), range(count), count)
    x, weights = torch.randn(tokens, 70), torch.rand(tokens, 3)
    ids = torch.rand(tokens, count).topk(3).indices
    each = torch.stack(
        [
            ops.pack_linear(down, None)(ops.swiglu(ops.pack_linear(up, None)(x)))
            for up, down in zip(ups, downs, strict=True)
        ]
    )
    expected = (each[ids, torch.arange(tokens)[:, None]] * weights[..., None]).sum(1)
    assert_close(ops.experts(x, weights, ids.int(), experts), expected)
