"""What `serve` does when an engine or a process dies, and how long it lets requests finish at a stop."""

import json
import signal
import subprocess
import time

import psutil
import pytest
import tritonclient.grpc as triton

from npu_runtime.serving import deaths
from npu_runtime.serving.reloading import Backoff
from npu_runtime.triton.loaded import LoadedEngines
from tests.server.harness import COMMAND, PATIENCE, Footprint, Server, wait_for, write_repository
from tests.server.wire import call

BODY = {"text_input": "the", "max_tokens": 4, "seed": 1}
ONLY_CHAT = ["--", "--model-control-mode=explicit", "--load-model=chat"]
ENDLESS = {"max_tokens": 600, "ignore_eos": True, "n": 128}


def engines_of(server):
    [folder] = server.temporary_folder.glob("triton-npu-*")
    return LoadedEngines(folder / "engines")


def process_of(server, model):
    [process] = [
        each
        for each in server.descendants()
        if each.status() != psutil.STATUS_ZOMBIE and f"{model}_0_0" in each.cmdline()
    ]
    return process


def lose_a_rank(server, model="llm"):
    """Returns the engine's own process."""
    engine = process_of(server, model)
    for worker in engine.children(recursive=True):
        worker.kill()
    return engine


def readiness_of(server, model):
    with triton.InferenceServerClient(server.address("grpc")) as client:
        return call(server, f"/v2/models/{model}/ready")[0], client.is_model_ready(model)


@pytest.fixture
def two_ranks(tiny):
    return {"model": str(tiny()), "tensor_parallel_size": 2, "max_num_seqs": 2, "enforce_eager": True}


def test_the_pause_doubles_up_to_a_minute():
    backoff = Backoff()
    pauses = []
    for _ in range(8):
        pauses.append(backoff.next_pause())
        backoff.note_recovery()
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]


def test_a_death_is_put_down_to_memory_only_right_after_a_kill_by_the_kernel(monkeypatch):
    kills = [3]
    monkeypatch.setattr(deaths, "_count_memory_kills", lambda: kills[0])
    reporter = deaths.DeathReporter()
    assert reporter.describe(-signal.SIGKILL) == "was killed by signal 9 (SIGKILL)"
    kills[0] += 1
    reporter.observe()
    assert "out of memory" in reporter.describe(-signal.SIGKILL)
    assert "out of memory" not in reporter.describe(-signal.SIGBUS)
    monkeypatch.setattr(deaths, "_KILL_EXPLAINS_SECONDS", 0)
    reporter.observe()
    assert "out of memory" not in reporter.describe(-signal.SIGKILL)


@pytest.mark.full
def test_an_idle_engine_that_loses_a_rank_stays_and_says_why(two_ranks, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(two_ranks))
    with Server(tmp_path / "model.json", *ONLY_CHAT, openai=True).wait_until_ready() as server:
        engines = engines_of(server)
        assert readiness_of(server, "chat") == (200, True)
        assert engines.is_serving()
        assert engines.current()["llm"].failure is None
        assert server.ask_gateway("/health")[0] == 200
        lose_a_rank(server)
        wait_for(lambda: engines.current()["llm"].failure)
        for path, body in (("/health", None), ("/v1/completions", {"prompt": "the"})):
            status, answer = server.ask_gateway(path, body)
            assert (status, b"rank 1" in answer) == (503, True)
        assert server.ask_gateway("/health/live")[0] == 200
        assert "rank 1" in engines.current()["llm"].failure
        assert readiness_of(server, "llm") == readiness_of(server, "chat") == (503, False)
        assert readiness_of(server, "relay") == (200, True)
        assert "rank 1" in server.generate(BODY)[1]["error"]
        wait_for(lambda: "failed (unavailable): the engine has stopped" in server.output)
        assert server.process.poll() is None


