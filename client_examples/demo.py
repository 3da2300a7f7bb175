"""Starts a server, streams one chat answer from it, and stops it. `make demo` runs this."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from client_examples.stream_chat import DEFAULT_MODEL, chat

QUESTION = "Why is the sky blue?"


def free_ports(*services: str) -> dict[str, int]:
    with ExitStack() as stack:
        return {
            service: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for service in services
        }


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """Yields the `serve` process and its gRPC address."""
    ports = free_ports("http", "grpc", "metrics")
    command = [str(Path(sys.executable).with_name("triton-npu")), "serve", model, *flags]
    command += [f"--{service}-port={port}" for service, port in ports.items()]
    # In its own session, the server gets one stop signal from here, and not a second one from Ctrl-C.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            assert server.stdout
            if not server.stdout.readline().startswith("Triton is ready"):
                sys.exit("The server did not start.")
            yield server, f"127.0.0.1:{ports['grpc']}"
        finally:
            server.terminate()


def main() -> int:
    with running_server(DEFAULT_MODEL) as (server, url):
        print(f"\nTriton is ready. Asking over gRPC: {QUESTION}\n", flush=True)
        chat(url, "llm", DEFAULT_MODEL, QUESTION, max_tokens=200)
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
