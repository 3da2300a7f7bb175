"""Reads messages in any form that OpenAI's API takes into one form, with each result beside its call."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from npu_runtime.chat.escapes import Escaper
from npu_runtime.chat.image_parts import IMAGE_TYPES, ImageParts
from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.validation import quote

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_KEYS = {
    *("role", "content", "refusal", "name", "tool_calls", "function_call", "tool_call_id"),
    *REASONING_KEYS,
}


@dataclass
class Call:
    id: str
    name: str
    # The arguments as the client wrote them, and as an object if they are one.
    text: str
    arguments: dict[str, Any] | None
    result: "Message | None" = None


@dataclass
class Message:
    role: str
    content: str = ""
    name: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    # Keys that only some template knows.
    extras: dict[str, Any] = field(default_factory=dict)


def read_history(messages: Any, escaper: Escaper, images: ImageParts | None = None) -> list[Message]:
    """A tool's message stays in the list only if it answers no call of the assistant's message before it.

    Without `images`, which collects them, an image is refused.
    """
    if not (isinstance(messages, list | tuple) and messages):
        raise InvalidRequestError(f"'messages' must be a list of at least one message, not {quote(messages)}")
    history: list[Message] = []
    results: list[Message] = []
    for given in messages:
        message = _read_message(given, escaper, images)
        if message.role == "tool":
            results.append(message)
        else:
            history += _attach_results(results, history[-1].calls if history else [])
            history.append(message)
            results = []
    history += _attach_results(results, history[-1].calls if history else [])
    _fill_in_ids(history)
    return history


def _read_message(given: Any, escaper: Escaper, images: ImageParts | None) -> Message:
    keys = _without_nulls(given)
    role = _ROLES.get(str(keys.get("role")).lower())
    if role is None:
        raise InvalidRequestError(f"a message needs a 'role' from {', '.join(_ROLES)}, unlike {quote(given)}")
    if "content" not in keys and role in ("system", "user"):
        raise InvalidRequestError(f"a message needs 'content', unlike {quote(given)}")
    if "audio" in keys:
        raise UnsupportedRequestError("only text is supported in a message, not 'audio'")
    calls = _as_list(keys.get("tool_calls", []))
    if "function_call" in keys:
        calls = [*calls, {"function": keys["function_call"]}]
    if calls and role != "assistant":
        raise InvalidRequestError(f"only the assistant's messages can have 'tool_calls', not the {role}'s")

    runs, marks, thoughts = _read_parts(keys.get("content", []), images)
    if refusal := _text_at(keys, "refusal"):
        runs[-1] = [*filter(None, runs[-1]), refusal]
    # Clients send the same reasoning under several of these keys.
    thoughts += [_text_at(keys, key) for key in REASONING_KEYS]
    escape_content = escaper.text_with_tags if role in ("system", "assistant") else escaper.text
    texts = [escape_content("\n".join(run)) for run in runs]
    return Message(
        role=role,
        content="".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True)),
        name=escaper.text(_text_at(keys, "name")),
        reasoning=escaper.text("\n".join(dict.fromkeys(filter(None, thoughts)))),
        calls=[_read_call(call, escaper) for call in calls],
        call_id=escaper.text(str(keys.get("tool_call_id", ""))),
        extras=escaper.value({key: value for key, value in keys.items() if key not in _KNOWN_KEYS}),
    )


def _without_nulls(given: Any) -> dict[str, Any]:
    """In Python, a history may hold the objects that a client library returned."""
    keys = given.model_dump() if isinstance(given, BaseModel) else given
    if not isinstance(keys, Mapping):
        return {}
    return {key: value for key, value in keys.items() if value is not None}


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _text_at(keys: dict[str, Any], key: str) -> str:
    text = keys.get(key, "")
    if not isinstance(text, str):
        raise InvalidRequestError(f"a message's {key!r} must be text, not {quote(text)}")
    return text


def _read_parts(content: Any, images: ImageParts | None) -> tuple[list[list[str]], list[str], list[str]]:
    """Returns the content's runs of texts, the marks of the images between those, and its reasoning."""
    runs: list[list[str]] = [[]]
    marks = []
    thoughts = []
    for part in _as_list(content):
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                runs[-1].append(text)
            case {"type": "refusal", "refusal": str(text)}:
                runs[-1].append(text)
            case {"type": str(kind)} if images and kind in IMAGE_TYPES:
                marks.append(images.mark(part))
                runs.append([])
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": str(kind)} if kind not in ("text", "refusal", "thinking"):
                supported = "text and images are" if images else "text is"
                raise UnsupportedRequestError(f"only {supported} supported in a message, not {quote(kind)}")
            case _:
                raise InvalidRequestError(f"a message's 'content' must be text, not {quote(part)}")
    return runs, marks, thoughts


def _read_call(given: Any, escaper: Escaper) -> Call:
    keys = _without_nulls(given)
    match keys:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}}:
            arguments = {"input": text}
        case _:
            raise InvalidRequestError(f"a tool call needs a function's name and arguments: {quote(given)}")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    if arguments.strip() in ("", "null"):
        arguments = "{}"
    return Call(
        id=escaper.text(str(keys.get("id", ""))),
        name=escaper.text(name),
        text=escaper.text(arguments),
        arguments=_read_arguments(arguments, escaper),
    )


def _read_arguments(text: str, escaper: Escaper) -> dict[str, Any] | None:
    """None for anything but a JSON object. A model may have written it, and clients send it back for ever."""
    try:
        parsed = json.loads(text)
        # JSON can spell half of a surrogate pair, and a number that no float holds.
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
        return dict(escaper.value(parsed)) if isinstance(parsed, dict) else None
    except (ValueError, RecursionError):
        return None


def _attach_results(results: list[Message], calls: list[Call]) -> list[Message]:
    """Matches by id, and then in order. Returns the results that are left over."""
    calls_by_id: dict[str, deque[Call]] = defaultdict(deque)
    for call in calls:
        calls_by_id[call.id].append(call)
    unmatched: deque[Message] = deque()
    for result in results:
        if waiting := calls_by_id[result.call_id]:
            waiting.popleft().result = result
        else:
            unmatched.append(result)
    for call in calls:
        if unmatched and call.result is None:
            call.result = unmatched.popleft()
    return list(unmatched)


def _fill_in_ids(history: list[Message]) -> None:
    """The older `function_call` has no id. One is made from its place, so it is the same in every turn."""
    for position, message in enumerate(history):
        if message.role == "tool":
            message.call_id = message.call_id or f"call_{position}"
        for index, call in enumerate(message.calls):
            call.id = call.id or f"call_{position}_{index}"
            if call.result:
                call.result.call_id = call.id
