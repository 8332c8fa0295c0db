"""Warps as coroutines, and the cluster that schedules them.

A warp runs until it must wait, so warps drift as far apart as their barriers allow. Asynchronous loads land one
at a time, in a seeded random order, and only when no warp can move.
"""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from .memory import RANK_SHIFT, Fault, Local, Shared, require
from .parser import DTYPES, PAIRS

ALL = np.ones(32, bool)
LANES = np.arange(32)
MOST_BRANCHES = 1_000_000  # of one warp; more are taken for a loop that never ends
WAITS, COLLECTIVE = 1, 2  # patience: lanes at such an instruction let the rest of a divergent warp run first
_builders = {}


def instruction(*opcodes, patience=0):
    """Register `build(instruction) -> execute(warp, mask)` for the opcodes that start with any of these.

    `execute` may be a generator that yields conditions, as functions, to wait for.
    """

    def register(build):
        _builders.update(dict.fromkeys(opcodes, (build, patience)))
        return build

    return register


def decode(kernel):
    for made in kernel.code:
        if made.parts[0] not in ("bra", "ret", "exit"):
            prefixes = (".".join(made.parts[:n]) for n in range(len(made.parts), 0, -1))
            build, made.patience = next((_builders[p] for p in prefixes if p in _builders), (None, 0))
            require(build, f"the emulator lacks {made}")
            try:
                made.execute = build(made)
            except Exception as error:
                raise Fault(f"the emulator cannot decode {made}: {error!r}") from error
    return kernel


class Groups:
    """Asynchronous operations under commit_group and wait_group, each as the function that completes it."""

    def __init__(self):
        self.open, self.committed, self.done = [], [], 0

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, pending):
        while len(self.committed) > pending:
            for complete in self.committed.pop(0):
                complete()
            self.done += 1

    def __bool__(self):
        return bool(self.open) or any(self.committed)


class Warp:
    """`file[type][row]` is a register's 32 lanes; for a packed pair, 2 x 32."""

    def __init__(self, kernel, cluster, block, index, registers):
        self.code, self.cluster, self.block, self.index = kernel.code, cluster, block, index
        self.file = {}
        for name, dtype in DTYPES.items():
            parts = registers.view(dtype).reshape(len(registers), 32, -1).transpose(0, 2, 1)
            self.file[name] = parts[:, :2] if name in PAIRS else parts[:, 0]
        self.copies, self.products, self.stores = Groups(), Groups(), defaultdict(Groups)  # stores: by lane
        self.local = Local(sum(kernel.local_arrays.values()))
        self.accumulating = {}  # row -> the wgmma group that is writing it
        self.at, self.cluster_phase, self.registers = None, 0, block.registers

    def put(self, kind, row, values, mask):
        if mask is ALL:
            self.file[kind][row] = values
        else:
            np.copyto(self.file[kind][row], values, "unsafe", mask)

    def uniform(self, kind, row, mask):
        values = self.file[kind][row][mask].tolist()
        require(values.count(values[0]) == len(values), f"an operand differs between the lanes of a warp: {values}")
        return values[0]

    def _touch_accumulators(self, made):
        """Copies are how PTX names one register twice, and ptxas removes them; any other use is too early."""
        if made.parts[0] == "mov":
            target, source = (o if isinstance(o, tuple) else (o,) for o in made.operands)
            groups = [self.accumulating[row] for row in source if row in self.accumulating]
            for row in target:
                if groups:
                    self.accumulating[row] = max(groups)
                else:
                    self.accumulating.pop(row, None)
        else:
            require(made.parts[0] == "wgmma", "uses an accumulator before the wgmma that writes it was waited for")

    def run(self):
        code, predicates, accumulating = self.code, self.file["pred"], self.accumulating
        paths, branches = {0: ALL}, 0

        def park(pc, mask):
            if pc < len(code):
                paths[pc] = paths[pc] | mask if pc in paths else mask

        while paths:
            pc = min(paths, key=lambda pc: (code[pc].patience, pc))
            mask = paths.pop(pc)
            mask = ALL if mask.all() else mask
            while pc < len(code):
                self.at = made = code[pc]
                pc, active = pc + 1, mask
                if made.guard is not None:
                    active = mask & (~predicates[made.guard] if made.negated else predicates[made.guard])
                    count = np.count_nonzero(active)
                    active = ALL if count == 32 else active if count else None
                if active is None:
                    pass
                elif made.execute:
                    if accumulating and not accumulating.keys().isdisjoint(made.rows):
                        self._touch_accumulators(made)
                    if waiting := made.execute(self, active):
                        yield from waiting
                else:
                    if active is not mask and (rest := mask & ~active).any():
                        park(pc, rest)
                    pc, mask = len(code) if made.target is None else made.target, active
                    branches += 1
                    if branches % 4096 == 0:
                        require(branches < MOST_BRANCHES, "this loop does not end")
                        yield lambda: True
                if paths and (pc in paths or pc == len(code) or code[pc].patience or not made.execute):
                    park(pc, mask)
                    break
        require(not any(self.stores.values()), "exits before its bulk stores were waited for")

    def __str__(self):
        return f"block {self.block.index}, warp {self.index}, {self.at}"


class Cluster:
    """`registers(block, warp)` gives a warp's first register file. `landing` holds the loads in flight."""

    def __init__(self, kernel, launch, indices, shared_bytes, memory, maps, registers):
        self.memory, self.maps, self.shared = memory, maps, Shared(len(indices), shared_bytes)
        self.mbarriers, self.landing, self.warps = {}, [], []
        self.arrivals, self.random = defaultdict(set), random.Random(str(indices))
        for rank, index in enumerate(indices):
            block = SimpleNamespace(index=index, rank=rank, base=rank << RANK_SHIFT, warps=launch.warps, barriers={})
            block.registers, block.spare_registers = launch.registers, 0
            self.warps += [Warp(kernel, self, block, i, registers(block, i)) for i in range(launch.warps)]

    def land(self):
        warp, made, complete = self.landing.pop(self.random.randrange(len(self.landing)))
        try:
            complete()
        except Fault as error:
            raise Fault(f"{error}\n  as a copy landed from block {warp.block.index}, {made}") from None

    def _advance(self, warp, coroutine):
        """The condition that the warp next waits for, or None once it has exited."""
        try:
            condition = next(coroutine, None)
        except Fault as error:
            raise Fault(f"{error}\n  in {warp}") from None
        except Exception as error:
            raise Fault(f"the emulator failed with {error!r}\n  in {warp}") from error
        if condition is None:
            self.warps.remove(warp)
            warp.block.warps -= 1
            self.shared.alive[warp.block.rank] = warp.block.warps > 0
        return condition

    def run(self):
        waiting = {warp: (warp.run(), lambda: True) for warp in self.random.sample(self.warps, len(self.warps))}
        while waiting or self.landing:
            moved = False
            for warp, (coroutine, ready) in list(waiting.items()):
                if ready():
                    moved = True
                    waiting[warp] = coroutine, (condition := self._advance(warp, coroutine))
                    if condition is None:
                        del waiting[warp]
            if not moved:
                if not self.landing:
                    state = [*self.warps, *(self.mbarriers[address] for address in sorted(self.mbarriers))]
                    raise Fault("\n  ".join(["deadlock", *map(str, state)]))
                self.land()
