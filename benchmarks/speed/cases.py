"""The timed cases. Unless a case says otherwise: d = N = 16, float64, all cores, X against Y."""

from functools import partial
from typing import NamedTuple

import numpy as np

import rfkernels as rk
from rfkernels._kernels.sampling.seeds import standard_normals  # The peer must use the same units.

from . import peers
from .timing import contest, fastest

RELU, BIASED, EXP = rk.AttentionKernel(), rk.BiasedAttentionKernel(4), rk.ExpAttentionKernel()
GELU = rk.SmoothAttentionKernel()


class Row(NamedTuple):
    case: str
    measured: str
    ratio: float
    must: float | None
    is_cost: bool = False  # Then a lower ratio is better.
    against: str | None = None  # The peer, in rows that have one.


class Bench:
    def __init__(self, *, tiny, libraries):
        self.shrink, self.repeats = (64, 1) if tiny else (1, 5)
        self.libraries = libraries
        self.rng = np.random.default_rng(0)

    def tokens(self, n, n_keys=16, d=16, centre=0.0):
        X = self.rng.normal(size=(max(n // self.shrink, 2), n_keys + 1, d)) / np.sqrt(d)
        X[..., 0] += centre
        return X / np.linalg.norm(X, axis=2, keepdims=True)

    def two(self, *shape, **options):
        return self.tokens(*shape, **options), self.tokens(*shape, **options)

    def words(self, n, centre):
        vocabulary = self.tokens(1, 49, centre=centre)[0]
        return vocabulary[self.rng.integers(50, size=(2, max(n // self.shrink, 2), 17))]

    def time(self, **calls):
        for call in calls.values():
            call()
        return contest(calls, self.repeats)

    def race(self, case, ours, rivals, must, *, count, unit="key pair", tolerance=1e-9):
        expected = ours()
        calls = {name: fastest(ways, expected, tolerance) for name, ways in rivals.items()}
        times = contest({"ours": ours, **calls}, self.repeats)
        best = min(rivals, key=times.get)
        costs = ", ".join(f"{name} {time / count * 1e9:.3g}" for name, time in times.items())
        return Row(case, f"ns per {unit}: {costs}", times[best] / times["ours"], must, against=best)

    def attention_race(self, case, kernel, term, data, names, must):
        X, Y = data
        arguments = (term, X, Y, getattr(kernel, "bias", 0.0))
        ways = {
            "NumPy": [partial(peers.numpy_gram, *arguments, columns=n) for n in (64, 256)],
            "SciPy": [partial(peers.numpy_gram, *arguments, columns=64)],
            "JAX": [
                partial(peers.jax_gram, *arguments, rows=rows, columns=columns)
                for rows, columns in ((None, 32), (None, 256), (4, 64), (16, 256))
            ],
            "KeOps": [partial(peers.keops_gram, term, X, Y)],
        }
        rivals = {name: ways[name] for name in names if name in self.libraries}
        if rivals:
            ours = partial(kernel, X, Y)
            yield self.race(case, ours, rivals, must, count=key_pairs(X, Y))

    def relu(self):
        for name, centre, must in (("uniform", 0, 10), ("clustered", 2, 8)):
            data, names = self.two(512, centre=centre), ("NumPy", "JAX", "KeOps")
            yield from self.attention_race(
                f"ReLU, {name}", RELU, peers.relu_term, data, names, must
            )

    def biased(self):
        yield from self.attention_race(
            "Biased, uniform", BIASED, peers.hermite_term, self.two(256), ["JAX"], 8
        )
        for name, data in (
            ("clustered", self.two(256, centre=2)),
            ("50 clustered words", self.words(256, centre=2)),
            ("50 uniform words", self.words(256, centre=0)),
        ):
            yield from self.attention_race(
                f"Biased, {name}", BIASED, peers.owen_term, data, ["SciPy"], 20
            )

    def exp(self):
        names = ("NumPy", "JAX", "KeOps")
        yield from self.attention_race("Exp", EXP, peers.exp_term, self.two(512), names, 2)

    def tangent(self):
        for name, centre in (("uniform", 0), ("clustered", 2)):
            data, term = self.two(512, centre=centre), peers.relu_tangent_term
            yield from self.attention_race(
                f"ReLU NTK, {name}", RELU.ntk(), term, data, ("NumPy", "JAX"), 8
            )

    def smooth(self):
        uneven = [X * self.rng.uniform(0.5, 1, (*X.shape[:2], 1)) for X in self.two(512)]
        for name, data, must in (("uniform", self.two(512), 6), ("norms 0.5 to 1", uneven, None)):
            yield from self.attention_race(
                f"GELU, {name}", GELU, peers.gelu_term, data, ["JAX"], must
            )

    def softmax(self):
        X, kernel = self.tokens(4096), rk.SoftmaxAttentionKernel(width=1000)
        blocks = {
            "NumPy": [peers.numpy_softmax],
            "JAX": [peers.jax_softmax],
            "PyTorch": [partial(peers.torch_softmax, fused=fused) for fused in (False, True)],
        }
        features = partial(peers.softmax_features, X=X, heads=kernel.weights(16))
        rivals = {
            name: [partial(features, block, rows=n) for block in blocks[name] for n in (2, 8, 32)]
            for name in blocks
            if name in self.libraries
        }
        ours, count = partial(kernel.features, X), len(X) * 1000
        yield self.race("Softmax features", ours, rivals, 1.2, count=count, unit="head")

    def tangent_costs(self):
        uniform, clustered = self.two(512), self.two(512, centre=2)
        for name, kernel, data in (
            ("ReLU, uniform", RELU, uniform),
            ("ReLU, clustered", RELU, clustered),
            ('ReLU, `query="all"`', rk.AttentionKernel(query="all"), uniform),
            ("biased, uniform", BIASED, uniform),
            ("biased, clustered", BIASED, clustered),
            ("exp", EXP, uniform),
            ("GELU", GELU, uniform),
            ("MLP", rk.MLPKernel(), self.two(4096)),
        ):
            times = self.time(ntk=partial(kernel.ntk(), *data), own=partial(kernel, *data))
            measured = f"{times['ntk'] * 1e3:.0f} ms against {times['own'] * 1e3:.0f} ms"
            yield Row(f"Cost: NTK of {name}", measured, times["ntk"] / times["own"], 1.6, True)

    def mlp(self):
        X, Y = self.two(4096)
        rivals = {"NumPy": [partial(peers.numpy_mlp, X, Y, rows=n) for n in (128, 256, 512)]}
        ours = partial(rk.MLPKernel(), X, Y)
        yield self.race("MLP", ours, rivals, 1.5, count=len(X) * len(Y), unit="entry")

    def features(self):
        X, finite = self.tokens(4096), RELU.finite(1000)
        heads = finite.weights(16)
        rivals = {"NumPy": [partial(peers.numpy_features, X, heads, rows=n) for n in (2, 8, 32)]}
        ours, count = partial(finite.features, X), len(X) * 1000
        yield self.race("Finite attention features", ours, rivals, 1.5, count=count, unit="head")

        X = self.tokens(8192)
        units = standard_normals(0, range(1000), 17 * 16 + 1) / np.sqrt(18)
        rivals = {
            "NumPy": [partial(peers.numpy_mlp_features, X, units, rows=n) for n in (128, 512)]
        }
        ours, count = partial(rk.MLPKernel().finite(1000).features, X), len(X) * 1000
        yield self.race("Finite MLP features", ours, rivals, 1.5, count=count, unit="unit")

    def approximation(self):
        exact, sampled = self.against_heads(self.tokens(4096))
        measured = f"exact {exact:.3g} s, sampled {sampled:.3g} s"
        yield Row("Exact against width 1,000, n = 4,096", measured, sampled / exact, 1)

    def against_heads(self, X):
        """The seconds of the exact matrix, and of the faster way to that of 1,000 heads."""

        def from_features():
            features = RELU.finite(1000).features(X)
            return features @ features.T

        calls = {"exact": partial(RELU, X), "tiled": partial(RELU.finite(1000), X)}
        RELU(X[:2]), RELU.finite(1000)(X[:2])
        times = contest(calls | {"features": from_features}, min(self.repeats, 3))
        return times.pop("exact"), min(times.values())

    def rates(self):
        """Multiply-adds a second, as a share of DGEMM's."""
        square = self.rng.normal(size=(3000 // self.shrink,) * 2)
        wide, uniform, clustered = self.two(512, d=384), self.two(1024), self.two(512, centre=2)
        # Multiplications and multiply-adds a key pair, read off the loops. Where the number
        # of terms depends on the data, it is the mean for these tokens.
        loops = {
            "d = 384, dot products alone": (RELU, wide, 385, 0.7),
            "ReLU loop, uniform": (RELU, uniform, 17 + 14, None),
            "ReLU loop, clustered": (RELU, clustered, 17 + 13, None),
            "Exp loop": (EXP, uniform, 17 + 14, None),
            "Biased loop, uniform": (BIASED, [X[:512] for X in uniform], 17 + 3 + 2 * 28, None),
            "Biased loop, clustered": (BIASED, clustered, 17 + 57 + 6 * 13, None),
        }
        calls = {case: partial(kernel, *data) for case, (kernel, data, *_) in loops.items()}
        times = self.time(dgemm=partial(np.matmul, square, square), **calls)
        limit = len(square) ** 3 / times["dgemm"]
        for case, (_, data, operations, must) in loops.items():
            rate = operations * key_pairs(*data) / times[case]
            measured = (
                f"{operations} a key pair; {rate / 1e9:.1f} of {limit / 1e9:.1f} billion a second"
            )
            yield Row(f"Share of DGEMM: {case}", measured, rate / limit, must)

    def shapes(self):
        ragged = [[x[: self.rng.integers(2, 61)] for x in X] for X in self.two(512, 59)]
        data = {"base": self.two(1024), "Lengths 2 to 60": ragged}
        data |= {"N = 3": self.two(4096, 3), "N = 500": self.two(32, 500)}
        calls = {name: partial(RELU, *both) for name, both in data.items()}
        times = self.time(
            single=partial(calls["base"], dtype=np.float32),
            serial=partial(calls["base"], n_jobs=1),
            two=partial(calls["base"], n_jobs=2),
            **calls,
        )
        costs = {name: times[name] / key_pairs(*both) * 1e9 for name, both in data.items()}
        base = costs.pop("base")
        for name, cost in costs.items():
            measured = f"{cost:.2f} ns a key pair; {base:.2f} at N = 16"
            yield Row(f"Cost: {name}", measured, cost / base, 1.5, is_cost=True)
        for case, slow, fast, must in (
            ("float32", "base", "single", 1.6),
            ("Two threads", "serial", "two", 1.8),
        ):
            measured = f"{times[fast] * 1e3:.0f} ms against {times[slow] * 1e3:.0f} ms"
            yield Row(case, measured, times[slow] / times[fast], must)

    def predict(self):
        X, new = self.tokens(4096), self.tokens(256)
        model = rk.KernelRidge(rk.AttentionKernel(), alpha=1e-3).fit(X, X[:, 0, 0])
        times = self.time(
            batch=partial(model.predict, new), each=lambda: [model.predict(x[None]) for x in new]
        )
        each, batch = (times[name] / len(new) * 1e3 for name in ("each", "batch"))
        measured = f"{each:.2f} ms; {batch:.2f} ms in a batch"
        yield Row("Cost: `predict` of one against 4,096", measured, each / batch, 3, is_cost=True)

    def default_fit(self, n=2000, shares=(1, 0), must=5):
        """Without a signal no candidate is ruled out early, which is the dearest case."""
        X = self.tokens(n)
        signal = (X[:, 1:, 0] ** 2).mean(axis=1)
        for share in shares:
            y = share * signal / signal.std() + 0.3 * self.rng.normal(size=len(X))
            kernels = {"chosen": None, "given": RELU}
            fits = {name: partial(rk.KernelRidge(k).fit, X, y) for name, k in kernels.items()}
            times = self.time(**fits) if n < 10_000 else contest(fits, 1)
            case = f"Cost: the default fit, n = {n:,}{'' if share else ', on pure noise'}"
            measured = f"{times['chosen']:.3g} s; {times['given']:.3g} s with `AttentionKernel()`"
            yield Row(case, measured, times["chosen"] / times["given"], must, is_cost=True)

    def large_default_fit(self):
        return self.default_fit(20_000, (1,), 1.25)

    def self_attention(self):
        for name, data in (
            ("16 tokens", self.two(512, 15)),
            ("16 tokens, 50 clustered words", self.words(512, centre=2)[:, :, :16]),
            ("128 tokens", self.two(64, 127)),
        ):
            every = rk.AttentionKernel(query="all")
            times = self.time(all=partial(every, *data), first=partial(RELU, *data))
            measured = f'{times["all"] * 1e3:.0f} ms; {times["first"] * 1e3:.0f} ms for `"first"`'
            yield Row(
                f'Cost: `query="all"`, {name}',
                measured,
                times["all"] / times["first"],
                10,
                is_cost=True,
            )


def key_pairs(X, Y):
    return sum(len(x) - 1 for x in X) * sum(len(y) - 1 for y in Y)
