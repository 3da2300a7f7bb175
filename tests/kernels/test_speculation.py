import pytest
import torch

from npu_runtime.step import NO_TOKEN, REJECTED, REJECTED_NO_TOKEN
from tests.support.steps import ints


def test_acceptance_ends_at_the_first_wrong_draft(ops, reference):
    token_ids, sampled = ints([9, 1, 2, 9, 0, 2, 9, 1, 0]), ints([1, 2, 3] * 3)
    for each in (ops, reference):
        assert each.accept(token_ids, sampled, 2).tolist() == [1, 2, 3, 1, REJECTED, REJECTED, 1, 2, REJECTED]


def test_a_row_without_a_token_shows_after_a_wrong_draft_too(ops, reference):
    token_ids, sampled = ints([9, 1, 2, 9, 0, 2]), ints([1, NO_TOKEN, 3, 1, 2, NO_TOKEN])
    expected = [1, NO_TOKEN, REJECTED, 1, REJECTED, REJECTED_NO_TOKEN]
    for each in (ops, reference):
        assert each.accept(token_ids, sampled, 2).tolist() == expected


def test_the_samples_of_prefills_follow_the_verified_ones(ops, reference):
    for each in (ops, reference):
        assert each.accept(ints([9, 0]), ints([1, 2, 3, NO_TOKEN]), 1).tolist() == [1, REJECTED, 3, NO_TOKEN]


def test_sampled_tokens_are_filled_in(ops, reference):
    for each in (ops, reference):
        assert each.fill_in(ints([7, -2, 0, -1]), ints([NO_TOKEN, 5])).tolist() == [7, 5, 0, 0]


@pytest.mark.parametrize("width", [1, 37, 5000])
def test_the_likeliest_token(ops, reference, width):
    logits, names = torch.randn(9, width), torch.randperm(width).int()
    for token_ids in (None, names):
        assert torch.equal(ops.likeliest(logits, token_ids), reference.likeliest(logits, token_ids))
    assert 0 <= ops.likeliest(torch.full((1, width), torch.nan), None) < width


@pytest.mark.parametrize("width", [1, 37, 5000])
def test_a_guess_is_the_likeliest_token_with_its_probability(ops, reference, width):
    logits = torch.randn(9, width) * 4
    names = torch.randperm(width).int()
    probabilities, best = logits.double().softmax(-1).max(-1)
    for each in (ops, reference):
        for token_ids, expected in ((None, best), (names, names[best])):
            guesses = each.guess(logits, token_ids)
            assert guesses[:, 0].tolist() == expected.tolist()
            torch.testing.assert_close(guesses[:, 1], probabilities.float())
    assert 0 <= ops.guess(torch.full((1, width), torch.nan), None)[0, 0] < width


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_copies(ops, dtype):
    parts = [(torch.randn(300, width) * 99).to(dtype) for width in (1, 37, 2)]
    assert torch.equal(ops.concat(parts), torch.cat(parts, 1))
    table, rows = torch.zeros(400, 37, dtype=dtype), torch.randperm(400)[:300].int()
    ops.write_rows(table, rows, parts[1])
    assert torch.equal(table, torch.zeros_like(table).index_put((rows,), parts[1]))
