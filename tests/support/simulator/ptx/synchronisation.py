"""Exchanges within a warp, named barriers, cluster barriers, mbarriers and fences."""

from types import SimpleNamespace

import numpy as np

from .machine import COLLECTIVE, LANES, WAITS, instruction
from .memory import RANK_SHIFT, SHARED_START, require
from .parser import Not
from .transfers import shared_addresses


@instruction("griddepcontrol", "membar", "prefetch", "prefetchu", "nanosleep", "cp.async.bulk.prefetch")
def _nothing(made):
    return lambda w, mask: None


@instruction("bar.warp", patience=COLLECTIVE)
def _converge(made):
    return lambda w, mask: None


@instruction("setmaxnreg", patience=COLLECTIVE)
def _set_registers(made):
    """A warp waits until others of its block have given up the registers that it asks for."""

    def execute(w, mask):
        require(w.registers, "needs a launch that states its registers")
        more = w.uniform("u32", made.operands[0], mask) - w.registers
        require(more >= 0 if made.has("inc") else more <= 0, f"the warp has {w.registers} registers")
        yield lambda: w.block.spare_registers >= more
        w.block.spare_registers -= more
        w.registers += more

    return execute


@instruction("trap")
def _trap(made):
    return lambda w, mask: require(False, "the kernel trapped")


@instruction("fence")
def _fence(made):
    if not made.has("async", "async::generic") or made.has("global"):
        return _nothing(made)
    return lambda w, mask: w.cluster.shared.unfenced[w.cluster.shared.of(w.block.rank)].fill(False)


def _predicate(w, row):
    return w.file["pred"][row] ^ isinstance(row, Not)


@instruction("shfl", patience=COLLECTIVE)
def _shuffle(made):
    targets, value, distance, control, _ = made.operands
    target, valid = targets if isinstance(targets, tuple) else (targets, None)
    mode = made.has("up", "down", "bfly", "idx")

    def execute(w, mask):
        b, c = w.file["s32"][distance] & 31, w.file["s32"][control]
        segment = c >> 8 & 31
        first = LANES & segment
        last = first | c & 31 & ~segment
        lane = {"up": LANES - b, "down": LANES + b, "bfly": LANES ^ b, "idx": first | b & ~segment}[mode]
        inside = lane >= last if mode == "up" else lane <= last
        lane = np.where(inside, lane, LANES)
        require(mask[lane[mask]].all(), "reads a lane that does not take part")
        w.put("b32", target, w.file["b32"][value][lane], mask)
        if valid is not None:
            w.put("pred", valid, inside, mask)

    return execute


@instruction("vote", patience=COLLECTIVE)
def _vote(made):
    tally = {
        "all": lambda votes, mask: votes[mask].all(),
        "any": lambda votes, mask: votes[mask].any(),
        "uni": lambda votes, mask: votes[mask].all() or not votes[mask].any(),
        "ballot": lambda votes, mask: (1 << LANES)[votes & mask].sum(),
    }[made.has("all", "any", "uni", "ballot")]
    target, votes, *_ = made.operands
    return lambda w, mask: w.put(made.types[0], target, tally(_predicate(w, votes), mask), mask)


@instruction("redux", patience=COLLECTIVE)
def _reduce(made):
    kind, (target, source, _) = made.types[0], made.operands
    name = made.parts[2]
    function = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(name, f"bitwise_{name}"))
    return lambda w, mask: w.put(kind, target, function.reduce(w.file[kind][source][mask], keepdims=True), mask)


@instruction("elect", patience=COLLECTIVE)
def _elect(made):
    (lane, chosen), _ = made.operands

    def execute(w, mask):
        w.put("u32", lane, mask.argmax(), mask)
        w.put("pred", chosen, mask.argmax() == LANES, mask)

    return execute


@instruction("bar", "barrier", patience=COLLECTIVE)
def _barrier(made):
    reduces, operands = made.has("red"), made.operands
    name_row, *count_row = operands[1:-1] if reduces else operands

    def execute(w, mask):
        name, barriers = w.uniform("u32", name_row, mask), w.block.barriers
        threads = w.uniform("u32", count_row[0], mask) if count_row else None
        require(name < 16 and (threads or 0) % 32 == 0, f"there is no barrier {name} of {threads} threads")

        def complete(meeting):
            return 32 * meeting.warps >= (meeting.threads or 32 * w.block.warps)

        if name not in barriers or complete(barriers[name]):
            barriers[name] = SimpleNamespace(threads=threads, warps=0, votes=[])
        meeting = barriers[name]
        require(meeting.threads == threads, f"barrier {name} is in use for {meeting.threads or 'all'} threads")
        meeting.warps += 1
        if reduces:
            meeting.votes += _predicate(w, operands[-1])[mask].tolist()
        if not made.has("arrive") and not complete(meeting):
            yield lambda: complete(meeting)
        if reduces:
            tally = {"popc": sum, "and": all, "or": any}[made.has("popc", "and", "or")]
            w.put(made.types[0], operands[0], tally(meeting.votes), mask)

    return execute


