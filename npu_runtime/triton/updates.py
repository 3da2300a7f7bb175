"""The private form in which the backend answers the gateway.

A response through Triton wakes three processes for each token. So the gateway sends its requests to Triton,
and gets their errors and final flags from there, but their tokens come on a Unix socket, with one write for a
whole step. Each line on it has a request's `Tag`, a space, and JSON: first an `Acceptance`, and then each
`Update`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_runtime.errors import InvalidRequestError

TAG_INPUT = "gateway_tag"
SECRET_LENGTH = 32
_TAG = re.compile(rf"([0-9a-f]{{{SECRET_LENGTH}}})/([0-9]{{1,6}})/([0-9]{{1,6}})")

# One token's logprob and those of its alternatives, by token id, as in the output `logprobs`.
Scores = dict[str, dict[str, Any]]


class Tag(NamedTuple):
    # The same for all prompts of one call to the gateway.
    secret: str
    prompt: int
    num_prompts: int

    @classmethod
    def read(cls, text: str) -> "Tag":
        found = _TAG.fullmatch(text)
        if not found:
            raise InvalidRequestError(f"the input {TAG_INPUT!r} is for the gateway alone")
        return cls(found[1], int(found[2]), int(found[3]))

    def __str__(self) -> str:
        return f"{self.secret}/{self.prompt}/{self.num_prompts}"


class Acceptance(NamedTuple):
    # Cancels those requests of the call that this engine has.
    cancel_handle: str
    # Whether no other client has used the engine lately.
    is_alone: bool


class Update(NamedTuple):
    """What one step added to one of a prompt's answers, or else some of the prompt's own logprobs."""

    answer: int
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Scores] = ()
    finish_reason: str | None = None
    stop_reason: str | None = None
    # Given once for each prompt.
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Scores | None] = ()


def updates_socket(engines_folder: Path) -> Path:
    """It lies in the private folder of `serve`, beside that of the engines' records."""
    return engines_folder.with_name("gateway")
