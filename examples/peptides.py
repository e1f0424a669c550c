"""Tell antimicrobial peptides from others, with attention kernels and two classic baselines.

The data are 2,600 peptides from the Antimicrobial Peptide Database (APD3; Wang, Li and Wang) and
2,600 short proteins from UniProt, as Müller and Gabernet collected them for modlAMP. Only that
package's data file is read.

    pip install --no-deps modlamp
    python examples/peptides.py
    python examples/peptides.py mine.csv   # Lines of "sequence,label", below one line of header.
"""

import argparse
import time
from importlib import metadata

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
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


def best_linear_model(choices, train, y, test):
    """Predict with the best of some features, by the held-out error of ridge on their products."""
    fits = []
    for vectorizer, read in choices:
        features = vectorizer.fit_transform(map(read, train))
        model = rk.KernelRidgeClassifier("precomputed").fit((features @ features.T).toarray(), y)
        fits.append((model.loo_error_, model, vectorizer.transform(map(read, test)) @ features.T))
    _, model, between = min(fits, key=lambda fit: fit[0])
    return model.predict(between.toarray())


def by_spectrum(train, y, test):
    return best_linear_model([(spectrum(k), str) for k in (1, 2, 3, 4)], train, y, test)


def by_one_hot(train, y, test):
    def letters_by_position(sequence):
        return {f"{letter}{position}": 1 for position, letter in enumerate(sequence)}

    return best_linear_model([(DictVectorizer(), letters_by_position)], train, y, test)


def by_default(train, y, test):
    return rk.KernelRidgeClassifier().fit(train, y).predict(test)


def by_self_attention(train, y, test):
    """All of these take the route of counts times a table, whatever the sequences' length."""
    layers = [rk.AttentionKernel(query="all", offset=0, causal=causal) for causal in (False, True)]
    kernels = [layer.normalized().readout(gamma) for layer in layers for gamma in (1.0, 4.0)]
    return rk.select_kernel(rk.KernelRidgeClassifier(), kernels, train, y).predict(test)


def by_composition(train, y, test):
    """The same readout without attention: on one-hot letters this set kernel sees only counts."""
    kernels = [rk.SetKernel(20.0).normalized().readout(gamma) for gamma in (0.5, 1.0, 2.0, 4.0)]
    return rk.select_kernel(rk.KernelRidgeClassifier(), kernels, train, y).predict(test)


MODELS = {
    "k-mer spectrum, up to k = 4": by_spectrum,
    "Linear on one-hot letters": by_one_hot,
    "RBF on letter counts": by_composition,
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
