"""Plans how a chat's answer is generated and how it is read."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npu_runtime.chat.formats import THINK, CallFormat, ChatFormat, ReasoningFormat
from npu_runtime.chat.grammar import AnswerShape, write_grammar
from npu_runtime.chat.phrases import openings_of
from npu_runtime.chat.reader import AnswerReader, ReadingRules
from npu_runtime.chat.tools import Tools
from npu_runtime.engine.sections import WHITESPACE
from npu_runtime.errors import InvalidRequestError
from npu_runtime.sampling.markers import IN_REASONING, Markers, Place
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.sampling.structure import Structure

if TYPE_CHECKING:
    from npu_runtime.engine.tokenizer import Tokenizer


@dataclass(frozen=True)
class AnswerPlan:
    # What the engine is to run, with the grammar and the markers.
    params: SamplingParams
    rules: ReadingRules

    def reader(self) -> AnswerReader:
        """Each of the `n` answers needs a reader of its own."""
        return AnswerReader(self.rules)


def plan_answer(
    chat_format: ChatFormat,
    tools: Tools | None,
    prompt_text: str,
    params: SamplingParams,
    tokenizer: "Tokenizer",
    continued: str = "",
) -> AnswerPlan:
    """`continued` is the content of the last message, if the answer continues it."""
    content = params.structured_outputs
    reasoning = chat_format.reasoning or THINK
    calls = chat_format.calls_or_default
    place = _place_after(prompt_text, continued, reasoning)
    is_bound = content is not None or (tools is not None and tools.forced)
    # Free text may always begin with reasoning, and a bound answer only if the model is known to reason.
    may_reason = (
        not is_bound or place in IN_REASONING or (place == "start" and chat_format.reasoning is not None)
    )

    if not may_reason and not tools:
        # The structure alone says what the answer may begin with, so no whitespace is layout.
        place = "start"
    content_ends = () if is_bound or calls.marker_is_rare else reasoning.content_ends

    marker_fields: dict[str, tuple[str, ...]] = {}
    if may_reason:
        marker_fields |= {
            "reasoning_starts": (reasoning.start,),
            "reasoning_ends": (reasoning.end,),
            "layout": (reasoning.end, *reasoning.layout, *(calls.stray if tools else ())),
            "content_ends": content_ends,
        }
    if tools:
        marker_fields |= _call_starts(calls, is_bound, has_content_ends=bool(content_ends))
    described = "\n".join([*(reasoning.texts if may_reason else ()), *(calls.texts if tools else ())])
    marker_fields["special_tokens"] = tuple(sorted(filter(described.__contains__, tokenizer.special_tokens)))
    markers = Markers.model_validate({"place": place, **marker_fields})

    budget = params.thinking_token_budget
    # A budget that cannot run out would only slow the answer down.
    has_budget = budget is not None and may_reason and budget < (params.max_tokens or math.inf)
    needs_markers = params.stop or markers.special_tokens or has_budget
    changes: dict[str, object] = {
        "markers": markers if needs_markers else None,
        "thinking_token_budget": budget if has_budget else None,
    }
    schemas: dict[str, object] = {}
    if tools or (content and may_reason):
        if not params.detokenize:
            raise InvalidRequestError(
                "calls and reasoning are read from the text, so 'detokenize' must be true"
            )
        shape = AnswerShape(
            markers,
            reasoning if may_reason else THINK,
            calls,
            content,
            forced=bool(tools and tools.forced),
            parallel=bool(tools and tools.parallel),
        )
        grammar, schemas = write_grammar(shape, tools)
        # The engine checks its size, against the limit of its own settings.
        changes["structured_outputs"] = Structure.model_construct(grammar=grammar)
    rules = ReadingRules(
        markers,
        calls,
        schemas,
        parallel=bool(tools and tools.parallel),
        checks_calls=content is not None and (calls.marker_is_rare or content.json_schema is None),
        call_starts_in_reasoning=_marked_starts(calls) if tools and calls.marker else (),
        is_bound=is_bound,
        stop=params.stop,
        include_stop=params.include_stop_str_in_output,
    )
    return AnswerPlan(params.model_copy(update=changes), rules)


def _place_after(prompt_text: str, continued: str, reasoning: ReasoningFormat) -> Place:
    prompt = prompt_text.rstrip(WHITESPACE)
    if prompt.endswith(reasoning.start):
        return "reasoning"
    if continued.lstrip(WHITESPACE).startswith(reasoning.start) and reasoning.end not in continued:
        return "begun_reasoning"
    return "opening" if prompt.endswith(reasoning.end) else "start"


def _marked_starts(calls: CallFormat) -> tuple[str, ...]:
    return openings_of(calls.marker) + (openings_of(calls.head) if calls.head_is_marked else ())


def _call_starts(calls: CallFormat, is_bound: bool, has_content_ends: bool) -> dict[str, tuple[str, ...]]:
    marked = _marked_starts(calls)
    # A model whose calls are JSON may leave out the marker before its first call.
    may_be_bare = calls.is_json and (calls.marker_is_rare or not (is_bound or has_content_ends))
    bare = openings_of(calls.begin) + openings_of(calls.head) if may_be_bare else ()
    # Content of a given structure may quote a marker. And without a marker, only an opening shows a call.
    if is_bound or not calls.marker:
        return {"opening_call_starts": marked + bare}
    return {"call_starts": marked, "opening_call_starts": bare}
