"""Layer lists, scores, CSV files and the measuring of a row."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from support.sites import GPU

from convolt import ArgumentError
from convolt.bench import latency, lists, measuring, report, suite
from convolt.bench.cases import CPU_FLOPS, Case, Layer, Product, Setup, cases_of
from convolt.bench.results import TABLE, Row
from convolt.verification.isolation import Crashed

SETUP = Setup(place="cuda", dtype="bfloat16") if GPU else Setup(threads=1)
PLAIN = Layer("custom", "a", (2, 8, 9, 9), (8, 8, 3, 3), (1, 1), (1, 1), (1, 1), (0, 0), 1, False)
FIELDS = {"name": "a", "input": [2, 8, 9, 9], "weight": [8, 8, 3, 3], "padding": 1}


@pytest.fixture(autouse=True)
def torch_settings():
    """Measuring sets PyTorch's global switches, as it has a process to itself."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = torch.get_num_threads(), cudnn.benchmark, cudnn.conv.fp32_precision, matmul.fp32_precision
    yield
    threads, cudnn.benchmark, cudnn.conv.fp32_precision, matmul.fp32_precision = before
    torch.set_num_threads(threads)


def read(tmp_path, text, encoding="utf-8", gemm=False):
    (path := tmp_path / "layers.jsonl").write_bytes(text.encode(encoding))
    return lists.read(str(path), gemm)


