"""A thread's running sums. A long one is cut into runs, each from zero, so that its roundings do not pile up."""

from collections.abc import Sequence

from .code import Code

LONGEST_RUN = 4096  # terms, whose roundings come to about 1e-6 of a sum


class Accumulators:
    """Declares the sums with these `names`, to which each of `steps` steps adds `terms` terms."""

    def __init__(self, code: Code, names: Sequence[str], steps: int, terms: int) -> None:
        self.code, self.names, self.run = code, names, max(LONGEST_RUN // terms, 1)
        code.line(" ".join(f"var {name} = 0.0;" for name in names))
        self.totals: list[str] = []
        if steps > self.run:
            # An index that the compiler cannot know keeps the totals out of the registers that the loop needs.
            code.line(f"var totals: array<f32, {len(names)}>; var taken = 0;")
            zero = code.number(0)
            self.totals = [f"totals[{zero} + {i}]" for i in range(len(names))]

    def end_step(self) -> None:
        if self.totals:
            self.code.line("taken += 1;")
            with self.code.block(f"if taken == {self.run}"):
                self.code.line("taken = 0;")
                for name, total in zip(self.names, self.totals):
                    self.code.line(f"{total} += {name}; {name} = 0.0;")

    def finish(self) -> None:
        """Leaves the whole sums in `names`."""
        for name, total in zip(self.names, self.totals):
            self.code.line(f"{name} += {total};")
