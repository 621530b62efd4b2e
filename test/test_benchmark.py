"""What the benchmark does with its rows, on a made-up family and with no GPU."""

import contextlib
import json
import sys
import types

import pytest
import runners

torch = runners.require_host("torch")

from benchmark import measure, triton_tuning  # noqa: E402
from benchmark.__main__ import run_family  # noqa: E402
from benchmark.row import Figures  # noqa: E402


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
