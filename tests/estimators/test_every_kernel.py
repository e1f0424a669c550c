"""Each kind of kernel goes through every solver, a file of its matrix, and a model file."""

import numpy as np
import pytest
import ridge_twin as twin
from probes import small_cluster
from sklearn.model_selection import cross_val_score

import rfkernels as rk

KERNELS = [
    rk.AttentionKernel(query="last"),
    rk.BiasedAttentionKernel(np.eye(3)).ntk(),
    rk.MLPKernel().ntk(),
    rk.SmoothAttentionKernel("silu", 0.5, tol=1e-9),
    rk.SmoothAttentionKernel("tanh").ntk(),
    rk.SmoothAttentionKernel().finite(5),
    rk.SoftmaxAttentionKernel(width=30, seed=2, head_dim=2),
    rk.SoftmaxAttentionKernel(1.0, weight_variance=0),
    rk.SoftmaxAttentionKernel(width=4, query="all").ntk(),
    rk.AttentionKernel().ntk().finite(2),
    rk.AttentionKernel().ntk().finite(70),
    rk.MLPKernel().ntk().finite(3),
    rk.AttentionKernel(query="all", causal=True),
    rk.TransformerKernel(2, attention="softmax"),
    rk.TransformerKernel(causal=True, pooling="last").ntk(),
    rk.TransformerKernel().finite(70),
    rk.SetKernel(0.5),
    (rk.AttentionKernel() + 2 * rk.SmoothAttentionKernel(tol=1e-9)).normalized().readout(0.5),
    rk.MLPKernel().finite(5) * rk.BiasedAttentionKernel(np.eye(3)),
]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)
(X, Y), NEW = twin.sample(60), 1.2 * twin.sample(9, seed=1)[0]
CROSS = rk.CrossSequences([x[: 1 + i % 2] for i, x in enumerate(X)], X[:, 2:])


@every_kernel
@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
def test_fits_and_saved_models_give_the_dense_solution(kernel, solver, tmp_path):
    coef, intercept = twin.fit(kernel(X), Y, 0.1, np.ones(60), True)
    model = rk.KernelRidge(kernel, alpha=0.1, solver=solver, tol=1e-10).fit(X, Y)
    np.testing.assert_allclose(model.predict(NEW), kernel(NEW, X) @ coef + intercept, atol=1e-7)
    model.save(tmp_path / "model.npz")
    loaded = rk.load(tmp_path / "model.npz")
    assert repr(loaded.kernel_) == repr(kernel)
    assert np.array_equal(loaded.predict(NEW), model.predict(NEW))


@pytest.mark.parametrize("solver", ["direct", "cg", "nystrom"])
@pytest.mark.parametrize("wrap", [lambda batch: batch, rk.PerToken], ids=["whole", "by query"])
def test_separate_queries(wrap, solver, tmp_path):
    kernel = (rk.BiasedAttentionKernel() + rk.SetKernel()).readout(0.5)
    train, new = wrap(CROSS), wrap(rk.CrossSequences(NEW[:, 0], NEW[:, 1:]))
    y = np.resize(Y, len(train))
    coef, intercept = twin.fit(kernel(train), y, 0.1, np.ones(len(y)), True)
    model = rk.KernelRidge(kernel, alpha=0.1, solver=solver, tol=1e-10, cache_dir=tmp_path)
    model.fit(train, y).save(tmp_path / "model.npz")
    loaded = rk.load(tmp_path / "model.npz")
    np.testing.assert_allclose(
        loaded.predict(new), kernel(new, train) @ coef + intercept, atol=1e-7
    )
    with pytest.raises(ValueError, match="CrossSequences"):
        loaded.predict(NEW)
    scores = cross_val_score(model, train, y, cv=3)
    expected = cross_val_score(rk.KernelRidge("precomputed", alpha=0.1), kernel(train), y, cv=3)
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize("kernel", [rk.AttentionKernel(), rk.AttentionKernel().finite(3)], ids=repr)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_covariance_is_the_posteriors(kernel, fit_intercept):
    weights, alpha, y = twin.uneven_weights(60), [0.1, 2.0], np.column_stack([Y, Y**2])
    model = rk.KernelRidge(kernel, alpha=alpha, fit_intercept=fit_intercept).fit(X, y, weights)
    (mean, covariance), (_, std) = (model.predict(NEW, *flags) for flags in ((0, 1), (1, 0)))
    assert np.array_equal(mean, model.predict(NEW))
    cross = np.vstack([kernel(X, NEW), np.full(9, float(fit_intercept))])
    for target, ridge in enumerate(alpha):
        system = twin.bordered(kernel(X), ridge, weights, fit_intercept)
        expected = kernel(NEW) - cross.T @ np.linalg.solve(system, cross)
        expected *= std[0, target] ** 2 / expected[0, 0]
        np.testing.assert_allclose(covariance[..., target], expected, atol=1e-10)
    with pytest.raises(ValueError, match="not both"):
        model.predict(NEW, return_std=True, return_cov=True)


@every_kernel
def test_a_matrix_on_disk(kernel, tmp_path):
    np.testing.assert_allclose(kernel(X, out=tmp_path / "gram.npy"), kernel(X), atol=1e-13)


def test_a_model_file_limits_the_width_of_an_inner_kernel(tmp_path):
    kernel = rk.SoftmaxAttentionKernel(1.0, width=2**27, weight_variance=0).ntk()
    with pytest.raises(ValueError, match="allows a width of at most"):
        rk.KernelRidge(kernel).fit(X, Y).save(tmp_path / "model.npz")


@pytest.mark.slow
def test_on_a_cluster():
    with small_cluster() as client:
        for kernel in [*KERNELS, rk.SmoothAttentionKernel(lambda x: np.sin(2 * x)).ntk()]:
            computed = rk.distributed.gram(kernel, X, NEW).compute()
            np.testing.assert_allclose(computed, kernel(X, NEW), atol=1e-12)
            there, here = (
                rk.KernelRidge(kernel, alpha=0.1, solver="cg", client=each).fit(X, Y).predict(NEW)
                for each in (client, None)
            )
            np.testing.assert_allclose(there, here, atol=1e-6)
        kernel = rk.AttentionKernel().normalized() + rk.SetKernel()
        for batch in (CROSS, rk.PerToken(CROSS)):
            computed = rk.distributed.gram(kernel, batch).compute()
            np.testing.assert_allclose(computed, kernel(batch), atol=1e-12)
