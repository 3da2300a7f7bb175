"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from npu_runtime.chat.checks import check_chat_settings
from npu_runtime.config import EngineConfig
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton import contract
from npu_runtime.triton.admission import Admission
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.deadline import Deadline
from npu_runtime.triton.exchange import Exchange
from npu_runtime.triton.failure_log import id_of
from npu_runtime.triton.gateway_exchange import GatewayExchange
from npu_runtime.triton.lifeline import Lifeline
from npu_runtime.triton.loaded import EngineRecord
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.responder import Responder
from npu_runtime.triton.series import model_labels
from npu_runtime.triton.tensors import Inputs

_TOKENIZING_THREADS, _COMPILING_THREADS = 2, 4
# About 5 ms of tokenizing.
_QUICK_BYTES = 16 << 10
_DRAIN_POLL_SECONDS = 0.05


class Service:
    def __init__(
        self,
        config: EngineConfig,
        model: str,
        version: str,
        publishes_metrics: bool,
        record: EngineRecord,
        lifeline: Lifeline,
    ) -> None:
        check_chat_settings(config)
        engine = Engine(config)
        limits = config.request_limits
        self._intake = engine.intake
        self._replicas = engine.replicas
        self._limits = limits
        self._record = record
        self._lifeline = lifeline
        self._intake.prepare_for_grammars()
        self._admission = Admission(limits, engine.seats, engine.runner.limits.max_model_len)
        self._deadline = Deadline(model, version, limits.max_unload_seconds, record.set_listed)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "npu-tokenizing")
        self._compiling = ThreadPoolExecutor(_COMPILING_THREADS, "npu-compiling")
        self._metrics = Metrics(engine, model_labels(model, version, config, model), publishes_metrics)
        self._cancellations = CancelInbox()
        self._responder = Responder(
            self._metrics,
            self._cancellations,
            limits,
            self._admission,
            self._deadline,
            cancel=lambda request: self._engine_thread.cancel(request),
        )
        self._engine_thread: EngineThread = EngineThread(engine, self._responder.deliver, self._report_break)
        record.set_loaded(config, engine.runner.limits.max_model_len)
        lifeline.on_stop(self._drain)
        lifeline.report("loaded")

    @property
    def is_ready(self) -> bool:
        return not self._engine_thread.is_broken

    def execute(self, triton_requests: list[Any]) -> None:
        for each in triton_requests:
            self._accept(each)

    def close(self) -> None:
        self._engine_thread.stop(self._lifeline.drain_seconds)
        self._deadline.close()
        for threads in (self._tokenizing, self._compiling):
            threads.shutdown(wait=False, cancel_futures=True)
        self._responder.stop()
        self._cancellations.close()
        self._metrics.close()
        self._replicas.close()

    def _drain(self) -> bool:
        """Returns once no request is open, with whether one was."""
        was_busy = not self._admission.is_empty
        self._engine_thread.drain(self._lifeline.drain_seconds)
        self._deadline.stop_in(self._lifeline.drain_seconds)
        while not self._admission.is_empty:
            time.sleep(_DRAIN_POLL_SECONDS)
        return was_busy

    def _report_break(self, error: UnavailableError) -> None:
        self._record.set_failure(str(error))
        self._lifeline.report("broken", str(error))

    def _accept(self, triton_request: Any) -> None:
        """Never raises: that would end every request of the same `execute` call."""
        arrived_at = time.monotonic()
        sender = triton_request.get_response_sender()
        request_id = id_of(triton_request)
        names_code = False
        try:
            inputs = Inputs(triton_request)
            names_code = inputs.get("return_error_code", False)
            self._admission.check()
            call = contract.read_call(inputs, self._limits)
        except Exception as cause:
            self._responder.refuse(sender, request_id, _explain(cause), names_code)
            return
        exchange: Exchange
        if call.gateway_tag:
            handle = self._cancellations.new_handle(call.gateway_tag.secret)
            link = self._responder.gateway_link
            exchange = GatewayExchange(sender, request_id, names_code, arrived_at, call, handle, link=link)
        else:
            handle = self._cancellations.new_handle() if "cancel_handle" in call.extra_outputs else ""
            exchange = Exchange(sender, request_id, names_code, arrived_at, call, handle)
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
            whole_characters = call.in_tokens and not call.gateway_tag
            requests = self._intake.accept(call.prompt, params, whole_characters, call.queueing.priority)
            exchange.check_prompt_logprobs(requests[0], self._limits)
        except BaseException as cause:  # a panic in a tokenizer's Rust code is no Exception
            self._responder.fail(exchange, _explain(cause))
        else:
            for request in requests:
                request.is_bulk = call.is_bulk
            self._responder.attach(exchange, requests)
            self._engine_thread.submit(requests)


def _explain(cause: BaseException) -> NpuError:
    if isinstance(cause, NpuError):
        return cause
    error = NpuError(f"the request could not be read: {cause}")
    # The log names only its type and its place, since its message may quote the prompt.
    error.__cause__ = cause
    return error
