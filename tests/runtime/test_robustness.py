"""Cold, damaged and unusable caches, fork, lack of memory and repeatable bits. Each trouble gets a fresh process."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.sites import GPU

import convolt

SURVIVOR = Path(__file__).parents[1] / "support" / "survivor.py"
PLACE = "cuda" if GPU else "cpu"
each_cache = pytest.mark.parametrize("work", ["cpu", "cuda" if GPU else "ptx"])


def survives(trouble, work, cache):
    environment = os.environ | {"CONVOLT_CACHE": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", SURVIVOR, trouble, work]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@each_cache
def test_a_cache_shared_by_processes_then_truncated_then_shared_by_threads(work, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        (digest,) = set(pool.map(lambda _: survives("work", work, tmp_path), range(8)))
    files = {path: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}
    assert files and all(path.suffix == ".kernel" for path in files)
    assert all(path.parent.stat().st_mode & 0o077 == 0 for path in files)

    for path, size in files.items():
        os.truncate(path, size // 2)
    assert survives("threads", work, tmp_path) == digest
    assert all(path.stat().st_size > size // 2 for path, size in files.items())


@each_cache
def test_an_unwritable_or_full_cache_only_costs_a_compile(work, tmp_path):
    (blocked := tmp_path / "a file").touch()  # not even root can make a folder in it
    assert survives("work", work, blocked / "cache") == survives("full_folder", work, tmp_path)
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.mark.parametrize("work", {"cpu": 0, PLACE: 0})
def test_fork_after_use(work, tmp_path):
    assert survives("fork", work, tmp_path)


def test_a_smaller_call_follows_a_lack_of_host_memory(tmp_path):
    assert survives("out_of_memory", "cpu", tmp_path)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_smaller_call_follows_a_lack_of_gpu_memory():
    x, w = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((1, 32, 128, 128), (32, 32, 3, 3)))
    with pytest.raises(torch.OutOfMemoryError):
        convolt.conv2d(x.expand(2**20, -1, -1, -1), w)
    assert (convolt.conv2d(x, w) == 32 * 9).all()


@contextlib.contextmanager
def competing_work():
    """Gives a function that takes part of the device for a moment, so that blocks and threads finish in new orders."""
    with ThreadPoolExecutor(1) as pool:
        stream = torch.cuda.Stream() if GPU else None

        def burden(size):
            with torch.cuda.stream(stream) if GPU else contextlib.nullcontext():
                square = torch.ones(size, size, device=PLACE)
                return square @ square

        yield lambda turn: burden(256 << turn % 4) if GPU else pool.submit(burden, 32 << turn % 3)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format][: 1 + GPU], ids=str)
@pytest.mark.parametrize(("channels", "groups", "stride"), [(32, 1, 1), (128, 1, 2), (64, 64, 1), (192, 8, 1)])
def test_repeats_under_load_give_the_same_bits(channels, groups, stride, layout):
    torch.manual_seed(0)
    shapes = (32, channels, 56, 56) if GPU else (2, channels, 16, 16), (channels, channels // groups, 3, 3), (channels,)
    x, w, bias = (torch.randn(shape, device=PLACE, dtype=torch.bfloat16 if GPU else torch.float32) for shape in shapes)
    x = x.contiguous(memory_format=layout)
    leaves = [tensor.requires_grad_() for tensor in (x, w, bias)]

    def results():
        y = convolt.conv2d(*leaves, stride, 1, 1, groups)
        return y, *torch.autograd.grad(y, leaves, y.detach())

    with convolt.options(threads=2), competing_work() as disturb:
        first = results()
        for turn in range(100):
            disturb(turn)
            assert all(map(torch.equal, results(), first))
