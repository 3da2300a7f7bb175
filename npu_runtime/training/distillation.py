"""Teaches a head the model's next hidden state, and the distribution of tokens that follows from it."""

import random
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.training.head import Context, TrainableHead
from npu_runtime.training.muon import Optimiser
from npu_runtime.training.recorder import Text, unpack_taps

# Texts are joined, so that the head learns to find its way in a context longer than most of them.
_PAGE_TOKENS = 1024
_PAGES_PER_UPDATE = 4
# The head learns runs of this many drafts. A later one counts only after right ones, as it does in serving.
_DRAFTS = 3
# One in this many of the right first drafts is followed up.
_RUN_EVERY = 2
_WARM_UP_SHARE = 0.02
# Drafts are argmaxes, so the likeliest token matters more than the tail.
_TEACHER_TEMPERATURE = 0.7
# A state says more than the tokens that follow from it, which counts where text is scarce.
_STATE_WEIGHT = 2.0
# Logits take most of the time. So a page scores only its own tokens, the commonest ones, and a few at random.
_COMMON_TOKENS = 1536
_RANDOM_TOKENS = 512
# A matmul of a new shape first compiles its kernel on a CPU. So sizes are multiples of these.
_ROW_MULTIPLE = 64
_SCORED_MULTIPLE = 256
_TIMED_WIDTH = 512


class Vocabulary(NamedTuple):
    """The first three are [vocabulary, width]."""

    embedding: Tensor
    token_states: Tensor
    logit_head: Tensor
    draft_ids: Tensor  # the commonest first


class Page(NamedTuple):
    token_ids: Tensor
    hidden: Tensor
    tapped: Tensor
    # False where a text begins as the one before it did, such as in a chat template's opening.
    novel: Tensor


def pages(texts: list[Text]) -> Iterator[Page]:
    parts: list[Page] = []
    for before, text in pairwise([texts[-1], *texts]):
        if parts and sum(len(part.token_ids) for part in parts) + len(text.token_ids) > _PAGE_TOKENS:
            yield Page(*map(torch.cat, zip(*parts, strict=True)))
            parts = []
        common = min(len(before.token_ids), len(text.token_ids) - 1)
        repeated = (before.token_ids[:common] == text.token_ids[:common]).cumprod(0).sum()
        parts.append(Page(*text, torch.arange(len(text.token_ids)) >= repeated.clamp(min=1)))
    yield Page(*map(torch.cat, zip(*parts, strict=True)))


def endless_pages(texts: list[Text], source: random.Random) -> Iterator[Page]:
    while True:
        yield from pages(source.sample(texts, len(texts)))


