"""How many additions one accumulator may take."""

from ....problem import cdiv

# A tensor core truncates each addition, so a sum shrinks by up to 3e-8 for each MMA added to one accumulator. After
# this many it has lost 2**-13, a quarter of one rounding to float16 or TF32. A longer sum is cut into runs, each
# from zero, that are joined by ordinary, rounded additions. Plain running sums keep to the same limit, which stops
# their roundings from piling up. Runs are this long so that joining them costs under a hundredth of their time.
LONGEST_RUN = 4096


def longest_run(additions: int) -> int:
    """The most steps in a run, for a loop whose every step makes this many additions to an accumulator."""
    return max(LONGEST_RUN // additions, 1)


def run_length(steps: int, additions: int) -> int | None:
    """A kernel argument: the steps in each of a sum's even runs, or None if one run takes all `steps`."""
    longest = longest_run(additions)
    return cdiv(steps, cdiv(steps, longest)) if steps > longest else None