@pytest.mark.full
def test_exit_ends_the_server_with_the_cause_as_its_last_line(two_ranks, tmp_path):
    repository = write_repository(tmp_path, llm=two_ranks)
    with Server("--model-repository", repository, "--on-engine-failure=exit").wait_until_ready() as server:
        footprint = Footprint(server)
        with server.grpc() as stream:
            stream.send("the", stream=True, sampling_parameters=ENDLESS)
            stream.receive()
            lose_a_rank(server)
            assert "the engine has stopped" in stream.until_final()[-1].error
            assert server.process.wait(PATIENCE) == 1
        assert server.output.splitlines()[-1].startswith(
            "triton-npu: model 'llm' failed: the engine has stop"
        )
        footprint.assert_gone()


@pytest.mark.full
def test_reload_replaces_only_the_broken_engine_and_outlasts_a_failed_load(two_ranks, tiny, tmp_path):
    repository = tmp_path / "models"
    subprocess.run([COMMAND, "init", repository, tiny()], check=True)
    settings = repository / "llm/1/model.json"
    settings.write_text(json.dumps(two_ranks))
    write_repository(repository, healthy={"model": tiny(), "max_num_seqs": 2})
    server = Server("--model-repository", repository, "--on-engine-failure=reload")
    with server.wait_until_ready(), server.grpc() as stream:
        engines = engines_of(server)
        answer = server.generate(BODY, "ensemble")
        healthy = process_of(server, "healthy")
        with server.open("repository/models/healthy/unload", {}) as refusal:
            assert refusal.status >= 400
        # This stream stays open, so Triton itself never frees the broken engine.
        assert not stream.ask("the")[-1].error
        settings.write_text("{")
        broken = lose_a_rank(server)

        wait_for(lambda: "failed to load; loading it again in 2 s" in server.output)
        assert engines.current()["llm"].failure
        assert server.generate(BODY)[0] == 503
        assert not broken.is_running() or broken.status() == psutil.STATUS_ZOMBIE
        assert not stream.ask("the", model="healthy")[-1].error
        settings.write_text(json.dumps(two_ranks))

        wait_for(lambda: "model 'llm' is serving again" in server.output)
        assert engines.current()["llm"].failure is None
        assert answer[0] == 200
        assert server.generate(BODY, "ensemble") == answer
        assert not stream.ask("the")[-1].error
        assert process_of(server, "healthy") == healthy
        stream.close()
        footprint = Footprint(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        footprint.assert_gone()


@pytest.mark.full
def test_reload_restarts_triton_after_a_death_and_lets_other_models_finish(tiny, tmp_path):
    repository = write_repository(tmp_path, llm={"model": tiny()}, later={"model": tiny()})
    flags = ["--on-engine-failure=reload", "--drain-seconds=60", "--", "--model-control-mode=explicit"]
    with Server("--model-repository", repository, *flags, "--load-model=llm").wait_until_ready() as server:
        engines = engines_of(server)
        server.open("repository/models/later/load", {}).close()
        answer = server.generate(BODY)
        with server.grpc() as stream:
            long = ENDLESS | {"n": 4}
            stream.send("the", model="later", stream=True, sampling_parameters=long)
            stream.receive()
            process_of(server, "llm").send_signal(signal.SIGSEGV)
            wait_for(lambda: engines.current()["llm"].failure)
            assert "'llm' was killed by signal 11 (SIGSEGV)" in engines.current()["llm"].failure
            assert not stream.until_final()[-1].error
        wait_for(lambda: "Triton is serving again" in server.output)
        assert server.generate(BODY) == answer
        assert engines.current()["llm"].failure is None
        wait_for(lambda: server.generate(BODY, "later")[0] == 200)

        process_of(server, "llm").parent().kill()
        wait_for(lambda: "Starting Triton again in 2 s" in server.output)
        assert not engines.is_serving()
        wait_for(engines.is_serving)
        assert server.generate(BODY) == answer


@pytest.mark.full
def test_reload_does_not_retry_a_first_start_that_fails(tmp_path):
    repository = write_repository(tmp_path, llm={"model": "/absent"})
    with Server("--model-repository", repository, "--on-engine-failure=reload") as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.output.endswith("'/absent' is not a folder\n")


@pytest.mark.full
def test_a_crash_of_triton_is_named(tiny, tmp_path):
    with Server("--model-repository", write_repository(tmp_path, llm={"model": tiny()})) as server:
        server.wait_until_ready()
        process_of(server, "llm").parent().send_signal(signal.SIGSEGV)
        assert server.process.wait(PATIENCE) == 1
        assert "tritonserver was killed by signal 11 (SIGSEGV)" in server.output.splitlines()[-1]


@pytest.mark.full
@pytest.mark.parametrize("seconds", [0, 12])
def test_requests_get_the_time_to_drain_and_no_less(smollm, tmp_path, seconds):
    settings = {"model": smollm, "max_num_seqs": 1, "request_limits": {"max_unload_seconds": 1}}
    server = Server(
        "--model-repository", write_repository(tmp_path, llm=settings), "--drain-seconds", seconds
    )
    with server.wait_until_ready(), server.grpc() as stream:
        stream.send("the", stream=True, sampling_parameters={"max_tokens": 8000, "ignore_eos": True})
        stream.receive()
        stopped_at = time.monotonic()
        server.process.terminate()
        assert "shutting down" in stream.until_final()[-1].error
        assert seconds <= time.monotonic() - stopped_at < seconds + 4
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.full
def test_a_stream_of_the_gateway_finishes_during_a_stop(tiny, tmp_path):
    repository = write_repository(tmp_path, llm={"model": tiny(), "enforce_eager": True})
    server = Server("--model-repository", repository, "--drain-seconds", PATIENCE, openai=True)
    with server.wait_until_ready():
        chunks = server.openai().completions.create(
            model="llm", prompt="the", max_tokens=600, n=8, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        server.process.terminate()
        reasons = [choice.finish_reason for chunk in chunks for choice in chunk.choices]
        assert reasons.count("length") == 8
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.full
def test_a_stream_of_an_ensemble_finishes_during_a_stop_that_refuses_new_requests(tiny):
    server = Server(tiny(), "--enforce-eager", "--max-num-seqs=1", "--drain-seconds", PATIENCE, *ONLY_CHAT)
    with server.wait_until_ready(), server.grpc() as stream:
        messages = json.dumps([{"role": "user", "content": "the"}])
        params = {"max_tokens": 500, "ignore_eos": True, "n": 4}
        stream.send(None, model="chat", messages=messages, stream=True, sampling_parameters=params)
        stream.receive()
        server.process.terminate()
        wait_for(lambda: not engines_of(server).is_serving())
        assert readiness_of(server, "llm") == (503, False)
        assert not stream.client.is_server_ready()
        assert server.generate(BODY)[0] == 503
        assert not any(response.error for response in stream.until_final())
        stream.close()
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.full
def test_a_crash_of_triton_after_the_requests_have_ended_does_not_spoil_a_stop(tiny, tmp_path):
    server = Server("--model-repository", write_repository(tmp_path, llm={"model": tiny()}))
    # The open stream keeps Triton from ending by itself.
    with server.wait_until_ready(), server.grpc() as stream:
        stream.ask("the")
        tritonserver = server.descendants()[0]
        server.process.terminate()

        def is_exiting():
            try:
                stream.client.is_server_live()
            except triton.InferenceServerException:
                return True

        wait_for(is_exiting)
        tritonserver.send_signal(signal.SIGSEGV)
        assert server.process.wait(PATIENCE) == 0
        assert server.output.splitlines()[-1].startswith("Stopping.")


@pytest.mark.full
def test_an_idle_stream_does_not_hold_a_stop_for_the_whole_time_to_drain(tiny, tmp_path):
    repository = write_repository(tmp_path, llm={"model": tiny()})
    server = Server("--model-repository", repository, "--drain-seconds", 10 * PATIENCE)
    with server.wait_until_ready(), server.grpc() as stream:
        stream.ask("the")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
