"""Chat templates with each habit, a tokenizer that has every family's tags, and the parts of histories."""

import json
import os
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from npu_runtime import EngineConfig
from npu_runtime.chat.conversation import Conversation
from npu_runtime.chat.model import ChatModel
from npu_runtime.engine.tokenizer import Tokenizer

SPECIAL_TAGS = [
    *("<|im_start|>", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"),
    *("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|user|>", "<|assistant|>", "<|system|>", "<|observation|>"),
    *("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "]~b]", "[e~["),
]
# As in the families' own tokenizers, these are added tokens but not special ones.
OTHER_TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    *("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"),
]

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _turns(body, before=_TOOLS):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + _PROMPT


def _turn(calls):
    return "<|im_start|>{{ m.role }}\n" + calls + "<|im_end|>"


_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
OWN_TEMPLATES = {
    "complete": _turns(_turn("{{ m.name or '-' }}{{ m.reasoning_content }}{{ m.content }}" + _CALLS)),
    "plain": _turns(_turn("{{ '' + m.content }}"), before=""),
    "no-system-or-tool-role": _turns(
        "{% if m.role in ('user', 'assistant') %}" + _turn("{{ m.content }}") + "{% endif %}"
    ),
    "alternating": _turns(
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('take turns') }}{% endif %}"
        "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('unknown role') }}{% endif %}"
        + _turn("{{ m.content }}")
    ),
    "null-and-text": _turns(
        _turn(
            "{% if m.content is none %}{% for c in m.tool_calls %}"
            "{{ c.function.name + c.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}"
        )
    ),
    "one-call-with-short-id": _turns(
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        + _turn(
            "{% if 'tool_calls' in m %}{% set c = m.tool_calls[0] %}"
            "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
            "{{ c.id }} {{ c.function.name }}"
            "{% for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
            "{% elif m.role == 'tool' %}{{ m.tool_call_id + ' ' + m.name + ' ' + m.content }}"
            "{% else %}{{ m.content | trim }}{% endif %}"
        )
    ),
    "first-calls-only": "{% set state = namespace(has_called=false) %}"
    + _turns(
        "{% if not (m.tool_calls and state.has_called) %}<|im_start|>{{ m.role }}\n{% endif %}"
        "{% if m.tool_calls %}{% set state.has_called = true %}{% endif %}"
        "{{ m.content }}" + _CALLS + "<|im_end|>"
    ),
    "parts-and-strict-tools": _turns(
        _turn("{% for part in m.content %}{{ part.text }}{% endfor %}" + _CALLS),
        before="{% for t in tools %}{{ t.function.name + t.function.description }}"
        "{% for key, p in t.function.parameters.properties.items() %}"
        "{{ key + p.get('type', '') + p.description }}{% endfor %}{% endfor %}",
    ),
}


def _published_templates():
    folder = os.environ.get("CHAT_TEMPLATES")
    paths = sorted(Path(folder).glob("*.jinja")) if folder else []
    return {path.stem: path.read_text() for path in paths}


PUBLISHED_TEMPLATES = _published_templates()
TEMPLATES = OWN_TEMPLATES | PUBLISHED_TEMPLATES


def published(name):
    if name not in PUBLISHED_TEMPLATES:
        pytest.skip("CHAT_TEMPLATES does not name the folder of published templates")
    return PUBLISHED_TEMPLATES[name]


def add_tags(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL_TAGS, special_tokens=True)
    tokenizer.add_tokens(OTHER_TAGS)
    tokenizer.save_pretrained(folder)
    return folder


class Chat:
    """A ChatModel, with transformers' tokenizer of the same folder beside it."""

    def __init__(self, folder, template=None, max_model_len=30_000, **settings):
        config = EngineConfig(model=folder, chat_template=template, **settings)
        self.model = ChatModel(Tokenizer.of(config), config, max_model_len)
        self.reference = AutoTokenizer.from_pretrained(folder)
        self.reference.chat_template = template or self.reference.chat_template

    def ids(self, messages, tools=(), **keys):
        # With `none`, a template that cannot list tools is no error.
        keys.setdefault("tool_choice", "none")
        return self.model.token_ids(Conversation(messages, list(tools), **keys))

    def text(self, messages, tools=(), **keys):
        return self.reference.backend_tokenizer.decode(self.ids(messages, tools, **keys), False)

    def tags(self, messages, tools=(), **keys):
        """The added tokens of the prompt."""
        added = self.reference.added_tokens_decoder
        return [added[each].content for each in self.ids(messages, tools, **keys) if each in added]

    def reference_ids(self, messages, tools=(), add_generation_prompt=True, **keys):
        return self.reference.apply_chat_template(
            messages, list(tools) or None, add_generation_prompt=add_generation_prompt, **keys
        )["input_ids"]


def system(content):
    return {"role": "system", "content": content}


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, *calls, **keys):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **keys}


def call(call_id, arguments, name="weather"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_for(city, call_id="call_1"):
    return call(call_id, json.dumps({"city": city}))


def result(content, call_id="call_1", **keys):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **keys}


def tool(name="weather", **keys):
    return {"type": "function", "function": {"name": name, **keys}}


WEATHER = tool(
    description="Tells the weather.",
    parameters={"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
)
