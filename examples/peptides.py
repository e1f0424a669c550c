"""Tell antimicrobial peptides from others, with attention kernels and classic baselines.

The data are 2,600 peptides from the Antimicrobial Peptide Database (APD3; Wang, Li and Wang) and
2,600 short proteins from UniProt, as Müller and Gabernet collected them for modlAMP. Only that
package's data file is read.

    pip install --no-deps modlamp
    python examples/peptides.py
    python examples/peptides.py mine.csv   # Lines of "sequence,label", below one line of header.
"""

import argparse
import time
from functools import partial
from importlib import metadata
from itertools import product

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.model_selection import train_test_split

import rfkernels as rk


def read_peptides(path):
    """The distinct sequences, and their labels."""
    if path is None:
        try:
            path = metadata.distribution("modlamp").locate_file("modlamp/data/AMPvsUniProt.csv")
        except metadata.PackageNotFoundError:
            raise SystemExit("Name a file, or run: pip install --no-deps modlamp") from None
    table = pd.read_csv(path, skiprows=1, names=["sequence", "label"], keep_default_na=False)
    table = table.drop_duplicates("sequence")
    return table["sequence"].tolist(), table["label"].to_numpy()


def spectrum(k):
    """The cosine of two sequences' counts of words of up to k letters."""
    return TfidfVectorizer(analyzer="char", ngram_range=(1, k), use_idf=False, lowercase=False)


def best_baseline(choices, train, y, test):
    """Predict with the best of some features and kernels, by the held-out error of ridge."""
    fits = []
    for vectorizer, kernel in choices:
        features = vectorizer.fit_transform(train)
        model = rk.KernelRidgeClassifier("precomputed").fit(kernel(features, features), y)
        fits.append((model, kernel(vectorizer.transform(test), features)))
    model, between = min(fits, key=lambda fit: fit[0].loo_error_)
    return model.predict(between)


def by_spectrum(*data):
    return best_baseline([(spectrum(k), linear_kernel) for k in (1, 2, 3, 4)], *data)


def by_spectrum_with_rbf(*data):
    kernels = [partial(rbf_kernel, gamma=gamma) for gamma in (1.0, 4.0)]
    return best_baseline(product(map(spectrum, (1, 2)), kernels), *data)


def by_one_hot(*data):
    letters_by_position = CountVectorizer(analyzer=enumerate, dtype=float)
    return best_baseline([(letters_by_position, linear_kernel)], *data)


def by_default(train, y, test):
    return rk.KernelRidgeClassifier().fit(train, y).predict(test)


def by_self_attention(train, y, test):
    """All of these take the route of counts times a table, whatever the sequences' length."""
    layers = [rk.AttentionKernel(query="all", offset=0, causal=causal) for causal in (False, True)]
    kernels = [layer.normalized().readout(gamma) for layer in layers for gamma in (1.0, 4.0)]
    return rk.select_kernel(rk.KernelRidgeClassifier(), kernels, train, y).predict(test)


MODELS = {
    "k-mer spectrum, up to k = 4": by_spectrum,
    "The spectrum, with an RBF": by_spectrum_with_rbf,
    "Linear on one-hot letters": by_one_hot,
    "The default fit": by_default,
    "Self-attention with a readout": by_self_attention,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", nargs="?", help="by default, modlAMP's AMPvsUniProt.csv")
    parser.add_argument("--train", type=int, default=2000, help="the rest are the test set")
    arguments = parser.parse_args()
    sequences, labels = read_peptides(arguments.path)
    split = {"train_size": arguments.train, "stratify": labels, "random_state": 0}
    train, test, y, truth = train_test_split(sequences, labels, **split)

    def summary(scores):
        return f"{100 * scores.mean():6.1f} +- {100 * scores.std() / len(scores) ** 0.5:.1f}"

    print(f"{len(train):,} training and {len(test):,} test sequences")
    print(f"{'':30}{'Accuracy, %':>13}{'- spectrum':>13}{'Seconds':>9}")
    reference = None
    for name, model in MODELS.items():
        start = time.perf_counter()
        right = np.equal(model(train, y, test), truth).astype(float)
        reference = right if reference is None else reference
        seconds = time.perf_counter() - start
        print(f"{name:30}{summary(right)}{summary(right - reference)}{seconds:9.1f}")


if __name__ == "__main__":
    main()
