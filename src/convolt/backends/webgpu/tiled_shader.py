"""The shader for GEMM and implicit GEMM.

A workgroup owns a tile of the result, such as 128 x 128, and each thread 8 x 8 of it in registers. In each step the
threads fetch the next slices of both factors into registers, multiply the current ones out of workgroup memory
while those loads are in flight, and then swap them in. Every read of workgroup memory is a vector that feeds 32
multiplications. An offset is a row's part plus a term's part: rows' are worked out once, and terms' by one thread
each into a small table, so the loop divides nothing.
"""

import itertools
from collections.abc import Sequence

from ...problem import cdiv
from ...problem.iteration_space import Access
from .accumulation import Accumulators
from .code import Code, times, total
from .epilogue import Finisher
from .tiling import Loops, Matrices, Tile, vectorised


class _Walk:
    """From a flat index over some loops to an access's offset, followed by its coordinates on `axes`."""

    def __init__(self, code: Code, access: Access, loops: Loops, axes: Sequence[int] = ()) -> None:
        digits: list[tuple[int, list[int]]] = []
        for loop in loops[::-1]:
            size, steps = code.space.sizes[loop], [access.stride(loop), *(access.indices[a].steps[loop] for a in axes)]
            if digits and steps == [step * digits[-1][0] for step in digits[-1][1]]:
                digits[-1] = digits[-1][0] * size, digits[-1][1]
            else:
                digits.append((size, steps))
        self.code, self.width = code, 1 + len(axes)
        self.digits = [(code.number(size), [code.factor(step) for step in steps]) for size, steps in digits]

    def __call__(self, flat: str) -> list[str]:
        terms, flat = [], self.code.let(flat)
        for i, (size, steps) in enumerate(self.digits, 1):
            flat, digit = self.code.divide(flat, size) if i < len(self.digits) else ("0", flat)
            terms.append([times(digit, step) for step in steps])
        return [self.code.let(total(term[i] for term in terms)) for i in range(self.width)]


def _origin(code: Code, access: Access, origin: int, m: Matrices, batch: str, axes: Sequence[int] = ()) -> list[str]:
    """What `_Walk` gives, for the first row, column and term of this workgroup's matrices."""
    origin += sum(index.start * stride for index, stride in zip(access.indices, access.strides))
    starts = origin, *(access.indices[axis].start for axis in axes)
    return [code.let(total([code.number(s), at])) for s, at in zip(starts, _Walk(code, access, m.batch, axes)(batch))]


def _vector(parts: Sequence[str]) -> str:
    return f"vec4i({', '.join([*parts, '0', '0', '0'][:4])})"


def _bits(value: str, shift: int, count: int) -> str:
    """value // shift % count, for powers of two. The mask lets the compiler drop its own bounds checks."""
    return f"(({value} >> {shift.bit_length() - 1}) & {count - 1})"


