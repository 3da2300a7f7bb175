"""The one thread that calls into Triton, so that a slow client never delays a step."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from npu_runtime.engine.completion import Completion
from npu_runtime.engine.stepping import Work
from npu_runtime.engine.thread import SHUTTING_DOWN, Update
from npu_runtime.errors import (
    CancelledError,
    InvalidRequestError,
    NpuError,
    QueueTimeoutError,
    UnavailableError,
)
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton import contract, sending
from npu_runtime.triton.admission import Admission
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.deadline import Deadline
from npu_runtime.triton.exchange import Arrival, BaseExchange, Exchange
from npu_runtime.triton.failure_log import FailureLog
from npu_runtime.triton.gateway_exchange import GatewayLink
from npu_runtime.triton.metrics import Metrics

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.1
# Triton reports a cancellation only when asked, and each question is a round trip to the server.
_LONGEST_POLL_SECONDS = 2
_POLLING_SHARE_OF_TIME = 0.02
# Between two chances to send, so that a long queue puts no gaps into streams.
_QUESTIONS_AT_ONCE = 32
# A client whose request has just ended may well send another, so a bulk call is not yet alone.
_QUIET_SECONDS = 5


class Responder:
    """Ends each request with exactly one final flag.

    An exchange is marked closed before its final flag is sent, and only open ones are used. So no call can
    follow the flag, when Triton has already freed what the sender points to.
    """

    def __init__(
        self,
        metrics: Metrics,
        cancellations: CancelInbox,
        limits: RequestLimits,
        admission: Admission,
        deadline: Deadline,
        cancel: Callable[[Work], None],
    ) -> None:
        self._metrics, self._cancellations, self._cancel = metrics, cancellations, cancel
        self._limits, self._admission, self._deadline = limits, admission, deadline
        self.gateway_link = GatewayLink()
        self._failure_log = FailureLog()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: set[BaseExchange] = set()
        self._exchange_of: dict[Work, BaseExchange] = {}
        self._due: dict[BaseExchange, None] = {}
        self._unasked: list[BaseExchange] = []
        self._last_single_ended_at = -math.inf
        self._next_check = self._next_poll = self._polling_seconds = 0.0
        self._thread = threading.Thread(target=self._loop, name="npu-responder", daemon=True)
        self._thread.start()

    def open(self, exchange: BaseExchange) -> None:
        self._admission.enter(exchange.call)
        self._inbox.put(lambda: self._add(exchange))

    def attach(self, exchange: BaseExchange, requests: Sequence[Work]) -> None:
        """Before the engine gets them."""
        self._inbox.put(lambda: self._attach(exchange, requests))

    def fail(self, exchange: BaseExchange, error: NpuError) -> None:
        self._inbox.put(lambda: None if exchange.is_closed else self._fail(exchange, error))

    def refuse(self, arrival: Arrival, error: NpuError) -> None:
        def answer() -> None:
            _send_final(arrival.sender, contract.error_response(error, arrival.names_error_code))
            self._record_failure(arrival, error)

        self._inbox.put(answer)

    def deliver(self, updates: list[Update]) -> None:
        # Taken here, so that a responder that has fallen behind does not distort the gaps between tokens.
        produced_at = time.monotonic()
        self._inbox.put(lambda: self._merge(updates, produced_at))

    def stop(self) -> None:
        """Sends what was delivered so far, fails the rest, and waits for the thread."""
        self._inbox.put(None)
        self._thread.join()
        self.gateway_link.close()
        self._failure_log.close()

    def _loop(self) -> None:
        running = True
        while running:
            # Taking in all that has arrived before sending merges the deltas of a thread that fell behind.
            for action in self._receive():
                if action is None:
                    running = False
                else:
                    _logging_errors(action)
            self._send_due()
            if not self._open or time.monotonic() >= self._next_check:
                _logging_errors(self._check)
            if self._unasked:
                _logging_errors(self._ask_some)
                if not self._open:
                    # The thread sleeps next, and the last request's cancellation is not published yet.
                    _logging_errors(self._check)
        for exchange in list(self._open):
            _logging_errors(partial(self._fail, exchange, UnavailableError(SHUTTING_DOWN)))

    def _receive(self) -> list[Callable[[], None] | None]:
        patience = 0 if self._unasked else max(self._next_check - time.monotonic(), 0)
        try:
            first = self._inbox.get(timeout=patience if self._open or self._unasked else None)
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _add(self, exchange: BaseExchange) -> None:
        if not self._open:
            self._deadline.forget_unload()
        handle = exchange.cancel_handle
        is_quiet = time.monotonic() > self._last_single_ended_at + _QUIET_SECONDS
        is_alone = is_quiet and bool(handle) and all(other.cancel_handle == handle for other in self._open)
        self._open.add(exchange)
        exchange.acknowledge(is_alone)

    def _attach(self, exchange: BaseExchange, requests: Sequence[Work]) -> None:
        if exchange.is_closed:
            for request in requests:
                self._cancel(request)
        else:
            exchange.attach(requests)
            self._exchange_of.update(dict.fromkeys(requests, exchange))

    def _merge(self, updates: list[Update], produced_at: float) -> None:
        for request, update in updates:
            exchange = self._exchange_of.get(request)
            if exchange is None:
                # Its cancellation may have reached the engine before it did.
                self._cancel(request)
            elif isinstance(update, NpuError):
                self._fail(exchange, update)
            elif isinstance(exchange, Exchange):
                self._merge_tokens(exchange, update, produced_at)
            else:
                # A pooling request has no update but its last.
                self._due[exchange] = None

    def _merge_tokens(self, exchange: Exchange, update: Completion, produced_at: float) -> None:
        is_first = not (update.index or exchange.answers[0].first_at)
        if previous_at := exchange.answers[update.index].last_at:
            self._metrics.token_gaps.observe(produced_at - previous_at)
        exchange.merge(update, produced_at)
        if not exchange.call.stream and exchange.unsent_logprob_bytes > self._limits.max_logprob_bytes:
            limit = self._limits.describe("max_logprob_bytes")
            self._fail(exchange, InvalidRequestError(f"stream this many logprobs; {limit}"))
            return
        if exchange.ended or (exchange.sends_deltas and update.token_ids):
            self._due[exchange] = None
        self._metrics.generated_tokens += len(update.token_ids)
        if exchange.sends_deltas and update.prompt_logprobs:
            # Merged with the next chunks' logprobs, these could pass a client's limit on one message.
            self._due[exchange] = None
            self._send_due()
        if is_first and exchange.answers[0].first_at:
            self._metrics.prompt_tokens += update.num_prompt_tokens
            _logging_errors(partial(self._metrics.observe_first_token, exchange))

    def _send_due(self) -> None:
        """The gateway's lines go first, so that a final flag proves to it that they are all on their way."""
        try:
            self.gateway_link.flush()
        except OSError:
            for exchange in [each for each in self._open if each.call.gateway_tag]:
                _logging_errors(
                    partial(self._fail, exchange, UnavailableError("the gateway takes no tokens"))
                )
        while self._due:
            _logging_errors(self._send_next)

    def _send_next(self) -> None:
        exchange = next(iter(self._due))
        del self._due[exchange]
        try:
            response = exchange.take_response()
            if not exchange.ended:
                sending.send(exchange.arrival.sender, response)
                return
            response = sending.send_ahead_if_large(exchange.arrival.sender, response)
        except Exception as cause:
            # The client would miss a piece of its answer, so it gets no more of it.
            unexplained = NpuError(f"a response could not be made: {cause}")
            self._fail(exchange, cause if isinstance(cause, NpuError) else unexplained)
            return
        self._close(exchange, response)
        self._metrics.observe_completed(exchange)

    def _check(self) -> None:
        now = time.monotonic()
        self._next_check = now + _CHECK_SECONDS
        if not self._unasked and now >= self._next_poll:
            pause = min(self._polling_seconds / _POLLING_SHARE_OF_TIME, _LONGEST_POLL_SECONDS)
            self._unasked, self._next_poll, self._polling_seconds = list(self._open), now + pause, 0
        handles = set(filter(None, self._cancellations.handles()))
        is_overdue = self._deadline.has_passed()
        for exchange in list(self._open):
            if exchange.cancel_handle in handles:
                self._abort(exchange, exchange.cancellation_response())
                self._record_failure(exchange.arrival, CancelledError())
            elif is_overdue:
                self._fail(exchange, UnavailableError(SHUTTING_DOWN))
            elif exchange.has_timed_out:
                waited = f"{exchange.call.queueing.timeout} microseconds"
                self._fail(exchange, QueueTimeoutError(f"the request waited past its 'timeout' of {waited}"))
        self._metrics.publish(is_idle=not self._open)

    def _ask_some(self) -> None:
        started = time.monotonic()
        for _ in range(min(_QUESTIONS_AT_ONCE, len(self._unasked))):
            exchange = self._unasked.pop()
            if not exchange.is_closed and exchange.arrival.sender.is_cancelled():
                self._fail(exchange, CancelledError())
        self._polling_seconds += time.monotonic() - started

    def _fail(self, exchange: BaseExchange, error: NpuError) -> None:
        response = contract.error_response(error, exchange.arrival.names_error_code)
        if exchange.cancel_handle and exchange.has_sent and not isinstance(error, CancelledError):
            # The ensemble's last step raises it, for the reason that cancellation.py gives.
            # This response also holds what was unsent. If that does not fit, the plain error goes instead.
            with contextlib.suppress(NpuError):
                response = sending.send_ahead_if_large(exchange.arrival.sender, exchange.take_response(error))
        self._abort(exchange, response)
        self._record_failure(exchange.arrival, error)

    def _record_failure(self, arrival: Arrival, error: NpuError) -> None:
        self._failure_log.add(arrival.request_id, arrival.time, error)
        self._metrics.failures[error.reason] += 1

    def _abort(self, exchange: BaseExchange, response: Any) -> None:
        for request in exchange.requests:
            self._cancel(request)
        self._close(exchange, response)

    def _close(self, exchange: BaseExchange, response: Any) -> None:
        exchange.is_closed = True
        self._open.remove(exchange)
        if not exchange.call.is_bulk:
            self._last_single_ended_at = time.monotonic()
        self._admission.leave(exchange.call)
        self._due.pop(exchange, None)
        for request in exchange.requests:
            del self._exchange_of[request]
        _send_final(exchange.arrival.sender, response)


def _send_final(sender: Any, response: Any) -> None:
    _logging_errors(partial(sending.send_final, sender, response))


def _logging_errors(action: Callable[[], None]) -> None:
    """One request's failure must not end the thread that answers all the others."""
    try:
        action()
    except Exception:
        logger.exception("a call into Triton failed")
