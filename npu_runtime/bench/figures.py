"""From perf_analyzer's timestamps to the figures that people compare."""

from typing import Any, NamedTuple

import numpy as np

_PERCENTILES = (50, 90, 99)
_NANOSECONDS_PER_MS = 1e6


class Level(NamedTuple):
    """One concurrency. Each latency has the keys mean, p50, p90 and p99."""

    concurrency: int
    requests: int
    output_tokens: int
    tokens_per_second: float
    requests_per_second: float
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]
    request_ms: dict[str, float]


def summarise(concurrency: int, requests: list[Any]) -> Level:
    starts = np.array([each["timestamp"] for each in requests])
    firsts, lasts = (np.array([each["response_timestamps"][at] for each in requests]) for at in (0, -1))
    tokens = np.array([_count_tokens(each) for each in requests])
    seconds = float(lasts.max() - starts.min()) / 1e9
    return Level(
        concurrency,
        len(requests),
        int(tokens.sum()),
        float(tokens.sum() / seconds),
        len(requests) / seconds,
        _spread(firsts - starts),
        _spread((lasts - firsts) / np.maximum(tokens - 1, 1)),
        _spread(lasts - starts),
    )


def _count_tokens(request: Any) -> int:
    return sum(response.get("num_output_tokens", 0) for response in request["response_outputs"])


def _spread(nanoseconds: Any) -> dict[str, float]:
    ms = nanoseconds / _NANOSECONDS_PER_MS
    return {"mean": float(ms.mean()), **{f"p{each}": float(np.percentile(ms, each)) for each in _PERCENTILES}}
