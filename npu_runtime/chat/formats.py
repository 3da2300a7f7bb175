"""How each family of models writes its reasoning and its tool calls.

One description serves the reader, the grammar and the writing of earlier calls. Its texts are phrases, in the
notation of `phrases.py`: NAME, ID, INDEX, KEY and IS_TEXT are slots, and "(a or b)" is a choice.
"""
# DeepSeek's markers have wide bars.
# ruff: noqa: RUF001

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npu_runtime.chat.phrases import write_phrase
from npu_runtime.errors import ConfigError
from npu_runtime.validation import choose_from, quote

# An entry of `tool_calls` in OpenAI's form. Its arguments are an object, or any text.
WrittenCall = Mapping[str, Any]


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    # Markers that may stand before the content or a call, and that say nothing more.
    layout: tuple[str, ...] = ()
    # Markers after which reasoning, content or a call may begin anew.
    content_ends: tuple[str, ...] = ()
    # The layout that a grammar allows before structured content, and before a forced call. Each entry lists
    # the markers of which one comes next, and "" stands for none.
    before_content: tuple[tuple[str, ...], ...] = ()
    before_call: tuple[tuple[str, ...], ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        return self.start, self.end, *self.layout, *self.content_ends


@dataclass(frozen=True)
class ArgumentTags:
    """Each argument stands between tags of its own. Text has no quotes there, and other values are JSON."""

    start: str
    end: str
    # Layout on each side of a value.
    padding: str = ""
    # For a family that forgets `end`: the texts that show that the next argument begins, and that the block
    # of calls has ended. Text cannot contain them.
    implied_ends: tuple[str, str] | tuple[()] = ()


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is: marker, begin, then head, arguments and tail for each call, and end."""

    marker: str
    head: str
    tail: str = ""
    begin: str = ""
    separator: str = ""
    end: str = ""
    # Without tags, the arguments are one JSON object.
    tags: ArgumentTags | None = None
    # If set, each call is a block of its own, and this text stands between the blocks.
    between_blocks: str | None = None
    # Whether a model that keeps to its template writes no marker.
    marker_is_rare: bool = False
    # Markers that models add after a block, and that say nothing.
    stray: tuple[str, ...] = ()
    # A call's id, where RANDOM stands for that many letters and digits.
    id_form: str = "call_RANDOM"
    id_length: int = 24

    @property
    def head_is_marked(self) -> bool:
        """Whether a call's head shows by itself that a call begins, so that the marker may be missing."""
        return self.head.lstrip().startswith("<") or not self.marker

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, which holds the name and the arguments."""
        return self.head.startswith("{")

    @property
    def texts(self) -> tuple[str, ...]:
        tags = (self.tags.start, self.tags.end) if self.tags else ()
        return self.marker, self.begin, self.head, *tags, self.tail, self.separator, self.end, *self.stray

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = []
        for index, call in enumerate(calls):
            function = call["function"]
            slots = {"NAME": function["name"], "ID": call.get("id") or "", "INDEX": str(index)}
            arguments = self._write_arguments(function["arguments"])
            written.append(write_phrase(self.head, slots) + arguments + write_phrase(self.tail, slots))
        before = ("" if self.marker_is_rare else write_phrase(self.marker)) + write_phrase(self.begin)
        end = write_phrase(self.end)
        if self.between_blocks is None:
            return before + write_phrase(self.separator).join(written) + end
        return self.between_blocks.join(before + call + end for call in written)

    def _write_arguments(self, arguments: Mapping[str, Any] | str) -> str:
        tags = self.tags
        if tags is None or isinstance(arguments, str):
            return _text_of(arguments)
        written = []
        for key, value in arguments.items():
            start = write_phrase(tags.start, {"KEY": key, "IS_TEXT": json.dumps(isinstance(value, str))})
            written.append(start + tags.padding + _text_of(value) + tags.padding + tags.end)
        return "".join(written)


def _text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


THINK = ReasoningFormat("<think>", "</think>")
THINK_AND_RESPOND = ReasoningFormat(
    "<think>", "</think>", ("<response>",), ("</response>",), before_content=(("<response>", ""),)
)
GRANITE_THOUGHTS = ReasoningFormat("Here is my thought process:", "Here is my response:")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
CHANNELS = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    layout=(
        "<|start|>assistant",
        "<|channel|>final",
        "<|channel|>commentary",
        # The model sometimes makes a call in this channel, whose recipient then follows the space.
        "<|channel|>analysis ",
        "<|constrain|>json",
        "<|constrain|>JSON",
        "<|message|>",
    ),
    content_ends=("<|end|>", "<|return|>"),
    before_content=(
        ("<|start|>assistant", ""),
        ("<|channel|>final",),
        ("<|constrain|>json", ""),
        ("<|message|>",),
    ),
    before_call=(("<|start|>assistant", ""), ("<|channel|>commentary", "<|channel|>analysis ", "")),
)

_JSON_HEAD = '{"name": "NAME", ("arguments" or "parameters"): '
# After a marker, a call in JSON may have its keys in the other order, or have no arguments.
BEFORE_EARLY_ARGUMENTS = '("arguments" or "parameters"): '
AFTER_EARLY_ARGUMENTS = ', "name": "NAME"'
WITHOUT_ARGUMENTS = '"NAME"}'
HERMES = CallFormat("<tool_call>\n", _JSON_HEAD, tail="}", end="\n</tool_call>", between_blocks="\n")
QWEN_XML = CallFormat(
    marker="<tool_call>\n",
    head="<function=NAME>",
    tags=ArgumentTags(
        "\n<parameter=KEY>",
        "</parameter>",
        padding="\n",
        implied_ends=("\n<parameter=", "\n</function>\n</tool_call>"),
    ),
    tail="\n</function>",
    end="\n</tool_call>",
    between_blocks="\n",
)
LLAMA = CallFormat(
    marker="<|python_tag|>",
    marker_is_rare=True,
    head='{( or "type": "function",)"name": "NAME", ("parameters" or "arguments"): ',
    tail="}",
    separator="(; or , or )",
)
# Granite 3.1 often spells its marker with ordinary tokens, and without the bars.
GRANITE = CallFormat(
    "(<|tool_call|> or <tool_call>)",
    _JSON_HEAD,
    tail="}",
    begin="([ or )",
    separator=", ",
    end="]",
    stray=("</tool_call>",),
)
DEEPSEEK_V3 = CallFormat(
    marker="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3, head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", tail="<｜tool▁call▁end｜>", separator=""
)
DEEPSEEK_V32 = CallFormat(
    marker="<｜DSML｜function_calls>",
    head='\n<｜DSML｜invoke name="NAME">',
    tags=ArgumentTags('\n<｜DSML｜parameter name="KEY" string="IS_TEXT">', "</｜DSML｜parameter>"),
    tail="\n</｜DSML｜invoke>",
    end="\n</｜DSML｜function_calls>",
)
MISTRAL_LIST = replace(
    GRANITE, marker="[TOOL_CALLS]", stray=(), tail='(, "id": "ID" or )}', id_form="RANDOM", id_length=9
)
MISTRAL = CallFormat(
    "[TOOL_CALLS]", "NAME([CALL_ID]ID or )([ARGS] or )", between_blocks="", id_form="RANDOM", id_length=9
)
GLM_45 = CallFormat(
    marker="<tool_call>",
    head="NAME",
    tags=ArgumentTags("\n<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"),
    end="\n</tool_call>",
    between_blocks="\n",
)
GLM_47 = replace(
    GLM_45,
    tags=ArgumentTags("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
    end="</tool_call>",
    between_blocks="",
)
KIMI = CallFormat(
    marker="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
    id_form="functions.NAME:INDEX",
)
MINIMAX = CallFormat(
    marker="<minimax:tool_call>",
    head='\n<invoke name="NAME">',
    tags=ArgumentTags('\n<parameter name="KEY">', "</parameter>"),
    tail="\n</invoke>",
    end="\n</minimax:tool_call>",
)
# The channel may also stand before the recipient, where it is layout of CHANNELS.
GPT_OSS = CallFormat(
    marker="",
    head=" to=functions.NAME(<|channel|>commentary  or )( or <|constrain|>)(json or )<|message|>",
    tail="<|call|>",
    separator="<|start|>assistant( or <|channel|>commentary)",
)

# A template has the first format whose sign it contains.
_CALL_SIGNS = (
    ("<|channel|>", GPT_OSS),
    ("｜DSML｜", DEEPSEEK_V32),
    ("<minimax:tool_call>", MINIMAX),
    ("<|tool_calls_section_begin|>", KIMI),
    ("</arg_key><arg_value>", GLM_47),
    ("<arg_key>", GLM_45),
    ("<parameter=", QWEN_XML),
    ("[ARGS]", MISTRAL),
    ("[TOOL_CALLS]", MISTRAL_LIST),
    ("<|tool_call|>", GRANITE),
    ("<tool_call>", HERMES),
    ('"parameters": dictionary of argument name', LLAMA),
    ("<|python_tag|>", LLAMA),
)
_REASONING_SIGNS = (
    ("<|channel|>", CHANNELS),
    ("<response></response>", THINK_AND_RESPOND),
    ("Here is my thought process:", GRANITE_THOUGHTS),
    ("[THINK]", MISTRAL_THINK),
    ("think>", THINK),
)

# vLLM's names. Where one covers several formats, the template chooses, and the first is the default.
TOOL_CALL_PARSERS = {
    "hermes": (HERMES,),
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "deepseek_v32": (DEEPSEEK_V32,),
    "granite": (GRANITE,),
    "granite4": (HERMES,),
    "mistral": (MISTRAL_LIST, MISTRAL),
    "glm45": (GLM_45, GLM_47),
    "glm47": (GLM_47,),
    "kimi_k2": (KIMI,),
    "minimax_m2": (MINIMAX,),
    "openai": (GPT_OSS,),
}
REASONING_PARSERS = {
    "deepseek_r1": (THINK,),
    "deepseek_v3": (THINK,),
    "qwen3": (THINK,),
    "glm45": (THINK,),
    "kimi_k2": (THINK,),
    "minimax_m2": (THINK,),
    "granite": (GRANITE_THOUGHTS, THINK_AND_RESPOND),
    "mistral": (MISTRAL_THINK,),
    "openai_gptoss": (CHANNELS,),
}


@dataclass(frozen=True)
class ChatFormat:
    # None if neither the template nor a setting names a format.
    calls: CallFormat | None
    reasoning: ReasoningFormat | None

    @property
    def calls_or_default(self) -> CallFormat:
        """A forced call needs some format, and Hermes' is the one that most models have seen."""
        return self.calls or HERMES

    def write_calls(self, calls: Sequence[WrittenCall]) -> str:
        """The text of an earlier message's `tool_calls`, for a template that leaves them out."""
        return self.calls_or_default.write(calls)


def recognise(
    template_text: str | None, tool_call_parser: str | None = None, reasoning_parser: str | None = None
) -> ChatFormat:
    """Finds the formats that the template writes, unless a parser's name says otherwise."""
    template = template_text or ""
    calls = _recognise_calls(template)
    if tool_call_parser:
        named_calls = TOOL_CALL_PARSERS[_known_name("tool_call_parser", tool_call_parser, TOOL_CALL_PARSERS)]
        calls = calls if calls in named_calls else named_calls[0]
    reasoning = next((each for sign, each in _REASONING_SIGNS if sign in template), None)
    if reasoning_parser:
        named = REASONING_PARSERS[_known_name("reasoning_parser", reasoning_parser, REASONING_PARSERS)]
        reasoning = reasoning if reasoning in named else named[0]
    elif calls == GPT_OSS:
        reasoning = CHANNELS
    return ChatFormat(calls, reasoning)


def _recognise_calls(template: str) -> CallFormat | None:
    if DEEPSEEK_V3.marker in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    return next((each for sign, each in _CALL_SIGNS if sign in template), None)


def _known_name(key: str, given: str, parsers: Mapping[str, object]) -> str:
    name = given.strip().lower()
    if name not in parsers:
        raise ConfigError(f"{key!r} cannot be {quote(given)}: {choose_from(given, parsers)}")
    return name