class _Factor:
    """One factor's way from its buffer, through registers, to workgroup memory and on to the multiplications."""

    def __init__(self, code: Code, m: Matrices, tile: Tile, which: int, first: str, batch: str, seat: str) -> None:
        space, access, own = m.space, m.space.factors[which], m.sides[which]
        self.code, self.tile, self.name, self.first, self.seat = code, tile, "ab"[which], first, seat
        self.fetch = fetch = m.fetch(which)
        self.length, self.share = tile[which], tile[3 + which]
        self.bound, axes = code.bind(access, fetch.kind == "vector"), access.bounded(space.sizes)
        self.limits = [code.number(access.view.shape[axis]) for axis in axes]
        self.depth_walk = _Walk(code, access, m.depth, axes)
        self.run = code.number(access.stride((m.depth if fetch.deep else own)[-1])) if fetch.kind == "run" else "0"

        deep, wide = (tile.depth // 4, self.length) if fetch.deep else (tile.depth, self.length // 4)
        pitch = wide + (max(8 // deep, 1) if fetch.deep_lanes else 0)  # keeps stores off each other's banks
        code.declarations += [
            f"var<workgroup> {self.name}_tile: array<array<vec4f, {pitch}>, {deep}>;",
            f"var<workgroup> {self.name}_terms: array<array<vec4i, {tile.depth}>, {tile.table // tile.depth}>;",
        ]
        self.idle = f"lane < {deep * wide}" if deep * wide < tile.threads else ""
        origin, walk = _origin(code, access, self.bound.origin, m, batch, axes), _Walk(code, access, own, axes)
        together = fetch.kind != "apart"
        last = code.number((space.count(own) - 1) & (-4 if together and not fetch.deep else -1))
        fast, slow = (deep, wide) if fetch.deep_lanes else (wide, deep)
        self.quads: list[tuple[str, list[tuple[str, str]]]] = []
        for i, start in enumerate(range(0, deep * wide, tile.threads)):
            near = code.let(f"{_bits('lane', 1, fast)} + {start % fast}")
            far = code.let(f"{_bits('lane', fast, slow)} + {start // fast}")
            term, row = (near, far) if fetch.deep_lanes else (far, near)
            elements = []
            for j in range(1 if together else 4):
                at_term, at_row = (f"4 * {term} + {j}", row) if fetch.deep else (term, f"4 * {row} + {j}")
                parts = walk(f"min({first} + {at_row}, {last})")  # rows past the end repeat the last, and are dropped
                elements.append((code.let(at_term), code.let(_vector([total(p) for p in zip(origin, parts)]))))
            self.quads.append((f"{self.name}_tile[{term}][{row}]", elements))
            code.line(f"var {self.name}{i} = vec4<{self.bound.type.removeprefix('vec4<').rstrip('>')}>();")

    def tabulate(self, term: str) -> None:
        tile = self.tile
        place = f"[{_bits('lane', tile.depth, tile.table // tile.depth)}][{_bits('lane', 1, tile.depth)}]"
        self.code.line(f"{self.name}_terms{place} = {_vector(self.depth_walk(term))};")

    def prefetch(self, page: str, left: str) -> None:
        code, source = self.code, self.bound.name
        for i, (_, elements) in enumerate(self.quads):
            quad = f"{self.name}{i}"
            code.line(f"{quad} = vec4(0.0);")
            for j, (term, row) in enumerate(elements):
                at = code.let(f"{row} + {code.let(f'{self.name}_terms[{page}][{term}]')}")
                guards = [f"{term} < {left}", *(f"u32({at}.{c}) < u32({n})" for c, n in zip("yzw", self.limits))]
                if self.fetch.kind == "vector":
                    load = f"{quad} = {source}[{at}.x >> 2];"
                elif self.fetch.kind == "run":
                    load = f"{quad} = vec4({', '.join(f'{source}[{at}.x + {n} * {self.run}]' for n in range(4))});"
                else:
                    load = f"{quad}[{j}] = {source}[{at}.x];"
                code.line(f"if ({') & ('.join(filter(None, [*guards, self.idle]))}) {{ {load} }}")

    def publish(self) -> None:
        stores = " ".join(f"{place} = vec4f({self.name}{i});" for i, (place, _) in enumerate(self.quads))
        self.code.line(f"if {self.idle} {{ {stores} }}" if self.idle else stores)

    def value(self, i: int, term: int) -> str:
        """The element for this thread's row `i`."""
        seats = self.length // self.share
        page, group, part = (term // 4, i, term % 4) if self.fetch.deep else (term, i // 4, i % 4)
        return self.code.let(f"{self.name}_tile[{page}][{self.seat} + {group * seats}]") + "." + "xyzw"[part]

    def position(self, i: int) -> str:
        """This thread's row `i` in the whole matrix."""
        seats = self.length // self.share
        within = f"{self.seat} + {i * seats}" if self.fetch.deep else f"4 * {self.seat} + {i // 4 * 4 * seats + i % 4}"
        return self.code.let(f"{self.first} + {within}")


def _seats(code: Code, tile: Tile, fast: int) -> list[str]:
    """This thread's place among the tile's rows and among its columns; neighbours differ along side `fast`.

    Each four threads form a 2 x 2 square, which halves the transactions that their vector reads take.
    """
    counts = tile.rows // tile.thread_rows, tile.columns // tile.thread_columns
    near, far = counts[fast], counts[1 - fast]
    if min(counts) == 1:
        seats = [_bits("lane", 1, near), _bits("lane", near, far)]
    else:
        halves = _bits("lane", 4, near // 2), _bits("lane", 2 * near, far // 2)
        seats = [f"{_bits('lane', 1 + i, 2)} + 2 * {half}" for i, half in enumerate(halves)]
    return [code.let(seat) for seat in (seats[::-1] if fast else seats)]


def _store(code: Code, m: Matrices, factors: Sequence[_Factor], batch: str, fast: int) -> None:
    space = m.space
    vector = not factors[fast].fetch.deep and vectorised(space, space.result, m.sides[fast])
    finisher, width = Finisher(code, vector), 4 if vector else 1
    ends = [code.number(space.count(side)) for side in m.sides]
    places = [
        (_origin(code, access, origin, m, batch)[0], [_Walk(code, access, side) for side in m.sides])
        for access, origin in finisher.places
    ]
    for outer, start in itertools.product(range(factors[1 - fast].share), range(0, factors[fast].share, width)):
        cells = [(outer, inner) if fast else (inner, outer) for inner in range(start, start + width)]
        positions = [[factor.position(i) for factor, i in zip(factors, cell)] for cell in cells]
        offsets = [
            [total([origin, *(walk(at)[0] for walk, at in zip(walks, position))]) for position in positions]
            for origin, walks in places
        ]
        guards = [code.let(f"{at} < {end}") for at, end in zip(positions[0], ends)]
        finisher.store(guards, [f"s{i}_{j}" for i, j in cells], offsets)


def workgroups(m: Matrices, tile: Tile) -> int:
    count = m.space.count
    return cdiv(count(m.rows), tile.rows) * cdiv(count(m.columns), tile.columns) * count(m.batch)


def write(m: Matrices, tile: Tile, terms: int) -> Code:
    """A workgroup sums `terms` terms. If that is not all, the outermost batch loop numbers the parts of the sum."""
    space, code = m.space, Code(m.space, tile.threads)
    code.line(f"if group >= {code.number(workgroups(m, tile))} {{ return; }}")
    rest, column = code.divide("group", code.number(cdiv(space.count(m.columns), tile.columns)))
    batch, row = code.divide(rest, code.number(cdiv(space.count(m.rows), tile.rows)))
    each, whole = code.number(terms), space.count(m.depth)
    part, _ = code.divide(batch, code.number(space.count(m.batch[terms < whole :])))
    begin = code.let(f"{part} * {each}")
    length = code.let(f"min({each}, {code.number(whole)} - {begin})")

    finest = [abs(space.result.stride(side[-1])) if side else float("inf") for side in m.sides]
    fast = int(finest[1] < finest[0])
    firsts, seats = (code.let(f"{row} * {tile.rows}"), code.let(f"{column} * {tile.columns}")), _seats(code, tile, fast)
    a, b = factors = [_Factor(code, m, tile, i, firsts[i], batch, seats[i]) for i in range(2)]
    names = [f"s{i}_{j}" for i in range(a.share) for j in range(b.share)]
    sums = Accumulators(code, names, cdiv(terms, tile.depth), tile.depth)

    with code.block(f"for (var done = 0; done < {length} + {tile.depth}; done += {tile.depth})"):
        with code.block(f"if (done & {tile.table - 1}) == 0 && lane < {tile.table}"):
            for factor in factors:
                factor.tabulate(f"{begin} + done + lane")
        for factor in factors:
            factor.publish()
        code.line("workgroupBarrier();")  # for every thread's part of the slices, and of the table
        for factor in factors:
            factor.prefetch(code.let(_bits("done", tile.depth, tile.table // tile.depth)), code.let(f"{length} - done"))
        with code.block("if done > 0"):
            steps = itertools.product(range(tile.depth), range(b.share))
            # Finish with each vector of b before reading the next, so that few registers are live.
            for term, j in sorted(steps, key=lambda s: (s[0] // 4, s[1]) if b.fetch.deep else s):
                products = [
                    f"s{i}_{j} = fma({a.value(i, term)}, {b.value(j, term)}, s{i}_{j});" for i in range(a.share)
                ]
                code.line(" ".join(products))
            sums.end_step()
        code.line("workgroupBarrier();")  # for every thread's reads, before the next step overwrites them
    sums.finish()
    _store(code, m, factors, batch, fast)
    return code
