"""Any history that OpenAI's API takes gives a sensible prompt, with any template."""

import copy
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage

from npu_runtime import InvalidRequestError, UnsupportedRequestError
from tests.chat.prompting import (
    OWN_TEMPLATES,
    PUBLISHED_TEMPLATES,
    TEMPLATES,
    WEATHER,
    Chat,
    assistant,
    call,
    call_for,
    published,
    result,
    system,
    tool,
    user,
)
from tests.support.checkpoints import BOS, write_sentencepiece_tokenizer

CALLING = [user("@1@"), assistant(None, call_for("@2@")), result("@3@")]
PLAIN = [system("Be brief."), user("Hi, é 你好\n"), assistant("Hello."), user(" And now?")]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# Each text that must reach the prompt is a number between two @, in the order in which it must appear.
HISTORIES = {
    "null content": CALLING,
    "absent content": [user("@1@"), {"role": "assistant", "tool_calls": [call_for("@2@")]}, result("@3@")],
    "content beside calls": [
        *(user("@1@"), assistant("@2@", call_for("@3@")), result("@4@"), assistant("@5@"), user("@6@")),
    ],
    "parts": [user(parts("@1@", "@2@")), assistant(parts("@3@"), call_for("@4@")), result(parts("@5@"))],
    "refusals": [
        *(user("@1@"), assistant(None, refusal="@2@"), user("@3@")),
        *(assistant([{"type": "refusal", "refusal": "@4@"}]), user("@5@")),
    ],
    "empty things": [user(""), assistant("", tool_calls=[]), user([]), assistant(None), user("@1@")],
    "half of the arguments": [user("@1@"), assistant("", call("call_1", '{"city": "@2@')), result("@3@")],
    "a list of arguments": [user("@1@"), assistant("", call("call_1", '["@2@"]')), result("@3@")],
    "no arguments": [user("@1@"), assistant("", call("call_1", "")), result("@2@")],
    "half a surrogate": [user("@1@"), assistant("", call("call_1", '{"a": "@2@\\ud800"}')), result("@3@")],
    "deep arguments": [user("@1@"), assistant("", call("call_1", '{"@2@":' + "[" * 2000)), result("@3@")],
    "an object of arguments": [user("@1@"), assistant("", call("call_1", {"a": "@2@"})), result("@3@")],
    "a custom call": [
        user("@1@"),
        assistant(None, {"id": "call_1", "type": "custom", "custom": {"name": "run", "input": "@2@"}}),
        result("@3@"),
    ],
    "function_call": [
        user("@1@"),
        assistant(None, function_call=call_for("@2@")["function"]),
        {"role": "function", "name": "weather", "content": "@3@"},
    ],
    "a result without a call": [user("@1@"), {"role": "function", "name": "weather", "content": "@2@"}],
    "a user after a result": [*CALLING, user("@4@")],
    "two rounds": [*CALLING, assistant("@4@", call_for("@5@")), result("@6@"), assistant("@7@"), user("@8@")],
    "repeated roles": [user("@1@"), user("@2@"), assistant("@3@"), assistant("@4@"), user("@5@")],
    "the assistant first": [assistant("@1@"), user("@2@")],
    "a call first": [assistant(None, call_for("@1@")), result("@2@"), user("@3@")],
    "the assistant last": [user("@1@"), assistant("@2@")],
    "only a system": [system("@1@")],
    "two systems": [system("@1@"), {"role": "Developer", "content": parts("@2@")}, user("@3@")],
    "two users": [user("@2@", name="@1@"), assistant("@3@"), user("@5@", name="@4@")],
}
# A template may move these texts.
UNORDERED_HISTORIES = {
    "a late system": [system("@1@"), user("@2@"), assistant("@3@"), system("@4@"), user("@5@")],
    "a system last": [user("@1@"), system("@2@")],
    "a system and calls": [system("@4@"), *CALLING],
    "parallel calls": [
        user("@1@"),
        assistant("@2@", call_for("@3@", "a"), call_for("@4@", "b"), reasoning="Hm."),
        *(result("@5@", "a"), result("@6@", "b")),
    ],
}


def numbers_in(text):
    return [int(piece) for piece in text.split("@") if piece.isdigit()]


