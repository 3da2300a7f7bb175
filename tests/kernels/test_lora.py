import pytest
import torch
from torch.testing import assert_close

from npu_runtime.platforms.cpu.library import KernelError
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.lora import LoraShape, Segment
from tests.support.steps import ints

# The first module has two segments, as a query with gates does.
SEGMENTS = (Segment(70, 0), Segment(5, 1), Segment(32, 2), Segment(49, 0))
RANKS = [(13, 13, 13), (1, 0, 6), (0, 0, 0), (4, 8, 0)]


def fill(ops, in_features, dtype):
    """Returns the slots, and the whole update of each, after one of zeros for the rows without an adapter."""
    shape = LoraShape(len(RANKS), 13, in_features, SEGMENTS)
    lora = ops.allocate_lora(shape)
    updates = [torch.zeros(shape.out_features, in_features)]
    for index, ranks in enumerate(RANKS):
        downs = [torch.randn(rank, in_features).to(dtype).float() for rank in ranks]
        ups = [torch.randn(width, ranks[module]).to(dtype).float() for width, module in SEGMENTS]
        laid_out = lora.lay_out([down.numpy() for down in downs], [up.numpy() for up in ups])
        for table, row in zip(lora.tables, laid_out, strict=True):
            # What an earlier adapter has left in the slot must not be read.
            table[index].fill_(torch.nan if table.is_floating_point() else 0)
            table[index, : len(row)] = torch.from_numpy(row)
        updates.append(torch.cat([up @ downs[module] for up, (_, module) in zip(ups, SEGMENTS, strict=True)]))
    return lora, torch.stack(updates)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "in_features"), [(1, 7), (11, 64), (450, 101)])
def test_each_row_gets_its_own_update_whatever_shares_the_call(kernels, dtype, rows, in_features):
    ops = CpuOperators(kernels, dtype)
    lora, updates = fill(ops, in_features, dtype)
    slots = torch.randint(len(updates), (rows,), dtype=torch.int32)
    slots[0] = 1
    x = torch.randn(rows, in_features + 3)[:, :in_features]
    base = torch.randn(rows, updates.shape[1])
    out = ops.add_lora(base.clone(), x, lora, slots)
    assert_close(out, base + torch.einsum("toi,ti->to", updates[slots.long()], x), atol=2e-4, rtol=1e-5)
    assert out[slots == 0].equal(base[slots == 0])
    for row in (slice(first, first + 1) for first in range(0, rows, 50)):
        assert ops.add_lora(base[row].clone(), x[row], lora, slots[row]).equal(out[row])


@pytest.mark.parametrize("slot", [-1, len(RANKS) + 1])
def test_a_slot_outside_the_adapters_is_refused(ops, slot):
    lora, updates = fill(ops, 8, torch.float32)
    with pytest.raises(KernelError, match="a slot is outside"):
        ops.add_lora(torch.zeros(1, updates.shape[1]), torch.zeros(1, 8), lora, ints([slot]))
