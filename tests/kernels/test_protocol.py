"""What the kernel protocol gives a new class, and what it promises of every kernel."""

import copy
import inspect
import pickle
import warnings

import naive
import numpy as np
import pytest
from kernel_cases import every_kind_of_kernel, random_sequences
from linear_activation import Linear
from mean_token_kernel import MeanTokenKernel
from probes import small_cluster
from scipy.linalg import LinAlgWarning
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import rfkernels as rk
from rfkernels._kernels.base import Request, bind, read
from rfkernels.exceptions import AccuracyWarning, ParameterError, UnsupportedError

X = rk.datasets.sphere_sequences(30, n_keys=3, d=50)  # Wide enough to share dot products.
y = X[:, 1:, 0].mean(axis=1)


def linear_gram(tangent):
    tokens = np.dstack([X, np.ones(X.shape[:2])])
    queries, keys = tokens[:, 0], tokens[:, 1:]
    means = 0.5 * np.einsum("nd,nid->ni", X[:, 0], X[:, 1:])
    dots = np.einsum("nid,mjd->nmij", keys, keys)
    covariances = 0.25 * (queries @ queries.T)[:, :, None, None] * dots
    products = np.einsum("ni,mj->nmij", means, means) + (1 + tangent) * covariances
    return (products * dots).mean(axis=(2, 3))


def cubic_gram(tangent):
    return (1 + 3 * tangent) * (1 + X.mean(axis=1) @ X.mean(axis=1).T) ** 3


LINEAR, CUBIC = rk.SmoothAttentionKernel(Linear(), bias=0.5), MeanTokenKernel(3)
NEW = {
    "activation": (LINEAR, linear_gram(False)),
    "activation's ntk": (LINEAR.ntk(), linear_gram(True)),
    "kernel": (CUBIC, cubic_gram(False)),
    "kernel's ntk": (CUBIC.ntk(), cubic_gram(True)),
}
every_new_kernel = pytest.mark.parametrize(("kernel", "gram"), NEW.values(), ids=NEW)


def assert_fits_the_dense_solution(kernel, gram, **options):
    model = rk.KernelRidge(kernel, alpha=0.1, fit_intercept=False, tol=1e-12, **options)
    expected = gram @ np.linalg.solve(gram + 0.1 * np.eye(len(y)), y)
    naive.assert_close(model.fit(X, y).predict(X), expected, 1e-9)


@every_new_kernel
@pytest.mark.parametrize("solver", ["direct", "cg", "cg on disk", "nystrom"])
def test_a_new_class_works_with_every_solver(kernel, gram, solver, tmp_path):
    options = {"cg on disk": {"cache_dir": tmp_path}, "nystrom": {"rank": len(X)}}.get(solver, {})
    assert_fits_the_dense_solution(kernel, gram, solver=solver.split()[0], **options)


@pytest.mark.usefixtures("pairs_share")
def test_a_new_class_works_in_grams_and_combinations():
    kernels, grams = zip(*NEW.values(), strict=True)
    naive.assert_close(rk.grams([*kernels, LINEAR], X), np.stack([*grams, grams[0]]), 1e-12)
    naive.assert_close((2 * LINEAR + CUBIC).ntk()(X), 2 * grams[1] + grams[3], 1e-12)
    assert bind(LINEAR + LINEAR, rk.Sequences(X)).parts[0].outputs == (2,)


@pytest.mark.slow
def test_a_new_class_works_on_dask():
    with small_cluster() as client:
        for kernel, gram in NEW.values():
            assert_fits_the_dense_solution(kernel, gram, client=client)
            naive.assert_close(rk.distributed.gram(kernel, X, chunks=16).compute(), gram, 1e-12)


@pytest.mark.parametrize("name", ["activation", "activation's ntk"])
def test_a_new_activation_has_finite_widths(name):
    finite, gram = NEW[name][0].finite(400), NEW[name][1][:4, :4]
    assert np.all(np.abs(finite(X[:4]) - gram) < 5 * finite.standard_error(X[:4]))


def test_a_new_class_says_what_it_lacks(tmp_path):
    with pytest.raises(UnsupportedError, match="no heads of its own"):
        CUBIC.finite(3)
    with pytest.raises(ParameterError, match="degree must be") as caught:
        MeanTokenKernel(0)(X)
    assert caught.value.argument == "degree"
    for kernel in (LINEAR, 2 * CUBIC):
        with pytest.raises(UnsupportedError, match="pickle"):
            rk.KernelRidge(kernel).fit(X, y).save(tmp_path / "model.npz")


