"""What a chat request says, apart from its sampling parameters."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conversation:
    """The messages, tools and choice are in the form of OpenAI's chat completions, and not yet checked."""

    messages: list[Any]
    tools: list[Any] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # Variables for the chat template, such as `enable_thinking`.
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
