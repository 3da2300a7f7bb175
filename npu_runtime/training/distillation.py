"""Teaches a head the model's next hidden state, and the distribution of tokens that follows from it."""

import random
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.training.generation import Text
from npu_runtime.training.head import TrainableHead

# Texts are joined, so that the head learns to find its way in a context longer than any of them.
_PAGE_TOKENS, _PAGES_PER_UPDATE = 2048, 2
# One position in this many also trains a second draft, which starts from the head's own guess.
_SECOND_DRAFT_EVERY = 4
_MATRIX_RATE, _VECTOR_RATE, _MOMENTUM, _WEIGHT_DECAY = 0.01, 0.01, 0.9, 0.03
_WARM_UP_SHARE = 0.02
# Drafts are argmaxes, so the likeliest token matters more than the tail.
_TEACHER_TEMPERATURE = 0.7
# A state says more than the tokens that follow from it, which counts where text is scarce.
_STATE_WEIGHT = 2.0
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Page(NamedTuple):
    token_ids: Tensor
    hidden: Tensor
    # False where a text begins as the one before it did, such as in a chat template's opening.
    novel: Tensor


def pages(texts: list[Text], most_tokens: int = _PAGE_TOKENS) -> Iterator[Page]:
    parts: list[Page] = []
    for before, text in pairwise([texts[-1], *texts]):
        if parts and sum(len(part.token_ids) for part in parts) + len(text.token_ids) > most_tokens:
            yield Page(*map(torch.cat, zip(*parts, strict=True)))
            parts = []
        common = min(len(before.token_ids), len(text.token_ids) - 1)
        repeated = (before.token_ids[:common] == text.token_ids[:common]).cumprod(0).sum()
        parts.append(Page(*text, torch.arange(len(text.token_ids)) >= repeated.clamp(min=1)))
    yield Page(*map(torch.cat, zip(*parts, strict=True)))


def endless_pages(texts: list[Text], source: random.Random) -> Iterator[Page]:
    while True:
        yield from pages(source.sample(texts, len(texts)))


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Nearly, as Muon does, which learns more from little text than Adam. torch has it only from 2.9."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x  # type: ignore[no-any-return]


class Distiller:
    def __init__(self, head: TrainableHead, embedding: Tensor, logit_head: Tensor, draft_ids: Tensor) -> None:
        """`embedding` and `logit_head` are the model's, both [vocabulary, width]."""
        self._head, self._embedding, self._logit_head, self._draft_ids = (
            head,
            embedding,
            logit_head,
            draft_ids,
        )
        self._draft_head = logit_head[draft_ids]
        self._momenta = {each: torch.zeros_like(each) for each in head.parameters() if each.dim() == 2}
        self._adam = torch.optim.Adam([each for each in head.parameters() if each.dim() == 1])

    def learn(self, source: Iterator[Page], progress: float) -> float:
        """One update, at this share of the whole training. Returns the loss."""
        self._head.zero_grad()
        for _ in range(_PAGES_PER_UPDATE):
            guess, actual = map(torch.cat, zip(*self._guess(next(source)), strict=True))
            teacher = (actual @ self._draft_head.T / _TEACHER_TEMPERATURE).softmax(-1)
            state_error = F.mse_loss(guess, actual) / actual.square().mean()
            loss = F.cross_entropy(guess @ self._draft_head.T, teacher) + _STATE_WEIGHT * state_error
            loss.backward()
        self._update(min((progress + 0.002) / _WARM_UP_SHARE, 1 - progress))
        return loss.item()

    @torch.no_grad()
    def agreement(self, texts: list[Text]) -> float:
        """How often a first draft is the model's likeliest token."""
        hits = []
        for page in pages(texts, most_tokens=0):
            guess, actual = next(self._guess(page))
            drafts = self._draft_ids[(guess @ self._draft_head.T).argmax(-1)]
            hits.append(drafts == (actual @ self._logit_head.T).argmax(-1))
        return torch.cat(hits).float().mean().item()

    def _guess(self, page: Page) -> Iterator[tuple[Tensor, Tensor]]:
        """The head's states beside the model's: those of first drafts, and then of second ones."""
        token_ids, hidden, novel = (part.to(self._embedding.device) for part in page)
        embeddings, actual, novel = self._embedding[token_ids[1:]][None], hidden[1:].float(), novel[1:]
        positions = torch.arange(len(actual), device=actual.device)
        first, context = self._head(embeddings, hidden[None, :-1].float(), positions)
        yield first[0, novel], actual[novel]
        places = positions[1:][novel[1:]][::_SECOND_DRAFT_EVERY]
        if len(places):
            second, _ = self._head(embeddings[:, places], first[:, places - 1], places, context)
            yield second[0], actual[places]

    @torch.no_grad()
    def _update(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = _VECTOR_RATE * rate
        self._adam.step()
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            direction = _orthogonalise(
                matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            )
            step = _MATRIX_RATE * rate
            matrix.mul_(1 - step * _WEIGHT_DECAY).sub_(
                direction, alpha=step * max(1, len(matrix) / matrix.shape[1]) ** 0.5
            )
