"""The private form in which the backend answers the gateway.

Each tensor of a response costs time in three processes. So a request with the input `gateway_call` gets a
single one, `gateway_updates`, which has a line of JSON for each update. The first response holds only an
`Acceptance`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

CALL_INPUT = "gateway_call"
UPDATES_OUTPUT = "gateway_updates"

# One token's logprob and those of its alternatives, by token id, as in the output `logprobs`.
Scores = dict[str, dict[str, Any]]


class Acceptance(NamedTuple):
    # Cancels those requests of the call that this engine has.
    cancel_handle: str
    # Whether the engine had requests of no other client.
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
