"""`triton-npu serve` from start to end, on every way out."""

import json
import shutil
import socket
import subprocess
import tempfile
from dataclasses import replace

import grpc
import psutil
import pytest

from npu_runtime import ConfigError
from npu_runtime.serving.installation import Host, Installation, run_folder
from tests.server.harness import COMMAND, PATIENCE, Footprint, Server, wait_for, write_repository

LONG = {"max_tokens": 600, "ignore_eos": True}


@pytest.fixture
def alone(tiny, tmp_path):
    """The arguments that serve one engine without ensembles, whose steps take seconds to start."""
    return "--model-repository", write_repository(tmp_path, llm={"model": tiny()})


@pytest.mark.full
def test_a_clean_stop_on_sigterm(tiny):
    with Server(tiny(), openai=True).wait_until_ready() as server:
        footprint = Footprint(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        footprint.assert_gone()


def test_a_stop_ends_a_long_request_with_an_error_and_outlasts_an_open_stream(smollm, tmp_path):
    repository = write_repository(tmp_path, llm={"model": smollm, "max_num_seqs": 1})
    with Server("--model-repository", repository).wait_until_ready() as server, server.grpc() as stream:
        footprint = Footprint(server)
        stream.send("the", stream=True, sampling_parameters={"max_tokens": 8000, "ignore_eos": True})
        stream.receive()
        server.process.terminate()
        assert "shutting down" in stream.until_final()[-1].error
        assert server.process.wait(PATIENCE) == 0
        assert "timeout expired" not in server.output
        footprint.assert_gone()


@pytest.mark.full
def test_a_stop_of_triton_itself_ends_a_long_request(smollm, tmp_path):
    settings = {"model": smollm, "max_num_seqs": 1, "request_limits": {"max_unload_seconds": 1}}
    server = Server("--model-repository", write_repository(tmp_path, llm=settings))
    with server.wait_until_ready(), server.grpc() as stream:
        stream.send("the", stream=True, sampling_parameters={"max_tokens": 8000, "ignore_eos": True})
        for _ in range(50):
            stream.receive()
        server.descendants()[0].terminate()
        assert "shutting down" in stream.until_final()[-1].error


@pytest.mark.full
def test_a_model_reloads_in_place_and_keeps_its_metrics(tiny, tmp_path):
    repository = write_repository(tmp_path, llm={"model": tiny()})
    flags = ["--", "--model-control-mode=explicit", "--load-model=llm"]
    with Server("--model-repository", repository, *flags).wait_until_ready() as server:
        for seats in (2, 3):
            _, old_backend = server.descendants()
            (repository / "llm/1/model.json").write_text(
                json.dumps({"model": str(tiny()), "max_num_seqs": seats})
            )
            server.open("repository/models/llm/load", {}).close()
            psutil.wait_procs([old_backend], PATIENCE)
            assert server.generate({"text_input": "the", "ignore_eos": True, "priority": 1})[0] == 200
            assert server.settled_steps() == 16


@pytest.mark.full
def test_the_ensembles_follow_a_reload_and_unload_with_their_steps(tiny, smollm, tmp_path):
    subprocess.run([COMMAND, "init", tmp_path, tiny()], check=True)
    flags = ["--", "--model-control-mode=explicit", "--load-model=ensemble"]
    body = {"text_input": "The capital of France is", "max_tokens": 2}
    with Server("--model-repository", tmp_path, *flags).wait_until_ready() as server:
        assert server.generate(body, "ensemble")[0] == 200
        (tmp_path / "llm/1/model.json").write_text(json.dumps({"model": str(smollm), "max_num_seqs": 1}))
        server.open("repository/models/llm/load", {}).close()
        assert "Paris" in server.generate(body, "ensemble")[1]["text_output"]
        for name in ("ensemble", "preprocessing", "llm", "postprocessing"):
            server.open(f"repository/models/{name}/unload", {}).close()
        wait_for(lambda: len(server.descendants()) == 1)


@pytest.mark.parametrize(
    ("victim", "message"), [(0, "tritonserver was killed by signal 9"), (1, "backend's process died")]
)
def test_a_killed_process_ends_the_server_with_an_error(alone, victim, message):
    with Server(*alone).wait_until_ready() as server, server.grpc() as stream:
        footprint = Footprint(server)
        stream.send("the", stream=True, sampling_parameters=LONG | {"n": 128})
        stream.receive()
        footprint.processes[victim].kill()
        with pytest.raises(grpc.RpcError) as closed:
            stream.until_final()
        assert closed.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        assert server.process.wait(PATIENCE) == 1
        assert message in server.output
        footprint.assert_gone()


@pytest.mark.full
def test_triton_stops_when_serve_itself_is_killed(alone):
    with Server(*alone).wait_until_ready() as server:
        processes = server.descendants()
        server.process.kill()
        wait_for(
            lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)
        )


