"""Classify short texts with an attention kernel on their token embeddings.

Each line of the file is a label, white space, and a text. This needs the "text" extra, and
downloads a 90 MB model the first time.

    python examples/classify_text.py train.txt
    python examples/classify_text.py train.txt --test test.txt --encoding latin-1
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import rfkernels as rk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 64
TUNING_SIZE = 1000
QUERY_SHARE = 0.1
# A negative bias favours the tokens that are least like the text as a whole.
KERNELS = [
    rk.ExpAttentionKernel(bias, weight_variance=variance, offset=0.0)
    for variance in (1.5, 2.5)
    for bias in (0.0, -25.0)
]


def read_labelled(path, encoding="utf-8"):
    """Return the texts and the labels of a file of `label text` lines."""
    try:
        content = Path(path).read_text(encoding=encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} at byte {error.start}; try --encoding latin-1."
        ) from None
    content = content.removeprefix("\ufeff").removeprefix("\xef\xbb\xbf")  # A byte-order mark.
    texts, labels = [], []
    for number, line in enumerate(content.split("\n"), start=1):
        fields = line.split(maxsplit=1)
        if len(fields) == 1:
            raise ValueError(f"Line {number} of {path} needs a label and a text, got {line!r}.")
        if fields:
            labels.append(fields[0])
            texts.append(fields[1].strip())
    if not texts:
        raise ValueError(f"{path} is empty.")
    return texts, np.array(labels)


def embed(texts, model_name=MODEL):
    """Return the model's last layer for each token of each text."""
    try:
        import torch
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise ImportError(f'{error}. In a clone of rfkernels, run: pip install ".[text]"') from None

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name).eval()
    lengths = np.array([len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]])
    if lengths.max() > tokenizer.model_max_length:
        raise ValueError(
            f"Text {lengths.argmax() + 1} has {lengths.max()} tokens, but the model reads at most "
            f"{tokenizer.model_max_length}."
        )

    sequences = [None] * len(texts)
    by_length = np.argsort(lengths)  # Texts of like length need little padding.
    for start in range(0, len(texts), BATCH_SIZE):
        rows = by_length[start : start + BATCH_SIZE]
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        with torch.inference_mode():
            hidden = model(**batch).last_hidden_state
        embedded = rk.Sequences.from_padded(hidden, batch["attention_mask"])
        for row, tokens in zip(rows, embedded, strict=True):
            sequences[row] = tokens
    return rk.Sequences(sequences)


def with_weak_query(X, share=QUERY_SHARE):
    """Put a unit query in front of each sequence: `share` of the mean token's direction.

    The rest of the query lies along a new coordinate, which no key has. So all queries are nearly
    alike, and steer the attention through the bias without making sequences look unrelated.
    """
    directions = normalize([tokens.mean(axis=0) for tokens in X])
    sequences = [np.pad(tokens, [(1, 0), (0, 1)]) for tokens in X]
    for sequence, direction in zip(sequences, directions, strict=True):
        sequence[0] = np.append(share * direction, (1 - share**2) ** 0.5)
    return rk.Sequences(sequences)


def classify(X_train, y_train, X_test):
    """Choose a kernel on a subsample, fit it on all the training data, and predict."""
    preprocess = make_pipeline(
        rk.preprocessing.UnitTokens(),
        rk.preprocessing.PositionalEncoding(),
        rk.preprocessing.UnitTokens(center=False),
    )
    train = with_weak_query(preprocess.fit_transform(X_train))
    test = with_weak_query(preprocess.transform(X_test))
    some = np.random.default_rng(0).permutation(len(train))[:TUNING_SIZE]
    chosen = rk.select_kernel(rk.KernelRidgeClassifier(), KERNELS, train[some], y_train[some])
    print(f"Chosen by leave-one-out: {chosen.kernel_!r}", flush=True)
    return rk.KernelRidgeClassifier(chosen.kernel_).fit(train, y_train).predict(test)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", help="the labelled texts to learn from")
    parser.add_argument("--test", help="the texts to test on; by default a fifth of the first file")
    parser.add_argument("--encoding", default="utf-8", help="of both files (default: utf-8)")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name, or a folder")
    args = parser.parse_args(argv)

    try:
        texts, labels = read_labelled(args.path, args.encoding)
        if args.test:
            test_texts, test_labels = read_labelled(args.test, args.encoding)
        else:
            texts, test_texts, labels, test_labels = train_test_split(
                texts, labels, test_size=0.2, random_state=0
            )
        X = embed(texts + test_texts, args.model)
        predicted = classify(X[: len(texts)], labels, X[len(texts) :])
    except (ImportError, LookupError, MemoryError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")

    correct = predicted == test_labels
    standard_error = correct.std() / len(correct) ** 0.5
    print(f"Accuracy on {len(correct)} held-out texts: {correct.mean():.1%} ± {standard_error:.1%}")


if __name__ == "__main__":
    main()
