"""`im2col` and `col2im` on every back end."""

from random import Random

import numpy as np
from support import check, random
from support.problems import LAYOUTS, dtypes, each_seed

import convolt


@each_seed(1 / 4)
def test_random_problems(site, seed):
    rng = Random(f"{site} {seed}")
    rank, dtype = seed % 3 + 1, rng.choice(dtypes(site))
    taps, dilation, stride = ([rng.randint(1, most) for _ in range(rank)] for most in (3, 2, 3))
    sizes = [d * (t - 1) + rng.randint(1, 12 // rank) for t, d in zip(taps, dilation)]
    padding = rng.choice(["same", "causal", 1, [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank)]])
    image = random((*rng.choice([(), (1,), (2,)]), rng.randint(1, 4), *sizes), dtype, rng.choice(LAYOUTS), seed)
    check(site, convolt.im2col, image, taps, dilation, padding, stride)
    shape = convolt.plan(convolt.im2col, image, taps, dilation, padding, stride).output_shape
    check(site, convolt.col2im, random(shape, dtype, rng.choice(LAYOUTS), seed), sizes, taps, dilation, padding, stride)


def test_an_empty_batch(site):
    assert not check(site, convolt.im2col, random((0, 2, 5, 5)), 3).steps
    assert not check(site, convolt.col2im, random((0, 18, 9)), 5, 3).steps


def test_a_gemm_over_columns_is_convolution():
    x, w = random((2, 3, 8, 9)), random((4, 3, 3, 3))
    product = convolt.gemm(w.reshape(4, -1), convolt.im2col(x, 3, padding=1, stride=2))
    np.testing.assert_allclose(product.reshape(2, 4, 4, 5), convolt.conv2d(x, w, None, 2, 1), atol=1e-5)
