"""The functions that an answer may call."""

import re
from dataclasses import dataclass
from typing import Any

from npu_runtime.chat.conversation import Conversation
from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import quote

LONGEST_NAME = 256
# llguidance fails an answer at a place with 2,000 ways to go on.
_MOST_TOOLS = 1500
# The formats end a name with one of these characters, or with whitespace.
_NAME = re.compile(r'[^\x00-\x1f\ud800-\udfff"\\<>\[\]{}]+')


@dataclass(frozen=True)
class Tools:
    # The schema of each function's arguments, by its name. A choice of one function leaves only that one.
    schemas: dict[str, dict[str, Any]]
    # Whether the answer must call a function.
    forced: bool
    # Whether the answer may make more than one call.
    parallel: bool

    @classmethod
    def read(cls, conversation: Conversation) -> "Tools | None":
        """Checks the tools and the choice among them. Returns None if the answer is to call nothing."""
        if not isinstance(conversation.tools, list | tuple):
            raise InvalidRequestError(f"'tools' must be a list, not {quote(conversation.tools)}")
        if len(conversation.tools) > _MOST_TOOLS:
            raise InvalidRequestError(
                f"there are {len(conversation.tools)} tools, but the limit is {_MOST_TOOLS}"
            )
        schemas = dict(map(_read_tool, conversation.tools))
        parallel = conversation.parallel_tool_calls
        choice = conversation.tool_choice
        match choice.lower() if isinstance(choice, str) else choice:
            case "none":
                return None
            case "auto":
                return cls(schemas, forced=False, parallel=parallel) if schemas else None
            case "required" if schemas:
                return cls(schemas, forced=True, parallel=parallel)
            case {"function": {"name": str(name)}} if name in schemas:
                return cls({name: schemas[name]}, forced=True, parallel=False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}} if allowed:
                names = [_read_tool(tool)[0] for tool in allowed]
                if schemas.keys() >= set(names):
                    return cls({name: schemas[name] for name in names}, mode == "required", parallel)
        raise InvalidRequestError(
            f"'tool_choice' cannot be {quote(choice)}: "
            "it is none or auto, or with 'tools' required or one of them"
        )


def _read_tool(tool: Any) -> tuple[str, dict[str, Any]]:
    match tool:
        case {"function": {"name": str(name)} as function}:
            schema = function.get("parameters") or {"additionalProperties": False}
            if isinstance(schema, dict):
                return _check_name(name), schema
    raise InvalidRequestError(
        f"a tool is a function with a name and a schema of parameters, not {quote(tool)}"
    )


def _check_name(name: str) -> str:
    if len(name) > LONGEST_NAME or name != name.strip() or not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"a tool cannot be named {quote(name)}: a name has 1 to {LONGEST_NAME} characters, "
            "and no quotes, backslashes, brackets or spaces at its ends"
        )
    return name
