"""Tool calls as Qwen's models write them: JSON, or the tags of Qwen3-Coder and Qwen3.5."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import quote

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
# Followed in a row. They may form a circle.
_MOST_REFERENCES = 1


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Tools:
    schemas: dict[str, dict[str, Any]]  # of the arguments, by the function's name
    forced: list[str]  # the functions of which one must be called
    several: bool

    @classmethod
    def read(cls, tools: list[Any], choice: str | dict[str, Any], several: bool) -> "Tools | None":
        """None if the answer is to call nothing."""
        schemas = dict(map(_read_tool, tools))
        match choice:
            case "none":
                return None
            case "auto":
                return cls(schemas, [], several) if schemas else None
            case "required" if schemas:
                return cls(schemas, list(schemas), several)
            case {"function": {"name": str(name)}} if name in schemas:
                return cls(schemas, [name], several=False)
        raise InvalidRequestError(
            f"'tool_choice' cannot be {quote(choice)}: "
            "it is none or auto, or with 'tools' required or one of them"
        )

    def grammar(self, is_added_token: Callable[[str], bool]) -> str:
        """For forced calls. Each schema stays a document of its own, so that its references hold."""
        # To llguidance such a token is no text, and is written without quotes.
        start, end = (tag if is_added_token(tag) else json.dumps(tag) for tag in (CALL_START, CALL_END))
        lines = [
            'start: call ("\\n" call)*' if self.several else "start: call",
            f'call: {start} "\\n" function "}}\\n" {end}',
            "function: " + " | ".join(f"function_{index}" for index in range(len(self.forced))),
        ]
        for index, name in enumerate(self.forced):
            opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            schema = json.dumps({"type": "object", **self.schemas[name], "x-guidance": layout})
            lines.append(f"function_{index}: {opening} %json {schema}")
        return "\n".join(lines)

    def parse(self, text: str) -> ToolCall | None:
        """What stands between a call's tags; None if that is no call."""
        if tagged := _FUNCTION.match(text.strip()):
            return ToolCall(
                tagged[1], json.dumps(self._tagged_arguments(*tagged.groups()), ensure_ascii=False)
            )
        match _json_or_text(text):
            case {"name": str(name)} as call:
                arguments = call.get("arguments") or {}
                return ToolCall(
                    name,
                    arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
                )
        return None

    def _tagged_arguments(self, function: str, text: str) -> dict[str, Any]:
        """Values have no quotes, so the schema says which are text."""
        arguments = {}
        for part in text.split("<parameter=")[1:]:
            name, _, rest = part.partition(">")
            value = rest.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
            root = self.schemas.get(function, {})
            kinds = _kinds_of(_child(_child(root, "properties"), name), root, _MOST_REFERENCES)
            read = _PYTHON_CONSTANTS.get(value, _json_or_text(value))
            arguments[name] = value if "string" in kinds and not (read is None and "null" in kinds) else read
        return arguments


def _read_tool(tool: Any) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"function": {"name": str(name)} as function} if isinstance(
            function.get("parameters") or {}, dict
        ):
            return name, function.get("parameters") or {"additionalProperties": False}
    raise InvalidRequestError(
        f"a tool is a function with a name and a schema of parameters, not {quote(tool)}"
    )


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _kinds_of(schema: Any, root: Any, references: int) -> set[str]:
    """Which of "string" and "null" a value may be."""
    match schema:
        case {"type": kinds}:
            return {kind for kind in ("string", "null") if kind in str(kinds)}
        case {"enum": [*values]}:
            return {"null" if each is None else "string" for each in values if isinstance(each, str | None)}
        case {"const": str()}:
            return {"string"}
        case {"$ref": str(pointer)} if references:
            return _kinds_of(reduce(_child, pointer.split("/")[1:], root), root, references - 1)
        case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
            return {kind for option in options for kind in _kinds_of(option, root, references)}
    return set()


def _json_or_text(text: str) -> Any:
    try:
        # `int` refuses NaN and Infinity, which JSON lacks.
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return text
