"""python -m benchmark.report: rewrites the docs' tables and plots from benchmark/results/."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .row import OURS, speedup_cell

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parent.parent / "docs" / "benchmarks.md"
PLOT = PAGE.with_suffix(".svg")
MODELS_PLOT = PAGE.with_name("whole-models.svg")
MARKER = "<!-- The rest of this page is generated from benchmark/results/ by `make docs`. -->\n"

Record = dict[str, Any]

# The tables in the plot of whole models, and their kinds of work.
_MODEL_WORK = {
    "Converted, training": "Training",
    "Training, tokens per second": "Training",
    "Training from a CUDA graph": "Training",
    "Converted, prefill": "Prefill",
    "Converted, decoding": "Decoding 64 sequences",
    "Decoding 64 sequences, tokens per second": "Decoding 64 sequences",
    "Decoding 64 sequences": "Decoding 64 sequences",
    "Decoding one sequence, tokens per second": "Decoding one sequence",
    "Decoding one sequence": "Decoding one sequence",
}
_FIRST = ["converted", "peer_models", "models", "models_replayed"]


def fastest_peer(row: Record) -> str | None:
    times = row.get("us", {})
    return min((name for name in times if name != OURS), key=times.get, default=None)


def speedup(row: Record) -> float | None:
    peer = fastest_peer(row)
    return peer and row["us"][peer] / row["us"][OURS]  # type: ignore[return-value]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{1 if microseconds < 1000 else 0}f}"


def _cells(row: Record, peers: list[str]) -> dict[str, str]:
    if "cells" in row:
        return {"Row": row["name"], **row["cells"]}
    ours, peer, ratio = row["us"][OURS], fastest_peer(row), speedup(row)
    cells = {"Row": row["name"], OURS: _time(ours)}
    for name in peers:
        absent = "missing" if name in row["missing"] else ""
        cells[name] = _time(row["us"][name]) if name in row["us"] else absent
    if peers:
        cells["Speed-up"] = speedup_cell(ratio) if ratio else ""
    whose = ", ours / peer" if peers else ""
    if row["copy_us"] is not None:
        cells["Of a copy"] = f"{row['copy_us'] / ours:.0%}"
    cells["Of the limit"] = f"{row['limit_us'] / ours:.0%}"
    # A graph's replay allocates nothing, so its memory is that of the call that it recorded.
    peaks = [
        row["peak_bytes"][name.removesuffix(", graph")] / 2**20 for name in (OURS, peer) if name
    ]
    cells[f"Peak MiB{whose}"] = " / ".join(f"{peak:.{int(peak < 10)}f}" for peak in peaks)
    if errors := row.get("errors"):
        worst = [f"{max(errors[name]):.1e}" for name in (OURS, peer) if name]
        cells[f"Error{whose}"] = " / ".join(worst)
    return {**cells, "Path": row["note"]} if row["note"] else cells


def _tables(rows: list[Record]) -> Iterator[tuple[str, list[Record]]]:
    for title in dict.fromkeys(row["table"] for row in rows):
        yield title, [row for row in rows if row["table"] == title]


def markdown(result: Record) -> str:
    """One family's tables."""
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    rate = result.get("copy_tb_per_s")
    machine = result["machine"] + (f", with a copy rate of {rate:.2f} TB/s" if rate else "")
    lines = [f"## {result['title']}", "", f"{machine}. {versions}."]
    for title, rows in _tables(result["rows"]):
        names = itertools.chain.from_iterable(
            [*row.get("us", ()), *row.get("missing", ())] for row in rows
        )
        peers = [name for name in dict.fromkeys(names) if name != OURS]
        table = [_cells(row, peers) for row in rows]
        header = list(dict.fromkeys(key for cells in table for key in cells))
        lines += ["", f"### {title}", "", f"| {' | '.join(header)} |"]
        lines.append("|---|" + "--:|" * (len(header) - 1))
        lines += [f"| {' | '.join(cells.get(key, '') for key in header)} |" for cells in table]
    return "\n".join(lines) + "\n"


def saved_results() -> list[Record]:
    """The whole models come first."""
    names = dict.fromkeys([*_FIRST, *sorted(path.stem for path in RESULTS.glob("*.json"))])
    return [json.loads((RESULTS / f"{name}.json").read_text()) for name in names]


def page(results: list[Record]) -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + MARKER + "".join("\n" + markdown(result) for result in results)


def plot(results: list[Record], path: Path) -> None:
    """A dot for each row: its speed-up over the fastest peer."""
    from matplotlib.figure import Figure

    tables = [
        table
        for result in results
        for table in _tables(result["rows"])
        if any(map(speedup, table[1]))
    ]
    figure = Figure(figsize=(8, 1 + 0.32 * len(tables)), layout="constrained")
    axes = figure.subplots()
    for height, (_, rows) in enumerate(tables):
        ratios = [ratio for row in rows if (ratio := speedup(row))]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.scatter(ratios, [height] * len(ratios), c=colours, alpha=0.6)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(tables)), [title.replace("`", "") for title, _ in tables])
    axes.set_ylim(len(tables) - 0.5, -0.5)
    axes.set_xlabel("Speed-up over the fastest peer, one dot for each row")
    axes.grid(axis="x", alpha=0.3)
    _save(figure, path)


def model_speedups(results: list[Record]) -> dict[str, dict[str, float]]:
    """By model and kind of work. Of two comparisons with one peer, the closer one counts."""
    speedups: dict[str, dict[str, float]] = {}
    for row in (row for result in results for row in result["rows"]):
        work = _MODEL_WORK.get(row["table"])
        if work and "Speed-up" in row["cells"]:
            own, ratio = speedups.setdefault(row["name"], {}), row["cells"]["Speed-up"].strip("*")
            own[work] = min(own.get(work, math.inf), float(ratio))
    return speedups


def plot_models(results: list[Record], path: Path) -> None:
    """A bar for each whole model and kind of work."""
    from matplotlib.figure import Figure

    speedups, width = model_speedups(results), 0.28
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    works = list(dict.fromkeys(_MODEL_WORK.values()))
    for work in works:
        bars = {
            place + (sorted(own, key=works.index).index(work) - 1) * width: own[work]
            for place, own in enumerate(speedups.values())
            if work in own
        }
        drawn = axes.bar(list(bars), list(bars.values()), width, label=work)
        axes.bar_label(drawn, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(speedups)), [name.partition(",")[0] for name in speedups])
    axes.axhline(1, color="grey", linewidth=1)
    axes.margins(y=0.1)
    axes.set_ylabel("Speed-up over the fastest peer")
    axes.legend(loc="upper left")
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "seqfuse", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    results = saved_results()
    PAGE.write_text(page(results), encoding="utf-8")
    plot(results, PLOT)
    plot_models(results, MODELS_PLOT)


if __name__ == "__main__":
    main()
