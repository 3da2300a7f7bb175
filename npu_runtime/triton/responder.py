"""The one thread that calls into Triton, so that a slow client never delays a step."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from npu_runtime.engine.request import Request
from npu_runtime.engine.thread import Update
from npu_runtime.errors import CancelledError, NpuError
from npu_runtime.triton import contract
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.exchange import Exchange
from npu_runtime.triton.metrics import Metrics

logger = logging.getLogger(__name__)

# Triton reports a cancellation only when asked, and each question is a round trip to the server.
_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 2
_POLLING_SHARE_OF_TIME = 0.02


class Responder:
    """Ends each request with exactly one final flag.

    An exchange leaves `_open` before its final flag is sent, and nothing else holds its sender. So no
    call can follow the flag, when Triton has already freed what the sender points to.
    """

    def __init__(
        self, metrics: Metrics, cancellations: CancelInbox, cancel: Callable[[Request], None]
    ) -> None:
        self._metrics, self._cancellations, self._cancel = metrics, cancellations, cancel
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[Request, Exchange] = {}
        self._due: dict[Exchange, None] = {}
        self._next_poll = 0.0
        self._thread = threading.Thread(target=self._loop, name="npu-responder", daemon=True)
        self._thread.start()

    def open(self, exchange: Exchange) -> None:
        self._inbox.put(lambda: self._open.update(dict.fromkeys(exchange.requests, exchange)))

    def refuse(self, sender: Any, error: NpuError, names_code: bool) -> None:
        self._inbox.put(lambda: _send_final(sender, contract.error_response(error, names_code)))

    def deliver(self, updates: list[Update]) -> None:
        self._inbox.put(lambda: self._merge(updates))

    def stop(self) -> None:
        """Sends what was delivered so far, and waits for the thread."""
        self._inbox.put(None)
        self._thread.join()

    def _loop(self) -> None:
        running = True
        while running:
            # Taking in all that has arrived before sending merges the deltas of a thread that fell behind.
            for action in self._receive():
                if action is None:
                    running = False
                else:
                    _logging_errors(action)
            while self._due:
                _logging_errors(self._send_next)
            if not self._open or time.monotonic() >= self._next_poll:
                _logging_errors(self._poll)

    def _receive(self) -> list[Callable[[], None] | None]:
        try:
            first = self._inbox.get(
                timeout=max(self._next_poll - time.monotonic(), 0) if self._open else None
            )
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _merge(self, updates: list[Update]) -> None:
        for request, update in updates:
            exchange = self._open.get(request)
            if exchange is None:
                continue
            if isinstance(update, NpuError):
                self._fail(exchange, update)
                continue
            is_first = not (update.index or exchange.answers[0].first_at)
            exchange.merge(update)
            if exchange.ended or (exchange.call.stream and update.token_ids):
                self._due[exchange] = None
            self._metrics.generated_tokens += len(update.token_ids)
            if is_first:
                self._metrics.prompt_tokens += update.num_prompt_tokens
                _logging_errors(partial(self._metrics.observe_first_token, exchange))

    def _send_next(self) -> None:
        exchange = next(iter(self._due))
        del self._due[exchange]
        try:
            response = contract.output_response(exchange.call, exchange.take(), exchange.cancel_handle)
            if not exchange.ended:
                exchange.sender.send(response)
                return
        except Exception as cause:
            # The client would miss a piece of its answer, so it gets no more of it.
            self._fail(exchange, NpuError(f"a response could not be sent: {cause}"))
            return
        self._close(exchange, response)
        self._metrics.observe_completed(exchange)

    def _poll(self) -> None:
        started = time.monotonic()
        self._next_poll = started + _POLL_SECONDS
        handles = set(filter(None, self._cancellations.handles()))
        for exchange in set(self._open.values()):
            if exchange.cancel_handle in handles:
                self._abort(exchange, response=None)
            elif exchange.sender.is_cancelled():
                self._fail(exchange, CancelledError())
        self._metrics.publish()
        pause = (time.monotonic() - started) / _POLLING_SHARE_OF_TIME
        self._next_poll = started + min(max(pause, _POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def _fail(self, exchange: Exchange, error: NpuError) -> None:
        if exchange.cancel_handle and exchange.has_sent and not isinstance(error, CancelledError):
            # The ensemble's last step raises it, for the reason that cancellation.py gives.
            response = contract.output_response(exchange.call, exchange.take(), exchange.cancel_handle, error)
        else:
            response = contract.error_response(error, exchange.names_error_code)
        self._abort(exchange, response)

    def _abort(self, exchange: Exchange, response: Any) -> None:
        for request in exchange.requests:
            self._cancel(request)
        self._close(exchange, response)

    def _close(self, exchange: Exchange, response: Any) -> None:
        self._due.pop(exchange, None)
        for request in exchange.requests:
            del self._open[request]
        _send_final(exchange.sender, response)


def _send_final(sender: Any, response: Any) -> None:
    _logging_errors(lambda: sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL))


def _logging_errors(action: Callable[[], None]) -> None:
    """One request's failure must not end the thread that answers all the others."""
    try:
        action()
    except Exception:
        logger.exception("a call into Triton failed")
