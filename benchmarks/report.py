"""The rounds that `benchmarks.peers` saved, as a table and a plot."""

import argparse
import json
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from benchmarks.contenders import OURS, OURS_ROUNDING
from benchmarks.workloads import CASES, markdown_table, paired_ratio, paired_ratios

VLLM = "vLLM"
_PEER_STYLES = {"llama.cpp": ("#0072b2", "o"), "ik_llama.cpp": ("#d55e00", "s"), VLLM: ("#009e73", "^")}


@dataclass
class Entry:
    description: str
    start_seconds: float
    peak_bytes: int = 0
    rates: dict[str, list[float]] = field(default_factory=dict)  # by case, a rate for each round


@dataclass
class Group:
    model: str
    bits: int
    weight_bytes: int
    step_bytes: int
    cache_bytes: int = 0
    bandwidths: list[float] = field(default_factory=list)  # for each round of single-stream decode
    entries: dict[str, Entry] = field(default_factory=dict)
    setting: str = ""

    @property
    def precision(self) -> str:
        return f"{self.bits}-bit{self.setting}"

    @property
    def title(self) -> str:
        return f"{self.model}, {self.precision}"

    def by_setting(self) -> list["Group"]:
        """The same rounds of the peers, beside each of our engines."""
        if OURS_ROUNDING not in self.entries:
            return [self]
        entries = self.entries | {OURS: self.entries[OURS_ROUNDING]}
        return [self, replace(self, entries=entries, setting=" with bf16 products")]


@dataclass
class Results:
    hardware: str
    groups: list[Group]

    @property
    def peers(self) -> list[str]:
        return [name for name in _PEER_STYLES if any(name in group.entries for group in self.groups)]

    def save(self, folder: Path) -> None:
        (folder / "peers.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, files: list[Path]) -> "Results":
        """A later file's model and precision take the place of an earlier one's."""
        groups = {}
        for content in (json.loads(path.read_text()) for path in files):
            for saved in content["groups"]:
                entries = {name: Entry(**entry) for name, entry in saved.pop("entries").items()}
                groups[saved["model"], saved["bits"]] = Group(**saved, entries=entries)
        return cls(content["hardware"], list(groups.values()))


def _rows(group: Group, peers: list[str]) -> list[list[str]]:
    ours, theirs = group.entries[OURS], [group.entries.get(name) for name in peers]
    rows = [[f"**{group.title}**", "", *[""] * len(peers), ""]]
    for case, rates in ours.rates.items():
        cells = [_beside(rates, each.rates[case]) if each and case in each.rates else "" for each in theirs]
        limits = [bandwidth / group.step_bytes for bandwidth in group.bandwidths]
        limit = _beside(rates, limits) if case == CASES["single"].name else ""
        rows.append([case, f"{statistics.median(rates):.1f}", *cells, limit])
    peaks = [f"{each.peak_bytes / 1e6:.0f}" if each else "" for each in (ours, *theirs)]
    rows.append(
        ["peak memory, MB", *peaks, f"{group.weight_bytes / 1e6:.0f} + {group.cache_bytes / 1e6:.0f} KV"]
    )
    starts = [f"{each.start_seconds:.1f}" if each else "" for each in (ours, *theirs)]
    rows.append(["start to first token, s", *starts, ""])
    return rows


def _beside(ours: list[float], theirs: list[float]) -> str:
    return f"{statistics.median(theirs):.1f}: {paired_ratio(ours, theirs)}"


def _markdown(results: Results) -> str:
    rows = [row for group in results.groups for row in _rows(group, results.peers)]
    table = markdown_table(["Tokens/s: our ratio (range)", OURS, *results.peers, "Limit"], rows)
    notes = [results.hardware]
    if bandwidths := [each / 1e9 for group in results.groups for each in group.bandwidths]:
        spread = f"{min(bandwidths):.1f} to {max(bandwidths):.1f}"
        notes.append(f"Memory bandwidth: {statistics.median(bandwidths):.1f} GB/s ({spread})")
    entries = (item for group in results.groups for item in group.entries.items())
    notes += sorted({f"{name}: {entry.description}" for name, entry in entries})
    return f"{table}\n\n" + "".join(f"- {note}\n" for note in notes)


def _plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    models = list(dict.fromkeys(group.model for group in results.groups))
    lines = list(
        dict.fromkeys((each.precision, case) for each in results.groups for case in each.entries[OURS].rates)
    )
    figure = Figure(figsize=(3.4 + 3.2 * len(models), 1.4 + 0.38 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    marks = {}
    for group in results.groups:
        axes = panels[models.index(group.model)]
        for place, name in enumerate(results.peers):
            colour, marker = _PEER_STYLES[name]
            for case, rates in group.entries[name].rates.items() if name in group.entries else ():
                median, least, most = paired_ratios(group.entries[OURS].rates[case], rates)
                height = lines.index((group.precision, case)) + 0.24 * (place - (len(results.peers) - 1) / 2)
                axes.plot([least, most], [height, height], color=colour)
                (marks[name],) = axes.plot(median, height, marker, color=colour, markersize=5)
    for axes, model in zip(panels, models, strict=True):
        axes.set_title(model, fontsize=10)
        axes.set(xscale="log", ylim=(len(lines) - 0.5, -0.5))
        axes.set_yticks(range(len(lines)), [f"{case}, {precision}" for precision, case in lines])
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
    results = replace(results, groups=[each for group in results.groups for each in group.by_setting()])
    text = _markdown(results)
    print(text)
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
