"""What a client, the log and the metrics learn of a request that fails."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from npu_runtime.errors import (
    InvalidRequestError,
    NpuError,
    UnavailableError,
    UnsupportedRequestError,
    loggable_cause,
)

logger = logging.getLogger(__name__)

_STATUS_OF_CODE = {"INVALID_ARG": 400, "UNSUPPORTED": 400, "UNAVAILABLE": 503, "CANCELLED": 499}
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_PAST_THE_CONTEXT = re.compile(r"the prompt is too long: .* 'max_model_len' is (\d+) tokens")


class RefusedError(InvalidRequestError):
    """A refusal that has an HTTP status of its own."""

    status = 400


class UnauthorizedError(RefusedError):
    status = 401
    reason = "unauthorized"


class NotFoundError(RefusedError):
    status = 404
    reason = "not_found"


class WrongMethodError(RefusedError):
    status = 405


class TooLargeError(RefusedError):
    status = 413
    reason = "too_large"


class SlowBodyError(RefusedError):
    status = 408
    reason = "stalled"


class StalledError(UnavailableError):
    reason = "stalled"


class NoThreadsError(UnsupportedRequestError):
    """Anthropic's tool runner asks the server to store its history. On this refusal it sends all of it."""


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None
    refuses_thread: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        # A message may quote half of a surrogate pair, which JSON in UTF-8 cannot hold.
        message = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, RefusedError):
            return cls(error.status, message, None)
        code = error.code if isinstance(error, NpuError) else NpuError.code
        return cls(_STATUS_OF_CODE.get(code, 500), message, code.lower(), isinstance(error, NoThreadsError))

    def for_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        message = self.message
        if found := _PAST_THE_CONTEXT.match(message):
            # Agent libraries look for these words of OpenAI's and vLLM's, and then shorten the history.
            message += f". This model's maximum context length is {found[1]} tokens."
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        details = {"details": {"error_code": "thread_unsupported_request"}} if self.refuses_thread else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}


class Outcomes:
    """Counts the gateway's requests by route and outcome, and logs those that fail."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()

    def count_success(self, route: str) -> None:
        self._counts[route, "success"] += 1

    def count_failure(self, route: str, request_id: str, error: BaseException) -> None:
        reason = error.reason if isinstance(error, NpuError) else NpuError.reason
        self._counts[route, reason] += 1
        status = Failure.of(error).status
        logger.warning(
            "request %s to %s failed with %d: %s", request_id, route, status, loggable_cause(error)
        )

    def exposition(self) -> str:
        """In the text format of Prometheus. No label holds a client's text."""
        name = "npu:gateway_requests_total"
        lines = [f"# HELP {name} Requests to the gateway, by route and outcome.", f"# TYPE {name} counter"]
        for (route, outcome), count in sorted(self._counts.items()):
            lines.append(f'{name}{{route="{route}",outcome="{outcome}"}} {count}')
        return "\n".join(lines) + "\n"
