"""One run of `triton-npu serve MODEL`, from its first line to Ctrl-C. The tests go in that order."""

import json
import shlex
import shutil
import signal
import subprocess

import psutil
import pytest
from transformers import AutoTokenizer

from npu_runtime import SamplingParams
from tests.server.harness import PATIENCE, Footprint, Server, text_of
from tests.server.test_ensembles import QUESTION, batched
from tests.support import checkpoints


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("sentencepiece") / "model")
    checkpoints.write_sentencepiece_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, openai=True).wait_until_ready() as server:
        yield server


def test_a_quiet_start_and_a_curl_line_that_works(server):
    loaded, ready, curl = filter(None, server.output.splitlines())
    assert loaded.startswith("[llm] loaded on")
    assert f"HTTP 127.0.0.1:{server.ports['http']}" in ready
    answer = subprocess.run(shlex.split(curl), capture_output=True, check=True, timeout=PATIENCE).stdout
    assert json.loads(answer)["text_output"].startswith("The capital of France is")


def test_the_server_listens_only_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    connections = [each for process in processes for each in process.net_connections()]
    listening = [each for each in connections if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}


def test_a_sentencepiece_model_loses_no_space_and_gets_one_bos(folder, load, server, stream):
    tokenizer, llm = AutoTokenizer.from_pretrained(folder), load(folder)
    texts = []
    for seed in range(8):
        params = SamplingParams(max_tokens=60, seed=seed, ignore_eos=True)
        texts.append(llm.generate("the fox", params)[0].text)
        inputs = batched("the fox", 60, stream=True, seed=seed, temperature=1.0, end_id=-1)
        # A random model also writes bytes that are no character, and those have no one spelling.
        assert text_of(stream.ask(**inputs)).replace("\ufffd", "") == texts[-1].replace("\ufffd", "")
        direct = stream.ask("the fox", stream=True, sampling_parameters=params.model_dump())
        assert text_of(direct) == texts[-1]
    assert " " in "".join(texts)
    assert text_of(stream.ask(**batched("the fox", 1))).startswith("the fox")
    chat = stream.ask(None, model="chat", messages=json.dumps(QUESTION), parameters={"max_tokens": 1})
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert chat[0].outputs["num_input_tokens"] == len(expected)
    assert [model.id for model in server.openai().models.list()] == [str(folder), "llm"]


def test_a_clean_stop(server):
    footprint = Footprint(server)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(PATIENCE) == 0
    footprint.assert_gone()
