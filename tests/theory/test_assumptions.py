"""No formula answers for a kernel or a target that it does not hold for."""

import numpy as np
import pytest

import rfkernels as rk
from rfkernels import exceptions as errors
from rfkernels import targets

F = targets.correlation_power(1, beta=[1, 0])
HERMITE = targets.hermite({0: [1, 0, 0]}, d=2)
ATTENTION, BIASED, MLP = rk.AttentionKernel(), rk.BiasedAttentionKernel(), rk.MLPKernel()

CALLS = {
    "complexity": lambda f, kernel: rk.complexity(f, kernel),
    "complexity_by_degree": lambda f, kernel: rk.complexity_by_degree(f, kernel),
    "rkhs_norm": lambda f, kernel: rk.rkhs_norm(f, kernel),
    "predict": lambda f, kernel: rk.predict_test_error(f, kernel, 9, n_keys=2, alpha=1),
    "samples_needed": lambda f, kernel: rk.samples_needed(f, kernel, 0.1, n_keys=2, alpha=1),
    "spectrum": lambda f, kernel: rk.spectrum(kernel, d=2, n_keys=2, max_degree=1).trace,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("kernel", "assumption"),
    [
        (rk.AttentionKernel(offset=0), "offset=1.0"),
        (rk.ExpAttentionKernel(weight_variance=1), "weight_variance=0.25"),
        (rk.AttentionKernel(query="mean"), "query='first'"),
        (rk.AttentionKernel(causal=True), "causal=False"),
        (rk.ExpAttentionKernel(1.0), "bias=0"),
        (rk.BiasedAttentionKernel(np.eye(3)), "bias="),
        (ATTENTION.finite(5), "infinite width"),
        (MLP.finite(5), "infinite width"),
    ],
)
def test_another_kernel_is_refused_with_an_alternative(name, kernel, assumption):
    alternative = "rkhs_norm_lower_bound|empirical_spectrum|KernelRidge"
    with pytest.raises(ValueError, match=f"assumes {assumption}.*({alternative})"):
        CALLS[name](F, kernel)


@pytest.mark.parametrize("name", CALLS)
def test_a_zero_bias_is_no_bias(name):
    assert CALLS[name](F, rk.BiasedAttentionKernel(0)) == CALLS[name](F, ATTENTION)


def test_the_identity_matrix_is_bias_one():
    matrix = rk.BiasedAttentionKernel(np.eye(2))
    assert rk.complexity(F, matrix, order=1) == rk.complexity(F, BIASED, order=1)


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"spectrum"}))
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (HERMITE, "Hermite terms"),
        (targets.correlation_power(2), "give the target d="),
        (np.sum, "must be a target"),
    ],
)
def test_another_target_is_refused(name, f, message):
    with pytest.raises(ValueError, match=message):
        CALLS[name](f, ATTENTION)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.rkhs_norm(F, BIASED, n_keys=2, error=0.1), "assumes one key"),
        (lambda: rk.rkhs_norm(F, MLP), "pass n_keys="),
        (lambda: rk.rkhs_norm(F, ATTENTION, n_keys=0), "n_keys"),
        (lambda: rk.rkhs_norm(F, "precomputed"), "must be a kernel"),
        (lambda: rk.rkhs_norm(targets.key_power([1], 2), ATTENTION), "at least 2"),
        (lambda: rk.rkhs_norm(targets.key_power([1, 0], 10**9), ATTENTION), "up to degree 2,048"),
        (lambda: rk.complexity(F, rk.BiasedAttentionKernel(4)), "assumes bias=1"),
        (lambda: rk.complexity(F, ATTENTION.ntk()), "neither a tangent kernel nor a multiple"),
        (lambda: rk.complexity(F, rk.AttentionKernel(weight_variance=1)), "weight_variance=0.25"),
        (lambda: rk.rkhs_norm(F, ATTENTION + ATTENTION.ntk()), "the paper's own kernels"),
        (lambda: rk.rkhs_norm(F, 0 * ATTENTION), "factor must be greater than 0"),
        (lambda: rk.rkhs_norm(F, ATTENTION, error=-0.1), "error must be at least 0"),
        (lambda: CALLS["spectrum"](F, BIASED), "assumes bias=0"),
        (lambda: CALLS["predict"](F, BIASED), "assumes bias=0.*empirical_learning_curve"),
        (lambda: rk.complexity(F, MLP), "pass n_keys="),
        (lambda: rk.complexity(F, BIASED), "order must be an integer"),
        (lambda: rk.complexity(F, BIASED, order=0), "order must be an integer"),
        (lambda: rk.complexity(F, BIASED, order=1, infimum=True), "without bias"),
        (lambda: rk.complexity(F, ATTENTION, order=1), "leave it out"),
        (lambda: rk.complexity(HERMITE, BIASED, order=1), "leave it out"),
        (lambda: rk.complexity(HERMITE + F, BIASED, order=1), "On their own"),
        (lambda: CALLS["spectrum"](F, MLP), "attention or exp kernel"),
        (lambda: CALLS["predict"](F, MLP), "attention or exp kernel"),
        (lambda: rk.spectrum(ATTENTION, d=1, n_keys=1, max_degree=1), "d must be"),
        (lambda: rk.effective_dimension(ATTENTION, np.ones((1, 2, 2)), alpha=0), "alpha"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


SQUARE = targets.key_power([1, 0], 2)


@pytest.mark.parametrize(
    ("call", "category", "argument", "sample"),
    [
        (lambda: SQUARE([np.ones((2, 2)), np.ones((1, 2))]), errors.InputError, "X", 1),
        (lambda: targets.key_power([[1, 0]], 2), errors.InputError, "beta", None),
        (lambda: targets.key_series([1, 0], np.tanh), errors.ParameterError, "a", None),
        (lambda: rk.rkhs_norm(SQUARE, rk.MLPKernel()), errors.ParameterError, "n_keys", None),
        (lambda: rk.rkhs_norm(SQUARE, rk.SetKernel()), errors.UnsupportedError, None, None),
        (
            lambda: rk.rkhs_norm(targets.key_function([1, 0], abs), rk.AttentionKernel()),
            errors.NumericalError,
            None,
            None,
        ),
    ],
)
def test_errors_have_a_category_and_fields(call, category, argument, sample):
    with pytest.raises(category) as caught:
        call()
    assert (caught.value.argument, caught.value.sample) == (argument, sample)
