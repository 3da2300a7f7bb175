"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import NpuError
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton import contract
from npu_runtime.triton.admission import Admission
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.deadline import Deadline
from npu_runtime.triton.exchange import Exchange
from npu_runtime.triton.lifeline import DRAIN_SECONDS
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.responder import Responder
from npu_runtime.triton.tensors import Inputs

logger = logging.getLogger(__name__)

_TOKENIZING_THREADS, _COMPILING_THREADS = 2, 4
# About 5 ms of tokenizing.
_QUICK_BYTES = 16 << 10


class Service:
    def __init__(
        self, engine: Engine, limits: RequestLimits, model: str, version: str, publishes_metrics: bool
    ) -> None:
        self._intake, self._replicas, self._limits = engine.intake, engine.replicas, limits
        self._intake.prepare_for_grammars()
        self._admission = Admission(limits, engine.seats, engine.runner.limits.max_model_len)
        self._deadline = Deadline(model, version, limits.max_unload_seconds)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "npu-tokenizing")
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "npu-compiling")
        self._metrics = Metrics(engine, {"model": model, "version": version}, publishes_metrics)
        self._cancellations = CancelInbox()
        self._responder = Responder(
            self._metrics,
            self._cancellations,
            limits,
            self._admission,
            self._deadline,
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
        self._deadline.stop_in(DRAIN_SECONDS)

    def close(self) -> None:
        self._engine_thread.stop(DRAIN_SECONDS)
        for threads in (self._tokenizing, self._compiling):
            threads.shutdown(wait=False, cancel_futures=True)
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
            self._admission.check()
            call = contract.read_call(inputs, self._limits)
        except Exception as cause:
            self._responder.refuse(sender, _explain(cause), names_code)
            return
        handle = self._cancellations.new_handle() if "cancel_handle" in call.extra_outputs else ""
        exchange = Exchange(sender, names_code, arrived_at, call, handle)
        self._responder.open(exchange)
        # Triton hands over no further request until `execute` returns.
        if call.params.structured_outputs:
            self._start_later(exchange, self._compiling)
        elif call.params.bad_words or call.size > _QUICK_BYTES:
            self._start_later(exchange, self._tokenizing)
        else:
            self._start(exchange, call.params)

    def _start_later(self, exchange: Exchange, threads: ThreadPoolExecutor) -> None:
        # Their queue holds its memory even if it is cancelled meanwhile.
        size = exchange.call.size
        self._admission.add(0, size)
        started = threads.submit(self._start, exchange, self._intake.seeded(exchange.call.params))
        started.add_done_callback(lambda _: self._admission.add(0, -size))

    def _start(self, exchange: Exchange, params: SamplingParams) -> None:
        if exchange.is_closed:
            return
        if refusal := self._engine_thread.refusal:
            self._responder.fail(exchange, refusal)
            return
        call = exchange.call
        try:
            requests = self._intake.accept(call.prompt, params, call.in_tokens, call.queueing.priority)
            exchange.check_prompt_logprobs(requests[0], self._limits)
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
