"""One fitted model for everything that `save` accepts, and what each is asked after loading.

Commit b74e3b1 wrote tests/saving/version-2-every-kind from these cases, by ``freeze``. Those files
are never written again. A later format gets a folder of its own.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline, make_pipeline

import rfkernels as rk
from rfkernels import preprocessing


def tokens(count, start):
    """Irregular tokens that depend on no random generator."""
    return np.sin(np.arange(start, start + 3.0 * count) ** 2 * 0.7).reshape(count, 3) * 0.6


def inputs(kind, n, start):
    ragged = [tokens(2 + i % 3, start + 13 * i) for i in range(n)]
    cross = rk.CrossSequences([x[: len(x) // 2] for x in ragged], [x[1:] for x in ragged])
    return {
        "ragged": ragged,
        "array": tokens(4 * n, start).reshape(n, 4, 3),
        "table": tokens(n, start),
        "images": tokens(8 * n, start).reshape(n, 4, 6),
        "frames": [pd.DataFrame(x, columns=["mass", "charge", "größe"]) for x in ragged],
        "cross": cross,
        "per-token": rk.PerToken(ragged),
        "per-query": rk.PerToken(cross),
    }[kind]


def cases():
    """By name, an unfitted model and its kind of input."""
    relu, gelu = rk.AttentionKernel(offset=0.5), rk.SmoothAttentionKernel("gelu", 0.5, tol=1e-6)
    softmax = rk.SoftmaxAttentionKernel(1.0, width=9, seed=3)
    deep = rk.TransformerKernel(2, attention="softmax", score_scale=2.0, pooling="last")
    causal = rk.AttentionKernel(query="all", causal=True)
    kernels = {
        "attention": relu,
        "self-attention": rk.AttentionKernel(query="all"),
        "biased": rk.BiasedAttentionKernel(tokens(3, 5), query="mean"),
        "exp": rk.ExpAttentionKernel(0.3, weight_variance=0.1, query="last"),
        "smooth": gelu,
        "softmax": softmax,
        "set": rk.SetKernel(0.7),
        "transformer": deep,
        "finite": relu.finite(2, seed=5, head_dim=4),
        "finite-softmax": softmax.finite(7),
        "finite-tangent": relu.ntk().finite(3),
        "finite-transformer": deep.finite(8, seed=1, heads=2, head_dim=3),
        "finite-transformer-tangent": deep.ntk().finite(4),
        "tangent": relu.ntk(),
        "smooth-tangent": gelu.ntk(),
        "softmax-tangent": softmax.ntk(),
        "transformer-tangent": deep.ntk(),
        "sum": relu + gelu + rk.SetKernel(),
        "sum-tangent": (relu + 2.0 * gelu).ntk(),
        "product": gelu * relu.finite(5),
        "scaled": 2.5 * relu,
        "normalized": gelu.normalized(),
        "readout": rk.BiasedAttentionKernel(-1.0).normalized().readout(0.5),
    }
    models = {name: (rk.KernelRidge(k, alpha=0.01), "ragged") for name, k in kernels.items()}
    for name, kernel, kind in [
        ("mlp", rk.MLPKernel(), "array"),
        ("mlp-table", rk.MLPKernel().ntk(), "table"),
        ("finite-mlp", rk.MLPKernel().finite(4), "array"),
        ("frames", None, "frames"),
        ("cross", relu + rk.SetKernel(), "cross"),
        ("per-token", causal, "per-token"),
        ("per-query", gelu, "per-query"),
    ]:
        models[name] = rk.KernelRidge(kernel, alpha=0.01), kind
    ridge = lambda *kernel, **options: rk.KernelRidge(*kernel, alpha=0.01, **options)  # noqa: E731
    classifier = rk.KernelRidgeClassifier(relu, class_weight={"a": 2.0}, probability=True)
    constrained = rk.ConstrainedRegressor(relu.finite(3), k1=1, k2=1, tol=1e-2)
    steps = preprocessing.StandardTokens(length=1), preprocessing.PositionalEncoding(0.5)
    nested = [("a", make_pipeline(preprocessing.UnitTokens())), ("b", "passthrough")]
    gram, nystrom = preprocessing.GramTransformer(gelu), preprocessing.NystromFeatures(gelu, rank=5)
    return models | {
        "cg": (ridge(gelu, solver="cg"), "ragged"),
        "nystrom": (ridge(gelu, solver="nystrom", rank=6), "ragged"),
        "classifier": (classifier, "ragged"),
        "constrained": (constrained, "ragged"),
        "token-steps": (make_pipeline(*steps, ridge(relu)), "frames"),
        "patches": (make_pipeline(preprocessing.ImagePatches(2), ridge(relu)), "images"),
        "gram-step": (make_pipeline(gram, ridge("precomputed")), "ragged"),
        "nystrom-step": (make_pipeline(nystrom, ridge(rk.MLPKernel())), "ragged"),
        "nested": (Pipeline([*nested, ("c", ridge(relu))]), "cross"),
    }


def fitted(name, **params):
    model, kind = cases()[name]
    model.set_params(**params)
    X = inputs(kind, 14, start=0)
    y = np.cos(np.arange(len(X)) * 1.3)
    return model.fit(X, np.array([*"abc"])[np.arange(len(X)) % 3] if name == "classifier" else y)


def answers(name, model):
    """What a model says of new input."""
    X = inputs(cases()[name][1], 3, start=1000)
    if name == "classifier":
        return np.hstack([model.decision_function(X), model.predict_proba(X)])
    if isinstance(model, rk.KernelRidge) and model.solver_ in ("direct", "primal"):
        return np.column_stack(model.predict(X, return_std=True))
    return model.predict(X)


def freeze(folder):
    expected = {}
    for name in cases():
        rk.save(model := fitted(name), Path(folder, f"{name}.npz"))
        expected[name] = answers(name, model).tolist()
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    Path(folder, "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
