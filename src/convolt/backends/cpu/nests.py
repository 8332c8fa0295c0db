"""Loop nests of any depth, described at run time: each row is a count and two strides in bytes."""

from collections.abc import Iterator

from .jit.language import Int, Rows, Variable, either, loop, maximum, repeat, select, store, when

DEEPEST = 72  # more axes than an array can have


class Nest:
    """The outermost loop comes first. With more `strides` than two, loops can only be appended and run."""

    def __init__(self, strides: int = 2) -> None:
        self.rows, self.depth = Rows.local(DEEPEST, 1 + strides), Variable(0)

    def append(self, count: Int, *strides: Int) -> None:
        self.rows[self.depth.value] = count, *strides
        self.depth.value += 1

    def insert(self, count: Int, first: Int, second: Int) -> None:
        """Add a loop where it belongs, smaller strides being further in. A count of one adds nothing."""
        with when(count != 1):
            at = Variable(self.depth.value)

            def outside() -> Int:
                _, one, two = self.rows[select(at.value > 0, at.value - 1, 0)]
                larger = (abs(first) > abs(one)) | (abs(first) == abs(one)) & (abs(second) > abs(two))
                return (at.value > 0) & larger

            with repeat(outside):
                self.rows[at.value] = self.rows[at.value - 1]
                at.value -= 1
            self.rows[at.value] = count, first, second
            self.depth.value += 1

    def fuse(self) -> None:
        """Join neighbours that one loop can walk. At least one loop remains."""
        with when(self.depth.value == 0):
            self.append(1, 0, 0)
        last = Variable(0)
        for i in loop(self.depth.value, start=1):
            (outer, one, two), (count, first, second) = self.rows[last.value], self.rows[i]
            joins = (one == count * first) & (two == count * second)
            last.value += select(joins, 0, 1)
            self.rows[last.value] = select(joins, outer * count, count), first, second
        self.depth.value = last.value + 1

    def pop(self, at: Int = None) -> list[Int]:
        """Take out one loop, by default the innermost; an empty nest gives a loop of one."""
        taken = [Variable(v) for v in (1, 0, 0)]
        with when(self.depth.value > 0):
            self.depth.value -= 1
            at = self.depth.value if at is None else at
            for variable, value in zip(taken, self.rows[at]):
                variable.value = value
            for i in loop(self.depth.value, start=at):
                self.rows[i] = self.rows[i + 1]
        return [variable.value for variable in taken]

    def best_loop(self) -> Int:
        """Where the loop is that should run innermost: of those that are long, the one with the shortest strides."""
        best, merit = Variable(0), Variable(-1)
        for i in loop(self.depth.value):
            count, first, second = self.rows[i]
            own = select(count >= 8, 2**62 - abs(first) - abs(second), count)
            best.value, merit.value = select(own >= merit.value, i, best.value), maximum(own, merit.value)
        return best.value

    def offsets(self) -> Iterator[list[Int]]:
        """Run the loops, yielding an offset for each stride."""
        counters, left = Rows.local(DEEPEST, 1), Variable(1)
        offsets = [Variable(0) for _ in range(self.rows.width - 1)]
        for i in loop(self.depth.value):
            counters[i] = [0]
            left.value *= self.rows[i][0]
        for _ in loop(left.value):
            yield [offset.value for offset in offsets]
            level = Variable(self.depth.value - 1)
            with repeat(lambda: level.value >= 0):  # noqa: B023 (traced at once)
                (count, *strides), (done,) = self.rows[level.value], counters[level.value]
                for wraps in either(done + 1 == count):
                    store(counters.at(level.value), 0 if wraps else done + 1)
                    for offset, stride in zip(offsets, strides):
                        offset.value += -done * stride if wraps else stride
                    level.value = level.value - 1 if wraps else -1
