"""The rounds that `benchmarks.peers` saved, as tables and a plot."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.contenders import OURS
from benchmarks.workloads import CASES, markdown_table, paired_ratio, paired_ratios

VLLM = "vLLM"
_PEER_STYLES = {"llama.cpp": ("#0072b2", "o"), "ik_llama.cpp": ("#d55e00", "s"), VLLM: ("#009e73", "^")}
_LIMIT_TITLES = {CASES["single"].name: "Of the bandwidth", CASES["prefill"].name: "Of torch's matmul"}
_ABSENT = "-"


@dataclass
class Entry:
    description: str = ""
    start_seconds: float = 0
    peak_bytes: int = 0
    rates: dict[str, list[float]] = field(default_factory=dict)  # by case, a rate for each round
    failures: dict[str, str] = field(default_factory=dict)  # by case, why it has no rates


_NO_ENTRY = Entry()


@dataclass
class Group:
    model: str
    bits: int
    token_bytes: int = 0
    prefill_operations: int = 0
    bandwidths: list[float] = field(default_factory=list)  # for each round of one stream
    matmul_rates: list[float] = field(default_factory=list)  # for each round of the prefill
    entries: dict[str, Entry] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.model}, {self.bits} bits"

    def limits(self, case: str) -> list[float]:
        """For each round, the tokens per second that the machine would allow. Not every case has them."""
        if case == CASES["single"].name:
            return [bandwidth / self.token_bytes for bandwidth in self.bandwidths]
        if case == CASES["prefill"].name:
            per_token = self.prefill_operations / CASES["prefill"].prompt_tokens
            return [rate / per_token for rate in self.matmul_rates]
        return []


@dataclass
class Results:
    hardware: str
    groups: list[Group]

    @property
    def peers(self) -> list[str]:
        return [name for name in _PEER_STYLES if any(name in group.entries for group in self.groups)]

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(case for group in self.groups for case in group.entries[OURS].rates))

    def save(self, folder: Path) -> None:
        (folder / "peers.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, files: list[Path]) -> "Results":
        """A later file's model and precision take the place of an earlier one's."""
        contents = [json.loads(path.read_text()) for path in files]
        machines = {content["hardware"] for content in contents}
        if len(machines) > 1:
            raise SystemExit("a table is for one machine, but these runs are from:\n" + "\n".join(machines))
        groups = {}
        for content in contents:
            for saved in content["groups"]:
                entries = {name: Entry(**entry) for name, entry in saved.pop("entries").items()}
                groups[saved["model"], saved["bits"]] = Group(**saved, entries=entries)
        return cls(machines.pop(), list(groups.values()))


def _summary(results: Results) -> str:
    """A row for each model and precision. A cell has our figure, and in brackets one for each peer."""
    header = ["Model", "MB a token"]
    for case in results.cases:
        header.append(case)
        if case in _LIMIT_TITLES:
            header.append(_LIMIT_TITLES[case])
    header += ["Start, s", "Peak MB"]
    return markdown_table(header, [_summary_row(results, group) for group in results.groups])


def _summary_row(results: Results, group: Group) -> list[str]:
    def beside_peers(figure: str, peer_figure: Callable[[Entry], str]) -> str:
        figures = [peer_figure(group.entries.get(name, _NO_ENTRY)) for name in results.peers]
        while figures and figures[-1] == _ABSENT:
            figures.pop()
        return f"{figure} ({' / '.join(figures)})" if figures else figure

    ours = group.entries[OURS]
    row = [group.title, f"{group.token_bytes / 1e6:.0f}"]
    for case in results.cases:
        rates = ours.rates.get(case)
        if not rates:
            row += [_ABSENT] * (2 if case in _LIMIT_TITLES else 1)
            continue
        row.append(beside_peers(f"{statistics.median(rates):.0f}", partial(_median_ratio, rates, case)))
        if case in _LIMIT_TITLES:
            row.append(f"{paired_ratios(rates, group.limits(case))[0]:.0%}")
    row += [beside_peers(figure(ours), figure) for figure in (_start_time, _peak_memory)]
    return row


def _median_ratio(ours: list[float], case: str, peer: Entry) -> str:
    if case not in peer.rates:
        return peer.failures.get(case, _ABSENT)
    return f"{paired_ratios(ours, peer.rates[case])[0]:.2f}"


def _start_time(entry: Entry) -> str:
    return f"{entry.start_seconds:.1f}" if entry.start_seconds else _ABSENT


def _peak_memory(entry: Entry) -> str:
    return f"{entry.peak_bytes / 1e6:.0f}" if entry.peak_bytes else _ABSENT


def _details(results: Results) -> str:
    """A row for each case, with each peer's own rate, and our ratio to it with its range."""
    rows = []
    for group in results.groups:
        for case, rates in group.entries[OURS].rates.items():
            row = [f"{group.title}: {case}", f"{statistics.median(rates):.1f}"]
            for name in results.peers:
                peer = group.entries.get(name, _NO_ENTRY)
                row.append(peer.failures.get(case) or _beside(rates, peer.rates.get(case, [])))
            rows.append([*row, _beside(rates, group.limits(case))])
    return markdown_table(["Tokens/s: our ratio (range)", OURS, *results.peers, "Limit"], rows)


