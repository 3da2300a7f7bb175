"""Runs an answer through the engine's intake, grammar and text, with chosen tokens in place of a model."""

import json
import pickle
import re
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pytest
from transformers import AutoTokenizer

from npu_runtime import SamplingParams
from npu_runtime.chat import formats
from npu_runtime.chat.answer import plan_answer
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.events import Arguments, CallStart, Content, Reasoning
from npu_runtime.chat.formats import ChatFormat
from npu_runtime.chat.tools import Tools
from npu_runtime.engine.intake import Intake
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.runner.limits import Limits
from npu_runtime.sampling.matcher import members_of
from tests.support.checkpoints import EOS, write_byte_level_tokenizer

FORMATS = {
    name.lower(): ChatFormat(calls, formats.CHANNELS if calls == formats.GPT_OSS else formats.THINK)
    for name, calls in vars(formats).items()
    if isinstance(calls, formats.CallFormat)
}
DSML = "\uff5cDSML\uff5c"
# The markers that are single tokens in the families' own tokenizers, and some that no format uses.
_ALL_TEXT = " ".join(text for each in FORMATS.values() for text in each.calls.texts + each.reasoning.texts)
_MARKERS = set(re.findall(r"<[^<>\s=]+>|\[[A-Z_]+\]", _ALL_TEXT)) - {
    "</function>",
    "</parameter>",
    "</invoke>",
}
MARKER_TOKENS = [*sorted(each for each in _MARKERS if DSML not in each), DSML, "<|im_end|>", "<|im_start|>"]
WEATHER = {"weather": {"type": "object", "properties": {"city": {"type": "string"}}}}


def in_full(value):
    return pytest.param(value, marks=pytest.mark.full)


# The default suite takes a format of each kind.
EVERY_FORMAT = [
    name if name in ("hermes", "llama", "qwen_xml", "gpt_oss") else in_full(name) for name in FORMATS
]


class RefusedError(AssertionError):
    """The grammar does not allow the text."""


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    # Each call's name and the text of its arguments.
    raw_calls: list = field(default_factory=list)
    finish_reason: str | None = None
    ids: list = field(default_factory=list, compare=False)
    stop_reason: str | None = field(default=None, compare=False)
    text: str = field(default="", compare=False)

    @property
    def calls(self):
        return [(name, json.loads(text, parse_constant=_refuse)) for name, text in self.raw_calls]

    @property
    def parts(self):
        return self.reasoning, self.content, self.calls, self.finish_reason


def _refuse(constant):
    raise ValueError(f"JSON has no {constant}")


def read(plan, pieces, finish_reason="stop"):
    reader = plan.reader()
    answer = Answer(text="".join(pieces))
    for place, piece in enumerate(pieces):
        for event in reader.feed(piece, finish_reason if place == len(pieces) - 1 else None):
            match event:
                case Reasoning(text):
                    answer.reasoning += text
                case Content(text):
                    answer.content += text
                case CallStart(name, call_id):
                    answer.raw_calls.append([name, ""])
                    answer.ids.append(call_id)
                case Arguments(text):
                    answer.raw_calls[-1][1] += text
    answer.finish_reason = reader.finish_reason
    answer.stop_reason = reader.stop_reason
    return answer


def write_calls(chat_format, *calls):
    listed = [
        {"id": f"call{place:05}", "function": {"name": name, "arguments": arguments}}
        for place, (name, arguments) in enumerate(calls)
    ]
    return chat_format.write_calls(listed)


class Speaker:
    def __init__(self, folder, markers_are):
        """The markers are "special" tokens, "added" ones, or "ordinary" text."""
        write_byte_level_tokenizer(folder)
        self.reference = AutoTokenizer.from_pretrained(folder)
        if markers_are != "ordinary":
            self.reference.add_tokens(MARKER_TOKENS, special_tokens=markers_are == "special")
        self.reference.save_pretrained(folder)
        self.encode = cache(partial(self.reference.encode, add_special_tokens=False))
        self.tokenizer = Tokenizer(folder)
        self.size = len(self.reference)
        limits = Limits(1 << 20, 1, 1, max_logprobs=0, block_size=16, vocab_size=self.size)
        self._intake = Intake(self.tokenizer, limits, {EOS}, seed=0)

    def plan(
        self, chat_format, schemas=WEATHER, prompt="", choice="auto", parallel=True, continued="", **sampling
    ):
        listed = [{"function": {"name": name, "parameters": each}} for name, each in schemas.items()]
        tools = Tools.read(Conversation([], listed, choice, parallel))
        params = SamplingParams(**{"max_tokens": None} | sampling)
        chat_format = FORMATS.get(chat_format, chat_format)
        plan = plan_answer(chat_format, tools, prompt, params, self.tokenizer, continued)
        return pickle.loads(pickle.dumps(plan))

    def recite(self, plan, text):
        """The model writes the text and then ends. Raises RefusedError if the grammar does not let it."""
        token_ids = [*self.encode(text), EOS]

        def choose(allowed, place):
            if allowed is not None and not allowed >> token_ids[place] & 1:
                raise RefusedError(f"refused after {self.reference.decode(token_ids[:place])!r}")
            return token_ids[place]

        answer, length = self.run(plan, choose)
        if length < len(token_ids) - 1 and answer.finish_reason == "tool_calls" and not plan.params.stop:
            raise RefusedError(f"ended after {answer.text!r}")
        return answer

    def walk(self, plan, source, hints):
        """Takes random allowed tokens, and follows texts from the groups of `hints` for a random while."""
        groups = [[[EOS]], *([self.encode(hint) for hint in group] for group in hints)]
        pending = []

        def choose(allowed, _place):
            if not (pending and allowed >> pending[0] & 1) or source.random() < 0.02:
                any_token = [[int(each)] for each in np.flatnonzero(members_of(allowed, self.size))]
                possible = ([each for each in group if allowed >> each[0] & 1] for group in groups)
                pending[:] = source.choice(source.choice([any_token, *filter(None, possible)]))
            return pending.pop(0)

        return self.run(plan, choose)[0]

    def run(self, plan, choose):
        # As on the way through Triton.
        params = SamplingParams(**json.loads(json.dumps(plan.params.model_dump(exclude_defaults=True))))
        (request,) = self._intake.accept([40], params)
        pieces = []
        while not request.ended:
            request.append(choose(request.sequence.allowed, len(pieces)), None)
            output = request.take_output()
            pieces.append(output.text)
            if request.matcher and not request.ended:
                request.constrain(request.matcher.allowed())
        answer = read(plan, pieces, request.finish_reason)
        assert answer == read(plan, ["".join(pieces)], request.finish_reason)
        answer.stop_reason = answer.stop_reason or output.stop_reason
        return answer, len(pieces)
