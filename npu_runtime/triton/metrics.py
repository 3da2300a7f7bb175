"""The engine's counters on Triton's metrics port."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import triton_python_backend_utils as pb_utils

from npu_runtime.engine.engine import Engine, Stats

logger = logging.getLogger(__name__)


class _Family(NamedTuple):
    name: str
    description: str
    read: Callable[[Stats], Sequence[int]]
    kind: str = "COUNTER"
    # Numbers the values, if there can be several.
    label: str | None = None


_STEP_FAMILIES = (
    _Family(
        "npu:replayed_steps_total",
        "Engine steps that ran as one graph replay.",
        lambda stats: [stats.replayed_steps],
    ),
    _Family(
        "npu:eager_steps_total",
        "Engine steps that ran operator by operator.",
        lambda stats: [stats.eager_steps],
    ),
)
_SPECULATION_FAMILIES = (
    _Family(
        "npu:drafted_tokens_total", "Draft tokens that were verified.", lambda stats: [stats.drafted_tokens]
    ),
    _Family(
        "npu:accepted_tokens_total", "Draft tokens that were right.", lambda stats: [stats.accepted_tokens]
    ),
    _Family(
        "npu:accepted_by_position_total",
        "Right draft tokens, by their place in the draft.",
        lambda stats: stats.accepted_by_position,
        label="position",
    ),
    _Family(
        "npu:speculation_depth",
        "Drafts for each request in the last step.",
        lambda stats: [stats.depth],
        "GAUGE",
    ),
)


class Metrics:
    """Triton's metric objects have no lock, so only one thread may call `publish`."""

    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._families = _STEP_FAMILIES + (_SPECULATION_FAMILIES if engine.runner.limits.max_depth else ())
        try:
            self._owners = [
                pb_utils.MetricFamily(
                    name=each.name,
                    description=each.description,
                    kind=getattr(pb_utils.MetricFamily, each.kind),
                )
                for each in self._families
            ]
        except pb_utils.TritonModelException as cause:
            logger.info("no metrics are published: %s", cause)
            self._families, self._owners = (), []
        # Triton keeps one counter for equal labels, and frees it with the first process that ends. During a
        # reload the new process would then write to freed memory in the server.
        labels = {**labels, "pid": str(os.getpid())}
        self._series = [
            owner.Metric(labels=labels | ({family.label: str(index)} if family.label else {}))
            for family, owner in zip(self._families, self._owners, strict=True)
            for index in range(len(family.read(engine.stats)))
        ]
        self._published = [0] * len(self._series)

    def publish(self) -> None:
        stats = self._engine.stats
        values = [value for family in self._families for value in family.read(stats)]
        for series, value, published in zip(self._series, values, self._published, strict=True):
            if value != published:
                series.increment(value - published)
        self._published = values

    def close(self) -> None:
        # A family must outlive its metrics.
        self._series.clear()
        self._owners.clear()