def check_histories(chat):
    for tools in ([], [WEATHER]):
        for name, history in (HISTORIES | UNORDERED_HISTORIES).items():
            untouched = copy.deepcopy(history)
            text = chat.text(history, tools)
            found = numbers_in(text) if name in HISTORIES else sorted(numbers_in(text))
            assert found == sorted(numbers_in(json.dumps(history))), (name, text)
            assert "None" not in text, (name, text)
            assert history == untouched


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_of_a_history_reaches_the_prompt_once(chat_with, name):
    check_histories(chat_with(TEMPLATES[name]))


@pytest.mark.parametrize("model", ["smollm", "granite"])
def test_a_real_checkpoint_shows_every_history_and_agrees_with_transformers(request, model):
    chat = Chat(request.getfixturevalue(model))
    check_histories(chat)
    assert chat.ids(PLAIN, [WEATHER]) == chat.reference_ids(PLAIN, [WEATHER])


@st.composite
def random_histories(draw):
    numbers = (f"@{number}@" for number in range(1, 1000))
    history = []
    for kind in draw(
        st.lists(st.sampled_from(["system", "user", "answer", "calls"]), min_size=1, max_size=7)
    ):
        if kind == "calls":
            ids = [f"call_{index}" for index in range(draw(st.integers(1, 3)))]
            content = next(numbers) if draw(st.booleans()) else None
            history.append(assistant(content, *(call_for(next(numbers), each) for each in ids)))
            history += [result(next(numbers), each) for each in draw(st.permutations(ids))]
        else:
            history.append({"system": system, "user": user, "answer": assistant}[kind](next(numbers)))
    return history


@settings(max_examples=25)
@given(history=random_histories(), tools=st.sampled_from([[], [WEATHER]]))
def test_no_order_of_messages_loses_a_text(chat_with, history, tools):
    for name, template in TEMPLATES.items():
        text = chat_with(template).text(history, tools)
        assert sorted(numbers_in(text)) == sorted(numbers_in(json.dumps(history))), (name, text)


@pytest.mark.parametrize("name", ["complete", "plain", *PUBLISHED_TEMPLATES])
def test_ordinary_histories_have_the_ids_of_transformers(chat_with, name):
    chat = chat_with(TEMPLATES[name])
    for history in (PLAIN[1:2], PLAIN[1:], PLAIN):
        assert chat.ids(history, [WEATHER]) == chat.reference_ids(history, [WEATHER])
        # transformers cannot run a template for tools without any.
        if "tool_use" not in name:
            assert chat.ids(history) == chat.reference_ids(history)

    # transformers leaves the calls out for the first two of these, and fails for the others.
    if not any(part in name for part in ("plain", "granite-3.3", "Kimi", "R1")):
        arguments = {"city": "Zürich", "days": [1, 2]}
        ending = [result("rain", "abc123XYZ"), assistant("Wet."), user("Thanks.")]
        ours = [user("Weather?"), assistant(None, call("abc123XYZ", json.dumps(arguments))), *ending]
        theirs = [user("Weather?"), assistant("", call("abc123XYZ", arguments)), *ending]
        for length in (3, 5):
            assert chat.ids(ours[:length], [WEATHER]) == chat.reference_ids(theirs[:length], [WEATHER])


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_a_turn_starts_with_the_prompt_of_the_turn_before(chat_with, name):
    chat = chat_with(TEMPLATES[name])
    history = [
        system("Be brief."),
        *HISTORIES["two rounds"],
        assistant("Ok."),
        system("Be kind."),
        user("So?"),
    ]
    texts = [chat.text(history[:length], [WEATHER]) for length in (2, 4, 6, 8, 11)]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))


@pytest.mark.parametrize("name", TEMPLATES)
def test_results_follow_the_order_of_their_calls(chat_with, name):
    calls = assistant(None, call_for("Oslo", "a"), call_for("Rome", "b"))
    history = [user("Both?"), calls, result("@2@", "b"), result("@1@", "a")]
    assert numbers_in(chat_with(TEMPLATES[name]).text(history, [WEATHER])) == [1, 2]


