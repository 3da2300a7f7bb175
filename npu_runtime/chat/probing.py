"""Finds a template's habits by rendering small histories and looking for their texts in the result."""

import json
from dataclasses import replace
from itertools import product
from typing import Any

from npu_runtime.chat.fitting import Habits, fit_history
from npu_runtime.chat.history import Call, Message
from npu_runtime.chat.template import ChatTemplate, TemplateFailedError, TemplateRefusedError

_SYSTEM = Message("system", "probe_system")
_LATE_SYSTEM = Message("system", "probe_reminder")
_QUESTION = Message("user", "probe_question")
_ANSWER = Message("assistant", "probe_answer")
_FOLLOW_UP = Message("user", "probe_follow_up")
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_function",
        "description": "A function.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


def _call(number: int) -> Call:
    call_id = f"call_of_any_length_{number}"
    arguments = {"key": f"probe_value_{number}"}
    result = Message("tool", f"probe_result_{number}", call_id=call_id)
    return Call(call_id, "probe_function", json.dumps(arguments), arguments, result)


_CALL = _call(1)
_CALLING = Message("assistant", calls=[_CALL])
_AWAITING = Message("assistant", calls=[replace(_CALL, result=None)])


class ProbedTemplate:
    """A template as it behaves either with tools or without. Llama's, for one, differs between the two."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self._template = template
        self._probe_tools = [_TOOL] if with_tools else []
        # What the template gets if there are no tools.
        self._no_tools: list[Any] | None = None
        self._waived_refusal: str | None = None
        self.habits = Habits()
        # A template that fails the simplest probe may need a variable from the request, and is left alone.
        if self._probe_content():
            self._probe_roles()
            self._probe_system()
            self._probe_calls()
            self._probe_results()
            self._probe_turns_with_calls()
            self._probe_ends()
        self.drops_tools = with_tools and self._drops_variable({}, "probe_function")

    def render(self, messages: list[Any], tools: list[Any], variables: dict[str, Any]) -> str:
        """`messages` come from `fit_history`."""
        given = {"messages": messages, "tools": tools or self._no_tools, **variables}
        return self._template.render(given, self._waived_refusal)

    def sample(self, with_calls: bool) -> str:
        """The prompt of a short conversation."""
        return self._try([_SYSTEM, _QUESTION, *([_CALLING] if with_calls else []), _ANSWER, _FOLLOW_UP])

    def takes_tool(self, tool: dict[str, Any]) -> bool:
        return bool(self._try([_QUESTION], {"tools": [tool]}))

    def drops_documents_with(self, key: str) -> bool:
        return self._drops_variable({"documents": [{key: "probe_document"}]}, "probe_document")

    def _probe_content(self) -> bool:
        # A template that is meant for tools may loop over them without a check.
        spellings: list[list[Any] | None] = [None, []]
        for no_tools, parts in product(spellings, (False, True)):
            self._no_tools = no_tools
            self.habits = Habits(wants_content_parts=parts)
            if self._shows([_QUESTION]):
                named = replace(_QUESTION, name="probe_name")
                self.habits = replace(self.habits, drops_names=named.name not in self._try([named]))
                return True
        self._no_tools = None
        self.habits = Habits()
        return False

    def _probe_roles(self) -> None:
        history = [_QUESTION, _FOLLOW_UP]
        alternates = not self._shows(history)
        try:
            self._render(history, {})
        except TemplateRefusedError as refusal:
            # No merging makes the turns around calls alternate, and the templates write those turns well.
            self._waived_refusal = str(refusal)
        except TemplateFailedError:
            pass
        self.habits = replace(self.habits, wants_alternating_roles=alternates, wants_user_first=alternates)

    def _probe_system(self) -> None:
        self._adopt_unless_shown([_SYSTEM, _QUESTION], replace(self.habits, drops_system=True))
        self._adopt_unless_shown(
            [_SYSTEM, _QUESTION, _ANSWER, _LATE_SYSTEM, _FOLLOW_UP],
            replace(self.habits, drops_late_system=True),
        )
        self._adopt_unless_shown(
            [_SYSTEM, _QUESTION, _ANSWER], replace(self.habits, drops_system_unless_user_is_last=True)
        )

    def _probe_calls(self) -> None:
        known = self.habits
        history = [_QUESTION, _AWAITING]
        for as_text, null, short_ids in product((False, True), repeat=3):
            self.habits = replace(
                known,
                wants_arguments_as_text=as_text,
                wants_null_beside_calls=null,
                wants_short_ids=short_ids,
            )
            # A template that expects text prints an object as Python spells it.
            if self._shows(history) and repr(_CALL.arguments) not in self._try(history):
                broken = replace(_CALL, text='{"key": "probe_', arguments=None, result=None)
                trial = replace(self.habits, takes_arguments_as_text=True)
                if broken.text in self._try([_QUESTION, replace(_CALLING, calls=[broken])], habits=trial):
                    self.habits = trial
                return
        self.habits = replace(known, drops_calls=True)

    def _probe_results(self) -> None:
        history = [_QUESTION, _CALLING]
        with_names = replace(self.habits, wants_result_names=True)
        named = self._try(history, habits=with_names)
        unnamed = self._try(history)
        leaves_gap = named.replace(_CALL.name, "") == unnamed.replace(_CALL.name, "")
        if named != unnamed and (leaves_gap or not unnamed):
            self.habits = with_names
        self._adopt_unless_shown(history, replace(self.habits, drops_results=True))
        self._adopt_unless_shown(
            [_QUESTION, Message("tool", "probe_result", call_id=_CALL.id)],
            replace(self.habits, drops_results_without_call=True),
        )

    def _probe_turns_with_calls(self) -> None:
        self._adopt_unless_shown(
            [_QUESTION, replace(_CALLING, calls=[_CALL, _call(2)])],
            replace(self.habits, drops_parallel_calls=True),
        )
        self._adopt_unless_shown(
            [_QUESTION, replace(_CALLING, content="probe_preamble"), _ANSWER, _FOLLOW_UP],
            replace(self.habits, drops_content_beside_calls=True),
        )
        # DeepSeek-R1's template opens only the first turn with calls, and adds later ones to the user's turn.
        turns = self._try([_QUESTION, _CALLING, _ANSWER] * 2 + [_FOLLOW_UP]).split(_QUESTION.content)[1:]
        openings = [turn.partition(_CALL.name)[0] for turn in turns]
        if len(openings) == 2 and len(openings[1]) < len(openings[0]) and not self.habits.drops_calls:
            self.habits = replace(self.habits, garbles_later_calls=True)

    def _probe_ends(self) -> None:
        self._adopt_unless_shown([_CALLING, _QUESTION], replace(self.habits, wants_user_first=True))
        self._adopt_unless_shown([_SYSTEM], replace(self.habits, wants_some_user=True))
        prompts_only_users = self._prompts_after([_QUESTION]) and not self._prompts_after(
            [_QUESTION, _ANSWER]
        )
        self.habits = replace(
            self.habits, wants_user_before_answer=prompts_only_users or self.habits.wants_alternating_roles
        )

    def _prompts_after(self, history: list[Message]) -> bool:
        return self._try(history) != self._try(history, {"add_generation_prompt": False})

    def _drops_variable(self, variables: dict[str, Any], text: str) -> bool:
        rendered = self._try([_QUESTION], variables)
        return bool(rendered) and text not in rendered

    def _adopt_unless_shown(self, history: list[Message], habits: Habits) -> None:
        if not self._shows(history):
            self.habits = habits

    def _shows(self, history: list[Message]) -> bool:
        calls = [call for message in history for call in message.calls]
        texts = [message.content for message in history]
        texts += [call.arguments["key"] for call in calls if call.arguments]
        texts += [call.result.content for call in calls if call.result]
        rendered = self._try(history)
        # A template that expects text prints a list of parts as Python spells it.
        return all(text in rendered for text in texts) and "'type': 'text'" not in rendered

    def _try(
        self, history: list[Message], variables: dict[str, Any] | None = None, habits: Habits | None = None
    ) -> str:
        """The prompt, which is empty if the template fails."""
        try:
            return self._render(history, variables or {}, habits)
        except TemplateFailedError:
            return ""

    def _render(self, history: list[Message], variables: dict[str, Any], habits: Habits | None = None) -> str:
        # An empty user's message at the end would hide what the template does with the probe's own end.
        messages = fit_history(history, habits or self.habits, _write_arguments, add_generation_prompt=False)
        return self.render(messages, self._probe_tools, {"add_generation_prompt": True, **variables})


def _write_arguments(calls: list[Call]) -> str:
    return " ".join(call.text for call in calls)
