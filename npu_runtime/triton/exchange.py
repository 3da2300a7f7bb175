"""One Triton request in progress: its `n` answers, what of them is unsent, and when things happened."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from npu_runtime.engine.completion import Completion
from npu_runtime.engine.request import Request
from npu_runtime.triton.contract import Call


@dataclass(eq=False)
class Progress:
    """Of one answer."""

    unsent: Completion
    tokens: int = 0
    first_at: float = 0
    last_at: float = 0


@dataclass(eq=False)
class Exchange:
    sender: Any
    names_error_code: bool
    arrived_at: float
    call: Call
    cancel_handle: str
    # Both are empty while its prompt is tokenized and its grammar compiled.
    requests: list[Request] = field(default_factory=list)
    answers: list[Progress] = field(default_factory=list)
    has_sent: bool = False
    is_closed: bool = False

    def attach(self, requests: list[Request]) -> None:
        self.requests, self._unfinished = requests, len(requests)
        self.answers = [Progress(request.empty_output()) for request in requests]

    @property
    def has_timed_out(self) -> bool:
        """As in Triton's own queues, the timeout no longer counts once a request runs."""
        timeout = self.call.queueing.timeout
        is_late = 0 < timeout < (time.monotonic() - self.arrived_at) * 1e6
        return is_late and not any(request.sequence.admissions for request in self.requests)

    @property
    def ended(self) -> bool:
        return not self._unfinished

    def merge(self, output: Completion) -> None:
        answer = self.answers[output.index]
        answer.unsent.extend(output)
        answer.tokens += len(output.token_ids)
        answer.last_at = time.monotonic()
        answer.first_at = answer.first_at or answer.last_at
        self._unfinished -= output.finish_reason is not None

    def take(self) -> list[Completion]:
        """One for each answer, even if it has nothing new."""
        self.has_sent = True
        outputs = [answer.unsent for answer in self.answers]
        for answer, sent in zip(self.answers, outputs, strict=True):
            answer.unsent = replace(
                sent, text="", token_ids=[], logprobs=None if sent.logprobs is None else []
            )
        return outputs
