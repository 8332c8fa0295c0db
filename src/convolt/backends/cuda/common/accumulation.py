"""How many additions one accumulator may take."""

from ....problem import cdiv

# A tensor core truncates each addition, so a sum shrinks with each MMA added to one accumulator: by up to 3e-8 where
# signs are random, and 1e-7 where they agree. After this many it has lost, at worst, one rounding to float16 or TF32
# (2**-11), and as a rule a quarter of that. A longer sum is cut into runs, each from zero, that are joined by ordinary,
# rounded additions. Plain running sums keep to the same limit, which stops their roundings from piling up.
LONGEST_RUN = 4096


def longest_run(additions: int) -> int:
    """The most steps in a run, for a loop whose every step makes this many additions to an accumulator."""
    return max(LONGEST_RUN // additions, 1)


def run_length(steps: int, additions: int) -> int | None:
    """A kernel argument: the steps in each of a sum's even runs, or None if one run takes all `steps`."""
    longest = longest_run(additions)
    return cdiv(steps, cdiv(steps, longest)) if steps > longest else None
