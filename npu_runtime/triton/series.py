"""Series on Triton's metrics port. Every change of one is a round trip to the server of about 25 µs."""

import logging
import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from npu_runtime.config import EngineConfig
from npu_runtime.errors import failure_reasons

logger = logging.getLogger(__name__)


class Family(NamedTuple):
    """A counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    description: str
    # The label that tells its series apart, if it has several, and that label's values.
    label: str | None = None
    keys: Sequence[Any] = (None,)

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


FAILURES = Family("npu:request_failure_total", "Requests that failed.", "reason", failure_reasons())


def model_labels(model: str, version: str, engine: EngineConfig, engine_name: str) -> dict[str, str]:
    return {
        "model": model,
        "version": version,
        # vLLM's dashboards select by this one.
        "model_name": next(iter(engine.served_model_name), engine_name),
        # Triton keeps one counter for equal labels, and frees it with the first process that ends. During a
        # reload the new process would then write to freed memory in the server.
        "pid": str(os.getpid()),
    }


class Series:
    """Those of one process. Triton's metric objects have no lock, so only one thread may use this."""

    def __init__(self, labels: dict[str, str], enabled: bool) -> None:
        self._labels = labels
        self._enabled = enabled
        self._families: list[Any] = []
        self._metrics: dict[tuple[str, Any], Any] = {}
        self._published: dict[tuple[str, Any], float] = {}

    def add(self, family: Family) -> None:
        """Its series start at zero, since a rate misses the first value of a new series."""
        if created := self._create(
            family.name, family.description, "COUNTER" if family.is_counter else "GAUGE"
        ):
            for key in family.keys:
                labels = self._labels | ({family.label: str(key)} if family.label else {})
                self._metrics[family.name, key] = created.Metric(labels=labels)

    def add_histogram(self, name: str, description: str, buckets: Sequence[float]) -> None:
        if created := self._create(name, description, "HISTOGRAM"):
            self._metrics[name, None] = created.Metric(labels=self._labels, buckets=list(buckets))

    def publish(self, family: Family, values: Mapping[Any, float]) -> None:
        """Takes totals by the family's keys, and sends only those that have changed."""
        if not self._enabled:
            return
        for key, value in values.items():
            before = self._published.get((family.name, key), 0)
            if value == before:
                continue
            self._published[family.name, key] = value
            if family.is_counter:
                self._metrics[family.name, key].increment(value - before)
            else:
                self._metrics[family.name, key].set(value)

    def observe(self, histogram: str, value: float) -> None:
        if self._enabled:
            self._metrics[histogram, None].observe(value)

    def close(self) -> None:
        self._enabled = False
        # A family must outlive its metrics.
        self._metrics.clear()
        self._families.clear()

    def _create(self, name: str, description: str, kind: str) -> Any:
        """None if metrics are off, here or in Triton."""
        if not self._enabled:
            return None
        try:
            family = pb_utils.MetricFamily(
                name=name, description=description, kind=getattr(pb_utils.MetricFamily, kind)
            )
        except pb_utils.TritonModelException as cause:
            logger.info("no metrics are published: %s", cause)
            self._enabled = False
            return None
        self._families.append(family)
        return family


class BatchedHistogram:
    """A histogram of values that come too often for a round trip each.

    Triton's own takes one value at a time. This one counts in the process, and publishes the series that a
    histogram consists of as gauges. Queries cannot tell the difference.
    """

    def __init__(self, series: Series, name: str, description: str, bounds: Sequence[float]) -> None:
        self._series = series
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._buckets = Family(f"{name}_bucket", description, "le", [*map(str, bounds), "+Inf"])
        self._sums = Family(f"{name}_sum", description)
        self._totals = Family(f"{name}_count", description)
        for family in (self._buckets, self._sums, self._totals):
            series.add(family)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def publish(self) -> None:
        buckets = list(zip(self._buckets.keys, accumulate(self._counts), strict=True))
        # From the top, so that no bucket is ever above a wider one.
        self._series.publish(self._buckets, dict(reversed(buckets)))
        self._series.publish(self._sums, {None: self._sum})
        self._series.publish(self._totals, {None: sum(self._counts)})