def _beside(ours: list[float], theirs: list[float]) -> str:
    return f"{statistics.median(theirs):.1f}: {paired_ratio(ours, theirs)}" if theirs else _ABSENT


def _notes(results: Results) -> list[str]:
    groups = results.groups
    notes = [results.hardware]
    if results.peers:
        notes.append(f"Speeds are tokens/s. In brackets are our ratios to {' / '.join(results.peers)}")
    limits = {
        "Memory bandwidth, GB/s": [rate for group in groups for rate in group.bandwidths],
        "torch at 16 bits, GFLOP/s": [
            rate for each in groups if each.bits == 16 for rate in each.matmul_rates
        ],
        "torch in int8, GOP/s": [rate for each in groups if each.bits < 16 for rate in each.matmul_rates],
    }
    for title, rates in limits.items():
        if rates:
            spread = f"{min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}"
            notes.append(f"{title}: {statistics.median(rates) / 1e9:.0f} ({spread})")
    entries = (item for group in groups for item in group.entries.items())
    return notes + sorted({f"{name}: {entry.description}" for name, entry in entries if entry.description})


def _plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    models = list(dict.fromkeys(group.model for group in results.groups))
    lines = list(
        dict.fromkeys((each.bits, case) for each in results.groups for case in each.entries[OURS].rates)
    )
    figure = Figure(figsize=(3.4 + 3.2 * len(models), 1.4 + 0.34 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    marks = {}
    for group in results.groups:
        axes = panels[models.index(group.model)]
        for place, name in enumerate(results.peers):
            colour, marker = _PEER_STYLES[name]
            for case, rates in group.entries[name].rates.items() if name in group.entries else ():
                median, least, most = paired_ratios(group.entries[OURS].rates[case], rates)
                height = lines.index((group.bits, case)) + 0.24 * (place - (len(results.peers) - 1) / 2)
                axes.plot([least, most], [height, height], color=colour)
                (marks[name],) = axes.plot(median, height, marker, color=colour, markersize=5)
    for axes, model in zip(panels, models, strict=True):
        axes.set_title(model, fontsize=10)
        axes.set(xscale="log", ylim=(len(lines) - 0.5, -0.5))
        axes.set_yticks(range(len(lines)), [f"{case}, {bits} bits" for bits, case in lines])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.axvline(1, color="black", linewidth=1)
        axes.grid(axis="x", color="0.85")
        for line in range(0, len(lines), 2):
            axes.axhspan(line - 0.5, line + 0.5, color="0.95", zorder=0)
    figure.supxlabel(f"{OURS}'s speed over the peer's: median and range of the paired rounds", fontsize=10)
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=len(marks), frameon=False)
    # Text as text keeps the file small.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def publish(results: Results, folder: Path) -> None:
    notes = "\n".join(f"- {note}" for note in _notes(results))
    text = f"{_summary(results)}\n\n{notes}\n\n{_details(results)}\n"
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "peers.md").write_text(text)
    if results.peers:
        _plot(results, folder / "peers.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="peers.json")
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    arguments = parser.parse_args()
    publish(Results.load(arguments.files), arguments.output)


if __name__ == "__main__":
    main()
