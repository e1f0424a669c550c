"""Held-out accuracy of attention kernels and of simpler ones, on digits and on labelled text.

    python benchmarks/real_data.py
    python benchmarks/real_data.py --trec TREC.train.all TREC.test.all --cache build/embeddings

Every contender gets the same tokens and the same search, scored by leave-one-out on one tuning
subsample: up to twelve kernel settings, or what "auto" tries, then four other weights of the
position code. The choice, its ridge included, is then fixed, and scored by five-fold
cross-validation on the other samples.
"""

import argparse
import hashlib
import runpy
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

import rfkernels as rk

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "classify_text.py"))
DTYPE = np.float32  # Of the kernels that compare every pair of tokens.
FOLDS = 5
POSITION_WEIGHTS = (0.5, 0.0, 0.25, 1.0, 2.0)  # Kernel settings are compared at the first.
RIDGES = np.logspace(-4, 1, 11)  # In units of the mean diagonal entry.
SET_KERNEL = "RBF set kernel"


@dataclass
class MeanToken:
    """The RBF kernel of the mean tokens or, without `gamma`, their inner product."""

    gamma: float | None = None

    def __call__(self, X):
        means = np.add.reduceat(X.tokens, X.offsets[:-1]) / X.lengths[:, None]
        if self.gamma is None:
            return means @ means.T
        return rbf_kernel(means / means.var(axis=0).sum() ** 0.5, gamma=self.gamma)


@dataclass
class Ours:
    """One of our kernels. With a `share`, it reads `with_weak_query` of the sequences."""

    kernel: object
    share: float | None = None

    def __call__(self, X):
        if self.share is not None:
            X = EXAMPLE["with_weak_query"](X, self.share)
        return self.kernel(X, dtype=DTYPE)


def wrapped(kernel):
    return [kernel.normalized(), *map(kernel.normalized().readout, (0.25, 1.0))]


def contenders():
    gammas = [2 ** (power / 2) for power in range(-6, 6)]
    without_query = [rk.AttentionKernel(offset=offset) for offset in (0.0, 0.5, 1.0)] + [
        rk.ExpAttentionKernel(weight_variance=2 ** (power / 2), offset=0.0)
        for power in range(-2, 7)
    ]
    own_query = [
        kernel
        for query in ("first", "mean")
        for kernel in (
            rk.AttentionKernel(query=query),
            rk.BiasedAttentionKernel(-1.0, offset=0.0, query=query),
            rk.ExpAttentionKernel(weight_variance=2.0, offset=0.0, query=query),
        )
    ]
    weak_query = [
        Ours(rk.ExpAttentionKernel(bias, weight_variance=variance, offset=0.0), share)
        for variance in (2.5, 4.0)
        for share, bias in ((0.5, 0.0), (0.3, -4.0), (0.1, -25.0))
    ]
    return {
        "linear on the mean token": [MeanToken()],
        "RBF on the mean token": [MeanToken(gamma / 4) for gamma in gammas],
        SET_KERNEL: [Ours(rk.SetKernel(gamma)) for gamma in gammas],
        "attention, constant query": [Ours(kernel, share=0.0) for kernel in without_query],
        "attention": [*map(Ours, own_query), *weak_query],
        "set kernel, normalised or read out": [
            Ours(kernel) for gamma in (0.5, 1, 2, 4) for kernel in wrapped(rk.SetKernel(gamma))
        ],
        "attention, normalised or read out": [
            Ours(kernel, each.share) for each in weak_query[:4] for kernel in wrapped(each.kernel)
        ],
        '`"auto"`': "auto",
    }


@dataclass
class Data:
    name: str
    X: rk.Sequences
    y: np.ndarray
    n_tuning: int
    n_test: int = 0  # The last samples, if the data set comes with its own test set.

    def split(self):
        """The tuning subsample, and for each score its (training, held-out) pairs of indices."""
        n_train = len(self.y) - self.n_test
        order = np.random.default_rng(0).permutation(n_train)
        folds = np.array_split(order[self.n_tuning :], FOLDS)
        splits = {"cross-validation": [(np.setdiff1d(order, fold), fold) for fold in folds]}
        if self.n_test:
            splits["test set"] = [(np.arange(n_train), np.arange(n_train, len(self.y)))]
        return order[: self.n_tuning], splits


def digits(n=None, n_tuning=600):
    bundled = load_digits()
    patches = rk.preprocessing.ImagePatches(4, stride=2).transform(bundled.images[:n])
    return Data("digits", rk.Sequences(patches), bundled.target[:n], n_tuning)


