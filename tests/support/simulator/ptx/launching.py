"""From a `Launch` to its parameters, special registers and clusters."""

import itertools
import struct
from functools import lru_cache

import numpy as np

from convolt.backends.cuda.jit.compiler import compiled, type_of
from convolt.backends.cuda.jit.launch import TensorMap, Written, view_of

from .machine import LANES, Cluster, decode
from .memory import SHARED_START, Fault, Global, require
from .parser import Kernel
from .tma import Descriptor

DESCRIPTORS = 1 << 57  # tensor maps get made-up addresses from here on
UNWRITTEN = 2**64 - 1


@lru_cache(64)
def _decoded(ptx):
    return decode(Kernel(ptx))


def _parameters(launch, slots, addresses):
    """Each parameter's bits, the tensor maps by address, and the memory that the launch may touch."""
    values, maps, extents = [], {}, []
    for value in launch.parameters():
        if view := view_of(value):
            slot, offset = slots[view.buffer]
            bits = addresses[slot] + offset + view.offset * view.itemsize
            if view.size:
                low, high = (bits + end * view.itemsize for end in view.reach)
                written = isinstance(value, Written) or getattr(value, "written", False)
                extents.append((view.buffer.name, low, high + view.itemsize, written))
            if isinstance(value, TensorMap):
                descriptor, bits = Descriptor(value, bits), DESCRIPTORS + 128 * len(maps)
                maps[bits] = descriptor
        else:
            bits = int.from_bytes(struct.pack("f", value), "little") if type_of(value) == "fp32" else value % 2**64
        values.append(bits)
    return values, maps, Global(extents, values)


def _special(launch, grid, gpu, block, warp):
    def axes(name, *values):
        return {f"%{name}.{axis}": value for axis, value in zip("xyz", values)}

    x, y, z = block.index
    return {
        **axes("tid", 32 * warp + LANES, 0, 0),
        **axes("ntid", 32 * launch.warps, 1, 1),
        **axes("ctaid", x, y, z),
        **axes("nctaid", *grid),
        **axes("clusterid", x // launch.cluster, y, z),
        **axes("nclusterid", grid[0] // launch.cluster, *grid[1:]),
        **axes("cluster_ctaid", block.rank, 0, 0),
        **axes("cluster_nctaid", launch.cluster, 1, 1),
        "%cluster_ctarank": block.rank,
        "%cluster_nctarank": launch.cluster,
        "%laneid": LANES,
        "%warpid": warp,
        "%nsmid": gpu.multiprocessors,
        "_": 0,
    }


def _run(launch, slots, addresses, gpu):
    binary = compiled(launch, gpu.sm)
    kernel, grid, shared = _decoded(binary.ptx), (*launch.grid, 1, 1)[:3], binary.shared + launch.shared
    require(shared <= gpu.shared_bytes, f"needs {shared} bytes of shared memory, over {gpu.shared_bytes}")
    require(min(grid) > 0 and max(grid[1:]) < 2**16 and grid[0] % launch.cluster == 0, f"the grid {grid} is invalid")
    require(32 * launch.warps * (launch.registers or 0) <= 2**16, "needs more registers than a multiprocessor has")
    values, maps, memory = _parameters(launch, slots, addresses)
    parameters = dict(zip(kernel.parameters, values, strict=True))  # a parameter's row holds its value
    first, names = np.full(len(kernel.rows), UNWRITTEN, np.uint64), {}
    for key, row in kernel.rows.items():
        if isinstance(key, int):
            first[row] = key
        elif key[0] == 0:
            names[key[1]] = row

    def registers(block, warp):
        file = np.repeat(first[:, None], 32, 1)
        known = parameters | _special(launch, grid, gpu, block, warp)
        known |= dict.fromkeys(kernel.shared_names, block.base + SHARED_START)
        known |= dict.fromkeys(kernel.local_arrays, 0)
        for name, row in names.items():
            require(name in known, f"the emulator does not know the name {name}")
            file[row] = known[name]
        return file

    for z, y, x in itertools.product(range(grid[2]), range(grid[1]), range(0, grid[0], launch.cluster)):
        indices = [(x + rank, y, z) for rank in range(launch.cluster)]
        Cluster(kernel, launch, indices, shared, memory, maps, registers).run()


def run(launch, slots, addresses, gpu):
    """Run `launch` as `gpu` would, on the host memory at `addresses`. Raises `Fault`."""
    try:
        with np.errstate(all="ignore"):
            _run(launch, slots, addresses, gpu)
    except Fault as error:
        raise Fault(f"{error}\n  of {launch}") from error.__cause__
