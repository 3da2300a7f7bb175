"""Teaches a head the model's next hidden state, and the distribution of tokens that follows from it."""

import random
from collections.abc import Iterator

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from npu_runtime.training.generation import Text
from npu_runtime.training.head import TrainableHead

_BATCH_TOKENS = 4096
_MATRIX_RATE, _VECTOR_RATE, _MOMENTUM, _WEIGHT_DECAY = 0.01, 0.01, 0.9, 0.03
_WARM_UP_SHARE = 0.02
# Drafts are argmaxes, so the likeliest token matters more than the tail.
_TEACHER_TEMPERATURE = 0.7
# A later pass starts from the head's own guess, so that must resemble the model's state.
_STATE_WEIGHT = 2.0
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def batches(texts: list[Text], source: random.Random) -> Iterator[list[Text]]:
    """One pass over the texts. Those of a batch have similar lengths, so little of it is padding."""
    ordered = sorted(texts, key=lambda text: len(text.token_ids) * source.uniform(0.9, 1.1))
    cut: list[list[Text]] = [[]]
    for text in ordered:
        if len(cut[-1]) * len(text.token_ids) > _BATCH_TOKENS:
            cut.append([])
        cut[-1].append(text)
    source.shuffle(cut)
    yield from cut


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Nearly, as the Muon optimiser does. It learns more from little text than Adam."""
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

    def learn(self, batch: list[Text], progress: float) -> float:
        """One update, at this share of the whole training. Returns the loss."""
        guess, actual = self._guess(batch)
        teacher = (actual @ self._draft_head.T / _TEACHER_TEMPERATURE).softmax(-1)
        state_error = F.mse_loss(guess, actual) / actual.square().mean()
        loss = F.cross_entropy(guess @ self._draft_head.T, teacher) + _STATE_WEIGHT * state_error
        self._head.zero_grad()
        loss.backward()
        self._update(min((progress + 0.002) / _WARM_UP_SHARE, 1 - progress))
        return loss.item()

    @torch.no_grad()
    def agreement(self, texts: list[Text]) -> float:
        """How often a first draft is the model's likeliest token."""
        hits = []
        for text in texts:
            guess, actual = self._guess([text])
            drafts = self._draft_ids[(guess @ self._draft_head.T).argmax(-1)]
            hits.append(drafts == (actual @ self._logit_head.T).argmax(-1))
        return torch.cat(hits).float().mean().item()

    def _guess(self, batch: list[Text]) -> tuple[Tensor, Tensor]:
        """The head's states and the model's, for each position that has a next one."""
        device = self._embedding.device
        token_ids, hidden = (
            pad_sequence(list(part), batch_first=True).to(device) for part in zip(*batch, strict=True)
        )
        lengths = torch.tensor([len(text.token_ids) for text in batch], device=device)
        real = torch.arange(1, token_ids.shape[1], device=device) < lengths[:, None]
        guess = self._head(self._embedding[token_ids[:, 1:]], hidden[:, :-1].float())
        return guess[real], hidden[:, 1:][real].float()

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