@instruction("barrier.cluster", patience=COLLECTIVE)
def _cluster_barrier(made):
    def arrive(w, mask):
        w.cluster.arrivals[w.cluster_phase].add(w)

    def wait(w, mask):
        yield lambda: w.cluster.arrivals[w.cluster_phase].issuperset(w.cluster.warps)
        w.cluster_phase += 1

    return arrive if made.has("arrive") else wait


@instruction("mapa")
def _map_address(made):
    kind, (target, address, rank) = made.types[0], made.operands

    def execute(w, mask):
        local = w.file[kind][address]
        w.put(kind, target, local ^ local & 255 << RANK_SHIFT | w.file["u32"][rank] << RANK_SHIFT, mask)

    return execute


class Mbarrier:
    """A phase ends when its arrivals and the bytes that it expects have all come."""

    def __init__(self, address, count):
        require(0 < count < 2**20, f"an mbarrier cannot count {count} arrivals")
        self.address, self.count, self.pending, self.bytes, self.phase = address, count, count, 0, 0

    def update(self, arrivals=0, expected=0):
        self.pending -= arrivals
        self.bytes += expected
        require(self.pending >= 0 and abs(self.bytes) < 2**20, f"too many arrivals or bytes: {self}")
        if self.pending == 0 and self.bytes == 0:
            self.pending, self.phase = self.count, self.phase + 1

    def __str__(self):
        rank, offset = divmod(self.address - SHARED_START, 1 << RANK_SHIFT)
        return (
            f"mbarrier at byte {offset} of rank {rank}: phase {self.phase} awaits "
            f"{self.pending} of {self.count} arrivals and {self.bytes} bytes"
        )


def mbarrier_at(cluster, address):
    require(address in cluster.mbarriers, f"no mbarrier has been initialised at shared address {address:#x}")
    require(cluster.shared.alive[address >> RANK_SHIFT], "the block that holds this mbarrier has exited")
    return cluster.mbarriers[address]


def _places(made, w, address, mask):
    return shared_addresses(w, address, mask, made.has("shared::cluster")).tolist()


@instruction("mbarrier.init")
def _initialise(made):
    def execute(w, mask):
        for address, count in zip(_places(made, w, made.operands[0], mask), w.file["u32"][made.operands[1]][mask]):
            w.cluster.shared.indices(np.array([address]), 8)
            w.cluster.mbarriers[address] = Mbarrier(address, int(count))

    return execute


@instruction("mbarrier.inval")
def _invalidate(made):
    def execute(w, mask):
        for address in _places(made, w, made.operands[0], mask):
            w.cluster.mbarriers.pop(address, None)

    return execute


@instruction("mbarrier.arrive", "mbarrier.expect_tx")
def _arrive(made):
    arrives, expects = made.has("arrive"), made.has("expect_tx")
    state, address, *amount = made.operands if arrives else [None, *made.operands]

    def execute(w, mask):
        for lane, place in zip(np.flatnonzero(mask), _places(made, w, address, mask)):
            barrier, n = mbarrier_at(w.cluster, place), int(w.file["u32"][amount[0]][lane]) if amount else 1
            if arrives:
                w.file["u64"][state][lane] = barrier.phase
            barrier.update(*((int(bool(arrives)), n) if expects else (n, 0)))

    return execute


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(made):
    def execute(w, mask):
        barriers = [mbarrier_at(w.cluster, place) for place in _places(made, w, made.operands[0], mask)]
        groups = [(group, len(group)) for group in (*w.copies.committed, w.copies.open)]
        if not made.has("noinc"):
            for barrier in barriers:
                barrier.update(-1)

        def complete():
            for group, count in groups:
                for i in range(count):
                    group[i]()
                    group[i] = lambda: None
            for barrier in barriers:
                barrier.update(1)

        w.cluster.landing.append((w, made, complete))

    return execute


@instruction("mbarrier.try_wait", "mbarrier.test_wait", patience=WAITS)
def _wait(made):
    """try_wait blocks until it can succeed. test_wait lets the others move, and then answers."""
    target, address, phase, *_ = made.operands
    blocks = made.has("try_wait")

    def execute(w, mask):
        awaited = list(zip(_places(made, w, address, mask), w.file["u32"][phase][mask].tolist()))
        barriers = {(place, old): mbarrier_at(w.cluster, place) for place, old in set(awaited)}
        require(not made.has("parity") or max(old for _, old in barriers) < 2, "a parity must be 0 or 1")

        def passed():
            return all((barrier.phase ^ old) & 1 for (_, old), barrier in barriers.items())

        if not passed():
            if not blocks and w.cluster.landing:
                w.cluster.land()
            yield passed if blocks else lambda: True
        w.file["pred"][target][mask] = blocks is not None or [(barriers[k].phase ^ k[1]) & 1 for k in awaited]

    return execute
