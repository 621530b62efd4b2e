"""What the benchmark does with its rows, on a made-up family and with no GPU."""

import contextlib
import json
import sys
import types

import pytest
import runners

torch = runners.require_host("torch")

from benchmark import measure, report, triton_tuning  # noqa: E402
from benchmark.__main__ import run_family  # noqa: E402
from benchmark.row import OURS, Figures, Row  # noqa: E402


def wrong():
    raise ArithmeticError("off from float64")


@pytest.fixture(autouse=True)
def family(monkeypatch):
    rows = [
        Figures("Table", "good first", lambda: {"Time": "1"}),
        Figures("Table", "bad", wrong),
        Figures("Table", "good last", lambda: {"Time": "3"}),
    ]
    made = types.SimpleNamespace(TITLE="Made up", PACKAGES=[], rows=lambda: rows)
    monkeypatch.setitem(sys.modules, "benchmark.families.made_up", made)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    monkeypatch.setattr(measure, "copy_rate", lambda: 1e6)
    monkeypatch.setattr(triton_tuning, "borrowed", contextlib.nullcontext)


def test_a_failed_row_is_named_and_leaves_the_saved_results_alone(tmp_path, capsys):
    saved = tmp_path / "made_up.json"
    saved.write_text("earlier")
    assert run_family("made_up", "", tmp_path) == (3, ["Table: bad"])
    printed = capsys.readouterr()
    assert "| good first | 1 |\n| good last | 3 |" in printed.out
    assert "off from float64" in printed.err
    assert saved.read_text() == "earlier"


def test_the_chosen_rows_are_saved(tmp_path):
    assert run_family("made_up", "good", tmp_path) == (2, [])
    rows = json.loads((tmp_path / "made_up.json").read_text())["rows"]
    assert [row["cells"] for row in rows] == [{"Time": "1"}, {"Time": "3"}]


def test_a_table_keeps_the_columns_that_its_first_row_lacks_or_has_as_zero():
    def row(name, limit, copy):
        times, peaks = {OURS: 4.0, "Peer": 8.0}, {OURS: 0, "Peer": 0}
        figures = {"limit_us": limit, "copy_us": copy, "us": times, "peak_bytes": peaks}
        return {"table": "Table", "name": name, "note": "", "missing": {}, **figures}

    rows = [row("tiny", 0.0, None), row("large", 2.0, 3.0)]
    text = report.markdown({"title": "", "machine": "", "versions": {}, "rows": rows})
    header, _, *lines = (line.split(" | ") for line in text.replace(" |\n", "\n").splitlines()[6:])
    cells = [dict(zip(header, line, strict=True)) for line in lines]
    assert [(x["Of a copy"], x["Of the limit"]) for x in cells] == [("", "0%"), ("75%", "50%")]


def test_the_limit_of_a_row():
    assert Row("Table", "streams", {}, 0, traffic=6000).limit(3000) == 2
    assert Row("Table", "waits", {}, 0, latency=5).limit(3000) == 5


def test_the_plot_of_a_model_takes_its_closest_comparison():
    rows = [
        {"table": table, "name": "Model", "cells": cells}
        for table, cells in [
            ("Training, tokens per second", {"Speed-up": "1.50"}),
            ("Training from a CUDA graph", {"Speed-up": "**0.90**"}),
            ("Training", {"Speed-up": "**0.10**"}),  # an eager step, which is not plotted
            ("Decoding one sequence", {"Peer": "it is missing"}),
        ]
    ]
    assert report.model_speedups([{"rows": rows}]) == {"Model": {"Training": 0.9}}
