import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import (
    BFLOAT16_BUILDS,
    COMPACTING_BUILDS,
    KernelError,
    Kernels,
    best_instruction_set,
)
from npu_runtime.platforms.cpu.operators import CpuOperators

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Outputs and inputs: below one panel, ragged, whole, wide enough for AMX to take four panels at a time on
# three threads, and deep enough to be cut into slices.
SHAPES = [(1, 1), (15, 7), (17, 33), (64, 64), (203, 129), (1590, 40), (37, 1601)]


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
    whole, seen = linear(x), x.bfloat16().float() if kernels.instruction_set in BFLOAT16_BUILDS else x
    assert_close(whole, seen @ weight.float().T + bias, atol=2e-5, rtol=1e-5, equal_nan=True)
    for rows in (*range(1, 18), 23, 32, 33, 49):
        assert torch.equal(linear(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("shape", [(64, 40), (96, 40), (1600, 40), (128, 900)], ids=str)
def test_a_fused_swiglu_changes_no_bit(kernels, bits, shape):
    ops = CpuOperators(kernels, torch.bfloat16, rounds_inputs=True)
    weight = (torch.randn(shape) / shape[1] ** 0.5).bfloat16()
    gate_up = ops.pack_linear(weight if bits == 16 else ops.quantise(weight, bits), torch.randn(shape[0]))
    for rows in (1, 3, 7, 17, 140):
        x = torch.randn(rows, shape[1])
        assert torch.equal(ops.linear_swiglu(x, gate_up), ops.swiglu(gate_up(x)))


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_rows_that_fill_several_blocks_change_no_bit(kernels, bits):
    ops = CpuOperators(kernels, torch.bfloat16, rounds_inputs=True)
    weight = torch.randn(64, 70).bfloat16()
    linear = ops.pack_linear(weight if bits == 16 else ops.quantise(weight, bits), None)
    # The largest block, that of AMX, has 256 rows.
    x = torch.randn(290, 70)
    expected = torch.cat([linear(part) for part in x.split(32)])
    assert torch.equal(linear(x), expected)
    assert torch.equal(ops.linear_swiglu(x, linear), ops.swiglu(expected))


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float32_layer_rounds_neither_its_weights_nor_its_inputs(kernels, dtype):
    weight = torch.randn(24, 96)
    bias = torch.randn(24)
    x = torch.randn(3, 96)
    layer = CpuOperators(kernels, dtype, rounds_inputs=True).pack_float32_linear(weight, bias)
    assert_close(layer(x), x @ weight.T + bias, rtol=0, atol=2e-5)


def test_no_rows_give_no_rows():
    ops = CpuOperators(Kernels(best_instruction_set(), 2), torch.float32)
    assert ops.pack_linear(torch.randn(8, 4), None)(torch.zeros(0, 4)).shape == (0, 8)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_bfloat16_weights_take_under_13_bits_where_the_build_compacts_them(kernels, has_zeros):
    weight = torch.randn(128, 1024)
    # As weights that were widened from int8.
    weight = ((30 * weight).round() / 1000 if has_zeros else weight).bfloat16()
    ops = CpuOperators(kernels, torch.bfloat16)
    packed = ops.pack_embedding(weight)
    assert torch.equal(ops.embed(torch.arange(128).int(), packed), weight.float())
    bits = 8 * sum(each.nbytes for each in packed.fields if isinstance(each, torch.Tensor)) / weight.numel()
    assert 12 < bits < 13 if kernels.instruction_set in COMPACTING_BUILDS else bits == 16


def test_every_bfloat16_number_survives_the_packing(kernels):
    ops = CpuOperators(kernels, torch.bfloat16)
    numbers = torch.arange(-(2**15), 2**15).short()
    # In order, most runs of a compact panel have codes. Shuffled, none has. Among zeros, zero has one.
    among_zeros = numbers * (numbers % 2)
    for bits in (numbers, numbers[torch.randperm(len(numbers))], among_zeros):
        table = bits.view(torch.bfloat16).view(-1, 32)
        read = ops.embed(torch.arange(len(table)).int(), ops.pack_embedding(table))
        assert_close(read, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rare_share", [0.001, 0.5])
def test_weights_of_every_size_give_the_bits_of_float32_weights(kernels, rare_share):
    """The sums have one order, so only a weight that was expanded wrongly can change a bit."""
    factors = torch.tensor([0, 1e-12, 1e-6, 1e3])[torch.randint(4, (3, 128, 1601))]
    stack = (torch.randn(factors.shape) * factors.where(torch.rand(factors.shape) < rare_share, 1)).bfloat16()
    narrow = CpuOperators(kernels, torch.bfloat16)
    wide = CpuOperators(kernels, torch.float32)
    for rows in (1, 5, 12, 40):
        x = torch.randn(rows, 3, 1601)
        products = [ops._project_heads(x, ops.pack_heads(stack, 3)) for ops in (narrow, wide)]
        assert torch.equal(*products)


@pytest.mark.parametrize("x", [torch.zeros(3, 5), torch.zeros(3, 4).half(), torch.zeros(4, 3).T])
def test_linear_refuses_an_input_that_it_would_misread(ops, x):
    with pytest.raises(KernelError):
        ops.pack_linear(torch.randn(8, 4), None)(x)
