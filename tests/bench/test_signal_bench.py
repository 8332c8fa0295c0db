"""`convolt bench --signal`."""

import csv

import pytest
from typer.testing import CliRunner

from convolt.bench import signal
from convolt.cli import app


def test_rows_are_written_and_summed_up(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "_FILTERS", {(50,): (3,), (9, 9): ((3, 5),)})
    path = tmp_path / "rows.csv"
    done = CliRunner().invoke(app, ["bench", "--signal", "--device", "cpu", "--dtype", "float32", "--csv", str(path)])
    assert done.exit_code == 0 and "2 of 2 rows beside scipy.signal" in done.output
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["input"], row["filter"]) for row in rows] == [("50", "3"), ("9x9", "3x5")]


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(signal.signal, "convolve", signal.signal.correlate)
    with pytest.raises(AssertionError, match="not that of scipy"):
        signal.measure(signal.Case((50,), (3,), "float32"), "cpu")
