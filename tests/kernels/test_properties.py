"""What must hold for every kernel."""

import pickle

import naive
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import (
    ALL_KERNELS,
    KERNELS,
    both_precisions,
    every_kernel,
    every_kind_of_kernel,
    random_sequences,
)
from scipy.linalg import qr
from sklearn.base import clone

import rfkernels as rk
from rfkernels._kernels.combined import leaves_of
from rfkernels._kernels.operations import OPERATIONS
from rfkernels._kernels.parameters import step_of, walk

generators = st.integers(0, 2**32).map(np.random.default_rng)
batches = {
    "rng": generators,
    "lengths": st.lists(st.integers(2, 7), min_size=1, max_size=5),
    "d": st.integers(1, 5),
}


def those(condition):
    kernels = [kernel for kernel in ALL_KERNELS if condition(kernel)]
    return pytest.mark.parametrize("kernel", kernels, ids=repr)


def allowed_error(kernel, X):
    if kernel in KERNELS:
        return naive.allowed_error(kernel, X)
    return 1e-11 * np.sqrt(np.outer(kernel.diag(X), kernel.diag(X)))


def assert_same_gram(computed, kernel, X):
    assert np.all(np.abs(computed - kernel(X)) <= allowed_error(kernel, X))


def test_the_list_has_every_class_and_operation():
    listed = {step_of(node)[0] for kernel in ALL_KERNELS for node in walk(kernel)}
    assert listed == {*OPERATIONS, *(name for name in rk.__all__ if name.endswith("Kernel"))}


@every_kind_of_kernel
@given(**batches)
def test_symmetric_and_positive_semidefinite(kernel, rng, lengths, d):
    X = random_sequences(rng, kernel, lengths, d)
    X.append(X[0])
    gram = kernel(X)
    assert np.array_equal(gram, gram.T)
    assert np.linalg.eigvalsh(gram).min() >= -np.trace(allowed_error(kernel, X))


@every_kind_of_kernel
@given(**batches)
def test_diagonal_and_rectangular_calls_agree_with_the_square_one(kernel, rng, lengths, d):
    X = random_sequences(rng, kernel, lengths, d)
    errors = np.abs(kernel.diag(X) - kernel(X).diagonal())
    assert np.all(errors <= allowed_error(kernel, X).diagonal())
    assert_same_gram(kernel(X, X[::-1])[:, ::-1], kernel, X)


@those(lambda kernel: not (kernel.traits.flat or kernel.traits.causal))
@given(**batches)
def test_keys_may_be_shuffled_or_all_repeated(kernel, rng, lengths, d):
    X, query = random_sequences(rng, kernel, lengths, d), kernel.traits.query
    parts = [np.split(x, [int(query == "first"), len(x) - (query == "last")]) for x in X]
    shuffled = [np.vstack([before, rng.permutation(keys), after]) for before, keys, after in parts]
    repeated = [np.vstack([before, keys, keys, after]) for before, keys, after in parts]
    assert_same_gram(kernel(shuffled, repeated), kernel, X)


@those(lambda kernel: kernel.traits.causal)
@given(**batches)
def test_a_causal_output_ignores_later_tokens(kernel, rng, lengths, d):
    X = random_sequences(rng, kernel, lengths, d)
    longer = [np.vstack([x, rng.normal(size=(2, d))]) for x in X]
    earlier = np.concatenate([np.arange(len(x) + 2) < len(x) for x in X])
    assert_same_gram(kernel(rk.PerToken(longer)[earlier]), kernel, rk.PerToken(X))


@those(lambda kernel: not any(leaf.traits.finite for leaf in leaves_of(kernel)))
@given(**batches)
def test_joint_rotation_changes_nothing(kernel, rng, lengths, d):
    X = random_sequences(rng, kernel, lengths, d)
    rotation = qr(rng.normal(size=(d, d)))[0]
    assert_same_gram(kernel([x @ rotation for x in X]), kernel, X)


@every_kind_of_kernel
@given(**batches)
def test_padding_is_ignored_wherever_it_stands(kernel, rng, lengths, d):
    X = random_sequences(rng, kernel, lengths, d)
    mask = np.array([rng.permutation(9) < len(x) for x in X])
    tokens = rng.choice([np.nan, np.inf, 7.0], (len(X), 9, d))
    tokens[mask] = np.concatenate(X)
    assert np.array_equal(kernel(rk.Sequences.from_padded(tokens, mask)), kernel(X))


@pytest.mark.parametrize("query", ["first", "mean", "all"])
@given(**batches)
def test_zero_bias_is_the_unbiased_kernel(query, rng, lengths, d):
    unbiased = rk.AttentionKernel(query=query)
    X = random_sequences(rng, unbiased, lengths, d)
    naive.assert_accurate(rk.BiasedAttentionKernel(0, query=query)(X), unbiased(X), unbiased, X)


@both_precisions
@every_kernel
def test_cosines_that_round_past_one(kernel, dtype):
    v = np.ones(3) / 3
    X = np.array([[v, 3 * v, -v], [v, 3 * v, -v], [-v, v, v], [3 * v, -v, -3 * v]])
    for variant in {kernel, without_offset(kernel)}:
        naive.assert_accurate(variant(X, dtype=dtype), naive.gram(variant, X), variant, X)


@both_precisions
@every_kernel
def test_zero_tokens_give_the_limit(kernel, dtype, rng):
    X = rng.normal(size=(7, 4, 3)) / 2
    X[0, 0] = X[1, 2] = X[2] = 0
    for variant in {kernel, without_offset(kernel)}:
        naive.assert_accurate(variant(X, dtype=dtype), naive.gram(variant, X), variant, X)


def without_offset(kernel):
    names = [name for name in kernel.get_params() if name.endswith("offset")]
    return clone(kernel).set_params(**dict.fromkeys(names, 0))


@every_kind_of_kernel
def test_clones_pickles_and_reprs_are_the_same_kernel(kernel, rng):
    X = random_sequences(rng, kernel, [2, 4])
    classes = {name: getattr(rk, name) for name in rk.__all__ if name.endswith("Kernel")}
    copies = [clone(kernel), pickle.loads(pickle.dumps(kernel))]
    if not repr(kernel).startswith("Preprocessed"):  # Its statistics are too long to print.
        copies.append(eval(repr(kernel), classes | vars(rk.layers)))
    for copy in copies:
        assert np.array_equal(copy(X), kernel(X))


def test_set_params():
    kernel = rk.BiasedAttentionKernel().set_params(bias=np.eye(3), query="mean")
    assert repr(kernel) == "BiasedAttentionKernel(bias=<array of shape (3, 3)>, query='mean')"
    assert kernel.finite(5).set_params(kernel__offset=2.0).get_params()["kernel__offset"] == 2.0
    with pytest.raises(ValueError, match="no parameter 'gamma'"):
        kernel.set_params(gamma=1)
