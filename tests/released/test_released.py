"""Files that release 0.1.0 (commit 60be306) wrote still open whole, and the programs in its docs still run."""

import re
import subprocess
import sys

import pytest
import torch
from released_models import FILES, Stage
from support.tensors import assert_near
from test_docs import BLOCK, ROOT, run_example
from typer.testing import CliRunner

import convolt.torch
from convolt.bench import lists, results
from convolt.cli import app

VALUES = torch.load(FILES / "values.pt")
PROGRAMS = dict(re.findall(r"^#### (\S+)\n(.*?)(?=^####|\Z)", (FILES / "programs.txt").read_text(), re.M | re.S))


@pytest.mark.parametrize("name", ["calls", "gradients"])
def test_an_exported_graph_gives_the_values_that_it_gave(name):
    graph = torch.export.load(FILES / f"{name}.pt2").module()
    assert_near(graph(*VALUES["operands"]), VALUES[name], 1e-12)


def test_an_exported_graph_opens_in_a_fresh_process_and_takes_another_batch():
    script = f"""
import torch, convolt.torch
x, w, b = torch.load({str(FILES / "values.pt")!r})["operands"]
print(*torch.export.load({str(FILES / "calls.pt2")!r}).module()(torch.cat([x, x, x]), w, b)[0].shape)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "6 3 12 12\n", done.stderr


def test_a_pickled_fused_model_is_whole_and_still_fused():
    model = torch.load(FILES / "fused.pt", weights_only=False)
    assert isinstance(model, torch.nn.Sequential) and isinstance(model[3], Stage) and model[3].label == "stage"
    assert not model.training and model[1].num_batches_tracked == 1
    with torch.no_grad():
        assert_near([model(VALUES["image"])], [VALUES["features"].double()], 1e-5)
    assert {name for block in convolt.torch.fused(model) for name in block} == set(sum(VALUES["blocks"], ()))
    model.train()(VALUES["image"]).square().sum().backward()
    assert model[1].num_batches_tracked == 2 and model[0].weight.grad.any()


def test_a_pickled_network_of_our_own_opens():
    model, volume, result = torch.load(FILES / "unet.pt", weights_only=False)
    assert_near([model(volume)], [result.double()], 1e-5)
    assert convolt.torch.fused(model)


def test_the_networks_that_are_no_longer_built_here_open_and_run():
    for model, x, result in torch.load(FILES / "networks.pt", weights_only=False):
        with torch.no_grad():
            assert_near([model(x)], [result.double()], 1e-5)


def test_a_layer_file_and_the_rows_measured_from_it():
    layers, rows = lists.read(str(FILES / "layers.jsonl")), results.TABLE.read(FILES / "rows.csv")
    assert [(layer.family, layer.output) for layer in layers] == [("custom", (2, 8, 6, 6)), ("decoder", (2, 4, 33))]
    assert [(row.name, row.shape) for row in rows] == [(layer.name, layer.shape) for layer in layers for _ in range(6)]
    assert all(row.speedup and row.algorithm and row.tiles for row in rows)
    shown = CliRunner().invoke(app, ["bench", "--show", str(FILES / "rows.csv")])
    assert shown.exit_code == 0 and "decoder" in shown.output


def _changed(page):
    """The docs' own test runs the programs that are still there."""
    return not (ROOT / page).exists() or "".join(BLOCK.findall((ROOT / page).read_text())) != PROGRAMS[page]


@pytest.mark.parametrize("page", list(filter(_changed, PROGRAMS)))
def test_a_documented_program_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upgraded = PROGRAMS[page].replace("fuse(model)\n", "fuse(model)(x)\n")  # as the changelog says: call, then list
    run_example([compile(upgraded, page, "exec")])
