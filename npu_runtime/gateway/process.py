"""The gateway as `serve` sees it: a child process."""

import contextlib
import pickle
import socket
import subprocess
import sys

from npu_runtime.gateway.options import GatewayOptions

_STOP_SECONDS = 3
_RUN_MODULE = """
import sys
sys.path = [folder for folder in sys.path if folder]
import runpy
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def python_command(module: str, connection: socket.socket) -> list[str]:
    """`python -m` would import from the current folder first, where a user's `random.py` may lie."""
    return [sys.executable, "-c", _RUN_MODULE, module, str(connection.fileno())]


class GatewayProcess:
    """Answers on the listener at once, with 503 until the models have loaded."""

    def __init__(self, listener: socket.socket, options: GatewayOptions, url: str) -> None:
        self.url = url
        with listener:
            self.process = subprocess.Popen(
                python_command("npu_runtime.gateway.host", listener),
                # The API keys travel this way, since other users can read a command line.
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                # Ctrl-C reaches only `serve`, so that streams can finish.
                start_new_session=True,
            )
        assert self.process.stdin
        self._options = self.process.stdin
        pickle.dump(options, self._options)
        self._options.flush()

    def close(self) -> None:
        self._options.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()
        self.process.wait()
