"""The engine's counters on Triton's metrics port."""

import logging
import os

import triton_python_backend_utils as pb_utils

from npu_runtime.engine.engine import Engine

logger = logging.getLogger(__name__)

# By field of Stats.
_COUNTERS = {
    "replayed_steps": ("npu:replayed_steps_total", "Engine steps that ran as one graph replay."),
    "eager_steps": ("npu:eager_steps_total", "Engine steps that ran operator by operator."),
}


class Metrics:
    """Triton's metric objects have no lock, so only one thread may call `publish`."""

    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._published = dict.fromkeys(_COUNTERS, 0)
        try:
            self._families = {
                field: pb_utils.MetricFamily(
                    name=name, description=description, kind=pb_utils.MetricFamily.COUNTER
                )
                for field, (name, description) in _COUNTERS.items()
            }
        except pb_utils.TritonModelException as cause:
            logger.info("no metrics are published: %s", cause)
            self._families = {}
        # Triton keeps one counter for equal labels, and frees it with the first process that ends. During a
        # reload the new process would then write to freed memory in the server.
        labels = {**labels, "pid": str(os.getpid())}
        self._counters = {field: family.Metric(labels=labels) for field, family in self._families.items()}

    def publish(self) -> None:
        stats = self._engine.stats
        for field, counter in self._counters.items():
            if growth := getattr(stats, field) - self._published[field]:
                counter.increment(growth)
                self._published[field] += growth

    def close(self) -> None:
        # A family must outlive its metrics.
        self._counters.clear()
        self._families.clear()
