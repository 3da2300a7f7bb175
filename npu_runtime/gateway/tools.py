"""Tool calls as Qwen's models write them: JSON, or the tags of Qwen3-Coder and Qwen3.5."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import quote

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^<>\n]+)>(.*)</function>", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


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

    def grammar(self) -> str:
        """For forced calls. Each schema stays a document of its own, so that its references hold."""
        lines = [
            'start: call ("\\n" call)*' if self.several else "start: call",
            "call: " + " | ".join(f"call_{index}" for index in range(len(self.forced))),
        ]
        for index, name in enumerate(self.forced):
            opening = json.dumps(f'{CALL_START}\n{{"name": {json.dumps(name)}, "arguments": ')
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            schema = json.dumps({"type": "object", **self.schemas[name], "x-guidance": layout})
            lines.append(f"call_{index}: {opening} %json {schema} " + json.dumps("}\n" + CALL_END))
        return "\n".join(lines)

    def parse(self, text: str) -> ToolCall | None:
        """What stands between a call's tags; None if that is no call."""
        if tagged := _FUNCTION.match(text.strip()):
            return ToolCall(
                tagged[1], json.dumps(self._tagged_arguments(*tagged.groups()), ensure_ascii=False)
            )
        match _json_or_text(text):
            case {"name": str(name)} as call:
                arguments = call.get("arguments", {})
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
            is_text = _may_be_text(self.schemas.get(function, {}).get("properties"), name)
            arguments[name] = value if is_text else _PYTHON_CONSTANTS.get(value, _json_or_text(value))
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


def _may_be_text(properties: Any, name: str) -> bool:
    match properties.get(name) if isinstance(properties, dict) else None:
        case {"type": kinds}:
            return "string" in str(kinds)
        case {"anyOf": [*options]}:
            return any(_may_be_text({name: option}, name) for option in options)
    return False


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