class Distiller:
    def __init__(self, head: TrainableHead, vocabulary: Vocabulary) -> None:
        self._head = head
        self._vocabulary = vocabulary
        self._device = vocabulary.embedding.device
        self._optimiser = Optimiser(head.parameters())
        self._uses_bfloat16 = _is_bfloat16_quicker(self._device)

    def learn(self, source: Iterator[Page], progress: float) -> float:
        """One update, at this share of the whole training. Returns the loss."""
        self._head.zero_grad()
        for _ in range(_PAGES_PER_UPDATE):
            page = Page(*(part.to(self._device) for part in next(source)))
            with self._precision():
                loss = self._loss(page)
            loss.backward()
        with self._precision():
            self._optimiser.step(min((progress + 0.002) / _WARM_UP_SHARE, 1 - progress))
        return loss.item()

    @torch.no_grad()
    def agreement(self, texts: list[tuple[Text, int]]) -> float:
        """How often a first draft is the model's likeliest token. A text counts from its given position."""
        vocabulary = self._vocabulary
        draft_head = vocabulary.logit_head[vocabulary.draft_ids]
        hits = []
        for text, start in texts:
            token_ids, hidden, tapped = (part.to(self._device) for part in text)
            guesses, _ = self._first_pass(self._embed(token_ids[1:]), hidden, tapped)
            counted = slice(max(start - 1, 0), None)
            drafts = vocabulary.draft_ids[(guesses[counted] @ draft_head.T).argmax(-1)]
            hits.append(drafts == (hidden[1:][counted].float() @ vocabulary.logit_head.T).argmax(-1))
        return torch.cat(hits).float().mean().item()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bfloat16)

    def _embed(self, token_ids: Tensor) -> Tensor:
        vocabulary = self._vocabulary
        return self._head.embed(vocabulary.embedding[token_ids], vocabulary.token_states[token_ids].float())

    def _first_pass(self, embeddings: Tensor, hidden: Tensor, tapped: Tensor) -> tuple[Tensor, Context]:
        """Row i pairs the model's states at i with token i + 1, and guesses the state there."""
        start = self._head.initial_hidden(hidden[:-1].float(), unpack_taps(tapped[:-1]))
        positions = torch.arange(len(start), device=self._device)
        guesses, context = self._head(embeddings[None], start[None], positions)
        return guesses[0], context

    def _loss(self, page: Page) -> Tensor:
        last_place = len(page.token_ids) - 2
        page = _padded(page)
        next_ids = page.token_ids[1:]
        embeddings = self._embed(next_ids)
        actual = page.hidden[1:].float()
        state_scale = actual[: last_place + 1].square().mean()
        scored_ids = self._tokens_to_score(next_ids)
        scorer = self._vocabulary.logit_head[scored_ids].T
        teacher = (actual @ scorer / _TEACHER_TEMPERATURE).softmax(-1)
        first, context = self._first_pass(embeddings, page.hidden, page.tapped)
        places = _thinned(page.novel[1:].nonzero()[:, 0])
        guesses = first[places]
        losses = []
        for draft in range(_DRAFTS):
            if draft:
                guesses, context = self._head(embeddings[None, places], guesses[None], places, context)
                guesses = guesses[0]
            logits = guesses @ scorer
            state_errors = (guesses - actual[places]).square().mean(-1) / state_scale
            token_errors = -(teacher[places] * logits.log_softmax(-1)).sum(-1, dtype=torch.float32)
            losses.append(token_errors + _STATE_WEIGHT * state_errors)
            following = (places + 1).clamp(max=last_place)
            is_right = (scored_ids[logits.argmax(-1)] == next_ids[following]) & (following > places)
            kept = _thinned(is_right.nonzero()[:: 1 if draft else _RUN_EVERY, 0])
            if not len(kept):
                break
            places = following[kept]
            guesses = guesses[kept]
            if context.visible is not None:
                context = context._replace(visible=context.visible[kept])
        return torch.cat(losses).mean()

    def _tokens_to_score(self, token_ids: Tensor) -> Tensor:
        by_frequency = self._vocabulary.draft_ids
        certain = torch.cat([by_frequency[:_COMMON_TOKENS], token_ids]).unique()
        others = by_frequency[~torch.isin(by_frequency, certain)]
        count = _RANDOM_TOKENS - len(certain) % _SCORED_MULTIPLE
        return torch.cat([certain, others[torch.randperm(len(others), device=self._device)[:count]]])


def _padded(page: Page) -> Page:
    """The added tokens come last and are not novel, so they teach nothing."""
    count = (1 - len(page.token_ids)) % _ROW_MULTIPLE
    return Page(*(F.pad(part, (0, 0) * (part.dim() - 1) + (0, count)) for part in page))


def _thinned(places: Tensor) -> Tensor:
    """Drops places at random, down to a multiple of _ROW_MULTIPLE. A shorter list stays whole."""
    count = len(places) // _ROW_MULTIPLE * _ROW_MULTIPLE or len(places)
    return places[torch.randperm(len(places), device=places.device)[:count].sort().values]


def _is_bfloat16_quicker(device: torch.device) -> bool:
    """bfloat16 is several times slower than float32 where the hardware has no such products."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(_TIMED_WIDTH, _TIMED_WIDTH, dtype=dtype, device=device)
        started = time.perf_counter()
        (matrix @ matrix).sum().item()
        return time.perf_counter() - started

    return min(map(seconds, [torch.bfloat16] * 5)) < min(map(seconds, [torch.float32] * 5))
