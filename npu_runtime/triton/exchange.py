"""One Triton request in progress: its `n` answers, what of them is unsent, and when things happened."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from npu_runtime.engine.completion import Completion, Logprob
from npu_runtime.engine.request import Request
from npu_runtime.errors import NpuError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton.contract import BaseCall, Call, output_response

_SHORTEST_LOGPROB_BYTES = len('"0": {"logprob": 0.0, "rank": 1, "decoded_token": ""}')


class Arrival(NamedTuple):
    """What even a refusal needs to know of a request."""

    sender: Any
    request_id: str
    time: float
    names_error_code: bool = False


@dataclass(eq=False)
class BaseExchange(ABC):
    arrival: Arrival
    call: BaseCall
    cancel_handle: str
    # The engine's. There are none while its texts are tokenized and its grammar compiled.
    requests: Sequence[Any] = ()
    has_sent: bool = False
    is_closed: bool = False

    @property
    @abstractmethod
    def has_started(self) -> bool: ...

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    def has_timed_out(self) -> bool:
        """As in Triton's own queues, the timeout no longer counts once a request runs."""
        is_late = 0 < self.call.queueing.timeout < (time.monotonic() - self.arrival.time) * 1e6
        return is_late and not self.has_started

    def acknowledge(self, is_alone: bool) -> None:  # noqa: B027
        """Tells a client that wants to know that its request is open."""

    def attach(self, requests: Sequence[Any]) -> None:
        self.requests = requests

    @abstractmethod
    def take_response(self, error: NpuError | None = None) -> Any: ...

    def cancellation_response(self) -> Any:
        """What goes with the final flag after a cancellation through the handle."""
        return None


@dataclass(eq=False)
class Progress:
    """Of one answer."""

    unsent: Completion
    # As JSON, one for each unsent token. All at once, that would hold up the other requests' responses.
    logprobs: list[str] = field(default_factory=list)
    tokens: int = 0
    finish_reason: str | None = None
    first_at: float = 0
    last_at: float = 0


@dataclass(eq=False)
class Exchange(BaseExchange):
    """With a model that generates."""

    call: Call
    requests: Sequence[Request] = ()
    answers: list[Progress] = field(default_factory=list)
    # As JSON, one for each prompt token that is scored and unsent.
    prompt_logprobs: list[str] = field(default_factory=list)
    unsent_logprob_bytes: int = 0
    # None until the requests are attached.
    _unfinished: int | None = field(default=None, init=False)

    @property
    def sends_deltas(self) -> bool:
        """Whether Triton gets a response before the last."""
        return self.call.stream

    def check_prompt_logprobs(self, request: Request, limits: RequestLimits) -> None:
        """Refuses a prompt before its prefill, if its logprobs are sure to be too many for one response."""
        if not self.call.stream:
            sequence = request.sequence
            least = len(sequence.unscored) * max(sequence.num_prompt_logprobs, 1) * _SHORTEST_LOGPROB_BYTES
            limits.check("max_logprob_bytes", least, "stream this many logprobs: they take at least {} bytes")

    def attach(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._unfinished = len(requests)
        self.answers = [Progress(Completion(request.sequence.prompt_len)) for request in requests]

    @property
    def has_started(self) -> bool:
        return any(request.sequence.admissions for request in self.requests)

    @property
    def ended(self) -> bool:
        return self._unfinished == 0

    def merge(self, output: Completion, produced_at: float) -> None:
        self._keep(output)
        if output.prompt_logprobs and not output.token_ids:
            # Its prefill goes on, so this is not the time of its first token.
            return
        answer = self.answers[output.index]
        answer.finish_reason = output.finish_reason
        answer.tokens += len(output.token_ids)
        answer.last_at = produced_at
        answer.first_at = answer.first_at or answer.last_at
        if output.finish_reason and self._unfinished:
            self._unfinished -= 1

    def take_response(self, error: NpuError | None = None) -> Any:
        """With an element for each answer, even if it has nothing new."""
        self.has_sent, self.unsent_logprob_bytes = True, 0
        params = self.call.params
        outputs = [each.unsent for each in self.answers]
        logprobs = [_json_list(each.logprobs, params.logprobs) for each in self.answers]
        prompt_logprobs = _json_list(self.prompt_logprobs, params.prompt_logprobs)
        self.prompt_logprobs = []
        for answer in self.answers:
            answer.unsent, answer.logprobs = replace(answer.unsent, text="", token_ids=[]), []
        return output_response(self.call, outputs, logprobs, prompt_logprobs, self.cancel_handle, error)

    def _keep(self, output: Completion) -> None:
        """Holds the output for the next response."""
        answer = self.answers[output.index]
        answer.unsent.extend(output)
        if output.logprobs and "logprobs" in self.call.extra_outputs:
            answer.logprobs += self._encode(output.logprobs)
        if output.prompt_logprobs:
            self.prompt_logprobs += self._encode(output.prompt_logprobs)

    def _encode(self, by_token: Iterable[dict[int, Logprob] | None]) -> list[str]:
        """Returns the JSON of each token's logprobs, and counts its bytes as unsent."""
        entries = [json.dumps(each, default=fields_of) for each in by_token]
        self.unsent_logprob_bytes += sum(map(len, entries))
        return entries


def _json_list(entries: list[str], asked: int | None) -> str:
    return "null" if asked is None else f"[{', '.join(entries)}]"


def fields_of(entry: Logprob) -> dict[str, Any]:
    fields = {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}
    return fields if entry.bytes is None else fields | {"bytes": entry.bytes}
