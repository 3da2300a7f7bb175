import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import KernelError, Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Outputs and inputs: below one panel, ragged, whole, and deep enough to be cut into slices.
SHAPES = [(1, 1), (15, 7), (17, 33), (64, 64), (203, 129), (37, 1601)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_matches_reference_and_ignores_the_row_count(kernels, reference, dtype, shape):
    ops = CpuOperators(kernels, dtype)
    weight = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
    x = torch.randn(101, shape[1] + 3)[:, :-3]
    for bias in (None, torch.randn(shape[0]).to(dtype)):
        linear = ops.pack_linear(weight, bias)
        whole = linear(x)
        assert_close(whole, reference.pack_linear(weight, bias)(x), atol=2e-5, rtol=1e-5)
        for rows in (*range(1, 15), 23):
            assert torch.equal(linear(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products_that_may_round_their_inputs(kernels, shape):
    ops = CpuOperators(kernels, torch.bfloat16, rounds_inputs=True)
    weight, bias = (torch.randn(shape) / shape[1] ** 0.5).bfloat16(), torch.randn(shape[0])
    linear, x = ops.pack_linear(weight, bias), torch.randn(101, shape[1] + 3)[:, :-3]
    x[0, 0] = torch.nan
    whole, seen = linear(x), x.bfloat16().float() if kernels.instruction_set == "zen4" else x
    assert_close(whole, seen @ weight.float().T + bias, atol=2e-5, rtol=1e-5, equal_nan=True)
    for rows in (*range(1, 15), 23):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


def test_the_thread_count_changes_no_bit():
    weight, x = torch.randn(300, 900), torch.randn(40, 900)
    results = []
    for threads in (1, 2, 7):
        ops = CpuOperators(Kernels(best_instruction_set(), threads), torch.float32)
        results.append(ops.pack_linear(weight, None)(x))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed_reads_every_row_back_from_the_packing(kernels, dtype):
    ops = CpuOperators(kernels, dtype)
    table = (torch.randn(77, 21) * torch.logspace(-8, 3, 21)).to(dtype)
    order = torch.randperm(77).int()
    assert torch.equal(ops.embed(order, ops.pack_embedding(table)), table[order].float())


def test_no_rows_give_no_rows():
    ops = CpuOperators(Kernels(best_instruction_set(), 2), torch.float32)
    assert ops.pack_linear(torch.randn(8, 4), None)(torch.zeros(0, 4)).shape == (0, 8)


def test_16_bit_weights_stay_at_16_bits(kernels):
    weight = torch.randn(128, 96).bfloat16()
    assert CpuOperators(kernels, torch.bfloat16).pack_linear(weight, None).weight.data.nbytes == weight.nbytes


@pytest.mark.parametrize("x", [torch.zeros(3, 5), torch.zeros(3, 4).half(), torch.zeros(4, 3).T])
def test_linear_refuses_an_input_that_it_would_misread(ops, x):
    with pytest.raises(KernelError):
        ops.pack_linear(torch.randn(8, 4), None)(x)
