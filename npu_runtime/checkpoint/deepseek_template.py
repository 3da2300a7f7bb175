"""A chat template for DeepSeek-V3.2, which ships a Python program in place of one.

That program is never run. Its words of introduction to the tools are read from it as text.
"""
# DeepSeek's markers have wide bars.
# ruff: noqa: RUF001

import ast
import json
from contextlib import suppress
from pathlib import Path

from npu_runtime.checkpoint.file_names import DEEPSEEK_ENCODER

_INTRODUCTION_NAME = "TOOLS_SYSTEM_TEMPLATE"
_SCHEMAS = "{tool_schemas}"
_MARKERS = {"dsml_token": "｜DSML｜", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}

_TEMPLATE = r"""
{%- set thinks = thinking or enable_thinking %}
{%- set last = namespace(user=-1) %}
{%- for message in messages if message.role == 'user' %}
  {%- set last.user = loop.length %}
{%- endfor %}
{%- set seen = namespace(users=0) %}
{{- '<｜begin▁of▁sentence｜>' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}
{%- if tools and around_tools %}
  {{- '\n\n' + around_tools[0] }}
  {{- tools | map(attribute='function') | map('tojson') | join('\n') + around_tools[1] }}
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endif %}
  {#- Reasoning is kept only after the last message of the user. #}
  {%- set shows_reasoning = thinks and seen.users >= last.user %}
  {%- set opening = '<think>' if shows_reasoning else '</think>' %}
  {%- set is_answered = add_generation_prompt or not loop.last %}
  {%- if message.role == 'system' and not loop.first %}
    {{- message.content }}
  {%- elif message.role == 'user' %}
    {{- '<｜User｜>' + message.content }}
    {%- if is_answered %}{{ '<｜Assistant｜>' + opening }}{% endif %}
  {%- elif message.role == 'assistant' %}
    {%- if shows_reasoning %}{{ (message.reasoning_content or '') + '</think>' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
      {%- if loop.first %}{{ '\n\n<｜DSML｜function_calls>' }}{% endif %}
      {{- '\n<｜DSML｜invoke name="' + call.function.name + '">\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
        {{- (value if value is string else value | tojson) + '</｜DSML｜parameter>' }}
        {%- if not loop.last %}{{ '\n' }}{% endif %}
      {%- endfor %}
      {{- '\n</｜DSML｜invoke>' }}
      {%- if loop.last %}{{ '\n</｜DSML｜function_calls>' }}{% endif %}
    {%- endfor %}
    {{- '<｜end▁of▁sentence｜>' }}
  {%- elif message.role == 'tool' %}
    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '\n\n<function_results>' }}{% endif %}
    {{- '\n<result>' + message.content + '</result>' }}
    {%- if loop.last or loop.nextitem.role != 'tool' %}
      {{- '\n</function_results>' }}
      {%- if is_answered %}{{ '\n\n' + opening }}{% endif %}
    {%- endif %}
  {%- endif %}
{%- endfor %}"""


def deepseek_v32_template(folder: Path) -> str:
    """Without the program in the folder, the template has no place for tools."""
    around_tools = []
    if introduction := _read_introduction(folder / DEEPSEEK_ENCODER):
        for name, marker in _MARKERS.items():
            introduction = introduction.replace(f"{{{name}}}", marker)
        around_tools = introduction.split(_SCHEMAS, 1)
    return f"{{%- set around_tools = {json.dumps(around_tools, ensure_ascii=False)} %}}{_TEMPLATE}"


def _read_introduction(path: Path) -> str | None:
    # The parser raises the last two for a program that is nested too deeply.
    with suppress(OSError, SyntaxError, ValueError, MemoryError, RecursionError):
        for statement in ast.parse(path.read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if name == _INTRODUCTION_NAME:
                    return text if _SCHEMAS in text else None
    return None
