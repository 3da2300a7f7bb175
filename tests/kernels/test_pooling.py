"""The kernels that only embedders and rerankers use."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

from npu_runtime.step import TextStep
from tests.support.steps import ints

LENGTHS = [1, 5, 70, 16, 33]


def text_step(lengths):
    ends = list(accumulate(lengths))
    owners = ints([text for text, length in enumerate(lengths) for _ in range(length)])
    first_rows = ints(ends) - ints(lengths)
    return TextStep(
        owners, owners, owners, ints(ends), ints(lengths), first_rows, ints(ends) - 1, tuple(ends)
    )


@pytest.mark.parametrize("shape", [(1, 1), (3, 15), (37, 131)], ids=str)
def test_add_layer_norm_and_gelu(ops, shape):
    x, residual = torch.randn(2, *shape) * 4
    weight, bias = torch.randn(2, shape[1])
    expected = F.layer_norm(x + residual, weight.shape, weight, bias, 1e-3)
    assert_close(ops.add_layer_norm(x, residual, weight, bias, 1e-3), expected, atol=1e-5, rtol=1e-5)
    assert_close(ops.gelu(x), F.gelu(x), atol=2e-6, rtol=1e-5)
    for scaled in (x, x * 1e4):
        assert_close(
            ops.gelu(scaled, with_tanh=True), F.gelu(scaled, approximate="tanh"), atol=2e-6, rtol=1e-5
        )


def test_gelu_is_close_everywhere_and_keeps_nan(ops):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e30, 1e30, 0, torch.nan])])[None]
    assert_close(ops.gelu(x), F.gelu(x.double()).float(), atol=3e-7, rtol=2e-7, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 7, 45])
def test_a_matmul_with_gelu_equals_the_two_kernels(ops, rows):
    x = torch.randn(rows, 50)
    layer = ops.pack_linear(torch.randn(77, 50), torch.randn(77))
    for with_tanh in (False, True):
        assert torch.equal(ops.linear_gelu(x, layer, with_tanh), ops.gelu(layer(x), with_tanh))


@pytest.mark.parametrize(("is_causal", "kv_heads", "size"), [(False, 4, 32), (False, 4, 26), (True, 2, 80)])
def test_attention_stays_within_each_text(ops, reference, is_causal, kv_heads, size):
    step = text_step(LENGTHS)
    heads = torch.randn(sum(LENGTHS), 4 + 2 * kv_heads, size)
    heads[1:6] = torch.nan
    query, key, value = heads.split([4, kv_heads, kv_heads], 1)
    expected = [
        F.scaled_dot_product_attention(
            *(x[begin:end].transpose(0, 1) for x in (query, key, value)),
            is_causal=is_causal,
            scale=0.3,
            enable_gqa=True,
        ).transpose(0, 1)
        for begin, end in pairwise((0, *step.host_query_ends))
    ]
    healthy = step.owners != 1
    for each in (ops, reference):
        attended = each.packed_attention(query, key, value, step, 0.3, is_causal)
        assert_close(attended[healthy], torch.cat(expected)[healthy], atol=1e-5, rtol=1e-5)


def test_mean_rows(ops, reference):
    x = torch.randn(sum(LENGTHS), 77)
    expected = torch.stack([rows.mean(0) for rows in x.split(LENGTHS)])
    for each in (ops, reference):
        assert_close(each.mean_rows(x, text_step(LENGTHS)), expected)
