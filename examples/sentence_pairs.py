"""Learn how two sentences relate: the first is the query, and the words of the second are the keys.

The files are those of SICK (Marelli and others, 2014), with tabs between the columns sentence_A,
sentence_B, relatedness_score and entailment_judgment. This needs the extras "text" and "plot", and
downloads a 90 MB model the first time.

    python examples/sentence_pairs.py SICK_train.txt SICK_test_annotated.txt
"""

import argparse
import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

import rfkernels as rk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DIMENSION = 64
COLUMNS = ("sentence_A", "sentence_B", "relatedness_score", "entailment_judgment")


class Pairs(NamedTuple):
    X: rk.CrossSequences
    relatedness: np.ndarray
    entailment: np.ndarray
    sentences: list  # The words of both.


def read_rows(path, n):
    """At most `n` of the file's rows, at random, since like pairs stand together."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    if not rows or not all(row.get(column) for row in rows for column in COLUMNS):
        raise ValueError(f"Every row of {path} needs {', '.join(COLUMNS)}, with tabs between.")
    return [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:n]]


def word_vectors():
    """A function that splits a text into words, and one that gives their static vectors."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    table = AutoModel.from_pretrained(MODEL).get_input_embeddings().weight.detach().double().numpy()
    return tokenizer.tokenize, lambda words: table[tokenizer.convert_tokens_to_ids(words)]


def load(train_path, test_path, n):
    """The training and the test pairs. Only the training words decide the reduction."""
    parts = [read_rows(path, n) for path in (train_path, test_path)]
    split, embed = word_vectors()
    texts = [[(split(row[COLUMNS[0]]), split(row[COLUMNS[1]])) for row in rows] for rows in parts]
    known = embed(sorted({word for first, second in texts[0] for word in first + second}))
    reduction = PCA(min(DIMENSION, *known.shape), svd_solver="full").fit(known)

    def vectors(words):
        return normalize(reduction.transform(embed(words)))

    for rows, sentences in zip(parts, texts, strict=True):
        queries = normalize([vectors(first).mean(axis=0) for first, _ in sentences])
        X = rk.CrossSequences(queries, [vectors(second) for _, second in sentences])
        scores, judgments = (np.array([row[column] for row in rows]) for column in COLUMNS[2:])
        yield Pairs(X, scores.astype(float), judgments, sentences)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--pairs", type=int, default=2000, help="of each file (default: 2000)")
    parser.add_argument("--output", type=Path, default="shares.png", help="default: shares.png")
    args = parser.parse_args(argv)
    try:
        train, test = load(args.train, args.test, args.pairs)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")

    model = rk.select_kernel(rk.KernelRidge(), "auto", train.X, train.relatedness)
    error = np.mean((model.predict(test.X) - test.relatedness) ** 2)
    print(f"Relatedness: mean squared error {error:.3f}, by {model.kernel_!r}", flush=True)

    classifier = rk.KernelRidgeClassifier(probability=True)
    classifier = rk.select_kernel(classifier, "auto", train.X, train.entailment)
    accuracy = classifier.score(test.X, test.entailment)
    loss = log_loss(test.entailment, classifier.predict_proba(test.X), labels=classifier.classes_)
    print(f"Entailment: accuracy {accuracy:.1%}, log loss {loss:.3f}, by {classifier.kernel_!r}")

    # Only a kernel that is a mean over keys has exact shares, which costs some accuracy.
    plain = [rk.BiasedAttentionKernel(bias, offset=2.0) for bias in (-8.0, -4.0, 4.0, 8.0)]
    model = rk.select_kernel(rk.KernelRidge(), plain, train.X, train.relatedness)
    first, second = test.sentences[0]
    ax = rk.plot.explanation(model.explain(test.X[:1])[0], second)
    ax.set_title(f"Relatedness to: {' '.join(first)}", fontsize="medium", wrap=True)
    ax.figure.set_size_inches(6.4, 3.4)
    ax.figure.savefig(args.output, dpi=100)
    print(f"Wrote each word's share of one prediction to {args.output}.")


if __name__ == "__main__":
    main()
