"""Conversations that the model holds with itself, with the hidden state of each token."""

import random
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.models.decoder import States
from npu_runtime.runner.batch import Sequence
from npu_runtime.runner.runner import Runner
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.speculation.proposer import HeadCache, HeadProposer, HostProposer
from npu_runtime.step import Step

LONGEST_TEXT = 1024
_LONGEST_QUESTION, _LONGEST_ANSWER = 128, 192
# Greedy answers are what is drafted most, but on their own they repeat themselves.
_ANSWER_TEMPERATURES = (0, 0.7)
# Real prompts go on from earlier turns and quote documents, and their answers copy from both.
_FOLLOW_UP_CHANCE, _QUOTING_CHANCE, _QUOTABLE_ANSWERS = 0.4, 0.25, 64
_MARK = "QUESTION"


class Text(NamedTuple):
    token_ids: Tensor  # [L]
    hidden: Tensor  # [L, width] in float16


class _Turn(NamedTuple):
    prompt: str
    temperature: float
    max_tokens: int


# Is sent what the model wrote in each turn.
_Conversation = Generator[_Turn, str, None]


class _Recorder(HeadProposer, HostProposer):
    """Keeps a hidden state for each slot of the KV cache, so that a cached prefix has its states too."""

    def __init__(self, runner: Runner) -> None:
        layout = runner.caches.layout
        shape = (layout.padding_blocks + layout.num_blocks, layout.block_size, runner.model.spec.hidden_size)
        self._hidden = torch.empty(shape, dtype=torch.float16)
        self.texts: dict[Hashable, Text] = {}

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        return step.token_ids

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        self._hidden.flatten(0, 1)[step.slots.cpu()] = states.hidden.cpu().half()

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        assert isinstance(request, Sequence)
        token_ids = torch.tensor(request.token_ids[: request.num_computed], dtype=torch.int32)
        # A request that is still waiting has no blocks.
        blocks = request.block_tables[0] if request.block_tables else []
        self.texts[request] = Text(token_ids, self._hidden[blocks].flatten(0, 1)[: len(token_ids)])


class Writer:
    """Without prompts, the model also writes the user's turns. Needs an eager engine."""

    def __init__(self, engine: Engine, prompts: list[str], seed: int) -> None:
        self._engine, self._prompts, self._random = engine, prompts, random.Random(seed)
        self._recorder = _Recorder(engine.runner)
        engine.runner.head = self._recorder
        engine.speculator.proposer = self._recorder
        engine.is_offline = True
        self._conversations: dict[Request, _Conversation] = {}
        self._answers: deque[str] = deque(maxlen=_QUOTABLE_ANSWERS)

    def step(self) -> Iterator[Text]:
        """Runs one step, and yields the conversations that it completes."""
        while len(self._conversations) < self._engine.runner.limits.max_num_seqs:
            conversation = self._chat() if self._engine.tokenizer.has_chat_template else self._ramble()
            self._start(next(conversation), conversation)
        for request in self._engine.step():
            if request.error:
                raise request.error
            if request.ended:
                conversation, texts = self._conversations.pop(request), self._take_text(request)
                try:
                    self._start(conversation.send(request.take_output().text.strip()), conversation)
                except StopIteration:
                    yield from texts

    def finish(self) -> Iterator[Text]:
        """Those that are under way, as far as they have come."""
        for request in self._conversations:
            self._engine.remove(request)
            yield from self._take_text(request)

    def _take_text(self, request: Request) -> list[Text]:
        text = self._recorder.texts.pop(request.sequence)
        return [text] if len(text.token_ids) > 1 else []

    def _ramble(self) -> _Conversation:
        if self._prompts:
            yield self._answer_to(self._random.choice(self._prompts))
        else:
            yield _Turn("\n", 1, _LONGEST_ANSWER)

    def _chat(self) -> _Conversation:
        as_prompt, chance = self._engine.tokenizer.chat_prompt, self._random.random
        messages: list[dict[str, str]] = []
        while not messages or chance() < _FOLLOW_UP_CHANCE:
            if self._prompts and not messages:
                question = self._random.choice(self._prompts)
            else:
                quotes = self._answers and not messages and chance() < _QUOTING_CHANCE
                quoted = f"{self._random.choice(self._answers)}\n\n" if quotes else ""
                opening = as_prompt([*messages, {"role": "user", "content": _MARK}]).rpartition(_MARK)[0]
                question = quoted + (yield _Turn(opening + quoted or "\n", 1, _LONGEST_QUESTION))
            messages.append({"role": "user", "content": question})
            self._answers.append((yield self._answer_to(as_prompt(messages))))
            messages.append({"role": "assistant", "content": self._answers[-1]})

    def _answer_to(self, prompt: str) -> _Turn:
        return _Turn(prompt, self._random.choice(_ANSWER_TEMPERATURES), _LONGEST_ANSWER)

    def _start(self, turn: _Turn, conversation: _Conversation) -> None:
        engine = self._engine
        params = SamplingParams(
            temperature=turn.temperature, max_tokens=turn.max_tokens, seed=self._random.getrandbits(64)
        )
        room = engine.runner.limits.max_model_len * 3 // 4
        (request,) = engine.intake.accept(engine.tokenizer.encode(turn.prompt)[-room:], params)
        engine.add(request)
        self._conversations[request] = conversation