def test_a_written_out_constructor_gives_parameters_too():
    class Shifted(rk.AttentionKernel):
        def __init__(self, shift=2.0):
            super().__init__(offset=shift)
            self.shift = shift

    assert repr(clone(Shifted(3.0))) == "Shifted(shift=3.0)"
    assert np.array_equal(Shifted(3.0)(X), rk.AttentionKernel(offset=3.0)(X))
    model = rk.KernelRidge(Shifted(3.0), alpha=1.0, fit_intercept=False).fit(X, y)
    assert model.explain(X[:1])[0].sum() == pytest.approx(model.predict(X[:1])[0])


@every_kind_of_kernel
def test_traits_tell_the_truth(kernel, rng):
    samples, traits = random_sequences(rng, kernel, [3, 3]), kernel.traits
    uses = {
        "per_token": lambda: kernel(rk.PerToken(samples)),
        "cross": lambda: kernel(rk.CrossSequences(samples, samples)),
        "flat": lambda: kernel(np.ones((2, 3))),
        "finite": lambda: bind(kernel, read(kernel, samples)).features,
        "tangent": lambda: kernel.ntk()(samples),
        "finite_options": lambda: kernel.finite(2)(samples),
    }
    for name, use in uses.items():
        if getattr(traits, name):
            use()
        else:
            with pytest.raises(ValueError, match=r"has no|cannot use|ambiguous|Only a|already"):
                use()


def test_constructors_take_the_declared_parameters():
    for kind in (getattr(rk, name) for name in rk.__all__ if name.endswith("Kernel")):
        arguments = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
        needed = {"layers": []} if kind is rk.NetworkKernel else {}
        assert kind(**needed).get_params() == arguments | needed
        for name in arguments:
            with pytest.raises(ValueError, match=name):
                kind(**needed | {name: "nonsense"})(X)


@pytest.mark.parametrize("wrap", [lambda k: k, lambda k: k + k.readout()], ids=["alone", "sum"])
def test_preparing_returns_its_warnings_and_changes_nothing(wrap):
    kernel, samples = wrap(rk.BiasedAttentionKernel(-50.0)), rk.Sequences(np.ones((2, 2, 3)))
    before = pickle.dumps(kernel)
    with warnings.catch_warnings(action="error"):
        batch = kernel.prepare(samples, Request())
    assert {type(each) for each in batch.warnings} == {AccuracyWarning}
    assert pickle.dumps(kernel) == before
    with pytest.warns(AccuracyWarning, match="all but silent"):
        kernel(samples)


@pytest.mark.parametrize(
    "kernel",
    [
        rk.AttentionKernel(),
        rk.MLPKernel().finite(3),
        rk.SoftmaxAttentionKernel(),
        rk.TransformerKernel(),
        rk.TransformerKernel().finite(3),
        rk.AttentionKernel() + 2 * rk.MLPKernel(),
    ],
    ids=repr,
)
def test_a_tangent_kernel_has_none_of_its_own(kernel):
    with pytest.raises(UnsupportedError, match="is one already"):
        kernel.ntk().ntk()


