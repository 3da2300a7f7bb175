"""A request of the gateway, whose tokens take the way that updates.py describes."""

import json
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_runtime.engine.completion import Completion
from npu_runtime.errors import NpuError
from npu_runtime.triton.exchange import Exchange, fields_of
from npu_runtime.triton.loaded import FOLDER_VARIABLE
from npu_runtime.triton.updates import Acceptance, Update, updates_socket

# The gateway converts a whole line at once, and its other streams wait meanwhile.
_PROMPT_TOKENS_IN_A_LINE = 16
# The gateway only files what it reads, so a write waits this long only if that process is frozen.
_WRITE_SECONDS = 5

_encode = json.JSONEncoder(separators=(",", ":"), default=fields_of).encode


class GatewayLink:
    """Collects the lines of all the gateway's requests. Only the responder's thread uses it."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._socket: socket.socket | None = None

    def add(self, tag: str, message: Acceptance | Update) -> None:
        self._lines.append(f"{tag} {_encode(message)}\n")

    def flush(self) -> None:
        """Raises OSError if the lines are lost."""
        if not self._lines:
            return
        data = "".join(self._lines).encode()
        self._lines.clear()
        try:
            (self._socket or self._connect()).sendall(data)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _connect(self) -> socket.socket:
        if FOLDER_VARIABLE not in os.environ:
            raise FileNotFoundError("only `serve` has a gateway")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_WRITE_SECONDS)
        self._socket.connect(str(updates_socket(Path(os.environ[FOLDER_VARIABLE]))))
        return self._socket


@dataclass(eq=False)
class GatewayExchange(Exchange):
    link: GatewayLink = field(kw_only=True)

    def __post_init__(self) -> None:
        self._tag = str(self.call.gateway_tag)

    @property
    def sends_deltas(self) -> bool:
        return False

    def acknowledge(self, is_alone: bool) -> None:
        self.link.add(self._tag, Acceptance(self.cancel_handle, is_alone))

    def take_response(self, error: NpuError | None = None) -> Any:
        """The final flag goes alone."""
        return None

    def _keep(self, output: Completion) -> None:
        # The encoder writes these dicts of dataclasses as `Scores`.
        of_prompt: list[Any] = output.prompt_logprobs or []
        of_answer: list[Any] = output.logprobs or []
        for start in range(0, len(of_prompt), _PROMPT_TOKENS_IN_A_LINE):
            scored = of_prompt[start : start + _PROMPT_TOKENS_IN_A_LINE]
            self.link.add(self._tag, Update(output.index, prompt_logprobs=scored))
        if output.token_ids or output.finish_reason:
            is_first = output.index == 0 and not self.answers[0].tokens
            update = Update(
                output.index,
                output.text,
                output.token_ids,
                of_answer,
                output.finish_reason,
                output.stop_reason,
                output.num_cached_tokens if is_first else 0,
            )
            self.link.add(self._tag, update)
