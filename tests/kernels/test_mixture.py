import pytest
import torch

from npu_runtime.platforms.cpu.library import Kernels, best_instruction_set
from npu_runtime.platforms.cpu.operators import CpuOperators
from npu_runtime.platforms.matrices import as_float
from npu_runtime.platforms.operands import ClampedSwiglu, Experts, Routing

ROUTINGS = [
    Routing(8, 2),
    Routing(37, 5, normalise=False),
    Routing(3, 3),
    Routing(256, 8, sigmoid=True, groups=8, top_groups=4, scale=2.5),
    Routing(18, 2, sigmoid=True, normalise=False, groups=9, top_groups=1),
]


def by_expert(weights, ids, count):
    return torch.zeros(len(ids), count).scatter(1, ids.long(), weights)


@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda routing: str(routing.experts))
def test_routing(ops, reference, routing):
    logits = torch.randn(45, routing.experts + 3)[:, : routing.experts]
    bias = torch.rand(routing.experts) if routing.sigmoid else None
    ours, theirs = (
        by_expert(*each.route(logits, routing, bias), routing.experts) for each in (ops, reference)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda routing: str(routing.experts))
def test_scores_that_are_not_finite_still_choose_distinct_experts(ops, routing):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])[:, None].repeat(1, routing.experts)
    for row in ops.route(logits, routing, None)[1].tolist():
        assert len(set(row) & set(range(routing.experts))) == routing.top_k


def problem(tokens, held, dtype=torch.float32):
    x, weights = torch.randn(tokens, 70), torch.rand(tokens, 3)
    ids = torch.rand(tokens, 12).topk(3).indices.int()
    stacks = [(torch.randn(len(held), *shape) / 8).to(dtype) for shape in ((2 * 21, 70), (70, 21))]

    def run(ops, rows=slice(None)):
        experts = Experts(*(ops.pack_experts(stack.to(ops.dtype), len(held)) for stack in stacks), held, 12)
        return ops.experts(x[rows], weights[rows], ids[rows], experts).clone()

    expected = torch.zeros_like(x)
    for token, choice in torch.isin(ids, torch.tensor(held)).nonzero():
        gate_up, down = (stack[ids[token, choice] - held.start].float() for stack in stacks)
        gate, up = (gate_up @ x[token]).chunk(2)
        expected[token] += weights[token, choice] * (down @ (gate * gate.sigmoid() * up))
    return x, run, expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "held"), [(1, range(12)), (1, range(11, 12)), (9, range(4, 8)), (450, range(12))]
)
def test_experts(kernels, reference, dtype, tokens, held):
    _, run, expected = problem(tokens, held, dtype)
    for ops in (CpuOperators(kernels, dtype), reference):
        torch.testing.assert_close(run(ops), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "inner", "bits", "clamp"),
    [
        (1, 64, None, ClampedSwiglu(1.702, 1)),
        (9, 21, None, ClampedSwiglu(1.702, 1)),
        (40, 96, None, ClampedSwiglu(0.5, 2)),
        (9, 32, None, None),
        (9, 32, 8, ClampedSwiglu(1.702, 1)),
        (9, 21, 8, ClampedSwiglu(1.702, 1)),
    ],
)
def test_experts_with_biases_and_a_clamp(ops, reference, tokens, inner, bits, clamp):
    """An inner size of 21 is activated after the matmul, and the others inside it."""
    held = range(2, 32)
    x = torch.randn(tokens, 70)
    weights = torch.rand(tokens, 3)
    ids = torch.rand(tokens, 32).topk(3).indices.int()
    stacks = [list(torch.randn(len(held), *shape) / 8) for shape in ((2 * inner, 70), (70, inner))]
    if bits:
        stacks = [[reference.quantise(matrix, bits) for matrix in stack] for stack in stacks]
    biases = [torch.randn(len(held), outputs) for outputs in (2 * inner, 70)]

    expected = torch.zeros_like(x)
    for token, choice in (ids >= held.start).nonzero():
        expert = ids[token, choice] - held.start
        gate_up, down = (as_float(stack[expert], torch.float32) for stack in stacks)
        gate, up = (gate_up @ x[token] + biases[0][expert]).chunk(2)
        hidden = gate * gate.sigmoid() * up
        if clamp:
            gate = gate.clamp(max=clamp.limit)
            hidden = gate / (1 + (-clamp.alpha * gate).exp()) * (up.clamp(-clamp.limit, clamp.limit) + 1)
        expected[token] += weights[token, choice] * (down @ hidden + biases[1][expert])

    for each in (reference, ops):
        experts = Experts(
            *(each.pack_experts(stack, len(held)) for stack in stacks), held, 32, *biases, clamp
        )
        output = each.experts(x, weights, ids, experts)
        torch.testing.assert_close(output, expected, atol=0.06 if bits else 1e-5, rtol=1e-4)
    assert torch.equal(ops.experts(x[-1:], weights[-1:], ids[-1:], experts), output[-1:])


def test_a_clamp_hides_no_nan(ops):
    stacks = (ops.pack_experts(torch.randn(1, *shape), 1) for shape in ((64, 5), (5, 32)))
    experts = Experts(*stacks, range(1), 1, clamp=ClampedSwiglu(1.702, 7))
    x = torch.full((1, 5), torch.nan)
    assert ops.experts(x, torch.ones(1, 1), torch.zeros(1, 1).int(), experts).isnan().all()


def test_a_row_does_not_depend_on_the_others(ops, reference):
    x, run, _ = problem(60, range(2, 12))
    x[0] = torch.nan
    assert torch.equal(run(ops)[1:], torch.cat([run(ops, slice(1, 2)), run(ops, slice(2, None))]))
    assert run(reference)[1:].isfinite().all()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_experts_give_the_same_bits_however_threads_share_them(threads):
    """Each expert has more rows than one run holds. Few threads take whole runs, and many take parts."""
    ops = CpuOperators(Kernels(best_instruction_set(), threads), torch.bfloat16)
    _, run, _ = problem(1000, range(12), torch.bfloat16)
    rows = [0, 517, 999]
    assert torch.equal(run(ops)[rows], torch.cat([run(ops, slice(row, row + 1)) for row in rows]))


@pytest.mark.parametrize(("gate_width", "silu"), [(37, True), (37, False), (1, False)])
def test_gates_and_sums(ops, reference, gate_width, silu):
    x, gate = torch.randn(300, 37), (torch.randn(300, 50) * 30)[:, 5 : 5 + gate_width]
    torch.testing.assert_close(ops.add(ops.gate(x, gate, silu), x), reference.gate(x, gate, silu) + x)


def test_tally(ops, reference):
    ids = torch.randint(9, (200,)).int()
    for each in (ops, reference):
        counts = torch.ones(9)
        each.tally(counts, ids)
        assert torch.equal(counts, ids.bincount() + 1.0)