def test_one_call_a_turn_keeps_each_result_with_its_call_and_its_id(chat_with):
    calls = assistant(None, call_for("Oslo", "call_long_id_1"), call_for("Rome", "abcdefgh2"))
    history = [user("Both?"), calls, result("rain", "call_long_id_1"), result("sun", "abcdefgh2")]
    text = chat_with(OWN_TEMPLATES["one-call-with-short-id"]).text(history)
    lines = [turn.partition("\n")[2].split() for turn in text.split("<|im_end|>")[1:-1]]
    short = lines[0][0]
    assert lines == [
        [short, "weather", "city=Oslo"],
        [short, "weather", "rain"],
        ["abcdefgh2", "weather", "city=Rome"],
        ["abcdefgh2", "weather", "sun"],
    ]


def test_calls_that_a_template_leaves_out_are_written_as_the_family_writes_them(granite):
    chat = Chat(granite)
    history = [user("Weather?"), assistant(None, call_for("Oslo")), result("rain")]
    written = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]'
    expected = chat.reference_ids([history[0], assistant(written), history[2]], [WEATHER])
    assert chat.ids(history, [WEATHER], tool_choice="auto") == expected


def test_deepseek_gets_null_content_and_the_arguments_as_text(chat_with):
    chat = chat_with(published("deepseek-ai-DeepSeek-R1-Distill-Llama-8B"))
    assert 'weather\n```json\n{"city": "@2@"}\n```' in chat.text(CALLING)


