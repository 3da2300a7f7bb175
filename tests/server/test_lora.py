"""LoRA adapters in a real Triton, set up as for its vLLM backend, and at the gateway."""

import json
import shutil
import subprocess
import sys

import openai
import pytest

from tests.server.harness import Server, text_of, write_repository
from tests.server.test_clients import EXAMPLES
from tests.support import adapters

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "the quick brown fox"
GREEDY = {"temperature": 0, "max_tokens": 8}
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def folders(tiny, root):
    return adapters.write_kinds(tiny(), root / "adapters", ["whole", "patterns"])


@pytest.fixture(scope="module")
def adapted(tiny, root, folders):
    (root / "added").mkdir()
    keys = {"model": tiny(), "platform": "cpu", "enable_lora": "true", "max_lora_rank": 16, "max_num_seqs": 4}
    write_repository(root / "models", llm=keys | {"lora_folder": root / "added", "max_loras": 1})
    (root / "models" / "llm" / "1" / "multi_lora.json").write_text(json.dumps(folders, default=str))
    with Server("--model-repository", root / "models", openai=True) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def local_llm(load, folders):
    return load(enable_lora=True, lora_modules=folders)


@pytest.fixture(scope="module")
def expected(local_llm, folders):
    names = [None, *folders]
    params = [adapters.greedy(name, ignore_eos=False, **GREEDY) for name in names]
    texts = [completion.text for completion in local_llm.generate([TEXT] * 3, params)]
    assert len(set(texts)) == 3
    return dict(zip(names, texts, strict=True))


def test_lora_name_chooses_the_adapter(adapted, expected):
    with adapted.grpc() as stream:
        for name, text in expected.items():
            assert (
                text_of(stream.ask(TEXT, stream=True, sampling_parameters=GREEDY | {"lora_name": name}))
                == text
            )
        (answer,) = stream.ask(
            TEXT, sampling_parameters=GREEDY, parameters={"lora_name": "whole"}, exclude_input_in_output=True
        )
        assert text_of([answer]) == expected["whole"]
        (refusal,) = stream.ask(TEXT, sampling_parameters={"lora_name": "other"})
    assert "the adapters are 'whole', 'patterns'" in refusal.error
    status, answer = adapted.generate({"text_input": TEXT, "parameters": GREEDY | {"lora_name": "whole"}})
    assert (status, answer["text_output"]) == (200, TEXT + expected["whole"])


def test_an_adapter_is_a_model_in_every_api(adapted, local_llm, expected):
    client = adapted.openai()
    completion = client.completions.create(model="whole", prompt=TEXT, **GREEDY)
    assert (completion.model, completion.choices[0].text) == ("whole", expected["whole"])
    (chat,) = local_llm.chat(MESSAGES, adapters.greedy("whole", ignore_eos=False, **GREEDY))
    answers = [
        client.chat.completions.create(model="whole", messages=MESSAGES, **GREEDY).choices[0].message.content,
        client.responses.create(model="whole", input=TEXT, temperature=0, max_output_tokens=8).output_text,
        json.loads(
            adapted.ask_gateway("/v1/messages", {"model": "whole", "messages": MESSAGES, **GREEDY})[1]
        )["content"][0]["text"],
    ]
    assert answers == [chat.content] * 3
    assert (
        client.chat.completions.create(model="llm", messages=MESSAGES, **GREEDY).choices[0].message.content
        != chat.content
    )
    assert adapted.ask_gateway("/tokenize", {"model": "whole", "prompt": TEXT})[0] == 200
    with pytest.raises(openai.BadRequestError, match="leave out 'lora_name'"):
        client.completions.create(model="whole", prompt=TEXT, extra_body={"lora_name": "patterns"})


def test_an_adapter_is_added_and_removed_while_serving(adapted, root, folders, expected):
    client = adapted.openai()

    def listed():
        return {model.id: getattr(model, "parent", None) for model in client.models.list()}

    usual = {"llm": None, "whole": "llm", "patterns": "llm"}
    assert listed() == usual
    added = shutil.copytree(folders["patterns"], root / "added" / "新")
    assert listed() == usual | {"新": "llm"}
    assert (
        client.completions.create(model="新", prompt=TEXT, **GREEDY).choices[0].text == expected["patterns"]
    )
    (added / "adapter_config.json").write_text('{"use_dora": true}')
    with pytest.raises(openai.BadRequestError, match="DoRA"):
        client.completions.create(model="新", prompt=TEXT)
    shutil.rmtree(added)
    for name in ("新", "../adapters/whole"):
        with pytest.raises(openai.NotFoundError, match="llm, whole, patterns"):
            client.completions.create(model=name, prompt=TEXT)


@pytest.mark.full
def test_the_client_example_asks_each_adapter(adapted, local_llm, expected):
    answers = local_llm.chat(
        [MESSAGES] * 3, [adapters.greedy(name, ignore_eos=False, **GREEDY) for name in expected]
    )
    command = [
        sys.executable,
        EXAMPLES / "lora_adapters.py",
        TEXT,
        "--max-tokens=8",
        f"--url={adapted.address('openai')}",
    ]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.splitlines() == [
        f"{name or 'llm'}: {answer.content!r}" for name, answer in zip(expected, answers, strict=True)
    ]
