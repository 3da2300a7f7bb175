"""The kernels run token by token, and the reference in chunks, so each checks the other."""

from dataclasses import replace

import pytest
import torch

from npu_runtime.platforms.operands import Decay, DeltaHeads, StateShape
from tests.support.steps import attention_step, ints

# Each step's query lengths and slots. Slot 3 is the padding's, and its results are not compared.
# The step of two tokens has a draft, whose state goes to slot 0.
STEPS = [([150, 1, 2], [2, 0, 1]), ([1, 1, 1, 1], [0, 2, 3, 3]), ([2], [2]), ([64, 64, 3], [1, 0, 2])]


def step_of(query_lens, slots):
    step = attention_step(query_lens, query_lens, [[0]] * len(slots), block_size=1024)
    return replace(step, state_slots=ints(slots))


def compare(ops, reference, shape, make_inputs, run):
    states = [each.allocate_state(shape) for each in (ops, reference)]
    for query_lens, slots in STEPS:
        inputs, step = make_inputs(sum(query_lens)), step_of(query_lens, slots)
        if query_lens == [2]:
            step = replace(step, depth=1, row_slots=ints([2, 0]))
        ours, theirs = (
            run(each, inputs, state, step) for each, state in zip((ops, reference), states, strict=True)
        )
        real = sum(query_lens) - slots.count(3)
        torch.testing.assert_close(ours[:real], theirs[:real], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("taps", "channels"), [(4, 1), (4, 153), (2, 4), (4, 1100)])
def test_convolution(ops, reference, taps, channels):
    """With 153 and 4 channels, some steps have as many tokens."""
    weight = torch.randn(taps, channels)
    compare(
        ops,
        reference,
        StateShape(4, taps, channels, 1, 1, 1),
        lambda tokens: torch.randn(tokens, channels + 2)[:, :channels],
        lambda each, x, state, step: each.causal_conv1d(x, weight, state.window, step),
    )


@pytest.mark.parametrize(
    ("x", "weight"), [((6, 5), (4, 6)), ((1, 5, 6), (4, 6)), ((5, 6), (6, 4)), ((5, 6), (6, 1, 4))]
)
def test_convolution_refuses_every_other_layout(ops, reference, x, weight):
    for each in (ops, reference):
        window = each.allocate_rows(1, 3, 6)
        with pytest.raises(ValueError, match=r"takes \[tokens, channels\] and \[taps, channels\]"):
            each.causal_conv1d(torch.zeros(x), torch.zeros(weight), window, step_of([5], [0]))


@pytest.mark.parametrize("repeating", [False, True])
@pytest.mark.parametrize(("key_size", "value_size"), [(5, 3), (20, 77), (128, 128)])
def test_delta_rule(ops, reference, key_size, value_size, repeating):
    """Repeating keys with full updates are what makes a chunk's triangular system hard."""
    decay = Decay(torch.tensor([1e-3, 0.1, 1, 16]), torch.randn(4))

    def make_inputs(tokens):
        shapes = ((2, key_size), (2, key_size), (4, value_size), (4,), (4,))
        heads = DeltaHeads(*(torch.randn(tokens, *shape) for shape in shapes))
        return heads._replace(key=heads.key[:1].repeat(tokens, 1, 1), b=heads.b + 9) if repeating else heads

    compare(
        ops,
        reference,
        StateShape(4, 2, 1, 4, key_size, value_size),
        make_inputs,
        lambda each, heads, state, step: each.gated_delta_rule(heads, decay, state.matrices, step),
    )


@pytest.mark.parametrize("with_drafts", [False, True])
def test_chunks_change_no_bit_of_the_delta_rule(ops, with_drafts):
    """The heads fold their scale never, now and then, and at each token. Drafts move the state each token."""
    tokens = 70
    decay = Decay(torch.tensor([1e-3, 1, 16, 300]), torch.zeros(4))
    heads = DeltaHeads(*(torch.randn(tokens, *shape) for shape in ((2, 20), (2, 20), (4, 77), (4,), (4,))))

    def run(chunks, with_drafts):
        matrices = ops.allocate_matrices(StateShape(tokens, 2, 1, 4, 20, 77))
        slot = 0
        outputs = []
        for parts in zip(*(tensor.split(chunks) for tensor in heads), strict=True):
            count = len(parts[0])
            step = step_of([count], [slot])
            if with_drafts:
                step = replace(step, depth=count, row_slots=ints(range(slot, slot + count)))
                slot += count - 1
            outputs.append(ops.gated_delta_rule(DeltaHeads(*parts), decay, matrices, step))
        return torch.cat(outputs)

    assert torch.equal(run([1, 1, 40, 3, 25], with_drafts), run([tokens], with_drafts=False))
