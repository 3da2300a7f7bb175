"""The backend asks Triton's HTTP port whether its model is still ready. Here a relay can break that call."""

import socket
import threading
import time
from contextlib import closing, suppress

import pytest

from npu_runtime.serving.installation import Host, Installation
from npu_runtime.triton.deadline import ADDRESS_VARIABLE
from tests.server.harness import Server, wait_for, write_repository

UNLOAD_SECONDS = 1.5


class Relay:
    """Passes each call on to the real Triton, or hangs up as a stopping Triton does."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.triton_port = None
        self.hangs_up = False
        self.ready_answers = 0
        self.hang_ups = 0
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                # The backend asks from its load on, when Triton's port may still be closed.
                with self._listener.accept()[0] as backend, suppress(ConnectionError):
                    self._answer(backend)

    def _answer(self, backend):
        question = backend.recv(4096)
        if self.hangs_up:
            self.hang_ups += 1
            return
        with socket.create_connection(("127.0.0.1", self.triton_port)) as triton:
            triton.sendall(question)
            answer = triton.recv(4096)
        backend.sendall(answer)
        self.ready_answers += answer.startswith(b"HTTP/1.1 200")


@pytest.mark.full
def test_one_failed_readiness_call_does_not_refuse_the_first_request_after_a_quiet_spell(tiny, tmp_path):
    triton = Installation(Host.inspect())
    triton.write_backends(tmp_path / "backends")
    settings = {"model": tiny(), "max_num_seqs": 1, "request_limits": {"max_unload_seconds": UNLOAD_SECONDS}}
    by_hand = [
        triton.executable,
        f"--model-repository={write_repository(tmp_path / 'models', llm=settings)}",
        f"--backend-directory={tmp_path / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={tmp_path.name}",
        *(f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")),
    ]
    body = {"text_input": "the", "max_tokens": 1}
    with (
        closing(Relay()) as relay,
        Server(
            launcher=by_hand, variables=triton.environment() | {ADDRESS_VARIABLE: relay.address}
        ) as server,
    ):
        relay.triton_port = server.ports["http"]
        wait_for(lambda: "Started Metrics Service" in server.output)
        wait_for(lambda: server.generate(body)[0] == 200 and relay.ready_answers)

        relay.hangs_up = True
        wait_for(lambda: server.generate(body)[0] == 200 and relay.hang_ups)
        time.sleep(UNLOAD_SECONDS + 0.5)
        relay.hangs_up = False

        status, answer = server.generate(body | {"max_tokens": 200, "ignore_eos": True})
        assert status == 200, answer
