"""The engine's figures on Triton's metrics port. docs/operations.md lists them."""

import logging
import os
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import triton_python_backend_utils as pb_utils

from npu_runtime.engine.engine import Engine, Stats
from npu_runtime.triton.exchange import Exchange

logger = logging.getLogger(__name__)

# The buckets of the vLLM backend, and a few at the ends for faster and for longer requests.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40)
_LATER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_WHOLE_REQUEST = (0.25, 0.5, 1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240)


class _Totals(NamedTuple):
    stats: Stats
    prompt_tokens: int
    generated_tokens: int
    expert_tokens: list[int]


class _Reading(NamedTuple):
    """A counter if its name ends in `_total`, and otherwise a gauge."""

    name: str
    description: str
    read: Callable[[_Totals], Sequence[float]]
    # Numbers the values, if there can be several.
    label: str | None = None


def _stat(name: str, description: str, field: str) -> _Reading:
    return _Reading(name, description, lambda totals: [getattr(totals.stats, field)])


_READINGS = (
    _Reading("vllm:prompt_tokens_total", "Tokens of prompts.", lambda totals: [totals.prompt_tokens]),
    _Reading("vllm:generation_tokens_total", "Tokens generated.", lambda totals: [totals.generated_tokens]),
    _stat("vllm:num_requests_running", "Answers that have a seat.", "running"),
    _stat("vllm:num_requests_waiting", "Answers that wait for a seat.", "waiting"),
    _stat("vllm:kv_cache_usage_perc", "The share of the KV cache that is held, up to 1.", "kv_cache_usage"),
    _stat("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache.", "prefix_query_tokens"),
    _stat("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache.", "prefix_hit_tokens"),
    _stat("vllm:num_preemptions_total", "Answers that gave up their cache blocks.", "preemptions"),
    _stat("npu:replayed_steps_total", "Engine steps that replayed a graph.", "replayed_steps"),
    _stat("npu:piecewise_steps_total", "Replayed steps that ran in pieces.", "piecewise_steps"),
    _stat("npu:eager_steps_total", "Engine steps that ran operator by operator.", "eager_steps"),
    _Reading(
        "npu:expert_tokens_total",
        "Tokens routed to each expert, over all layers.",
        lambda totals: totals.expert_tokens,
        label="expert",
    ),
)
_SPECULATION_READINGS = (
    _stat("npu:drafted_tokens_total", "Draft tokens that were verified.", "drafted_tokens"),
    _stat("npu:accepted_tokens_total", "Draft tokens that were right.", "accepted_tokens"),
    _stat("npu:speculation_depth", "Drafts for each request in the last step.", "depth"),
    _Reading(
        "npu:accepted_by_position_total",
        "Right draft tokens, by their place in the draft.",
        lambda totals: totals.stats.accepted_by_position,
        label="position",
    ),
)


class Metrics:
    """Triton's metric objects have no lock, so only one thread may use this."""

    def __init__(self, engine: Engine, labels: dict[str, str], enabled: bool) -> None:
        self.prompt_tokens = self.generated_tokens = 0
        self._engine = engine
        # Triton keeps one counter for equal labels, and frees it with the first process that ends. During a
        # reload the new process would then write to freed memory in the server.
        self._labels = {**labels, "pid": str(os.getpid())}
        self._families: list[Any] = []
        self._readings: list[tuple[_Reading, list[Any]]] = []
        self._histograms: dict[str, Any] = {}
        self._published: dict[tuple[str, int], float] = {}
        try:
            if enabled:
                self._register()
        except pb_utils.TritonModelException as cause:
            logger.info("no metrics are published: %s", cause)

    def publish(self) -> None:
        totals = self._totals()
        for reading, series in self._readings:
            for index, value in enumerate(reading.read(totals)):
                before = self._published.get((reading.name, index), 0)
                if value == before:
                    continue
                self._published[reading.name, index] = value
                if reading.name.endswith("_total"):
                    series[index].increment(value - before)
                else:
                    series[index].set(value)

    def observe_first_token(self, exchange: Exchange) -> None:
        self._observe("time_to_first_token_seconds", exchange.answers[0].first_at - exchange.arrived_at)

    def observe_completed(self, exchange: Exchange) -> None:
        answers = exchange.answers
        self._observe(
            "e2e_request_latency_seconds", max(each.last_at for each in answers) - exchange.arrived_at
        )
        self._observe("request_prompt_tokens", answers[0].unsent.num_prompt_tokens)
        self._observe("request_params_n", len(answers))
        for answer in answers:
            self._observe("request_generation_tokens", answer.tokens)
            # Once for each answer, since every observation is a round trip to the server.
            if answer.tokens > 1:
                self._observe(
                    "time_per_output_token_seconds", (answer.last_at - answer.first_at) / (answer.tokens - 1)
                )

    def close(self) -> None:
        # A family must outlive its metrics.
        self._readings.clear()
        self._histograms.clear()
        self._families.clear()

    def _observe(self, name: str, value: float) -> None:
        if self._histograms:
            self._histograms[name].observe(value)

    def _totals(self) -> _Totals:
        return _Totals(
            self._engine.stats, self.prompt_tokens, self.generated_tokens, self._engine.expert_tokens
        )

    def _register(self) -> None:
        limits = self._engine.runner.limits
        for reading in _READINGS + (_SPECULATION_READINGS if limits.max_depth else ()):
            kind = "COUNTER" if reading.name.endswith("_total") else "GAUGE"
            family = self._family(reading.name, reading.description, kind)
            numbers = range(len(reading.read(self._totals())))
            labels = (
                self._labels | ({reading.label: str(each)} if reading.label else {}) for each in numbers
            )
            self._readings.append((reading, [family.Metric(labels=each) for each in labels]))
        round_numbers = (digit * 10**power for power in count() for digit in (1, 2, 5))
        lengths = list(takewhile(lambda length: length <= limits.max_model_len, round_numbers))
        for name, description, buckets in (
            ("time_to_first_token_seconds", "From a request's arrival to its first token.", _FIRST_TOKEN),
            ("time_per_output_token_seconds", "An answer's mean time between tokens.", _LATER_TOKEN),
            ("e2e_request_latency_seconds", "From a request's arrival to its last token.", _WHOLE_REQUEST),
            ("request_prompt_tokens", "Tokens in a prompt.", lengths),
            ("request_generation_tokens", "Tokens in an answer.", lengths),
            ("request_params_n", "Answers to a request.", (1, 2, 5, 10, 20)),
        ):
            family = self._family(f"vllm:{name}", description, "HISTOGRAM")
            self._histograms[name] = family.Metric(labels=self._labels, buckets=list(buckets))

    def _family(self, name: str, description: str, kind: str) -> Any:
        family = pb_utils.MetricFamily(
            name=name, description=description, kind=getattr(pb_utils.MetricFamily, kind)
        )
        self._families.append(family)
        return family
