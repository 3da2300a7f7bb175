"""Runs requests on an eager engine, and keeps the model's states for each of their tokens."""

import time
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.request import Request
from npu_runtime.models.decoder import States
from npu_runtime.runner.batch import Sequence
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.speculation.proposer import HeadCache, HeadProposer, HostProposer
from npu_runtime.step import Step

# The taps are normed and then stored in 8 bits. This factor centres them in that type's range.
_TAP_TYPE = torch.float8_e4m3fn
_TAP_FACTOR = 4
_CHECKED_ANSWER_TOKENS = 96


class Text(NamedTuple):
    token_ids: Tensor  # [L]
    hidden: Tensor  # [L, width] in float16
    tapped: Tensor  # [L, taps, width] as bytes


def unpack_taps(tapped: Tensor) -> Tensor:
    return tapped.view(_TAP_TYPE).float() / _TAP_FACTOR


def _pack_taps(tapped: Tensor) -> Tensor:
    largest = torch.finfo(_TAP_TYPE).max
    scaled = F.rms_norm(tapped.float(), tapped.shape[-1:]) * _TAP_FACTOR
    return scaled.clamp(-largest, largest).to(_TAP_TYPE).view(torch.uint8)


class Recorder(HeadProposer, HostProposer):
    """It keeps the states by slot of the KV cache, so that a cached prefix has its states too."""

    def __init__(self, engine: Engine, taps: tuple[int, ...]) -> None:
        self.engine = engine
        self.taps = taps
        layout = engine.runner.caches.layout
        slots = (layout.padding_blocks + layout.num_blocks, layout.block_size)
        width = engine.runner.model.spec.hidden_size
        self._hidden = torch.empty((*slots, width), dtype=torch.float16)
        self._tapped = torch.empty((*slots, len(taps), width), dtype=torch.uint8)
        self._texts: dict[Hashable, Text] = {}
        engine.runner.head = self
        engine.speculator.proposer = self
        engine.is_offline = True

    def start(self, token_ids: list[int], params: SamplingParams) -> Request:
        """A long prompt loses its start, so that the answer has room."""
        room = self.engine.runner.limits.max_model_len * 3 // 4
        (request,) = self.engine.intake.accept(token_ids[-room:], params)
        self.engine.add(request)
        return request

    def step(self) -> list[Request]:
        """Returns the requests that have ended."""
        advanced = self.engine.step()
        for request in advanced:
            if request.error:
                raise request.error
        return [request for request in advanced if request.ended]

    def take_text(self, request: Request) -> Text:
        """Of a request that has left the engine."""
        return self._texts.pop(request.sequence)

    def answers_to(self, questions: Iterable[str]) -> list[tuple[Text, int]]:
        """Greedy answers, each with the length of its prompt."""
        tokenizer = self.engine.tokenizer
        if tokenizer.has_chat_template:
            questions = [tokenizer.chat_prompt([{"role": "user", "content": each}]) for each in questions]
        params = SamplingParams(temperature=0, max_tokens=_CHECKED_ANSWER_TOKENS, min_tokens=3)
        requests = self._complete(map(tokenizer.encode, questions), params)
        return [(self.take_text(request), request.sequence.prompt_len) for request in requests]

    def fill_token_states(self, states: Tensor, seconds: float) -> None:
        """Puts each token's final state after a line break in place of zeros, as far as the time reaches."""
        deadline = time.monotonic() + seconds
        missing = (~states.any(1)).nonzero()[:, 0]
        # A text's very first token draws all attention, and has an unusual state.
        opening = self.engine.tokenizer.encode("\n")[-1:]
        params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        for token_ids in missing.split(self.engine.runner.limits.max_num_seqs):
            if time.monotonic() >= deadline:
                break
            requests = self._complete(([*opening, each] for each in token_ids.tolist()), params)
            states[token_ids] = torch.stack([self.take_text(request).hidden[-1] for request in requests])

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        return step.token_ids

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        slots = step.slots.cpu()
        self._hidden.flatten(0, 1)[slots] = states.hidden.cpu().half()
        if self.taps:
            self._tapped.flatten(0, 1)[slots] = _pack_taps(torch.stack(states.tapped, dim=1).cpu())

    def finish(
        self, request: Hashable, output_ids: list[int], salt: str | None = None, was_cancelled: bool = False
    ) -> None:
        assert isinstance(request, Sequence)
        length = request.num_computed
        # A request that is still waiting has no blocks.
        blocks = request.block_tables[0] if request.block_tables else []
        states = (table[blocks].flatten(0, 1)[:length] for table in (self._hidden, self._tapped))
        self._texts[request] = Text(torch.tensor(request.token_ids[:length], dtype=torch.int32), *states)

    def _complete(self, prompts: Iterable[list[int]], params: SamplingParams) -> list[Request]:
        requests = [self.start(prompt, params) for prompt in prompts]
        while self.engine.has_work:
            self.step()
        return requests
