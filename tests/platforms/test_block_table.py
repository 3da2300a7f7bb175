"""The device's block table follows the host's through copies of only what has changed."""

from itertools import zip_longest
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from npu_runtime.platforms.capture_rules import OperatorInterceptor
from npu_runtime.runner.block_table import BlockTable

ROWS = 4
DEVICE_WITH_A_COPY = SimpleNamespace(
    staging_buffer=lambda count, dtype: torch.zeros(count, dtype=dtype), mirror=torch.zeros_like
)


def holding(*blocks):
    return list(blocks)


def update(table, rows):
    for row, blocks in zip_longest(range(ROWS), rows, fillvalue=[]):
        table.write(row, blocks)


def copied_entries(table):
    """Uploads, and returns the length of each copy."""
    lengths = []

    def note(operator, args, kwargs):
        if operator is torch.ops.aten.copy_.default:
            lengths.append(args[0].numel())
        return operator(*args, **kwargs)

    with OperatorInterceptor(note):
        table.upload()
    return lengths


def test_a_step_copies_only_new_blocks_and_moved_rows():
    table = BlockTable(DEVICE_WITH_A_COPY, ROWS, width=1 << 14, block_size=16)
    sequences = [holding(1, 2, 3), holding(4), holding(5, 6)]
    update(table, sequences)
    assert copied_entries(table) == [3, 1, 2]
    update(table, sequences)
    assert copied_entries(table) == []
    sequences[1].append(7)
    update(table, sequences)
    assert copied_entries(table) == [1]
    update(table, [sequences[2], sequences[1]])
    assert copied_entries(table) == [3, 2]


def test_narrow_rows_that_all_change_share_one_copy():
    table = BlockTable(DEVICE_WITH_A_COPY, ROWS, width=8, block_size=16)
    update(table, [holding(row + 1) for row in range(ROWS)])
    assert copied_entries(table) == [8 * (ROWS - 1) + 1]


@given(
    st.sampled_from([3, 5000]),
    st.lists(st.tuples(st.sampled_from(["join", "grow", "leave"]), st.integers(0, 5), st.booleans())),
)
def test_the_device_has_every_rows_blocks_after_an_upload(width, events):
    table = BlockTable(DEVICE_WITH_A_COPY, ROWS, width, block_size=16)
    sequences = []
    for block, (event, number, uploads) in enumerate(events, start=1):
        if event == "join" and len(sequences) < ROWS:
            sequences.append(holding(*range(block, block + number + 1)))
        elif event == "grow" and sequences:
            sequences[number % len(sequences)].append(block)
        elif event == "leave" and sequences:
            sequences[number % len(sequences)] = sequences[-1]
            sequences.pop()
        update(table, sequences)
        # A step that is prepared ahead may never be launched.
        if uploads:
            table.upload()
            expected = torch.zeros(ROWS, width, dtype=torch.int32)
            for row, sequence in zip(expected, sequences, strict=False):
                row[: len(sequence)] = torch.tensor(sequence[:width])
            assert torch.equal(table.device, expected)