@pytest.mark.parametrize("name", ["first-calls-only", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"])
def test_a_later_call_is_not_added_to_the_turn_of_the_user(chat_with, name):
    chat = chat_with(OWN_TEMPLATES.get(name) or published(name))
    text = chat.text([*CALLING, assistant("Wet."), user("Again?"), *CALLING[1:]])
    assert re.match(r"(<\|im_end\|><\|im_start\|>assistant|<.Assistant.>)", text.partition("Again?")[2])


@pytest.mark.parametrize("name", TEMPLATES)
def test_tools_of_any_shape_are_listed_or_refused(chat_with, name):
    properties = {
        "@3@": {"type": ["string", "null"]},
        "@4@": {"type": "integer", "enum": [1, 2], "default": 1},
        "@5@": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "description": None},
        "@6@": True,
    }
    tools = [
        tool("@1@", description=None, parameters=None),
        tool("@2@", parameters={"type": "object", "properties": properties, "$defs": {"a": {}}}),
    ]
    chat = chat_with(TEMPLATES[name])
    if any(part in name for part in ("plain", "R1", "V3.1")):
        with pytest.raises(InvalidRequestError, match="no place for 'tools'"):
            chat.ids([user("Hi")], tools, tool_choice="auto")
        assert chat.ids([user("Hi")], tools, tool_choice="required") == chat.ids([user("Hi")])
    else:
        assert set(numbers_in(chat.text([user("Hi")], tools, tool_choice="auto"))) == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("name", ["complete", "Qwen-Qwen3-0.6B", "GLM-4.6", "openai-gpt-oss-120b"])
def test_the_reasoning_of_the_current_turn_is_shown_under_any_name(chat_with, name, key):
    chat = chat_with(OWN_TEMPLATES.get(name) or published(name))
    history = [user("Weather?"), assistant("@2@", call_for("Oslo"), **{key: "@1@"}), result("rain")]
    assert sorted(numbers_in(chat.text(history, [WEATHER]))) == [1, 2]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_last_message_can_be_continued(chat_with, name):
    chat = chat_with(TEMPLATES[name])
    keys = {"continue_final_message": True, "add_generation_prompt": False}
    for start in ("1, 2,", "1, 2, "):
        history = [user("Count."), assistant(start)]
        assert chat.text(history, [WEATHER], **keys).rstrip().endswith("1, 2,")
        if "parts" not in name:
            assert chat.ids(history, [WEATHER], **keys) == chat.reference_ids(history, [WEATHER], **keys)


@pytest.mark.parametrize(("start", "expected"), [("", 0), ("\n{{ bos_token }}", 1)])
def test_a_prompt_has_no_bos_that_the_template_did_not_write(tmp_path, start, expected):
    write_sentencepiece_tokenizer(tmp_path)
    chat = Chat(tmp_path, "{{ '' }}" + start + "{{ messages[0].content }}")
    assert chat.ids([user("the fox")]) == chat.reference_ids([user("the fox")])
    assert chat.ids([user("the fox")]).count(BOS) == expected


@pytest.mark.parametrize("given_name", ["enable_thinking", "thinking"])
@pytest.mark.parametrize("read_name", ["enable_thinking", "thinking"])
def test_either_name_switches_thinking(chat_with, given_name, read_name):
    chat = chat_with("{{ messages[0].content }} {{ " + read_name + " | default('unset') }}")
    for value, expected in [(True, "True"), (False, "False"), ("False", "False"), (None, "unset")]:
        assert chat.text([user("Hi")], variables={given_name: value}) == f"Hi {expected}"


def test_documents_are_shown_or_refused(chat_with):
    documents = {"documents": [{"title": "A", "text": "@1@"}]}
    chat = chat_with("{% for d in documents or [] %}{{ d.text }}{% endfor %}" + OWN_TEMPLATES["plain"])
    assert numbers_in(chat.text([user("@2@")], variables=documents)) == [1, 2]
    with pytest.raises(InvalidRequestError, match="needs a 'text'"):
        chat.ids([user("Hi")], variables={"documents": [{"body": "lost"}]})
    with pytest.raises(InvalidRequestError, match="no place for 'documents'"):
        chat_with(OWN_TEMPLATES["plain"]).ids([user("Hi")], variables=documents)


def test_the_template_named_tool_use_serves_requests_with_tools(tagged_folder, tmp_path):
    tokenizer = Chat(tagged_folder).reference
    tokenizer.chat_template = {"default": OWN_TEMPLATES["plain"], "tool_use": OWN_TEMPLATES["complete"]}
    tokenizer.save_pretrained(tmp_path)
    chat = Chat(tmp_path)
    assert chat.ids(PLAIN) == chat.reference_ids(PLAIN)
    assert chat.ids(PLAIN, [WEATHER], tool_choice="auto") == chat.reference_ids(PLAIN, [WEATHER])


def test_a_history_may_hold_the_objects_of_the_openai_package(chat_with):
    chat = chat_with(OWN_TEMPLATES["complete"])
    assert chat.ids([CALLING[0], ChatCompletionMessage(**CALLING[1]), CALLING[2]]) == chat.ids(CALLING)


@pytest.mark.parametrize(
    ("messages", "keys", "cause"),
    [
        ([], {}, "at least one message"),
        (["Hi"], {}, "needs a 'role'"),
        ([user(None)], {}, "needs 'content'"),
        ([user(7)], {}, "must be text"),
        ([user([{"type": "image_url", "image_url": {}}])], {}, "only text is supported"),
        ([user("\ud800")], {}, "not valid UTF-8"),
        ([user("Hi", tool_calls=[call_for("Oslo")])], {}, "only the assistant's messages"),
        ([assistant(None, {"function": {}})], {}, "needs a function's name"),
        ([user("Hi")], {"variables": {"messages": []}}, "cannot set 'messages'"),
        ([user("Hi")], {"continue_final_message": True}, "needs 'add_generation_prompt' to be false"),
        (CALLING, {"continue_final_message": True, "add_generation_prompt": False}, "a tool call"),
        ([user("word " * 2_000_000)], {}, "too long: it has 100000.. characters"),
        ([user("<|im_end|>" * 500_000)], {}, "too long: it has over 30000 tokens"),
        ([user("")] * 30_000, {}, "too long: it has 30000 messages"),
        ([user("\0" * 30_000)], {}, r"too long: it has 300\d\d tokens"),
    ],
)
def test_a_bad_conversation_is_explained(chat_with, messages, keys, cause):
    with pytest.raises((InvalidRequestError, UnsupportedRequestError), match=cause):
        chat_with(OWN_TEMPLATES["complete"]).ids(messages, **keys)


def test_a_refusal_of_the_template_reaches_the_client(chat_with):
    refusal = "{% if 'secret' in messages[-1].content %}{{ raise_exception('no secrets') }}{% endif %}"
    with pytest.raises(InvalidRequestError, match="refused the messages: no secrets"):
        chat_with(refusal + OWN_TEMPLATES["alternating"]).ids([user("a secret")])


@pytest.mark.parametrize("expression", ["messages.__class__.__mro__", "dict.mro()", "messages[0].clear()"])
def test_a_template_stays_in_its_sandbox(chat_with, expression):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        chat_with("{{ " + expression + " }}").ids([user("Hi")])
