"""The kernels' own formats, which `"quantization": "int8"` and `"int4"` make at load."""

import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators

# The rounding error of normally distributed weights in groups of 64, as a share of their size, with a margin.
WEIGHT_ERRORS = {8: 0.007, 4: 0.09}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def read_back(ops, matrix):
    return ops.embed(torch.arange(matrix.shape[0]).int(), ops.pack_embedding(matrix))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 70), (torch.float16, 192), (torch.bfloat16, 225)]
)
def test_weights_and_products_are_close_to_the_floats(ops, bits, dtype, width):
    weights = torch.randn(83, width).to(dtype)
    matrix = ops.quantise(weights, bits)
    held = read_back(ops, matrix)
    assert relative_error(held, weights.float()) < WEIGHT_ERRORS[bits]
    x = torch.randn(40, width)
    linear = ops.pack_linear(matrix, None)
    whole = linear(x)
    assert relative_error(whole, x @ held.T) < 2 * WEIGHT_ERRORS[8]
    for rows in (1, 2, 7, 17):
        assert torch.equal(linear(x[:rows]), whole[:rows])


def test_an_outlier_among_the_inputs_does_not_blur_the_others(ops):
    weights = torch.randn(64, 128)
    x = torch.randn(32, 128)
    x[:, 3] = 100
    matrix = ops.quantise(weights, 8)
    error = ops.pack_linear(matrix, None)(x) - x @ read_back(ops, matrix).T
    # Without the rotation, 63 inputs would each be off by up to half of a step of 100 / 127.
    unrotated = (63 / 12) ** 0.5 * 100 / 127
    assert error.std() < unrotated / 2


def test_a_column_of_large_weights_does_not_blur_the_others_in_int4(ops):
    weights = torch.randn(64, 128)
    weights[:, 3] *= 50
    held = read_back(ops, ops.quantise(weights, 4))
    assert relative_error(held[:, 4:], weights[:, 4:]) < WEIGHT_ERRORS[4]


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_zeros_and_the_weights_size_does_not_matter(ops, bits):
    weights = torch.randn(20, 128)
    weights[7] = 0
    weights[:, 64:] = 0
    held = read_back(ops, ops.quantise(weights, bits))
    assert held[7].abs().max() < 1e-20
    assert held[:, 64:].abs().max() < 1e-20
    for factor in (2.0**-24, 2.0**24):
        assert_close(read_back(ops, ops.quantise(weights * factor, bits)) / factor, held)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_the_product(ops, bits, spoilt):
    weights = torch.randn(20, 128)
    weights[7, 9] = spoilt
    assert not ops.pack_linear(ops.quantise(weights, bits), None)(torch.randn(1, 128))[0, 7].isfinite()


@pytest.mark.parametrize("bits", [8, 4])
def test_the_thread_count_changes_no_bit(bits):
    weights = torch.randn(300, 900)
    results = []
    for threads in (1, 5):
        ops = CpuOperators(Kernels(best_instruction_set(), threads), torch.float32)
        results.append(read_back(ops, ops.quantise(weights, bits)))
    assert torch.equal(*results)