def test_a_stop_during_start_up_leaves_nothing(tiny):
    with Server(tiny()) as server:
        wait_for(
            lambda: any(
                "libtorch" in region.path for each in server.descendants()[1:] for region in _maps(each)
            )
        )
        footprint = Footprint(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        footprint.assert_gone()


def _maps(process):
    try:
        return process.memory_maps()
    except psutil.NoSuchProcess:
        return []


class TestAServerWithFlagsPassedToTriton:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tiny, tmp_path_factory):
        folder = tmp_path_factory.mktemp("explicit") / "my 模型"
        repository = write_repository(folder, chat={"model": "权重"}, broken={"model": "/无"})
        shutil.copytree(tiny(), repository / "chat" / "1" / "权重")
        flags = ["--", "--model-control-mode=explicit", "--load-model=chat", "--allow-metrics", "false"]
        with Server("--model-repository", repository, *flags).wait_until_ready() as server:
            yield server

    def test_a_model_unloads_and_loads_again(self, server):
        seeded = {"text_input": "the", "seed": 1}
        assert "/v2/models/chat/generate" in server.output
        first = server.generate(seeded, "chat")
        _, old_backend = server.descendants()
        with server.grpc() as stream:
            stream.send("the", model="chat", stream=True, sampling_parameters=LONG)
            stream.receive()
            stream.client.unload_model("chat")
            assert not stream.until_final()[-1].error
            assert stream.close() == []
        wait_for(lambda: not old_backend.is_running())

        with server.open("repository/models/broken/load", {}) as response:
            assert "'/无' is not a folder" in json.load(response)["error"]
        server.open("repository/models/chat/load", {}).close()
        assert server.generate(seeded, "chat") == first
        assert first[0] == 200

    def test_a_stop_lets_a_running_request_finish(self, server):
        """The last test, since it takes the server away."""
        with server.grpc() as stream:
            stream.send("the", model="chat", stream=True, sampling_parameters=LONG, return_finish_reason=True)
            stream.receive()
            server.process.terminate()
            assert stream.until_final()[-1].outputs["finish_reason"] == "length"
            stream.close()
            assert server.process.wait(PATIENCE) == 0


def test_a_wrong_key_fails_the_load_by_name(tiny, tmp_path):
    with Server(
        "--model-repository", write_repository(tmp_path, llm={"model": tiny(), "max_num_seq": 4})
    ) as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.output.endswith("unknown key 'max_num_seq', the nearest valid key is 'max_num_seqs'\n")


def test_a_backend_that_dies_before_it_loads_ends_the_server(tmp_path):
    (tmp_path / "crash" / "1").mkdir(parents=True)
    (tmp_path / "crash" / "config.pbtxt").write_text('backend: "python"')
    (tmp_path / "crash" / "1" / "model.py").write_text("import os\nos._exit(1)\n")
    with Server("--model-repository", tmp_path) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "backend's process died" in server.output


def test_a_model_name_that_triton_would_hand_to_a_shell_is_refused(tiny, tmp_path):
    with Server("--model-repository", write_repository(tmp_path, **{"my llm": {"model": tiny()}})) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "cannot start the model 'my llm'" in server.output


def test_a_busy_port_is_named(tiny):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Server(tiny(), "--grpc-port", taken.getsockname()[1]) as server,
    ):
        assert server.process.wait(PATIENCE) == 1
        assert "Address already in use; choose another --host or --grpc-port" in server.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model-repository", "/absent"], "/absent is not a folder"),
        (["./absent"], "'./absent' is not a folder"),
        (["a/b", "--model-repository", "."], "not allowed with"),
        (["--http-port", "70000"], "not a port"),
        (["--", "--http-port=9"], "before the --"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with Server(*arguments) as server:
        assert server.process.wait(PATIENCE) > 0
        assert message in server.output
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("lack", "message"),
    [
        ({"glibc": "2.31"}, "glibc 2.35 or later.*has 2.31"),
        ({"glibc": None}, "glibc 2.35"),
        ({"numpy": "2.1.0"}, "NumPy 1.*has 2.1.0"),
        ({"libpython": None}, "shared libpython"),
        ({"server_folder": None}, r"nvidia-pytriton.*\[server\]"),
        ({"python": "3.99"}, "this is 3.99"),
    ],
)
def test_what_the_server_lacks_is_named(lack, message):
    with pytest.raises(ConfigError, match=message):
        Installation(replace(Host.inspect(), **lack))


@pytest.mark.parametrize("name", ["long" * 15, "my 临时", "50%,a#b"])
def test_the_run_folder_avoids_a_tmpdir_that_cannot_hold_tritons_sockets(monkeypatch, name):
    with tempfile.TemporaryDirectory(prefix=name * 2, dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with run_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / "grpc:8001"))
            assert name not in str(folder)


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_the_cleaner_of_old_temporary_files_spares_the_run_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with run_folder() as folder:
            files = [folder / "record", folder.with_name("forgotten")]
            for file in files:
                file.touch()
            rule = f"e {parent} - - - 0"
            subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
            assert [file.exists() for file in files] == [True, False]


def test_generate_needs_no_server(smollm, tmp_path):
    def generate(*arguments):
        return subprocess.run([COMMAND, "generate", *arguments], cwd=tmp_path, capture_output=True, text=True)

    answered = generate(smollm, "What is the capital of France?", "--max-tokens", "20")
    assert answered.returncode == 0
    assert "Paris" in answered.stdout
    assert "tokens/s" in answered.stderr
    refused = generate(smollm, "Hello", "--temperature", "-1")
    assert refused.returncode == 1
    assert refused.stderr.startswith("triton-npu: sampling parameters: 'temperature' cannot be -1.0")
