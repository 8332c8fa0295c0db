"""`gemm` on every back end, against the float64 reference."""

from random import Random

import numpy as np
import pytest
from support import check, check_every_schedule, random
from support.problems import check_any_algorithm, dtypes, each_seed
from support.sites import GPU

import convolt
from convolt.problem.arguments import ACTIVATIONS
from convolt.problem.views import FLOAT8S


def problem(site, seed):
    rng = Random(f"{site} {seed}")
    sizes = [1, 2, 7, 8, 16, 31, 40, 64, 72] + [128, 200, 256, 264, 520, 1031] * (GPU and site.backend == "cuda")
    m, n, k = (rng.choice(sizes) for _ in range(3))
    k = rng.choice([k, k, k, 2056 if m * n < 1000 or GPU else k])
    dtype = rng.choice(dtypes(site) + FLOAT8S * (site.name != "webgpu"))
    result = "bfloat16" if dtype in FLOAT8S else dtype
    batch = rng.choice([(), (), (), (3,), (2, 3)])
    arguments = {"trans_a": rng.random() < 0.5, "trans_b": rng.random() < 0.5}

    def array(shape, dtype):
        return random(shape, dtype, rng.choice(["first"] * 6 + ["offset", "gaps"]), rng.getrandbits(32))

    def factor(rows, columns, transposed, dtype):
        own = [size if rng.random() < 0.8 else 1 for size in batch][rng.choice([0, 0, 0, 1]) :]
        return array((*own, columns, rows) if transposed else (*own, rows, columns), dtype)

    a = factor(m, k, arguments["trans_a"], dtype)
    b = factor(k, n, arguments["trans_b"], rng.choice(FLOAT8S) if dtype in FLOAT8S else dtype)
    if rng.random() < 0.25:
        result = arguments["out_dtype"] = rng.choice([d for d in dtypes(site) if d != "float64"])
    extras = {
        "c": array(rng.choice([(m, n), (m, 1), (n,)]), result),
        "bias": array((n,), result),
        "alpha": rng.choice([-0.5, 0.1, np.full((), 0.25, "float32")]),
        "beta": rng.choice([-2.0, 0.3]),
        "activation": rng.choice(ACTIVATIONS),
    }
    return (a, b), arguments | {name: value for name, value in extras.items() if rng.random() < 0.3}


@each_seed(1 / 2)
def test_random_problems(site, seed):
    arrays, arguments = problem(site, seed)
    with convolt.options(precision="fast" if seed % 3 == 2 and site.backend == "cuda" else "full"):
        check_any_algorithm(site, seed, convolt.gemm, *arrays, **arguments)


@each_seed(1 / 8)
def test_every_schedule(site, seed):
    arrays, arguments = problem(site, -1 - seed)
    check_every_schedule(site, convolt.gemm, *arrays, **arguments)


@each_seed(1 / 8)
def test_with_no_workspace(site, seed):
    arrays, arguments = problem(site, 10**6 + seed)
    with convolt.options(workspace_limit=0):
        assert check(site, convolt.gemm, *arrays, **arguments).workspace == 0


def test_nan_and_infinity_stay_in_their_row_and_column(site):
    a, b = random((20, 24), "float16"), random((24, 16), "float16")
    a[3, 23], a[19, 0], b[5, 15] = np.nan, np.inf, -np.inf
    check(site, convolt.gemm, a, b)


def test_c_is_not_read_when_beta_is_zero(site):
    a, b, c = random((20, 24), "float16"), random((24, 16), "float16"), np.full((20, 16), np.nan, "float16")
    check(site, convolt.gemm, a, b, c, beta=0)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_matrices(site, m, n, k):
    check(site, convolt.gemm, random((m, k)), random((k, n)), random((m, n)), beta=2, activation="relu")
