"""One loaded model: joins Triton's requests, the engine's thread and the responder's."""

import logging
from typing import Any

from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread
from npu_runtime.errors import NpuError
from npu_runtime.triton import contract
from npu_runtime.triton.lifeline import DRAIN_SECONDS
from npu_runtime.triton.metrics import Metrics
from npu_runtime.triton.responder import Responder

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, engine: Engine, metric_labels: dict[str, str]) -> None:
        self._intake, self._replicas = engine.intake, engine.replicas
        self._metrics = Metrics(engine, metric_labels)
        self._responder = Responder(self._metrics, cancel=lambda request: self._engine_thread.cancel(request))
        self._engine_thread: EngineThread = EngineThread(engine, self._responder.deliver)

    @property
    def is_ready(self) -> bool:
        return not self._engine_thread.is_broken

    def accept(self, triton_request: Any) -> None:
        """Validates and queues. Never raises: that would end every request of the same `execute` call."""
        sender = triton_request.get_response_sender()
        try:
            call = contract.read_call(triton_request)
            request = self._intake.accept(call.prompt, call.params)
        except NpuError as error:
            self._responder.refuse(sender, error)
        except Exception as cause:
            logger.exception("a request could not be read")
            self._responder.refuse(sender, NpuError(f"the request could not be read: {cause}"))
        else:
            self._responder.open(request, sender, call)
            self._engine_thread.submit(request)

    def drain(self) -> None:
        self._engine_thread.drain(DRAIN_SECONDS)

    def close(self) -> None:
        self._engine_thread.stop(DRAIN_SECONDS)
        self._responder.stop()
        self._metrics.close()
        self._replicas.close()
