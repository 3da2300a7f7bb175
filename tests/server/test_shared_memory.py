"""A server whose /dev/shm is too small for some requests and responses, as in a container."""

import subprocess

import pytest

from tests.server.harness import COMMAND, Server, wait_for

pytestmark = pytest.mark.full

MEBIBYTES = 12
# Runs its arguments with a private /dev/shm.
LAUNCHER = [
    *("unshare", "--map-root-user", "--mount", "sh", "-c"),
    f'mount -t tmpfs -o size={MEBIBYTES}m none /dev/shm && exec "$@"',
    "sh",
]


@pytest.fixture(scope="module")
def cramped(tiny, tmp_path_factory):
    if subprocess.run([*LAUNCHER, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    repository = tmp_path_factory.mktemp("cramped")
    subprocess.run([COMMAND, "init", repository, tiny()], check=True)
    with Server("--model-repository", repository, launcher=[*LAUNCHER, COMMAND, "serve"]) as server:
        yield server.wait_until_ready()
        assert server.process.poll() is None


def scored(n):
    """About 0.4 MB for each answer."""
    return {"n": n, "max_tokens": 250, "logprobs": 20, "ignore_eos": True}


def test_a_response_that_does_not_fit_ends_with_an_error(cramped):
    with cramped.grpc() as stream:
        [response] = stream.ask("the", request_id="big", sampling_parameters=scored(40), return_logprobs=True)
        assert "does not fit in the server's /dev/shm" in response.error
        assert not stream.ask("the")[-1].error
    wait_for(lambda: "'big'" in cramped.output)
    assert "failed (shared_memory)" in cramped.output
    _, answer = cramped.generate({"text_input": "the", "return_logprobs": True, "parameters": scored(40)})
    assert "does not fit" in answer["error"]


def test_a_response_that_just_fits_arrives_whole(cramped):
    with cramped.grpc() as stream:
        responses = stream.ask("the", sampling_parameters=scored(2), return_logprobs=True)
    assert not any(response.error for response in responses)
    assert len(responses[0].outputs["logprobs"]) == 2
    status, answer = cramped.generate({"text_input": "the", "return_logprobs": True, "parameters": scored(2)})
    assert (status, len(answer["logprobs"])) == (200, 2)


@pytest.mark.parametrize("model", ["llm", "ensemble", "chat"])
@pytest.mark.parametrize("mebibytes", [7, 3, 1])
def test_a_large_request_gets_an_error_and_the_server_goes_on(cramped, model, mebibytes):
    def body(text):
        prompt = {"messages": f'[{{"role": "user", "content": "{text}"}}]'}
        return (prompt if model == "chat" else {"text_input": text}) | {"max_tokens": 1}

    status, answer = cramped.generate(body("a " * (mebibytes << 19)), model)
    assert status >= 400
    assert "shared memory" in answer["error"] or "too long" in answer["error"]
    assert cramped.generate(body("a"), model)[0] == 200
