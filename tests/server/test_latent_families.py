"""Random models of the latent families in the real Triton, each with its published chat template."""
# ruff: noqa: RUF001

import json

import pytest
from tokenizers import Tokenizer

from npu_runtime import SamplingParams
from tests.chat.prompting import published
from tests.emulator.scenarios import FIXED_DEPTH
from tests.server.harness import Server, wait_for, write_repository
from tests.support import checkpoints, heads, oracle, routers

pytestmark = pytest.mark.full

# The variant's template, and the markers that its tokenizer has as single tokens.
FAMILIES = {
    "glm4-moe-lite": (
        "GLM-4.7-Flash",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "kimi-k2.5": (
        "Kimi-K2-Instruct",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "deepseek-v3.2": ("deepseek-ai-DeepSeek-V3.2", "｜DSML｜"),
}
FAMILIES["glm-5.2"] = FAMILIES["glm4-moe-lite"]
MESSAGES = [{"role": "user", "content": "the quick brown fox jumps over a lazy dog"}]
ARGUMENTS = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", **ARGUMENTS}}}]


def write_model(folder, variant):
    """Returns its model.json."""
    template, markers = FAMILIES[variant]
    source = checkpoints.write(folder / "source", variant, routers.make_random, max_position_embeddings=2048)
    (source / "chat_template.jinja").write_text(published(template))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", *markers.split()])
    tokenizer.save(str(source / "tokenizer.json"))
    settings = {"model": source, "platform": "cpu", "max_num_seqs": 2, "max_num_batched_tokens": 64}
    if "kimi" in variant:
        return settings
    _, drafts = heads.add_head(source, folder / "model", "mtp")
    return settings | {"model": folder / "model", "speculative_config": drafts | FIXED_DEPTH}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("latent")


@pytest.fixture(scope="module")
def server(folder):
    write_repository(folder / "models", **{name: write_model(folder / name, name) for name in FAMILIES})
    with Server("--model-repository", folder / "models", openai=True) as server:
        # Each model gets the harness's whole patience.
        for count in range(len(FAMILIES)):
            wait_for(lambda count=count: server.output.count("] loaded on") > count)
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_chat_gets_the_answer_of_transformers(server, folder, load, variant):
    source = folder / variant / "source"
    _, body = server.ask_gateway("/tokenize", {"model": variant, "messages": MESSAGES})
    prompt = json.loads(body)["tokens"]
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=1)
    (expected,) = load(source, enforce_eager=True).generate([prompt], params)
    oracle.check_greedy_completion(source, "float32", oracle.TOLERANCES["float32"], prompt, expected)
    answer = server.openai().chat.completions.create(
        model=variant, messages=MESSAGES, temperature=0, max_tokens=8, extra_body={"return_token_ids": True}
    )
    assert answer.choices[0].token_ids == expected.token_ids
    if "kimi" not in variant:
        wait_for(lambda: server.metric("npu:drafted_tokens_total", variant) > 0)


@pytest.mark.parametrize("variant", FAMILIES)
def test_a_required_call_is_made_and_read_in_the_familys_format(server, variant):
    answer = server.openai().chat.completions.create(
        model=variant,
        messages=MESSAGES,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=300,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    (call,) = answer.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