def test_the_built_in_lists():
    layers, unseen = lists.read("layers"), lists.read("Unseen")
    assert (len(layers), len(unseen), len(lists.read("gemms", gemm=True))) == (62, 50, 23)
    assert not {layer.shape for layer in layers} & {layer.shape for layer in unseen}
    for layer in layers + unseen:
        small = layer.for_cpu()
        assert (small.weight, small.input[1]) == (layer.weight, layer.input[1])
        assert (
            2 * math.prod(small.input if small.transposed else small.output) * math.prod(small.weight[1:])
            < 8 * CPU_FLOPS
        )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (json.dumps(FIELDS), "utf-8-sig"),
        (json.dumps([FIELDS], indent=2).replace("\n", "\r\n"), "utf-16"),
        (f"# my network\n\n{json.dumps(FIELDS)},\n\n", "utf-8"),
        ('{"Name": " a ", "INPUT": "2x8x9x9", "weight": "(8, 8, 3, 3)", "padding": "Same", "groups": 1.0}', "utf-8"),
        (json.dumps(FIELDS | {"transposed": "False", "stride": None}), "utf-8"),
    ],
)
def test_files_as_people_write_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [PLAIN]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no layers"),
        ("name,input\n", "line 1, column 1.*JSON objects"),
        ("\n" + json.dumps(FIELDS | {"strides": 2}), "line 2: unknown key 'strides'"),
        (json.dumps(FIELDS | {"weight": [8, 4, 3, 3]}), "expects an input with 4 channels"),
        (json.dumps(FIELDS | {"padding": "causal"}), "differs between the two sides"),
        (json.dumps(FIELDS | {"padding": [[1, 1], [2, 0]]}), "differs between the two sides"),
        (json.dumps(FIELDS | {"input": [2**30, 8, 2**20, 9]}), "the limits are"),
        ('{"m": 1, "n": 2, "k": 3}', "need --gemm"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(ArgumentError, match=message):
        read(tmp_path, text)


def row(name, layout, peer_us, convolt_us, status="ok"):
    return Row("f", name, "fwd", layout, "bfloat16", "full", "1x1", 1.0, peer_us, convolt_us, status=status)


def test_scores_take_each_side_in_its_faster_layout():
    rows = [
        row("a", "first", 80, 10),
        row("a", "last", 40, 20),
        row("b", "first", 20, 10),
        row("b", "last", 10, 1, "wrong"),
    ]
    assert report.score(rows) == pytest.approx(math.sqrt(4 * 1))
    assert report.score(rows, "first") == pytest.approx(math.sqrt(8 * 2))


def test_csv_files_keep_text_as_text_and_survive_a_cut(tmp_path):
    rows, path = [row("=cmd()", "first", 2.5, 1.25), row('b,"c"', "last", 3.0, None, "failed")], tmp_path / "rows.csv"
    TABLE.append(path, rows)
    assert ",'=cmd()," in path.read_text()
    path.write_bytes(path.read_bytes() + b"f,cut,fwd,fir")
    assert TABLE.read(path) == rows


@pytest.mark.parametrize(
    ("kind", "subject"),
    [
        ("layers", Layer("", "", (2, 8, 40), (8, 4, 4), (2,), (1,), (1,), (1,), 1, True)),
        ("gemm", Product("", "", 48, 32, 64, True, False, None)),
        *(
            [("gemm", Product("", "", 256, 256, 512, False, True, "float8_e4m3fn"))]
            if GPU
            else [("filters", PLAIN._replace(input=(1, 1, 9, 9), weight=(1, 1, 3, 3)))]
        ),
    ],
)
def test_rows_are_checked_and_timed(kind, subject):
    setup = SETUP._replace(suite=kind)
    for case in list(cases_of(subject, setup))[-3:]:
        case = measuring.settled(case, setup)
        ours, peer, fault = measuring.measure(case, setup)
        assert not fault and ours > 0 and (peer or measuring.time_peer(case, setup)) > 0


def test_a_wrong_row_is_marked(monkeypatch):
    sides = measuring.through_torch

    def spoilt(*arguments):
        ours, peer = sides(*arguments)
        return [ours._replace(run=lambda: ours.run().flip(-1)), peer]

    monkeypatch.setattr(measuring, "through_torch", spoilt)
    assert "sampled elements are wrong" in measuring.measure(Case(PLAIN, SETUP.dtype), SETUP).fault


def test_an_algorithm_that_keeps_crashing_is_given_up():
    tries = []

    def call(function, case, *_, **__):
        if function is measuring.measure:
            tries.append(case)
            raise Crashed("the process died")
        return case

    runs = suite.Suite(Setup(), 1, [row("a", "first", 7.0, 1)._replace(dtype="float32", shape=PLAIN.shape, peer="X")])
    runs.worker, runs.device, runs.peer = SimpleNamespace(call=call), "", ""
    rows = [runs.measure(case) for case in runs.plan([Case(PLAIN, "float32")] * 4)]
    assert len(tries) == suite.MOST_CRASHES and {r.status for r in rows} == {"failed"}
    assert "died" in rows[0].note and "not tried" in rows[-1].note
    assert rows[0].peer_us == 7 and "reused" in rows[0].peer


def test_latency_is_measured_directly_and_under_enable(monkeypatch):
    monkeypatch.setattr(latency, "LENGTHS", 4)
    monkeypatch.setattr(latency, "BURST", 2)
    assert list(latency.small_call(SETUP, "last")) == ["PyTorch", "convolt.conv2d", "enable()"]
    found = latency.new_lengths(SETUP, ours=True)
    assert 0 < found.median_ms <= found.worst_ms and len(found.growth) == 3 and bool(found.kernels) == GPU


def test_drawn_layers_are_valid_and_depend_on_the_seed_alone():
    layers = lists.read("drawn:3")
    assert len(layers) == 200 and len({layer.family for layer in layers}) == 8
    assert all(min(layer.output) > 0 and min(layer.for_cpu().output) > 0 for layer in layers)
    assert lists.read(" Drawn: 3 :20") == layers[:20]
    assert not {layer.shape for layer in lists.read("drawn:4:20")} & {layer.shape for layer in layers[:20]}


@pytest.mark.parametrize("source", ["drawn:x", "drawn:1:0", "drawn:1:99999", "drawn:-1"])
def test_a_bad_draw_is_named(source):
    with pytest.raises(ArgumentError, match="drawn:SEED"):
        lists.read(source)
