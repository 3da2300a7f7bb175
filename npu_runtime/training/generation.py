"""Text that the model writes by itself, with the hidden state of each token."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.models.decoder import States
from npu_runtime.runner.batch import NO_SEAT
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.speculation.proposer import Proposer
from npu_runtime.step import Step

LONGEST_TEXT = 512
_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 256
# Greedy answers are what is drafted most, but on their own they repeat themselves.
_ANSWER_TEMPERATURES = (0, 0.7)
_MARK = "QUESTION"


class Text(NamedTuple):
    token_ids: Tensor  # [L]
    hidden: Tensor  # [L, width] in float16


class _Recorder(Proposer):
    def __init__(self, seats: int, width: int) -> None:
        self.hidden = torch.zeros(seats, LONGEST_TEXT, width, dtype=torch.float16)

    def observe(self, step: Step, states: States, sampled: Tensor) -> None:
        seats = step.state_slots.cpu().repeat_interleave(step.query_lens.cpu())
        self.hidden[seats, step.positions.cpu()] = states.hidden.cpu().half()


class Writer:
    """Without prompts, the model also writes the user's turn. Needs an eager engine with no prefix cache."""

    def __init__(self, engine: Engine, prompts: list[str], seed: int) -> None:
        self._engine, self._prompts, self._random = engine, prompts, random.Random(seed)
        runner = engine.runner
        runner.proposer = self._recorder = _Recorder(
            runner.limits.max_num_seqs, runner.model.spec.hidden_size
        )
        self._seats: dict[Request, int] = {}
        self._questions: set[Request] = set()

    def step(self) -> Iterator[Text]:
        """Runs one step, and yields the texts that it completes."""
        while len(self._seats) < self._engine.runner.limits.max_num_seqs:
            self._start()
        for request in self._engine.step():
            if request.error:
                raise request.error
            if not request.ended:
                self._seats[request] = request.sequence.seat
            elif request in self._questions:
                self._questions.remove(request)
                del self._seats[request]
                self._answer(request.take_output().text.strip())
            else:
                yield from self._text_of(request, self._seats.pop(request))

    def finish(self) -> Iterator[Text]:
        """The answers that are under way, as far as they have come."""
        for request, seat in self._seats.items():
            if request not in self._questions and request.sequence.num_computed + 1 == len(
                request.sequence.token_ids
            ):
                yield from self._text_of(request, seat)

    def _text_of(self, request: Request, seat: int) -> Iterator[Text]:
        token_ids = request.sequence.token_ids[:-1]
        if seat != NO_SEAT and len(token_ids) > 1:
            yield Text(
                torch.tensor(token_ids, dtype=torch.int32),
                self._recorder.hidden[seat, : len(token_ids)].clone(),
            )

    def _start(self) -> None:
        tokenizer = self._engine.tokenizer
        if self._prompts:
            self._answer(self._random.choice(self._prompts))
        elif tokenizer.has_chat_template:
            self._questions.add(
                self._add(self._as_chat(_MARK).partition(_MARK)[0] or "\n", 1, _LONGEST_QUESTION)
            )
        else:
            self._add("\n", 1, _LONGEST_ANSWER)

    def _answer(self, question: str) -> None:
        self._add(self._as_chat(question), self._random.choice(_ANSWER_TEMPERATURES), _LONGEST_ANSWER)

    def _as_chat(self, message: str) -> str:
        tokenizer = self._engine.tokenizer
        return (
            tokenizer.chat_prompt([{"role": "user", "content": message}])
            if tokenizer.has_chat_template
            else message
        )

    def _add(self, prompt: str, temperature: float, max_tokens: int) -> Request:
        engine = self._engine
        params = SamplingParams(
            temperature=temperature, max_tokens=max_tokens, seed=self._random.getrandbits(64)
        )
        request = engine.intake.accept(
            engine.tokenizer.encode(prompt)[-engine.runner.limits.max_model_len // 2 :], params
        )
        engine.add(request)
        self._seats[request] = NO_SEAT
        return request
