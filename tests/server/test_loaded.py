"""The records of loaded engines, and the ensembles that take their settings from them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from npu_runtime.config import EngineConfig
from npu_runtime.serving.installation import Host, Installation
from npu_runtime.triton.loaded import FOLDER_VARIABLE, EngineRecord, LoadedEngines, RecordFolder
from tests.server.harness import COMMAND, Server, wait_for
from tests.server.test_recovery import engines_of

CHAT = {"messages": json.dumps([{"role": "user", "content": "Hi"}]), "max_tokens": 2, "temperature": 0}
TEXT = {"text_input": "The capital of France is", "max_tokens": 2}


@pytest.fixture
def engines(tmp_path):
    return LoadedEngines(tmp_path / "engines")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes the record of one more process, which has loaded `model` unless that is None."""
    pids = iter(range(1, 100))
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)

    def start(model, version=1, instances=1):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: next(pids))
            record = EngineRecord(tmp_path / "engines", "llm", version, instances)
        if model:
            record.set_loaded(EngineConfig(model=model), 64)
        return record

    return start


def test_an_engine_is_loading_then_current_then_gone(engines, start, tmp_path):
    assert (engines.current(), engines.loading()) == ({}, set())
    record = start(None)
    assert (engines.current(), engines.loading()) == ({}, {"llm"})
    config = EngineConfig(model="权重", served_model_name=["a", "b"], request_limits={"max_n": 3})
    record.set_loaded(config, 64)
    current = engines.current()
    assert (current["llm"].config, current["llm"].max_model_len, engines.loading()) == (config, 64, set())
    assert engines.current() is current
    record.set_listed(False)
    assert engines.current() == {}
    record.close()
    record.set_listed(True)
    assert not list(tmp_path.iterdir())


def test_a_reload_counts_once_every_instance_has_loaded(engines, start):
    start("old", instances=2)
    assert engines.current() == {}
    start("old", instances=2).set_failure("stuck")
    assert engines.current()["llm"].failure == "stuck"
    abandoned = start("new", instances=2)
    assert engines.current()["llm"].config.model == "old"
    abandoned.close()
    start("newer", instances=2)
    start("newer", instances=2)
    assert (engines.current()["llm"].config.model, engines.current()["llm"].failure) == ("newer", None)


def test_the_highest_version_gives_the_settings_and_any_version_a_failure(engines, start):
    start("ten", version=10)
    start("nine", version=9).set_failure("stuck")
    assert (engines.current()["llm"].config.model, engines.current()["llm"].failure) == ("ten", "stuck")


def test_ensembles_and_the_gateway_keep_the_loaded_settings_while_model_json_is_edited(server):
    def ask_all():
        chat = {"model": "llm", "messages": json.loads(CHAT["messages"]), "max_tokens": 2, "temperature": 0}
        status, answer = server.ask_gateway("/v1/chat/completions", chat)
        at_gateway = (status, json.loads(answer).get("choices"))
        return [server.generate(CHAT, "chat"), server.generate(TEXT, "ensemble"), at_gateway]

    [run_folder] = server.temporary_folder.glob("triton-npu-*")
    settings = run_folder / "models/llm/1/model.json"
    loaded = settings.read_text()
    before = ask_all()
    assert [status for status, _ in before] == [200, 200, 200]
    try:
        for edit in (
            '{"modle": 1',
            json.dumps(json.loads(loaded) | {"request_limits": {"max_prompt_bytes": 1}}),
        ):
            settings.write_text(edit)
            assert ask_all() == before
    finally:
        settings.write_text(loaded)


@pytest.mark.full
def test_a_model_that_an_open_stream_holds_disappears_at_its_unload(tiny, tmp_path):
    subprocess.run([COMMAND, "init", tmp_path, tiny()], check=True)
    flags = ["--", "--model-control-mode=explicit", "--load-model=llm"]
    with Server("--model-repository", tmp_path, *flags).wait_until_ready() as server, server.grpc() as stream:
        engines = engines_of(server)
        stream.ask("the")
        assert list(engines.current()) == ["llm"]
        server.open("repository/models/llm/unload", {}).close()
        wait_for(lambda: not engines.current())


@pytest.mark.full
def test_under_a_triton_of_ones_own_settings_change_only_with_a_reload_that_works(tiny, tmp_path):
    triton = Installation(Host.inspect())
    triton.write_backends(tmp_path / "backends")
    subprocess.run([COMMAND, "init", tmp_path / "models", tiny()], check=True)
    settings = tmp_path / "models/llm/1/model.json"
    strict = json.loads(settings.read_text()) | {"request_limits": {"max_prompt_bytes": 16}}
    by_hand = [
        triton.executable,
        f"--model-repository={tmp_path / 'models'}",
        f"--backend-directory={tmp_path / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={tmp_path.name}",
        "--model-control-mode=explicit",
        "--load-model=ensemble",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
    ]
    with Server(launcher=by_hand, variables=triton.environment()) as server:
        wait_for(lambda: "Started Metrics Service" in server.output)
        [records] = Path("/dev/shm").glob(f"triton_npu_engines_{server.process.pid}_*")
        settings.write_text(json.dumps(strict | {"max_num_seq": 1}))
        assert server.generate(TEXT, "ensemble")[0] == 200
        with server.open("repository/models/llm/load", {}) as response:
            assert "max_num_seq" in json.load(response)["error"]
        assert server.generate(TEXT, "preprocessing")[0] == 200
        settings.write_text(json.dumps(strict))
        assert server.generate(TEXT, "preprocessing")[0] == 200
        server.open("repository/models/llm/load", {}).close()
        assert "'max_prompt_bytes' is 16" in server.generate(TEXT, "ensemble")[1]["error"]
    assert not records.exists()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_dead_process_shows_as_failed_in_whichever_order_the_folder_is_listed(
    tmp_path, monkeypatch, reverse
):
    EngineRecord(tmp_path, "llm", 1, 1).set_loaded(EngineConfig(model="a/b"), 100)
    RecordFolder(tmp_path).hold_failure(os.getpid(), "it was killed")
    entries = sorted(os.scandir(tmp_path), key=lambda entry: entry.name, reverse=reverse)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda folder: entries)
        assert LoadedEngines(tmp_path).current()["llm"].failure == "it was killed"
