"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton import contract
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.exchange import Exchange
from npu_runtime.triton.lifeline import DRAIN_SECONDS
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.responder import Responder
from npu_runtime.triton.tensors import Inputs
from npu_runtime.triton.unloading import UnloadWatch

logger = logging.getLogger(__name__)

_INTAKE_THREADS = 4


class Service:
    def __init__(
        self, engine: Engine, limits: RequestLimits, model: str, version: str, publishes_metrics: bool
    ) -> None:
        self._intake, self._replicas, self._limits = engine.intake, engine.replicas, limits
        self._intake.prepare_for_grammars()
        self._most_open_answers = engine.seats + limits.max_waiting_requests
        self._opened_answers = 0
        self._slow_intake = ThreadPoolExecutor(_INTAKE_THREADS, "npu-intake")
        self._metrics = Metrics(engine, {"model": model, "version": version}, publishes_metrics)
        self._cancellations = CancelInbox()
        self._responder = Responder(
            self._metrics,
            self._cancellations,
            UnloadWatch(model, version, limits.max_unload_seconds),
            cancel=lambda request: self._engine_thread.cancel(request),
        )
        self._engine_thread: EngineThread = EngineThread(engine, self._responder.deliver)

    @property
    def is_ready(self) -> bool:
        return not self._engine_thread.is_broken

    def execute(self, triton_requests: list[Any]) -> None:
        for each in triton_requests:
            self._accept(each)

    def drain(self) -> None:
        self._engine_thread.drain(DRAIN_SECONDS)

    def close(self) -> None:
        self._engine_thread.stop(DRAIN_SECONDS)
        self._slow_intake.shutdown()
        self._responder.stop()
        self._cancellations.close()
        self._metrics.close()
        self._replicas.close()

    def _accept(self, triton_request: Any) -> None:
        """Never raises: that would end every request of the same `execute` call."""
        arrived_at, sender, names_code = time.monotonic(), triton_request.get_response_sender(), False
        try:
            inputs = Inputs(triton_request)
            names_code = inputs.get("return_error_code", False)
            self._check_room()
            call = contract.read_call(inputs, self._limits)
        except Exception as cause:
            self._responder.refuse(sender, _explain(cause), names_code)
            return
        handle = self._cancellations.new_handle() if "cancel_handle" in call.extra_outputs else ""
        exchange = Exchange(sender, names_code, arrived_at, call, handle)
        self._opened_answers += call.params.n
        self._responder.open(exchange)
        if self._intake.is_slow(call.prompt, call.params):
            # Triton hands over no further request until `execute` returns.
            self._slow_intake.submit(self._start, exchange, self._intake.seeded(call.params))
        else:
            self._start(exchange, call.params)

    def _check_room(self) -> None:
        if self._opened_answers - self._responder.closed_answers >= self._most_open_answers:
            limit = self._limits.describe("max_waiting_requests")
            raise UnavailableError(f"the queue is full, so try again later; {limit}")

    def _start(self, exchange: Exchange, params: SamplingParams) -> None:
        if exchange.is_closed:
            return
        if refusal := self._engine_thread.refusal:
            self._responder.fail(exchange, refusal)
            return
        call = exchange.call
        try:
            requests = self._intake.accept(call.prompt, params, call.in_tokens, call.queueing.priority)
        except BaseException as cause:  # a panic in a tokenizer's Rust code is no Exception
            self._responder.fail(exchange, _explain(cause))
        else:
            self._responder.attach(exchange, requests)
            self._engine_thread.submit(requests)


def _explain(cause: BaseException) -> NpuError:
    if isinstance(cause, NpuError):
        return cause
    logger.error("a request could not be read", exc_info=cause)
    return NpuError(f"the request could not be read: {cause}")
