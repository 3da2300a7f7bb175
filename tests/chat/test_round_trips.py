"""What a published template writes for an answer is allowed by the grammar, and is read back as it was."""
# ruff: noqa: RUF001

import json
import time

import pytest
from jinja2 import Environment

from npu_runtime.chat.formats import recognise
from tests.chat.answering import FORMATS, write_calls
from tests.chat.prompting import PUBLISHED_TEMPLATES, published

# The format of each template, by a part of its name.
FAMILIES = {
    "GLM-4.6": "glm_45",
    "GLM-4.7": "glm_47",
    "Kimi": "kimi",
    "MiniMax": "minimax",
    "Mistral-Small": "mistral",
    "Mistral-Nemo": "mistral_list",
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.5": "qwen_xml",
    "Qwen": "hermes",
    "Hermes": "hermes",
    "granite-4": "hermes",
    "granite-3": "granite",
    "R1-Distill": "deepseek_v3",
    "V3.1": "deepseek_v31",
    "V3.2": "deepseek_v32",
    "meta-llama": "llama",
    "gpt-oss": "gpt_oss",
}
# How each family begins and ends the assistant's turn.
TURN_STARTS = (
    *(
        "<|im_start|>assistant\n",
        "<|assistant|>",
        "<|im_assistant|>assistant<|im_middle|>",
        "]~b]ai\n",
        "[/INST]",
    ),
    *("<｜Assistant｜>", "assistant<|end_of_role|>", "assistant<|end_header_id|>\n\n", "<|start|>assistant"),
)
TURN_ENDS = (
    "<|im_end|>",
    "[e~[",
    "</s>",
    "<｜end▁of▁sentence｜>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|return|>",
)
ARGUMENTS = {
    "text": ' "Quoted" \\ 北京 🦀 {a} <b>\n\n  </tool_call> <think> ```\t',
    "digits": "007",
    "empty": "",
    "count": -3,
    "share": 0.25,
    "on": False,
    "none": None,
    "list": [1, "</parameter></arg_value>", {"k": [None, True]}],
    "object": {"a b": {}},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
SCHEMAS = {
    "do.it-all": {
        "type": "object",
        "properties": {key: {"type": TYPES.get(type(ARGUMENTS[key]), "null")} for key in sorted(ARGUMENTS)},
    },
    "wait": {"type": "object", "properties": {}},
}
CALLS = [("do.it-all", ARGUMENTS), ("wait", {}), ("do.it-all", {"count": 1})]


def render_turn(name, reasoning, content, calls):
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    # This template takes the arguments as text, and writes calls only where the content is null.
    as_text = "R1-Distill" in name
    if calls:
        message["content"] = None if as_text else content
        message["tool_calls"] = [
            {
                "id": f"call{place:05}",
                "type": "function",
                "function": {"name": called, "arguments": json.dumps(given) if as_text else given},
            }
            for place, (called, given) in enumerate(calls)
        ]
    # As transformers renders templates, but without its sandbox, which refuses Kimi's.
    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    environment.filters["from_json"] = json.loads
    text = environment.from_string(published(name), {"strftime_now": time.strftime}).render(
        messages=[{"role": "user", "content": "Go."}, message],
        tools=[] if "Hermes" in name else None,
        bos_token="",
        eos_token="</s>",
        thinking="V3.2" in name,
    )
    turn = text[text.index("Go.") :]
    turn = next(turn.partition(start)[2] for start in TURN_STARTS if start in turn)
    return next((turn.rpartition(end)[0] for end in TURN_ENDS if end in turn), turn)


@pytest.mark.parametrize("name", PUBLISHED_TEMPLATES or ["missing"])
def test_what_a_template_writes_is_read_back(speaker_with, name):
    speaker = speaker_with("added")
    chat_format = recognise(published(name))
    assert chat_format.calls == FORMATS[next(each for part, each in FAMILIES.items() if part in name)].calls
    plan = speaker.plan(chat_format, SCHEMAS)
    writes_one_call = "gpt-oss" in name or "meta-llama" in name
    for reasoning, content, calls in [
        ("Let me see.\nYes.", "It is\n\n4.", []),
        ("Let me see.", "", CALLS[:1]),
        ("", "One moment.", CALLS[1:2]),
        ("", "", CALLS[:1] if writes_one_call else CALLS),
    ]:
        turn = render_turn(name, reasoning, content, calls)
        if "granite-3" in name and calls:
            turn += write_calls(chat_format, *calls)
        if "R1-Distill" in name:
            # It ends the block after the second call, and goes on with the third.
            turn = turn.replace("<｜tool▁calls▁end｜><｜end▁of▁sentence｜>", "")
        if "gpt-oss" in name and calls:
            reasoning, content = reasoning or content, ""
        # Many templates leave out the reasoning, or the content beside calls.
        kept = [text if text in turn else "" for text in (reasoning, content)]
        assert speaker.recite(plan, turn).parts == (*kept, calls, "tool_calls" if calls else "stop")
        if calls and "R1-Distill" not in name:
            assert write_calls(chat_format, *calls).strip() in turn.replace("False", "false").replace(
                "None", "null"
            )
