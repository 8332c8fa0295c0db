"""A process that meets some trouble and must still give right results: `python survivor.py TROUBLE WORK`.

WORK is a back end, or "ptx" to compile a CUDA kernel with no GPU. It prints a digest of what it computed.
"""

import errno
import hashlib
import multiprocessing
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np

import convolt
from convolt import reference
from convolt.plans import request
from convolt.verification import guarded


def work(kind):
    if kind == "ptx":
        result = convolt.plan(convolt.im2col, convolt.Spec((1, 2, 8, 8)), 3, target="sm_80").ptx().encode()
        assert b".entry" in result
    else:
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal(shape, np.float32) for shape in ((2, 16, 40, 40), (32, 16, 3, 3)))
        with convolt.options(backend=kind, threads=2):
            got = convolt.conv2d(x, w)
        call, arrays = request(convolt.conv2d, x, w).call, [x, w, None, None, None]
        guarded.compare([got], reference.evaluate(call, arrays), reference.tolerances(call, arrays, "float32"))
        result = got.tobytes()
    return hashlib.sha256(result).hexdigest()


def threads(kind):
    barrier = Barrier(8)

    def together(_):
        barrier.wait()
        return work(kind)

    with ThreadPoolExecutor(8) as pool:
        (digest,) = set(pool.map(together, range(8)))
    return digest


def full_folder(kind):
    write = Path.write_bytes

    def half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    Path.write_bytes = half
    return work(kind)


def _in_child(kind):
    try:
        return work(kind)
    except convolt.DeviceError as error:
        return str(error)


def fork(kind):
    digest = work(kind)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for answer in pool.map(_in_child, [kind] * 2):
            assert "does not survive fork" in answer if kind == "cuda" else answer == digest, answer
    return work(kind)


def out_of_memory(kind):
    work(kind)
    resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
    try:
        convolt.conv2d(np.broadcast_to(np.float32(1), (2**20, 16, 40, 40)), np.ones((32, 16, 3, 3), np.float32))
    except MemoryError:
        return work(kind)
    raise AssertionError("180 GiB were allocated under a cap of 64")


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
