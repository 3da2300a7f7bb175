"""Conversations that the model holds with itself, about its vocabulary or the user's material."""

import random
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

from npu_runtime.engine.request import Request
from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.training.material import Material, Messages
from npu_runtime.training.recorder import Recorder, Text
from npu_runtime.training.requests import about_passage, about_words

LONGEST_TEXT = 1024
_LONGEST_QUESTION = 64
_LONGEST_ANSWER = 160
# Greedy answers are what is drafted most, but on their own they repeat themselves.
_ANSWER_TEMPERATURES = (0, 0.7)
_FOLLOW_UP_CHANCE = 0.15
# Without logged conversations, this share starts from a passage, and this one from the model's own question.
_PASSAGE_CHANCE = 0.25
_OWN_QUESTION_CHANCE = 0.15
# The share of passages where the user has given some. Reading a token is quicker than writing one.
_GIVEN_PASSAGE_CHANCE = 0.5
_QUOTABLE_ANSWERS = 64
_SHORTEST_WORD = 4
_MARK = "QUESTION"


class _Turn(NamedTuple):
    prompt: str
    temperature: float
    max_tokens: int


# Is sent what the model wrote in each turn.
_Conversation = Generator[_Turn, str, None]


class Writer:
    def __init__(self, recorder: Recorder, material: Material, seed: int) -> None:
        self._recorder = recorder
        self._engine = recorder.engine
        self._tokenizer = recorder.engine.tokenizer
        self._material = material
        self._random = random.Random(seed)
        self._conversations: dict[Request, _Conversation] = {}
        self._answers: deque[str] = deque(maxlen=_QUOTABLE_ANSWERS)
        texts = map(self._tokenizer.token_text, range(self._engine.runner.limits.vocab_size))
        pieces = [text for text in texts if text.strip().isalpha()]
        words = [piece[1:] for piece in pieces if piece.startswith(" ") and len(piece) > _SHORTEST_WORD]
        self._words = words or pieces or ["anything"]

    def step(self) -> Iterator[Text]:
        """Runs one step, and yields the conversations that it completes."""
        while len(self._conversations) < self._engine.runner.limits.max_num_seqs:
            conversation = self._chat() if self._tokenizer.has_chat_template else self._ramble()
            self._start(next(conversation), conversation)
        for request in self._recorder.step():
            conversation = self._conversations.pop(request)
            texts = self._take_text(request)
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
        text = self._recorder.take_text(request)
        return [text] if len(text.token_ids) > 1 else []

    def _ramble(self) -> _Conversation:
        """For a model without a chat template."""
        material = self._material
        if material.conversations and not self._turns_to_passage():
            messages = self._random.choice(material.conversations)
            yield self._answer_to("\n".join(message["content"] for message in messages))
        elif material.passages:
            yield self._answer_to(self._random.choice(material.passages))
        else:
            yield _Turn(self._random.choice(self._words).capitalize(), 1, _LONGEST_ANSWER)

    def _chat(self) -> _Conversation:
        messages = self._opening()
        while True:
            if not messages or messages[-1]["role"] != "user":
                marked = self._tokenizer.chat_prompt([*messages, {"role": "user", "content": _MARK}])
                question = yield _Turn(marked.rpartition(_MARK)[0] or "\n", 1, _LONGEST_QUESTION)
                messages.append({"role": "user", "content": question})
            answer = yield self._answer_to(self._tokenizer.chat_prompt(messages))
            self._answers.append(answer)
            messages.append({"role": "assistant", "content": answer})
            if self._random.random() >= _FOLLOW_UP_CHANCE:
                return

    def _opening(self) -> Messages:
        """Empty if the model is to write the user's turn too."""
        source = self._random
        material = self._material
        if self._turns_to_passage():
            question = about_passage(source.choice(material.passages), source)
        elif material.conversations:
            return self._as_the_template_takes(source.choice(material.conversations))
        elif self._answers and not material.passages and source.random() < _PASSAGE_CHANCE:
            question = about_passage(source.choice(self._answers), source)
        elif source.random() < _OWN_QUESTION_CHANCE:
            return []
        else:
            question = about_words(self._words, source)
        return [{"role": "user", "content": question}]

    def _as_the_template_takes(self, logged: Messages) -> Messages:
        """A template may refuse another model's log, such as one with a system message."""
        try:
            self._tokenizer.chat_prompt(logged)
        except InvalidRequestError:
            return logged[-1:]
        return list(logged)

    def _turns_to_passage(self) -> bool:
        return bool(self._material.passages) and self._random.random() < _GIVEN_PASSAGE_CHANCE

    def _answer_to(self, prompt: str) -> _Turn:
        return _Turn(prompt, self._random.choice(_ANSWER_TEMPERATURES), _LONGEST_ANSWER)

    def _start(self, turn: _Turn, conversation: _Conversation) -> None:
        params = SamplingParams(
            temperature=turn.temperature, max_tokens=turn.max_tokens, seed=self._random.getrandbits(64)
        )
        self._conversations[self._recorder.start(self._tokenizer.encode(turn.prompt), params)] = conversation
