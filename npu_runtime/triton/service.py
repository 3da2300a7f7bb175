"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import logging
import time
from typing import Any

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import NpuError
from npu_runtime.triton import contract
from npu_runtime.triton.cancellation import CancelInbox
from npu_runtime.triton.exchange import Exchange
from npu_runtime.triton.lifeline import DRAIN_SECONDS
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.responder import Responder
from npu_runtime.triton.tensors import Inputs

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, engine: Engine, metric_labels: dict[str, str], publishes_metrics: bool) -> None:
        self._intake, self._replicas = engine.intake, engine.replicas
        self._metrics = Metrics(engine, metric_labels, publishes_metrics)
        self._cancellations = CancelInbox()
        self._responder = Responder(
            self._metrics, self._cancellations, cancel=lambda request: self._engine_thread.cancel(request)
        )
        self._engine_thread: EngineThread = EngineThread(engine, self._responder.deliver)

    @property
    def is_ready(self) -> bool:
        return not self._engine_thread.is_broken

    def execute(self, triton_requests: list[Any]) -> None:
        for each in triton_requests:
            self._accept(each)

    def _accept(self, triton_request: Any) -> None:
        """Validates and queues. Never raises: that would end every request of the same `execute` call."""
        arrived_at, sender, names_code = time.monotonic(), triton_request.get_response_sender(), False
        try:
            inputs = Inputs(triton_request)
            names_code = inputs.get("return_error_code", False)
            call = contract.read_call(inputs)
            requests = self._intake.accept(call.prompt, call.params, whole_characters=call.in_tokens)
        except NpuError as error:
            self._responder.refuse(sender, error, names_code)
        except Exception as cause:
            logger.exception("a request could not be read")
            self._responder.refuse(sender, NpuError(f"the request could not be read: {cause}"), names_code)
        else:
            handle = self._cancellations.new_handle() if "cancel_handle" in call.extra_outputs else ""
            self._responder.open(Exchange(sender, names_code, arrived_at, call, requests, handle))
            self._engine_thread.submit(requests)

    def drain(self) -> None:
        self._engine_thread.drain(DRAIN_SECONDS)

    def close(self) -> None:
        self._engine_thread.stop(DRAIN_SECONDS)
        self._responder.stop()
        self._cancellations.close()
        self._metrics.close()
        self._replicas.close()
