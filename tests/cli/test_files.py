"""The files that `convolt bench` writes: after a spreadsheet has had them, and when they go to strangers."""

import csv
import getpass
import io
import os
import platform
import subprocess
import sys

import pytest
from support.commands import convolt_says

from convolt.bench import lists
from convolt.bench.cases import Setup, cases_of
from convolt.bench.results import TABLE, Row
from convolt.cli import bench_report

FIRST = Row("größe", "café", "fwd", "first", "float32", "full", "1x1", 1.0, 2.5, 1.25, status="ok", device="a GPU")
SECOND = FIRST._replace(name="=b;c", convolt_us=0.5)


def edited(delimiter=",", encoding="utf-8", newline="\r\n"):
    """The user has put a column in front and one behind, moved ours about, and added lines."""
    header, cells = (line[::-1] for line in csv.reader(TABLE.text([FIRST]).splitlines()))
    cells = [cell.replace(".", ",") if delimiter == ";" else cell for cell in cells]
    lines = [["who", *map(str.title, header), "why"], ["me", *cells, 'a "long"\nstory'], [""] * 21, ["mean", "=B2"]]
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline).writerows(lines)
    return text.getvalue().rstrip().encode(encoding)


@pytest.mark.parametrize(
    "saved", [{}, {"delimiter": ";", "encoding": "utf-8-sig"}, {"delimiter": "\t", "newline": "\n"}]
)
def test_what_a_user_added_is_kept(saved, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(before := edited(**saved))
    TABLE.append(path)
    TABLE.append(path, [SECOND])
    assert path.read_bytes().startswith(before) and TABLE.read(path) == [FIRST, SECOND]


@pytest.mark.parametrize("cut", [b"f,cut,fwd,fir", b'f,"cut, inside quo'])
def test_a_cut_line_spoils_no_later_one(cut, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(TABLE.text([FIRST]).encode() + cut)
    TABLE.append(path, [SECOND])
    assert TABLE.read(path) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited(encoding="cp1252"), "CSV UTF-8"),
        (edited().replace(b"who", b"note"), "two columns called 'note'"),
        (b"a,b\n1,2\n", "has no column"),
    ],
    ids=["encoding", "twice", "foreign"],
)
def test_a_file_that_would_be_misread_is_refused_and_left_alone(content, message, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(content)
    assert message in convolt_says("bench", "--resume", "--csv", path, status=2)
    assert path.read_bytes() == content


def test_a_file_is_shown_in_an_ascii_locale(tmp_path):
    TABLE.append(path := tmp_path / "rows.csv", [FIRST])
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "convolt", "bench", "--show", path], env=plain, capture_output=True)
    assert done.returncode == 0 and rb"caf\xe9" in done.stdout and b"2.00x" in done.stdout, done.stderr


def test_a_report_holds_the_machine_the_checks_and_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(bench_report, "PROBLEMS", 1)
    path = tmp_path / "report.md"
    convolt_says("bench", "--report", path, "--name", "resnet.1x1.expand", "--pass", "fwd", "--layout", "last")
    text = path.read_text(encoding="utf-8")
    assert all(words in text for words in ("torch 2.", "are right; 0 failed", "All 1 rows are right"))
    assert os.sep + "tmp" not in text and sys.prefix not in text
    (rows := tmp_path / "rows.csv").write_text(text.split("```")[-2], encoding="utf-8")
    assert [row.name for row in TABLE.read(rows) if row.speedup] == ["resnet.1x1.expand"]


def test_messages_lose_paths_and_names(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rig7.corp.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    message = r"ptxas '/home/ada/my work/a.ptx' and 'C:\Users\ada\b' on RIG7 of torchinductor_ada: 3/4 adapters"
    expected = "ptxas '<path>' and '<path>' on <name> of torchinductor_<name>: 3/4 adapters"
    assert bench_report.anonymous(message) == expected


def test_a_report_that_is_cut_short_has_every_family():
    cases = [case for layer in lists.read("layers") for case in cases_of(layer, Setup())]
    families, chosen = {case.subject.family for case in cases}, bench_report.spread(cases)
    assert {case.subject.family for case in chosen[: 6 * len(families)]} == families
    assert len(set(chosen)) == 6 * 3 * len(families)
