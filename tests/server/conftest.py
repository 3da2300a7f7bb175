import json
import shutil
import subprocess

import pytest
from transformers import AutoTokenizer

from npu_runtime import SamplingParams
from tests.server.harness import COMMAND, GREEDY, PROMPT, Server, write_repository

# Like Qwen3.5's: it lists the tools, shows earlier calls, and opens the reasoning.
REASONING_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.items() | list }}{% endfor %}{% endfor %}"
    "{% if enable_thinking is not false %}<think>\n{% endif %}"
)
# Single tokens from id 300 on, so that `allowed_token_ids` can make a random model say them.
SCRIPTED_ANSWERS = [
    "I see.\n</think>\n\nHello",
    'Hm.</think>Wait.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
]


@pytest.fixture(scope="package")
def server(smollm, tiny, tmp_path_factory):
    """SmolLM2 with its ensembles, and beside it two instances of a random model named `reasoner`."""
    folder = tmp_path_factory.mktemp("served")
    settings = {"model": str(smollm), "platform": "cpu", "max_model_len": 2048, "max_num_seqs": 8}
    (folder / "model.json").write_text(json.dumps(settings))
    subprocess.run([COMMAND, "init", folder / "models", folder / "model.json"], check=True)

    reasoner = shutil.copytree(tiny("granite-moe"), folder / "reasoner")
    tokenizer = AutoTokenizer.from_pretrained(reasoner, chat_template=REASONING_TEMPLATE)
    tokenizer.add_tokens([*SCRIPTED_ANSWERS, "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(reasoner)
    write_repository(folder / "models", instances=2, reasoner={"model": reasoner, "max_num_seqs": 2})
    with Server("--model-repository", folder / "models", openai=True) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


@pytest.fixture
def stream(server):
    with server.grpc() as stream:
        yield stream


@pytest.fixture(scope="package")
def local(smollm, load):
    return load(smollm, max_model_len=2048)


@pytest.fixture(scope="package")
def expect(local):
    return lambda prompt=PROMPT, **params: local.generate(prompt, SamplingParams(**GREEDY | params))[0]
