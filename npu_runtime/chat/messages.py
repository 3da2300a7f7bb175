"""Messages as the ensemble step `chat_template` reads them. Every other chat goes through history.py."""

from typing import Any

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError
from npu_runtime.validation import parse_json_object, quote

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_messages(messages: Any) -> list[dict[str, Any]]:
    if not (isinstance(messages, list) and messages):
        raise InvalidRequestError(f"'messages' must be a list of at least one message, not {quote(messages)}")
    return [_read_message(message) for message in messages]


def _read_message(message: Any) -> dict[str, Any]:
    role = str(message.get("role")).lower() if isinstance(message, dict) else None
    if role not in _ROLES:
        raise InvalidRequestError(
            f"a message needs a 'role' from {', '.join(_ROLES)}, unlike {quote(message)}"
        )
    read = {key: value for key, value in message.items() if value is not None}
    if "tool_calls" in read:
        read["tool_calls"] = _read_calls(read["tool_calls"])
    elif "content" not in read and role != "assistant":
        raise InvalidRequestError(f"a message needs 'content', unlike {quote(message)}")
    return read | {"role": _ROLES[role], "content": _text_of(read.get("content", ""))}


def _text_of(content: Any) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise UnsupportedRequestError(f"only text is supported in a message, not {quote(kind)}")
            case _:
                raise InvalidRequestError(f"a message's 'content' must be text, not {quote(part)}")
    return "\n".join(texts)


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    """Templates take a call's arguments as an object."""
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        match call:
            case {"function": {"name": str(name), "arguments": str() | dict() as given}}:
                if isinstance(given, str):
                    given = parse_json_object(given or "{}", "a tool call's 'arguments'", InvalidRequestError)
                read.append({**call, "function": {"name": name, "arguments": given}})
            case _:
                raise InvalidRequestError(f"a tool call needs a function's name and arguments: {quote(call)}")
    return read
