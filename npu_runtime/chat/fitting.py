"""Rewrites a history into the messages that one template shows in full."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any

from npu_runtime.chat.escapes import without_breaks
from npu_runtime.chat.history import REASONING_KEYS, Call, Message

CallWriter = Callable[[list[Call]], str]

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_BETWEEN_MESSAGES = "\n\n"


@dataclass(frozen=True)
class Habits:
    """Where a template departs from OpenAI's API. With the defaults, a history passes unchanged."""

    wants_content_parts: bool = False
    drops_names: bool = False

    wants_alternating_roles: bool = False
    wants_user_first: bool = False
    wants_some_user: bool = False
    wants_user_before_answer: bool = False

    drops_system: bool = False
    drops_late_system: bool = False
    drops_system_unless_user_is_last: bool = False

    drops_calls: bool = False
    garbles_later_calls: bool = False
    drops_parallel_calls: bool = False
    drops_content_beside_calls: bool = False
    wants_null_beside_calls: bool = False
    wants_short_ids: bool = False
    wants_arguments_as_text: bool = False
    takes_arguments_as_text: bool = False

    drops_results: bool = False
    drops_results_without_call: bool = False
    wants_result_names: bool = False


def fit_history(
    history: list[Message], habits: Habits, write_calls: CallWriter, add_generation_prompt: bool
) -> list[dict[str, Any]]:
    """`write_calls` gives the text in which the model would have made these calls."""
    messages: list[Message] = []
    for message in history:
        messages += _fit_calls(message, habits, write_calls)
        if message.calls and habits.garbles_later_calls and not habits.drops_calls:
            habits = replace(habits, drops_calls=True)
    messages = _fit_results(messages, habits)
    if habits.drops_names:
        messages = _name_speakers(messages)
    messages = _fit_system(messages, habits)
    messages = _add_empty_users(messages, habits, add_generation_prompt)
    if habits.wants_alternating_roles:
        messages = _merge_neighbours(messages)
    if habits.drops_system_unless_user_is_last:
        messages = _move_system_to_last_user(messages)
    return [_spell_message(message, habits) for message in messages]


def arguments_object(call: Call) -> dict[str, Any]:
    """Arguments that are no JSON object become the one value of an object."""
    return {"arguments": call.text} if call.arguments is None else call.arguments


def _fit_calls(message: Message, habits: Habits, write_calls: CallWriter) -> Iterator[Message]:
    """Yields the message, as several if need be, and the results of its calls."""
    if not message.calls:
        is_dropped = message.role == "tool" and habits.drops_results_without_call
        yield _results_as_user([message]) if is_dropped else message
    elif habits.drops_calls:
        content = "\n".join(filter(None, [message.content, write_calls(message.calls)]))
        yield replace(message, content=content, calls=[])
        yield from _results_of(message.calls, habits)
    else:
        if habits.drops_content_beside_calls:
            if message.content.strip():
                yield replace(message, reasoning="", calls=[])
            message = replace(message, content="")
        turns = [[call] for call in message.calls] if habits.drops_parallel_calls else [message.calls]
        for calls in turns:
            yield replace(message, calls=calls)
            yield from _results_of(calls, habits)
            message = replace(message, content="", reasoning="")


def _results_of(calls: list[Call], habits: Habits) -> Iterator[Message]:
    """In the order of the calls, which is all that most templates have to match them by."""
    for call in calls:
        if call.result:
            lacks_name = habits.wants_result_names and not call.result.name
            yield replace(call.result, name=call.name) if lacks_name else call.result


def _fit_results(messages: list[Message], habits: Habits) -> list[Message]:
    if not habits.drops_results:
        return messages
    fitted: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        fitted += [_results_as_user(run)] if role == "tool" else run
    return fitted


def _results_as_user(results: list[Message]) -> Message:
    texts = [f"<tool_response>\n{result.content}\n</tool_response>" for result in results]
    return Message("user", "\n".join(texts))


def _name_speakers(messages: list[Message]) -> list[Message]:
    """Where there are several users, says who speaks."""
    if len({message.name for message in messages if message.role == "user" and message.name}) < 2:
        return messages
    return [
        replace(message, content=f"{message.name}: {message.content}")
        if message.role == "user" and message.name
        else message
        for message in messages
    ]


def _fit_system(messages: list[Message], habits: Habits) -> list[Message]:
    """A late system message stays in its place, so that the prompt before it stays cached."""
    if not (habits.drops_system or habits.drops_late_system):
        return messages
    leading = [] if habits.drops_system else _leading_system(messages)
    others = [
        replace(message, role="user") if message.role == "system" else message
        for message in messages[len(leading) :]
    ]
    return [_merge(leading), *others] if leading else others


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _add_empty_users(messages: list[Message], habits: Habits, add_generation_prompt: bool) -> list[Message]:
    start = len(_leading_system(messages))
    roles = [message.role for message in messages[start:]]
    if (habits.wants_user_first and roles[:1] != ["user"]) or (
        habits.wants_some_user and "user" not in roles
    ):
        messages = [*messages[:start], Message("user"), *messages[start:]]
    last_role = next((message.role for message in reversed(messages) if message.role != "system"), None)
    if habits.wants_user_before_answer and add_generation_prompt and last_role not in ("user", "tool"):
        messages = [*messages, Message("user")]
    return messages


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for (role, has_calls), group in groupby(messages, key=lambda each: (each.role, bool(each.calls))):
        run = list(group)
        merged += run if has_calls or role == "tool" else [_merge(run)]
    return merged


def _merge(messages: list[Message]) -> Message:
    return replace(
        messages[-1],
        content=_BETWEEN_MESSAGES.join(message.content for message in messages if message.content),
        reasoning=_BETWEEN_MESSAGES.join(message.reasoning for message in messages if message.reasoning),
    )


def _move_system_to_last_user(messages: list[Message]) -> list[Message]:
    """Mistral Nemo's template writes the system message there too, but only if that message is the last."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if messages[0].role != "system" or messages[-1].role == "user" or not users:
        return messages
    last = users[-1]
    return [*messages[1:last], _merge([messages[0], messages[last]]), *messages[last + 1 :]]


def _spell_message(message: Message, habits: Habits) -> dict[str, Any]:
    content: Any = message.content
    if message.calls and not content and habits.wants_null_beside_calls:
        content = None
    elif habits.wants_content_parts:
        content = [{"type": "text", "text": content}]
    spelt = {"role": message.role, "content": content, **message.extras}
    if message.name:
        spelt["name"] = message.name
    if message.reasoning:
        spelt |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        spelt["tool_calls"] = [_spell_call(call, habits) for call in message.calls]
    if message.role == "tool":
        spelt["tool_call_id"] = _spell_id(message.call_id, habits)
    return spelt


def _spell_call(call: Call, habits: Habits) -> dict[str, Any]:
    as_text = habits.wants_arguments_as_text or (call.arguments is None and habits.takes_arguments_as_text)
    function = {"name": call.name, "arguments": call.text if as_text else arguments_object(call)}
    return {"id": _spell_id(call.id, habits), "type": "function", "function": function}


def _spell_id(call_id: str, habits: Habits) -> str:
    if not habits.wants_short_ids or _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(without_breaks(call_id).encode(errors="replace")).hexdigest()[:9]