def test_a_long_sum_works_everywhere(tmp_path):
    few, offsets = X[:8, :, :3], np.linspace(0.1, 2, 250)
    parts = [rk.AttentionKernel(offset=offset) for offset in offsets]
    total, gram = sum(parts), sum(part(few) for part in parts)
    naive.assert_close(total(few, out=tmp_path / "gram.npy"), gram)
    naive.assert_close(total.ntk().diag(few), sum(part.ntk().diag(few) for part in parts))
    assert repr(total) == " + ".join(map(repr, parts))
    assert total.get_params()["k1__" * 249 + "offset"] == 0.1
    assert clone(total).set_params(**{"k1__" * 248 + "k2__query": "all"}).k1.k2.query == "first"

    model = rk.KernelRidge(total, alpha=1.0).fit(few, y[:8])
    model.save(tmp_path / "model.npz")
    for twin in (rk.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(twin.predict(few), model.predict(few))
    shares = model.explain(few[:1])[0]
    assert shares.sum() + model.intercept_ == pytest.approx(model.predict(few[:1])[0])


def test_a_kernel_that_holds_itself_is_refused():
    kernel = 2 * rk.SetKernel()
    with pytest.raises(ParameterError, match="holds itself"):
        kernel.set_params(kernel=kernel)(X)


def test_parameters_come_in_the_documented_order():
    softmax = rk.SoftmaxAttentionKernel(weight_variance=1, width=3)
    assert repr(softmax) == "SoftmaxAttentionKernel(width=3, weight_variance=1)"
    names = ["k1", "k2", "k1__gamma", "k2__kernel", "k2__factor", "k2__kernel__gamma"]
    assert list((rk.SetKernel() + 2 * rk.SetKernel()).get_params()) == names


def test_a_shallow_copy_shares_its_parts_and_a_clone_shares_nothing():
    part = rk.SetKernel().normalized()
    kernel = (part + part).set_params(k1=part, k2=part)
    assert copy.copy(kernel).k1 is part
    twin = clone(kernel).set_params(k1__kernel__gamma=3)
    assert (twin.k2.kernel.gamma, part.kernel.gamma) == (1, 1)


def test_a_value_in_the_wrong_place_is_named():
    one = rk.AttentionKernel()
    scaled = (2 * one).set_params(factor=rk.SetKernel())
    assert repr(clone(scaled)) == "SetKernel() * AttentionKernel()"
    total = (one + one).set_params(k1=3, k2=one + one)
    assert repr(total) == "3 + (AttentionKernel() + AttentionKernel())"
    for name, use in [
        ("factor", lambda: scaled(X)),
        ("k1", total.ntk),
        ("kernel", one.finite(3).set_params(kernel=None).ntk),
        ("kernel", lambda: one.ntk().set_params(kernel=None).finite(3)),
        ("causal", lambda: rk.AttentionKernel(causal=np.ones(2))(X)),
        ("causal", lambda: rk.TransformerKernel(causal=np.ones(2))(X)),
    ]:
        with pytest.raises(ParameterError, match=f"{name} must be"):
            use()


@every_kind_of_kernel
def test_an_empty_list_has_an_empty_matrix(kernel, rng):
    assert kernel([], random_sequences(rng, kernel, [3, 3])).shape == (0, 2)


def test_an_error_of_grams_can_cross_to_another_process():
    with pytest.raises(ParameterError, match=r"kernels\[1\]") as caught:
        rk.grams([rk.SetKernel(), rk.SetKernel(-1.0)], X)
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (str(twin), twin.argument) == (str(caught.value), "gamma")


def test_an_activation_keeps_its_own_parameters():
    class Steep(Linear):
        def __init__(self, gain=1.0):
            self.gain = gain

        def weigh(self, scores):
            weights = super().weigh(scores)
            return weights._replace(log_weights=weights.log_weights + np.log(self.gain))

    kernel = rk.SmoothAttentionKernel(Steep(3.0), bias=0.5)
    naive.assert_close(kernel.ntk()(X), 9 * linear_gram(True), 1e-12)


def test_messages_about_a_long_sum_stay_short():
    total = sum(rk.BiasedAttentionKernel(-50.0 - i) for i in range(40))
    for use in (lambda: total.set_params(foo=1), lambda: total.finite(3), total.readout().ntk):
        with pytest.raises(ValueError, match="has no") as caught:
            use()
        assert len(str(caught.value)) < 600
    with pytest.warns(AccuracyWarning) as record:
        total(np.ones((2, 2, 3)))
    assert len(record) == 1


@pytest.mark.parametrize(
    ("call", "also"),
    [
        (lambda: rk.KernelRidge(alpha=0).fit([*X, *X], [*y, *-y]), LinAlgWarning),
        (
            lambda: rk.KernelRidge(solver="cg", rank=1, max_iter=1, alpha=1e-6).fit(X, y),
            ConvergenceWarning,
        ),
        (lambda: rk.ExpAttentionKernel().finite(5).standard_error(X), RuntimeWarning),
    ],
)
def test_numerical_warnings_have_our_category_and_the_usual_one(call, also):
    with pytest.warns(AccuracyWarning) as record:
        call()
    assert all(issubclass(each.category, also) for each in record)
