"""Settings as keywords, chats and the progress bar of the Python API."""

import io
import json
import shutil
import sys

import pytest
from transformers import AutoTokenizer

from npu_runtime import LLM, ConfigError, EngineConfig, InvalidRequestError, SamplingParams
from npu_runtime.cli.main import parse_command_line
from tests.support.checkpoints import write_sentencepiece_tokenizer
from tests.support.quantised import edit_json

MAX_MODEL_LEN = 300
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}[{{ m.role }}] {{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    "{% if thinks is defined %}<think>{% if not thinks %}</think>{% endif %}{% endif %}"
)
QUESTION = [{"role": "user", "content": "the quick fox"}]
SCHEMA = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": SCHEMA | {"additionalProperties": False}},
    }
]
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0)


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("chat"), dirs_exist_ok=True)
    edit_json(folder / "generation_config.json", lambda keys: keys.update(do_sample=True, top_k=1))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(
        EngineConfig(model=folder, platform="cpu", max_model_len=16),
        max_model_len=MAX_MODEL_LEN,
        enforce_eager=True,
        chat_template=TEMPLATE,
        default_chat_template_kwargs={"greeting": "dog"},
        tool_call_parser="hermes",
        reasoning_parser="qwen3",
        trust_remote_code=True,
    )


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"chat_template_kwargs": {"greeting": "over"}},
    ],
)
def test_a_chat_continues_the_prompt_that_transformers_writes(llm, folder, keywords):
    messages = [*QUESTION, {"role": "assistant", "content": "jumps"}]
    options = {"greeting": "dog", "add_generation_prompt": "continue_final_message" not in keywords}
    options |= keywords.get("chat_template_kwargs", keywords)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=TEMPLATE, return_dict=False, **options
    )
    (answer,) = llm.chat(messages, sampling_params=GREEDY, **keywords)
    (expected,) = llm.generate([prompt], GREEDY)
    assert (answer.num_prompt_tokens, answer.logprobs) == (len(prompt), expected.logprobs)
    assert (answer.content.strip(), answer.finish_reason) == (expected.text.strip(), "length")


def test_the_models_defaults_fill_what_the_caller_left_out(llm):
    def distinct_answers(**keys):
        answers = llm.chat(QUESTION, SamplingParams(n=4, seed=0, max_tokens=8, **keys))
        return len({tuple(answer.token_ids) for answer in answers})

    assert distinct_answers() == 1
    assert distinct_answers(top_k=0) == 4
    (unlimited,) = llm.chat(QUESTION, SamplingParams(ignore_eos=True))
    assert unlimited.num_prompt_tokens + len(unlimited.token_ids) == MAX_MODEL_LEN
    streamed = llm.stream(QUESTION, SamplingParams(ignore_eos=True))
    assert [token for part in streamed for token in part.token_ids] == unlimited.token_ids


def test_several_conversations_keep_their_order(llm):
    other = [{"role": "user", "content": "lazy dogs"}]
    twice = GREEDY.model_copy(update={"n": 2})
    together = llm.chat([QUESTION, other], [twice, GREEDY])
    apart = [*llm.chat(QUESTION, twice), *llm.chat(other, GREEDY)]
    assert [answer.logprobs for answer in together] == [answer.logprobs for answer in apart]
    assert [answer.index for answer in together] == [0, 1, 0]


def test_a_call_is_set_apart_and_goes_back_into_the_history(llm):
    # A random model would never end its reasoning, or a run of spaces.
    spaces = [token for space in " \t\r\n" for token in llm._engine.tokenizer.encode(space)]
    params = SamplingParams(logit_bias=dict.fromkeys(spaces, -100))
    no_reasoning = {"thinks": False}
    (answer,) = llm.chat(
        QUESTION,
        params,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        chat_template_kwargs=no_reasoning,
    )
    (call,) = answer.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert (answer.content, answer.finish_reason) == ("", "tool_calls")
    history = [*QUESTION, answer.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    (second,) = llm.chat(history, SamplingParams(max_tokens=1, prompt_logprobs=0))
    text = "".join(next(iter(entry.values())).decoded_token for entry in second.prompt_logprobs[1:])
    assert '{"city": "Oslo"}' in text
    assert "rain" in text


def test_reasoning_is_set_apart(llm):
    (answer,) = llm.chat(QUESTION, GREEDY, chat_template_kwargs={"thinks": True})
    assert answer.reasoning.strip() == answer.text.strip() != ""
    assert answer.message == {"role": "assistant", "content": "", "reasoning_content": answer.reasoning}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.chat("Hello"), "a conversation must be a list"),
        (lambda llm: llm.chat([QUESTION, "Hello"]), "a conversation must be a list"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat(QUESTION, {"n": 1}), "must be a SamplingParams"),
        (lambda llm: llm.chat(QUESTION, GREEDY, sampling_params=GREEDY), "give only one"),
        (lambda llm: llm.chat(QUESTION, tools=TOOLS[0]), "'tools' must be a list"),
    ],
)
def test_a_wrong_chat_is_explained(llm, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(llm)


@pytest.mark.parametrize("keys", [{"max_model_length": 5}, {"tool_call_parser": "hermez"}])
def test_a_wrong_keyword_is_refused_before_the_model_is_looked_for(keys):
    with pytest.raises(ConfigError, match="nearest"):
        LLM("/no/model", **keys)


def test_another_tokenizer_is_used(tiny, tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"model": str(tiny()), "tokenizer": "."}))
    llm = LLM(tmp_path / "model.json", platform="cpu", enforce_eager=True)
    token_ids = AutoTokenizer.from_pretrained(tmp_path).encode("the quick fox")
    assert token_ids != AutoTokenizer.from_pretrained(tiny()).encode("the quick fox")
    assert llm.generate("the quick fox", GREEDY) == llm.generate([token_ids], GREEDY)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stderr", "use_tqdm", "is_shown"),
    [(io.StringIO, None, False), (io.StringIO, True, True), (Terminal, None, True), (Terminal, False, False)],
)
def test_the_progress_bar(llm, monkeypatch, stderr, use_tqdm, is_shown):
    monkeypatch.setattr(sys, "stderr", stderr())
    llm.chat([QUESTION] * 3, GREEDY, use_tqdm=use_tqdm)
    assert "3/3" in sys.stderr.getvalue() if is_shown else not sys.stderr.getvalue()


def test_the_generate_command_answers_as_a_chat_does(llm, folder, capsys):
    flags = [
        "--model",
        str(folder),
        "--chat-template",
        TEMPLATE,
        "--default-chat-template-kwargs.greeting=dog",
    ]
    flags += ["--platform=cpu", "--enforce-eager", "--max-tokens=8", "--temperature=2"]
    arguments = parse_command_line(["generate", *flags, "the quick fox"])
    arguments.run(arguments)
    assert capsys.readouterr().out == llm.chat(QUESTION, GREEDY)[0].text + "\n"
