"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from npu_runtime.chat.checks import check_chat_settings
from npu_runtime.config import EngineConfig
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import ConfigError, NpuError, UnavailableError
from npu_runtime.loading import load_engine
from npu_runtime.triton.admission import Admission
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.deadline import Deadline
from npu_runtime.triton.exchange import Arrival
from npu_runtime.triton.failure_log import id_of
from npu_runtime.triton.lifeline import Lifeline
from npu_runtime.triton.loaded import EngineRecord
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.reception import GenerationReception, Received, Reception, SlowWork
from npu_runtime.triton.responder import Responder
from npu_runtime.triton.series import model_labels
from npu_runtime.triton.tensors import Inputs

if TYPE_CHECKING:
    from npu_runtime.pooling.engine import PoolingEngine

_THREADS: dict[SlowWork, int] = {"tokenizing": 2, "compiling": 4, "decoding": 4}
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
        is_decoupled: bool = True,
    ) -> None:
        check_chat_settings(config)
        engine = load_engine(config)
        if isinstance(engine, Engine) and not is_decoupled:
            engine.close()
            raise ConfigError(
                "config.pbtxt: a model that generates is decoupled, so remove 'decoupled: false'"
            )
        limits = config.request_limits
        self._engine = engine
        self._record = record
        self._lifeline = lifeline
        self._admission = Admission(limits, engine.seats, engine.max_model_len)
        self._deadline = Deadline(model, version, limits.max_unload_seconds, record.set_listed)
        self._threads = {work: ThreadPoolExecutor(count, f"npu-{work}") for work, count in _THREADS.items()}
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
        self._reception = self._reception_for(engine, config)
        self._engine_thread: EngineThread = EngineThread(engine, self._responder.deliver, self._report_break)
        if isinstance(engine, Engine):
            image_format = engine.image_format.to_json() if engine.image_format else None
            record.set_loaded(config, engine.max_model_len, engine.task, image_format, engine.image_absence)
        else:
            record.set_loaded(config, engine.max_model_len, engine.task)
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
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)
        self._responder.stop()
        self._cancellations.close()
        self._metrics.close()
        self._engine.close()

    def _reception_for(self, engine: "Engine | PoolingEngine", config: EngineConfig) -> Reception:
        shared = (config.request_limits, self._cancellations, self._responder.gateway_link)
        if isinstance(engine, Engine):
            return GenerationReception(engine.intake, *shared)
        # Imported here, since a model that generates has no use for it.
        from npu_runtime.triton.pooling_reception import PoolingReception

        return PoolingReception(engine.intake, *shared)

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
        arrival = Arrival(triton_request.get_response_sender(), id_of(triton_request), time.monotonic())
        try:
            inputs = Inputs(triton_request)
            if inputs.get("return_error_code"):
                arrival = arrival._replace(names_error_code=True)
            self._admission.check()
            received = self._reception.receive(arrival, inputs)
        except Exception as cause:
            self._responder.refuse(arrival, _explain(cause))
            return
        self._responder.open(received.exchange)
        # Triton hands over no further request until `execute` returns.
        if received.slow_work:
            self._start_later(received, self._threads[received.slow_work])
        else:
            self._start(received)

    def _start_later(self, received: Received, threads: ThreadPoolExecutor) -> None:
        # Their queue holds its memory even if it is cancelled meanwhile.
        size = received.exchange.call.size
        self._admission.add(0, size)
        threads.submit(self._start, received).add_done_callback(lambda _: self._admission.add(0, -size))

    def _start(self, received: Received) -> None:
        exchange = received.exchange
        if exchange.is_closed:
            return
        if refusal := self._engine_thread.refusal:
            self._responder.fail(exchange, refusal)
            return
        try:
            requests = received.prepare()
        except BaseException as cause:  # a panic in a tokenizer's Rust code is no Exception
            self._responder.fail(exchange, _explain(cause))
        else:
            self._responder.attach(exchange, requests)
            self._engine_thread.submit(requests)


def _explain(cause: BaseException) -> NpuError:
    if isinstance(cause, NpuError):
        return cause
    error = NpuError(f"the request could not be read: {cause}")
    # The log names only its type and its place, since its message may quote the prompt.
    error.__cause__ = cause
    return error
