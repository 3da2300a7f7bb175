"""A load test's figures as a table, as JSON and as a plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table

from npu_runtime.bench.figures import Level

_LATENCIES = {"first_token_ms": "First token", "inter_token_ms": "Between tokens", "request_ms": "Request"}
_SHOWN = ("p50", "p90", "p99")


def table_of(levels: list[Level]) -> Table:
    table = Table("Clients", "Tokens/s", "", *(f"{title}, ms" for title in _LATENCIES.values()))
    for level in levels:
        columns = ("\n".join(_rounded(getattr(level, name)[each]) for each in _SHOWN) for name in _LATENCIES)
        rate = _rounded(level.tokens_per_second)
        table.add_row(str(level.concurrency), rate, "\n".join(_SHOWN), *columns, end_section=True)
    return table


def save(folder: Path, settings: dict[str, Any], levels: list[Level]) -> None:
    content = {**settings, "levels": [level._asdict() for level in levels]}
    (folder / "results.json").write_text(json.dumps(content, indent=2) + "\n")
    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(f"{settings['model']}; the numbers count the clients", parse_math=False)
    rates = [level.tokens_per_second for level in levels]
    for axes, (name, title) in zip(figure.subplots(1, len(_LATENCIES)), _LATENCIES.items(), strict=True):
        for percentile in _SHOWN:
            axes.plot(rates, [getattr(level, name)[percentile] for level in levels], "o-", label=percentile)
        for rate, level in zip(rates, levels, strict=True):
            place = (rate, getattr(level, name)["p50"])
            axes.annotate(str(level.concurrency), place, xytext=(4, -12), textcoords="offset points")
        axes.set(xlabel="Output tokens/s", ylabel=f"{title}, ms", xlim=(0, None), ylim=(0, None))
        axes.legend()
    figure.savefig(folder / "latency.png")


def _rounded(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
