from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.group import Group
from tests.support.steps import ints

SHAPES = [(1, 1), (3, 15), (2, 16), (5, 77), (67, 579)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_norms(ops, reference, shape):
    x, residual, weight = torch.randn(shape) * 30, torch.randn(shape), torch.randn(shape[1])
    assert_close(ops.rms_norm(x, weight, 1e-2), reference.rms_norm(x, weight, 1e-2))
    expected = reference.add_rms_norm(x, residual, weight, 1e-5)
    assert_close(ops.add_rms_norm(x, residual, weight, 1e-5), expected)


def test_norm_of_each_head_in_a_strided_view(ops, reference):
    heads, weight = torch.randn(5, 9, 22)[:, 2:6], torch.randn(22)
    assert_close(ops.rms_norm(heads, weight, 1e-6), reference.rms_norm(heads, weight, 1e-6))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layer_norm(ops, reference, shape):
    rows, width = shape
    x = (torch.randn(rows, width + 3) + 30)[:, :width]
    weight, bias = torch.randn(2, width)
    centred = x.double() - x.double().mean(1, keepdim=True)
    expected = centred / (centred.square().mean(1, keepdim=True) + 0.1).sqrt() * weight + bias
    for each in (ops, reference):
        assert_close(each.layer_norm(x, weight, bias, 0.1), expected.float(), atol=1e-4, rtol=1e-5)


@dataclass(frozen=True)
class GroupWithKnownPeers(Group):
    peers_sum: torch.Tensor | None = None

    def sum(self, x):
        return x + self.peers_sum


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_norm_across_ranks_is_a_slice_of_the_whole_norm(ops, reference, shape):
    rows, width = shape
    wholes = [torch.randn(rows, 3, size) * torch.tensor([[1], [5], [2]]) for size in (width, 7)]
    weights = [torch.randn(whole.shape[2]) for whole in wholes]
    group = GroupWithKnownPeers(
        3, peers_sum=torch.stack([x[:, 1:].square().mean(2).sum(1) for x in wholes], 1)
    )
    expected = [
        whole[:, 0] / (whole.square().mean((1, 2))[:, None] + 0.1).sqrt() * weight
        for whole, weight in zip(wholes, weights, strict=True)
    ]
    for each in (ops, reference):
        assert_close(each.rms_norm_across([whole[:, 0] for whole in wholes], weights, 0.1, group), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("spread", [1, 100])
def test_swiglu(ops, reference, shape, spread):
    x = torch.randn(shape[0], 2 * shape[1]) * spread
    assert_close(ops.swiglu(x), reference.swiglu(x))


@pytest.mark.parametrize(("head_size", "rotary_size"), [(2, 2), (22, 22), (64, 64), (80, 20)])
def test_rotary(ops, reference, head_size, rotary_size):
    fused = torch.randn(37, 7, head_size)
    query, key, value = fused.split([3, 2, 2], dim=1)
    positions, cos_sin = torch.randint(50, (37,)).int(), torch.randn(50, rotary_size)
    expected, untouched = reference.rotary(query, key, positions, cos_sin), value.clone()
    assert_close(ops.rotary(query, key, positions, cos_sin), expected)
    assert torch.equal(value, untouched)


def test_select_rows(ops, reference):
    x, rows = torch.randn(9, 35), ints([8, 0, 3, 3])
    assert torch.equal(ops.select_rows(x, rows), reference.select_rows(x, rows))
