"""Random checkpoints of real architectures through Triton, each with its published chat template."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests.chat.prompting import published
from tests.server.harness import Server, wait_for, write_repository
from tests.server.test_families import FAMILIES, Family
from tests.support import checkpoints, oracle, routers
from tests.support.mxfp4 import mxfp4
from tests.support.plain_heads import PLAIN_HEADS

pytestmark = pytest.mark.full

_NEMO_TAGS = "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]"
CHATS = {
    "mistral": FAMILIES["mistral"],
    "mixtral": Family("mistralai-Mistral-Nemo-Instruct-2407", "</s>", _NEMO_TAGS),
    "granite": FAMILIES["granite"],
    "glm4-moe": FAMILIES["glm"],
    "minimax-m2": Family(
        "MiniMax-M2", "[e~[", "]~!b[ ]~b]", "<think> </think> <minimax:tool_call> </minimax:tool_call>"
    ),
    "qwen3-next": FAMILIES["qwen"],
    "gpt-oss": FAMILIES["gpt-oss"],
}
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How is the weather?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Bern"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Asks.", "parameters": PARAMETERS}}


def write_model(folder, variant):
    """Returns the model's settings, and the folder for the oracle."""
    chat = CHATS[variant]
    source = checkpoints.write(folder / "source", variant, routers.make_random, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([*chat.ends.split(), *chat.special.split()], special_tokens=True)
    tokenizer.add_tokens(chat.added.split())
    tokenizer.chat_template = published(chat.template)
    tokenizer.save_pretrained(source)
    ends = tokenizer.convert_tokens_to_ids(chat.ends.split())
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    settings = {"model": source, "platform": "cpu", "max_num_seqs": 2, "num_gpu_blocks_override": 400}
    if variant in PLAIN_HEADS:
        PLAIN_HEADS[variant](source, folder / "mtp")
        settings |= {"model": folder / "mtp", "speculative_config": {"method": "mtp"}}
    if variant == "gpt-oss":
        settings["model"], source = mxfp4(source, folder)
    return settings, source


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = {variant: write_model(tmp_path_factory.mktemp(variant), variant) for variant in CHATS}
    repository = tmp_path_factory.mktemp("models")
    write_repository(repository, **{variant: settings for variant, (settings, _) in models.items()})
    with Server("--model-repository", repository, openai=True) as server:
        # Each model gets the harness's whole patience.
        for count in range(len(models)):
            wait_for(lambda count=count: server.output.count("] loaded on") > count)
        yield server.wait_until_ready().openai(), {name: source for name, (_, source) in models.items()}
        assert "Traceback" not in server.output


@pytest.mark.parametrize("variant", CHATS)
def test_a_chat_has_the_prompt_and_the_logits_of_transformers(served, variant):
    client, sources = served
    answer = client.chat.completions.create(
        model=variant,
        messages=MESSAGES,
        temperature=0,
        max_tokens=8,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    prompt = answer.prompt_token_ids
    token_ids = answer.choices[0].token_ids
    tokenizer = AutoTokenizer.from_pretrained(sources[variant])
    assert prompt == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    logits = oracle.logits(sources[variant], "float32", prompt + token_ids[:-1])[len(prompt) - 1 :]
    shortfall = logits.amax(1) - logits[torch.arange(8), token_ids]
    # `cpu` rounds the inputs of MXFP4 weights.
    assert shortfall.max() <= (0.1 if variant == "gpt-oss" else 2e-4) * logits.abs().max()


@pytest.mark.parametrize("variant", CHATS)
def test_a_named_tool_is_called(served, variant):
    client, _ = served
    answer = client.chat.completions.create(
        model=variant,
        messages=MESSAGES,
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        parallel_tool_calls=False,
        temperature=0,
        # A random model may fill each gap of a call with all the spaces that the grammar allows.
        max_tokens=900,
        extra_body={"thinking_token_budget": 4},
    )
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) in ({"city": "Oslo"}, {"city": "Bern"})