def trec(train_path, test_path, cache, n_tuning=1000):
    train, test = (
        dict(zip(*EXAMPLE["read_labelled"](path, "latin-1"), strict=True))
        for path in (train_path, test_path)
    )
    # A question that appears twice would be on both sides of a split.
    train = {text: label for text, label in train.items() if text not in test}
    labels = np.array([*train.values(), *test.values()])
    return Data("TREC", embed([*train, *test], cache), labels, n_tuning, len(test))


def embed(texts, cache):
    if cache is None:
        return EXAMPLE["embed"](texts)
    digest = hashlib.sha256("\n".join([EXAMPLE["MODEL"], *texts]).encode()).hexdigest()
    path = cache / f"{digest[:16]}.npz"
    if not path.exists():
        X = EXAMPLE["embed"](texts)
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), tokens=X.tokens.astype("f4"), offsets=X.offsets)
        path.with_suffix(".part.npz").replace(path)
    with np.load(path) as saved:
        return rk.Sequences(np.split(saved["tokens"], saved["offsets"][1:-1]))


def preprocessing(position_weight):
    return make_pipeline(
        rk.preprocessing.UnitTokens(),
        rk.preprocessing.PositionalEncoding(position_weight),
        rk.preprocessing.UnitTokens(center=False),
    )


def tune(kernels, X, y):
    """Return the kernel, position weight and ridge with the least leave-one-out error."""

    def trial(kernel, weight):
        gram = kernel(preprocessing(weight).fit_transform(X))
        model = rk.KernelRidgeClassifier("precomputed", alphas=RIDGES * gram.diagonal().mean())
        model.fit(gram, y)
        return model.loo_error_, kernel, weight, model.alpha_

    def best(trials):
        return min(trials, key=lambda outcome: outcome[0])

    if kernels == "auto":
        tokens = preprocessing(POSITION_WEIGHTS[0]).fit_transform(X)
        kernels = [Ours(rk.select_kernel(rk.KernelRidgeClassifier(), "auto", tokens, y).kernel_)]
    leader = best([trial(kernel, POSITION_WEIGHTS[0]) for kernel in kernels])
    return best([leader, *(trial(leader[1], weight) for weight in POSITION_WEIGHTS[1:])])[1:]


def correct_predictions(gram, y, alpha, pairs):
    correct = []
    for train, held_out in pairs:
        model = rk.KernelRidgeClassifier("precomputed", alpha=alpha)
        model.fit(gram[np.ix_(train, train)], y[train])
        correct.append(model.predict(gram[np.ix_(held_out, train)]) == y[held_out])
    return np.concatenate(correct).astype(float)


def percent(samples, sign=""):
    standard_error = samples.std(ddof=1) / len(samples) ** 0.5
    return f"{100 * samples.mean():{sign}.1f} ± {100 * standard_error:.1f}"


def compare(data, candidates):
    tuning, splits = data.split()
    print(f"\n{data.name}: {data.X!r}, tuned on {len(tuning):,}", flush=True)
    scores = {}
    for name, kernels in candidates.items():
        kernel, weight, alpha = tune(kernels, data.X[tuning], data.y[tuning])
        tokens = preprocessing(weight).fit(data.X[tuning]).transform(data.X)
        start = time.perf_counter()
        gram = kernel(tokens)
        print(
            f"  {name}: {kernel!r}, position weight {weight:g}, alpha {alpha:.2g}; "
            f"Gram matrix in {time.perf_counter() - start:.2f} s",
            flush=True,
        )
        scores[name] = {
            score: correct_predictions(gram, data.y, alpha, pairs)
            for score, pairs in splits.items()
        }

    reference = scores[SET_KERNEL]
    headings = [f"{score} ({len(reference[score]):,}) | over the set kernel" for score in splits]
    print(f"\n| Accuracy on {data.name}, % | {' | '.join(headings)} |")
    print("| --- " * (1 + 2 * len(splits)) + "|")
    for name, correct in scores.items():
        cells = [name]
        for score in splits:
            # Pairing the samples takes their difficulty out of the difference's standard error.
            difference = percent(correct[score] - reference[score], "+")
            cells += [percent(correct[score]), "" if name == SET_KERNEL else difference]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--trec", nargs=2, metavar=("TRAIN", "TEST"), help="also run on these files"
    )
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the embeddings here")
    parser.add_argument("--tiny", action="store_true", help="a few digits, to check the script")
    args = parser.parse_args(argv)
    if args.trec and args.tiny:
        parser.error("--tiny uses digits only")

    questions = [trec(*args.trec, args.cache)] if args.trec else []
    for data in [digits(150, 50) if args.tiny else digits(), *questions]:
        compare(data, contenders())


if __name__ == "__main__":
    main()
