"""The engine's figures on Triton's metrics port. docs/monitoring.md lists them."""

import time
from collections import Counter
from itertools import count, takewhile
from typing import TYPE_CHECKING, get_args

from npu_runtime.engine.completion import FinishReason
from npu_runtime.engine.engine import Engine
from npu_runtime.triton.exchange import BaseExchange, Exchange
from npu_runtime.triton.series import FAILURES, BatchedHistogram, Family, Series

if TYPE_CHECKING:
    from npu_runtime.pooling.engine import PoolingEngine
    from npu_runtime.pooling.request import PoolingRequest

# The buckets of the vLLM backend, and a few at the ends for faster and for longer requests.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40)
_LATER_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_WHOLE_REQUEST = (0.25, 0.5, 1, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240)
# A single gap can be far longer than an answer's mean, as when the answer is preempted.
_TOKEN_GAP = (*_LATER_TOKEN, 5, 10, 20, 40, 80)
_PHASE = (0.01, 0.05, 0.1, *_WHOLE_REQUEST, 480, 960)
# The gaps take up to 22 round trips to publish.
_GAPS_EVERY_SECONDS = 1

# Each with the field of `Stats` that it shows.
_STATS = {
    Family("vllm:num_requests_running", "Answers that have a seat."): "running",
    Family("vllm:num_requests_waiting", "Answers that wait for a seat."): "waiting",
    Family("vllm:kv_cache_usage_perc", "The share of the KV cache that is held, up to 1."): "kv_cache_usage",
    Family("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc."): "kv_cache_usage",
    Family("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache."): "prefix_query_tokens",
    Family("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache."): "prefix_hit_tokens",
    Family("vllm:num_preemptions_total", "Answers that gave up their cache blocks."): "preemptions",
    Family("npu:replayed_steps_total", "Engine steps that replayed a graph."): "replayed_steps",
    Family("npu:piecewise_steps_total", "Replayed steps that ran in pieces."): "piecewise_steps",
    Family("npu:eager_steps_total", "Engine steps that ran operator by operator."): "eager_steps",
    Family("npu:encoded_images_total", "Images that the vision tower has run on."): "encoded_images",
}
_SPECULATION_STATS = {
    Family("npu:drafted_tokens_total", "Draft tokens that were verified."): "drafted_tokens",
    Family("npu:accepted_tokens_total", "Draft tokens that were right."): "accepted_tokens",
    Family("npu:speculation_depth", "Drafts for each request in the last step."): "depth",
}
_PROMPT_TOKENS = Family("vllm:prompt_tokens_total", "Tokens of prompts.")
_GENERATED_TOKENS = Family("vllm:generation_tokens_total", "Tokens generated.")
_SUCCESSES = Family(
    "vllm:request_success_total", "Answers that were completed.", "finished_reason", get_args(FinishReason)
)


