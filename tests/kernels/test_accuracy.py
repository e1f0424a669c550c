"""Hunt for entries that miss the promised accuracy, against mpmath.

    HYPOTHESIS_PROFILE=search pytest tests/kernels/test_accuracy.py --hypothesis-show-statistics

reports the largest errors of a long search, as shares of the promised bound.
"""

import naive
import numpy as np
import pytest
from hypothesis import assume, given, target
from hypothesis import strategies as st

import rfkernels as rk


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@st.composite
def hard_sequences(draw, d, norms, lengths):
    """Two sequences whose tokens are nearly, or exactly, parallel or opposite."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    x = rng.normal(size=(draw(lengths), d))
    x /= naive.norms(x)[:, None]
    # An angle of 1e-8 puts the correlation within 1e-16 of +-1.
    nudges = st.one_of(st.just(0.0), powers_of_ten(-9, 0.5), st.floats(0, 1))
    y = np.array(
        [draw(st.sampled_from([1, -1])) * t + draw(nudges) * rng.normal(size=d) for t in x]
    )
    x_norms = np.array([[draw(norms)] for _ in x])
    y_norms = x_norms if draw(st.booleans()) else np.array([[draw(norms)] for _ in y])
    return x * x_norms, y / naive.norms(y)[:, None] * y_norms


@st.composite
def cases(draw, make, query):
    d = draw(st.sampled_from([1, 2, 3, 8]))
    if make is rk.MLPKernel:
        return make(), *draw(hard_sequences(d, powers_of_ten(-6, 6), st.integers(1, 3)))
    options = {
        "weight_variance": draw(powers_of_ten(-2, 1)),
        "offset": draw(st.sampled_from([0.0, 1e-3, 1.0])),
        "query": query,
    }
    if make is not rk.AttentionKernel:
        rng = np.random.default_rng(draw(st.integers(0, 2**32)))
        shape = draw(st.sampled_from([np.eye(d), rng.normal(size=(d + 1, d + 1))]))
        shift = draw(st.one_of(st.floats(-40, 40), st.floats(-4, 4)))
        options["bias"] = (
            shape / np.linalg.norm(shape, 2) * shift * options["weight_variance"] ** 0.5
        )
    norms = powers_of_ten(-6, 0.7) if make is rk.ExpAttentionKernel else powers_of_ten(-6, 6)
    # Each term of the biased twin is a quadrature.
    shortest = 2 if query == "first" else 1
    lengths = st.just(shortest) if make is rk.BiasedAttentionKernel else st.integers(shortest, 3)
    return make(**options), *draw(hard_sequences(d, st.one_of(st.just(1.0), norms), lengths))


def is_nearly_parallel(kernel, x, y):
    """Whether some two pairs have a correlation within 1e-6 of +-1, yet are not parallel."""

    def directions(sequence):
        if isinstance(kernel, rk.MLPKernel):
            vectors = np.append(sequence, 1.0)[None]
        else:
            vectors = np.einsum("pi,pj->pij", *naive.pairs(kernel, sequence))
        vectors = vectors.reshape(len(vectors), -1)
        return vectors / naive.norms(vectors)[:, None]

    u, v = directions(x)[:, None], directions(y)
    gaps = np.minimum(naive.norms(u - v), naive.norms(u + v)) ** 2 / 2
    return bool(((gaps > 1e-26) & (gaps < 1e-6)).any())


@pytest.mark.parametrize(
    ("make", "query"),
    [
        (rk.AttentionKernel, "first"),
        (rk.AttentionKernel, "all"),
        (rk.BiasedAttentionKernel, "first"),
        (rk.ExpAttentionKernel, "first"),
        (rk.ExpAttentionKernel, "all"),
        (rk.MLPKernel, None),
    ],
)
@pytest.mark.parametrize("tangent", [False, True], ids=["plain", "ntk"])
@pytest.mark.filterwarnings("ignore:The heads are all but silent")
@given(data=st.data())
def test_promised_accuracy(make, query, tangent, data):
    kernel, x, y = data.draw(cases(make, query))
    near = tangent and make is not rk.ExpAttentionKernel and is_nearly_parallel(kernel, x, y)
    kernel = kernel.ntk() if tangent else kernel
    with np.errstate(over="ignore"):
        size = max(naive.size_and_conditioning(kernel, sequence)[0] for sequence in (x, y))
    assume(size < 1e150)
    expected = float(naive.precise_entry(kernel, x, y))
    for dtype in [np.float64, np.float32] if size < 1e18 else [np.float64]:
        error = abs(kernel([x], [y], dtype=dtype).item() - expected)
        share, label = error / naive.allowed_error(kernel, [x], [y], dtype).item(), dtype.__name__
        if near and dtype is np.float64:  # The promise is 1e-7 there, not 1e-11.
            share, label = share / 1e4, "float64, nearly parallel"
        target(share, label=label)
        assert share <= 1


@pytest.mark.parametrize("value", [0.1, 0.3, 0.7, 1.1])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (rk.MLPKernel(), (2, 2048, 768)),
        (rk.AttentionKernel(), (2, 3, 100_000)),
        (rk.AttentionKernel(query="all"), (2, 3, 100_000)),
        (rk.AttentionKernel(query="all"), (2, 3, 1099)),
    ],
    ids=["mlp", "attention", "self-attention", "in one sum"],
)
def test_long_equal_tokens_are_parallel_to_a_tangent_kernel(kernel, shape, value):
    X = np.full(shape, value)
    np.testing.assert_allclose(kernel.ntk()(X), 2 * kernel(X), rtol=1e-11)


@pytest.mark.parametrize("query", ["first", "all"])
def test_a_scale_that_underflows_alone_still_counts_in_a_product(query):
    kernel = rk.AttentionKernel(offset=0, query=query)
    x = np.array([[1.0, 2.0], [2.0, -1.0]])
    computed = kernel([x * 1e-110], [x * 1e40]).item()
    assert computed == pytest.approx(naive.entry(kernel, x, x) * 1e-210, rel=1e-12, abs=0)


def test_tiny_tokens_keep_their_direction():
    # The squares of these coordinates underflow.
    kernel = rk.AttentionKernel(offset=0)
    x = np.array([[1.0, 2.0], [2.0, -1.0]])
    computed = kernel([x * [[1e-200], [1e50]]], [x]).item()
    assert computed == pytest.approx(naive.entry(kernel, x, x) * 1e-100, rel=1e-12, abs=0)


def test_exp_stays_finite_when_a_negative_bias_hides_huge_scores(rng):
    # The scores' variances are so large that rounding alone gives exponents of either sign.
    X = rng.normal(2000, 1e-2, size=(300, 2, 1))
    kernel = rk.ExpAttentionKernel(-1e8, offset=0)
    assert not kernel(X, dtype=np.float32).any()


@pytest.mark.parametrize("value", [0.1, 0.3, 0.7, 1.1])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [(rk.MLPKernel(), (2, 2048, 768)), (rk.AttentionKernel(), (2, 3, 100_000))],
    ids=["mlp", "attention"],
)
def test_long_float32_sums(kernel, shape, value):
    X = np.full(shape, value)
    np.testing.assert_allclose(kernel(X, dtype=np.float32), kernel(X), rtol=1e-5)


@pytest.mark.parametrize("query", ["first", "all"])
@pytest.mark.parametrize("bias", [-2, -5, -7, -9, -12, -20])
def test_a_floor_of_noise_comes_with_a_warning(bias, query, rng, recwarn):
    X = np.array([1, 0, 0]) + 0.1 * rng.normal(size=(40, 3, 3))
    values = np.linalg.eigvalsh(rk.BiasedAttentionKernel(bias, query=query)(X))
    warned = any("all but silent" in str(each.message) for each in recwarn)
    assert warned or values[0] >= -1e-9 * values[-1]
    assert not warned or bias < -5
