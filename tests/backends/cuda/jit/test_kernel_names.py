"""A compiled kernel's name follows its device code, Triton and ptxas, and nothing else."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import convolt
from convolt import Spec
from convolt.backends import cuda
from convolt.backends.cuda.jit import assembler, compiler, hooks, pickling
from convolt.backends.cuda.jit.fingerprint import fingerprint
from convolt.backends.cuda.jit.generated import kernel_from_source
from convolt.backends.cuda.jit.launch import Launch

MODULE = """
from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from convolt.backends.cuda.jit.hooks import builtin

WIDTH = tl.constexpr(8)
TEXTS = {"add": "add.f32"}
RATE = 1.5

@cache
def pitch(n, pad=4):
    return n + pad

@dataclass(frozen=True)
class Config:
    rows: int = 2

    @property
    def size(self):
        return self.padded() * 3

    def padded(self):
        return pitch(self.rows)

    def cost(self):
        return RATE * self.rows

@builtin
def intrinsic(x, _semantic=None):
    return [TEXTS[name] for name in ("add",)]

@triton.jit
def helper(x):
    return intrinsic(x + WIDTH)

@triton.jit
def unused(x):
    return x - 7

@triton.jit
def kernel(x, C: tl.constexpr):
    SIZE: tl.constexpr = C.size
    helper(x * SIZE)
"""


def digest(source):
    kernel = kernel_from_source(source, "kernel")
    return fingerprint(kernel, kernel.fn.__globals__["Config"]())


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("x * SIZE", "x + SIZE", True),
        ("SIZE: tl.constexpr =", "SIZE =", True),
        ("x + WIDTH", "x - WIDTH", True),
        ("constexpr(8)", "constexpr(16)", True),
        ("add.f32", "sub.f32", True),
        ("* 3", "* 5", True),
        ("pad=4", "pad=8", True),
        ("n + pad", "n - pad", True),
        ("int = 2", "int = 3", True),
        ("RATE = 1.5", "RATE = 2.5", False),
        ("RATE * self", "RATE + self", False),
        ("x - 7", "x - 9", False),
        ("WIDTH = ", "\n\nWIDTH = ", False),
    ],
)
def test_only_what_a_kernel_reaches_counts(old, new, matters):
    assert MODULE.count(old) == 1
    assert (digest(MODULE) != digest(MODULE.replace(old, new))) == matters


def test_generated_namesakes_are_told_apart_and_pickle_as_their_text():
    kernels = [kernel_from_source(MODULE.replace("x * SIZE", body), "kernel") for body in ("x", "-x")]
    assert len({compiler.identity(Launch(kernel, (1,), {"x": 1, "C": 2}), 80) for kernel in kernels}) == 2
    assert [pickle.loads(pickling.dumps(kernel)).src for kernel in kernels] == [kernel.src for kernel in kernels]


NAMES = """
import json, sys
import convolt
from convolt.backends.cuda.jit.compiler import identity

names, layers = {}, [(64, 1, True), (256, 1, True), (64, 64, True), (64, 64, False), (64, 16, False)]
for channels, groups, last in layers[:: int(sys.argv[1])]:
    for target in "sm_90", "sm_80", "sm_75":
        x = convolt.Spec((32, channels, 56, 56), "float16", channels_last=last)
        w = convolt.Spec((channels, channels // groups, 3, 3), "float16")
        for call in (convolt.conv2d, x, w), (convolt.grad.conv2d_weight, x, w.shape, x):
            for step in convolt.plan(*call, padding=1, groups=groups, target=target).program.schedule.steps:
                names[identity(step, int(target[3:]))] = step.kernel.fn.__module__.split(".")[3]
print(json.dumps(names))
"""


def test_an_edit_renames_its_own_kernels_alone_in_whatever_order_they_are_met(tmp_path):
    def names(order):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", NAMES, order], env=environment))

    def edit(file, old, new):
        path = tmp_path / "convolt/backends/cuda" / file
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    shutil.copytree(Path(convolt.__file__).parent, tmp_path / "convolt")
    before = names("1")
    assert set(before.values()) == {"common", "portable", "ampere", "hopper", "depthwise", "grouped"}
    edit("costs/hopper.py", "= 1810 ", "= 1810.000001 ")
    edit("common/tile_costs.py", "HOPELESS = 1.6", "HOPELESS = 1.61")
    edit("portable/product_kernel.py", "constexpr(1024.0)", "constexpr(512.0)")
    after = names("-1")
    kept = {name: family for name, family in before.items() if family != "portable"}
    assert dict(before.items() & after.items()) == kept and len(after) == len(before)


@pytest.fixture
def ptxas(tmp_path, monkeypatch):
    """Gives a function that makes an assembler of some version, which only ever writes that version."""

    def make(version, place="bin"):
        (path := tmp_path / place / "ptxas").parent.mkdir(parents=True)
        says = f"release {version.rpartition('.')[0]}, V{version}"
        path.write_text(f'#!/bin/sh\nfor last; do :; done\n[ $# = 1 ] && echo "{says}" || echo {version} > "$last"\n')
        path.chmod(0o700)
        return str(path)

    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path))
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    monkeypatch.delenv("CONVOLT_FIRST_USE_CHECK", raising=False)
    monkeypatch.setattr(assembler, "driver_major", lambda: 12)
    assembler._chosen.cache_clear()
    yield make
    assembler._chosen.cache_clear()


@pytest.fixture
def launch():
    return convolt.plan(convolt.im2col, Spec((1, 2, 8, 8)), kernel_size=3, target="sm_90").program.schedule.steps[0]


def test_another_ptxas_gives_another_kernel_which_is_not_verified(ptxas, launch, monkeypatch):
    gpu, name = cuda.described("sm_90")._replace(ordinal=0), compiler.identity(launch, 90)
    monkeypatch.setattr(cuda, "VERIFIED", {(90, triton.__version__[:3], assembler.assembler(90).release)})
    assert not cuda.unverified(gpu)
    monkeypatch.setenv("TRITON_PTXAS_PATH", ptxas("12.4.1"))
    assert compiler.identity(launch, 90) != name and cuda.unverified(gpu)
    binary = compiler.compiled(launch, 90)
    assert binary.cubin == b"12.4.1\n" and ".version 8.4" in binary.ptx


@pytest.mark.parametrize("theirs", [("12.4.1", "torch/bin"), ("13.0.88",)], ids=["Inductor's", "too new"])
def test_a_ptxas_is_passed_over(theirs, ptxas, launch, monkeypatch):
    name = compiler.identity(launch, 90)
    monkeypatch.setenv("TRITON_PTXAS_PATH", ptxas(*theirs))
    assert compiler.identity(launch, 90) == name and compiler.compiled(launch, 90).cubin.startswith(b"\x7fELF")


def test_an_old_driver_gets_kernels_for_a_new_gpu_or_the_cause(ptxas, monkeypatch):
    assert assembler.assembler(120).major == 12
    monkeypatch.setattr(hooks, "tritons_ptxas", lambda sm: [ptxas("13.0.88")])
    with pytest.raises(
        convolt.DeviceError, match=r"ptxas 13\.0\.88 .* need driver 580, but this driver is for CUDA 12"
    ):
        assembler.require_loadable(100)
