"""Both the kernels and the reference are held to the logits processors of transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from npu_runtime.platforms.pytorch import token_choice
from npu_runtime.step import NO_TOKEN
from tests.support.steps import sampling_batch

VOCAB_SIZE = 83
DRAWS = 2000
PROMPT, GENERATED = [3, 9, 9, 40], [9, 5, 5, 5, 82]


@pytest.fixture(params=["ops", "reference"])
def sampler(request, kernels):
    return request.getfixturevalue(request.param)


def expected_probabilities(
    logits, temperature=1, top_k=None, top_p=1, min_p=0, repetition=1, presence=0, frequency=0
):
    history = torch.tensor([PROMPT + GENERATED])
    counts = torch.bincount(torch.tensor(GENERATED), minlength=VOCAB_SIZE)
    scores = RepetitionPenaltyLogitsProcessor(float(repetition))(history, logits[None])
    scores = (scores - frequency * counts - presence * (counts > 0)) / temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or VOCAB_SIZE), TopPLogitsWarper(top_p)):
        scores = warper(history, scores)
    return scores[0].softmax(-1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.01},
        {"temperature": 2},
        {"top_k": 1},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 1e-6},
        {"min_p": 0.2},
        {"min_p": 1},
        {"min_p": 0.5, "top_k": 60},
        {"repetition": 1.7},
        {"repetition": 0.4},
        {"presence": -2},
        {"frequency": -1},
        {
            "temperature": 1.5,
            "top_k": 30,
            "top_p": 0.8,
            "min_p": 0.05,
            "repetition": 1.2,
            "presence": 1,
            "frequency": -1,
        },
    ],
    ids=str,
)
def test_evenly_spaced_random_numbers_trace_the_distribution(sampler, settings):
    logits = torch.randn(VOCAB_SIZE) * 1.5
    uniform = torch.arange(DRAWS) / DRAWS
    uniform[-1] = 1 - 2**-24
    batch = sampling_batch(
        DRAWS, VOCAB_SIZE, PROMPT + GENERATED, prompt_lens=len(PROMPT), uniform=uniform, **settings
    )
    tokens = sampler.sample(logits.repeat(DRAWS, 1), batch)
    expected = expected_probabilities(logits, **settings)
    assert (expected[tokens] > 0).all()
    assert_close(torch.bincount(tokens, minlength=VOCAB_SIZE) / DRAWS, expected, atol=2.1 / DRAWS, rtol=0)
    assert torch.equal(batch.history[:, -1], tokens)


@pytest.mark.parametrize("vocab_size", [1, 16, 1003, 50021])
def test_kernel_and_reference_choose_the_same_tokens(ops, reference, vocab_size):
    rows = 24
    # Coarse logits, so that there are ties at the cut-offs.
    logits = (torch.randn(rows, vocab_size) * 16).round() / 4
    settings = {
        "temperature": torch.rand(rows).round(decimals=1) * (torch.arange(rows) % 4 > 0),
        "top_k": torch.randint(1, min(vocab_size, 60) + 1, (rows,)),
        "top_p": (torch.rand(rows) + 0.3).clamp(max=1),
        "uniform": torch.rand(rows),
    }
    original = logits.clone()
    batches = [sampling_batch(rows, vocab_size, repetition=1.5, **settings) for _ in range(2)]
    assert torch.equal(ops.sample(logits, batches[0]), reference.sample(logits, batches[1]))
    assert torch.equal(logits, original)


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.99])
def test_top_p_alone_reaches_the_last_token_of_its_nucleus_in_a_large_vocabulary(ops, top_p):
    logits = torch.randn(20011).mul(3).sort(descending=True).values
    nucleus = TopPLogitsWarper(top_p)(None, logits[None].double()).isfinite().sum()
    batch = sampling_batch(1, len(logits), top_p=top_p, uniform=1 - 2**-24)
    assert ops.sample(logits[None], batch).item() == nucleus - 1


def test_a_ban_holds_only_below_its_length(sampler):
    logits = torch.tensor([[0.0, 3, 2, 1]] * 2)
    batch = sampling_batch(2, 4, history=[0, 0], banned=[1, 2], ban_until=[3, 2], temperature=0)
    assert sampler.sample(logits, batch).tolist() == [3, 1]


def test_biases_come_before_penalties(sampler):
    logits = torch.tensor([[0.0, 3, 0, 1]] * 3)
    batch = sampling_batch(
        3, 4, [2], biases={1: -5, 2: 1.5}, num_biases=[0, 2, 2], repetition=[1, 1, 2], temperature=0
    )
    assert sampler.sample(logits, batch).tolist() == [1, 2, 3]


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_not_finite_get_no_token(sampler, temperature):
    logits = torch.zeros(4, 35)
    logits[:, 20] = 100
    logits[0, 34], logits[1, 2], logits[2] = torch.nan, torch.inf, -torch.inf
    batch = sampling_batch(4, 35, temperature=temperature, top_p=0.9, uniform=0.5, num_logprobs=2)
    tokens = sampler.sample(logits, batch)
    assert sampler.report(logits, tokens, batch)[:, 0].tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 20]


@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_a_banned_logit_that_is_not_finite_fails_only_a_row_that_wants_logprobs(sampler, logit):
    logits = torch.tensor([[0, logit, 2]] * 2)
    batch = sampling_batch(2, 3, banned=[1], ban_until=2, num_logprobs=[0, -1], max_logprobs=1, temperature=0)
    assert sampler.report(logits, sampler.sample(logits, batch), batch)[:, 0].tolist() == [NO_TOKEN, 2]


def test_the_reference_reads_a_long_history_in_parts(ops, reference, monkeypatch):
    monkeypatch.setattr(token_choice, "_HISTORY_ELEMENTS", 4 * 50)
    logits = torch.randn(50, VOCAB_SIZE)
    settings = {"prompt_lens": len(PROMPT), "repetition": 0.5, "frequency": -0.7, "temperature": 0}
    batches = [sampling_batch(50, VOCAB_SIZE, PROMPT + GENERATED, **settings) for _ in range(2)]
    assert torch.equal(ops.sample(logits, batches[0]), reference.sample(logits, batches[1]))


@pytest.mark.parametrize("vocab_size", [5, 1003])
def test_report_gives_logprobs_and_ranks(sampler, vocab_size):
    logits, tokens = torch.randn(6, vocab_size) * 5, torch.randint(vocab_size, (6,)).int()
    report = sampler.report(logits, tokens, sampling_batch(6, vocab_size, num_logprobs=5))
    logprobs, order = logits.log_softmax(-1).sort(descending=True)
    ranks = (order == tokens[:, None]).nonzero()[:, 1:]
    expected = [tokens[:, None], logprobs.gather(1, ranks), ranks + 1, order[:, :5], logprobs[:, :5]]
    assert_close(report, torch.cat(expected, dim=1))
