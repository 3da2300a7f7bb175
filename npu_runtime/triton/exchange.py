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
    requests: list[Request]
    cancel_handle: str
    answers: list[Progress] = field(init=False)
    has_sent: bool = False

    def __post_init__(self) -> None:
        self.answers = [Progress(request.empty_output()) for request in self.requests]
        self._unfinished = len(self.requests)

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