class Metrics:
    """Only one thread may use this."""

    def __init__(self, engine: "Engine | PoolingEngine", labels: dict[str, str], enabled: bool) -> None:
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.failures: Counter[str] = Counter()
        self._successes: Counter[str | None] = Counter()
        self._engine = engine
        self._series = Series(labels, enabled)
        depth = len(engine.stats.accepted_by_position)
        self._stats = _STATS | (_SPECULATION_STATS if depth else {})
        self._experts = Family(
            "npu:expert_tokens_total",
            "Tokens routed to each expert, over all layers.",
            "expert",
            range(len(engine.expert_tokens)),
        )
        self._positions = Family(
            "npu:accepted_by_position_total",
            "Right draft tokens, by their place in the draft.",
            "position",
            range(depth),
        )
        totals = (_PROMPT_TOKENS, _GENERATED_TOKENS, _SUCCESSES, FAILURES, self._experts, self._positions)
        for family in (*self._stats, *totals):
            self._series.add(family)
        self._add_histograms(engine.max_model_len)
        self.token_gaps = BatchedHistogram(
            self._series, "vllm:inter_token_latency_seconds", "Between two outputs of an answer.", _TOKEN_GAP
        )
        self._gaps_due_at = 0.0

    def publish(self, is_idle: bool) -> None:
        """`is_idle` says that no further call may come for a long time."""
        stats = self._engine.stats
        for family, field in self._stats.items():
            self._series.publish(family, {None: getattr(stats, field)})
        self._series.publish(_PROMPT_TOKENS, {None: self.prompt_tokens})
        self._series.publish(_GENERATED_TOKENS, {None: self.generated_tokens})
        self._series.publish(_SUCCESSES, self._successes)
        self._series.publish(FAILURES, self.failures)
        self._series.publish(self._experts, dict(enumerate(self._engine.expert_tokens)))
        self._series.publish(self._positions, dict(enumerate(stats.accepted_by_position)))
        if is_idle or time.monotonic() >= self._gaps_due_at:
            self._gaps_due_at = time.monotonic() + _GAPS_EVERY_SECONDS
            self.token_gaps.publish()

    def observe_first_token(self, exchange: Exchange) -> None:
        self._observe("time_to_first_token_seconds", exchange.answers[0].first_at - exchange.arrival.time)

    def observe_completed(self, exchange: BaseExchange) -> None:
        if isinstance(exchange, Exchange):
            self._observe_generated(exchange)
        else:
            self._observe_pooled(exchange.requests[0], exchange.arrival.time)

    def close(self) -> None:
        self._series.close()

    def _observe_pooled(self, request: "PoolingRequest", arrived_at: float) -> None:
        self.prompt_tokens += request.num_tokens
        self._successes["stop"] += 1
        self._observe("e2e_request_latency_seconds", request.ended_at - arrived_at)
        self._observe("request_queue_time_seconds", request.started_at - arrived_at)
        self._observe("request_prompt_tokens", request.num_tokens)

    def _observe_generated(self, exchange: Exchange) -> None:
        answers = exchange.answers
        admitted_at = exchange.requests[0].sequence.first_admitted_at
        first_at = answers[0].first_at
        last_at = max(each.last_at for each in answers)
        self._observe("e2e_request_latency_seconds", last_at - exchange.arrival.time)
        self._observe("request_queue_time_seconds", admitted_at - exchange.arrival.time)
        self._observe("request_prefill_time_seconds", first_at - admitted_at)
        self._observe("request_decode_time_seconds", last_at - first_at)
        self._observe("request_prompt_tokens", answers[0].unsent.num_prompt_tokens)
        self._observe("request_max_num_generation_tokens", max(each.tokens for each in answers))
        self._observe("request_params_n", len(answers))
        for answer in answers:
            self._successes[answer.finish_reason] += 1
            self._observe("request_generation_tokens", answer.tokens)
            if answer.tokens > 1:
                mean_gap = (answer.last_at - answer.first_at) / (answer.tokens - 1)
                self._observe("request_time_per_output_token_seconds", mean_gap)
                self._observe("time_per_output_token_seconds", mean_gap)

    def _observe(self, name: str, value: float) -> None:
        self._series.observe(f"vllm:{name}", value)

    def _add_histograms(self, max_model_len: int) -> None:
        round_numbers = (digit * 10**power for power in count() for digit in (1, 2, 5))
        lengths = list(takewhile(lambda length: length <= max_model_len, round_numbers))
        for name, description, buckets in (
            ("time_to_first_token_seconds", "From a request's arrival to its first token.", _FIRST_TOKEN),
            ("request_time_per_output_token_seconds", "An answer's mean time between tokens.", _LATER_TOKEN),
            ("time_per_output_token_seconds", "An answer's mean time between tokens.", _LATER_TOKEN),
            ("e2e_request_latency_seconds", "From a request's arrival to its last token.", _WHOLE_REQUEST),
            ("request_queue_time_seconds", "From a request's arrival to its first seat.", _PHASE),
            ("request_prefill_time_seconds", "From a request's first seat to its first token.", _PHASE),
            ("request_decode_time_seconds", "From a request's first token to its last.", _PHASE),
            ("request_prompt_tokens", "Tokens in a prompt.", lengths),
            ("request_generation_tokens", "Tokens in an answer.", lengths),
            ("request_max_num_generation_tokens", "Tokens in a request's longest answer.", lengths),
            ("request_params_n", "Answers to a request.", (1, 2, 5, 10, 20)),
        ):
            self._series.add_histogram(f"vllm:{name}", description, buckets)
