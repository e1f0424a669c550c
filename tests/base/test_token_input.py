"""The forms in which `Tokens` take ids, text and tables, and what they refuse."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rfkernels as rk
from rfkernels.exceptions import InputError

TABLE = np.arange(12.0).reshape(4, 3)


def spelled(tokens):
    return [each.tolist() for each in tokens]


@pytest.mark.parametrize(
    "ids",
    [
        [[3, 0], [1, 1]],
        ((3, 0), (1, 1)),
        np.array([[3, 0], [1, 1]], np.uint8),
        np.array([[3, 1], [0, 1]]).T,
        np.array([[3.0, 0.0], [1.0, 1.0]]),
        [np.array([3, 0], np.uint64), np.array([1, 1], np.int16)],
        pd.Series([[3, 0], [1, 1]]),
        pd.DataFrame([[3, 0], [1, 1]]),
        pl.Series([[3, 0], [1, 1]]),
    ],
)
def test_forms_of_ids(ids):
    X = rk.Tokens(ids, TABLE)
    assert spelled(X) == [[3, 0], [1, 1]]
    assert X.shape == (2, 2, 3)
    assert np.array_equal(X.tokens, TABLE[[3, 0, 1, 1]])


@pytest.mark.parametrize(
    "form",
    [list, tuple, np.array, pd.Series, pl.Series, lambda text: [list(each) for each in text]],
)
def test_forms_of_text(form):
    assert spelled(rk.Tokens(form(["GAT", "TA"]))) == [["G", "A", "T"], ["T", "A"]]
    expected = rk.AttentionKernel()([np.eye(3)[[1, 0, 2]], np.eye(3)[[2, 0]]])
    np.testing.assert_allclose(rk.AttentionKernel()(form(["GAT", "TA"])), expected)


@pytest.mark.parametrize("form", [dict, lambda table: pd.DataFrame(table).T])
def test_embeddings_by_name(form):
    X = rk.Tokens(["ba", "a"], form({"b": [1, 2], "a": [3, 4]}), positions=[[10, 0], [0, 10]])
    assert X.tokens.tolist() == [[11, 2], [3, 14], [13, 4]]
    assert spelled(X) == [["b", "a"], ["a"]]


@pytest.mark.parametrize("mask", [[[0, 1, 1], [1, 1, 1]], np.array([[0, 1, 1], [1, 1, 1]], bool)])
def test_padding_is_dropped_and_takes_no_position(mask):
    X = rk.Tokens.from_padded([[-100, 2, 0], [1, 2, 3]], mask, TABLE, positions=100 * np.eye(3))
    assert np.array_equal(X.tokens, TABLE[[2, 0, 1, 2, 3]] + 100 * np.eye(3)[[0, 1, 0, 1, 2]])
    assert spelled(rk.Tokens.from_padded([[4, 0], [5]], [[1, 0], [1]])) == [[4], [5]]


def test_selections_pickles_and_copies():
    ids, table = np.array([[0, 1], [2, 3], [1, 1]]), TABLE.copy()
    X = rk.Tokens(ids, table, positions=np.ones((2, 3)))
    ids[:], table[:] = 0, 0
    assert X[-1].tolist() == [1, 1]
    for part in (X[[2, 0]], X[::-2], X[[2, 0], ...]):
        assert spelled(part) == [[1, 1], [0, 1]]
        assert np.array_equal(rk.Sequences(part)[1], TABLE[:2] + 1)
    assert np.array_equal(pickle.loads(pickle.dumps(X)).tokens, X.tokens)
    assert repr(X) == "<Tokens: n=3, d=3, with positions, 6 tokens in all>"


@pytest.mark.parametrize(
    "kernel", [rk.AttentionKernel(query="all"), rk.MLPKernel(), rk.SetKernel()]
)
def test_no_sequences(kernel):
    X = rk.Tokens(["ab", "bc"])
    assert kernel(X[:0], X).shape == kernel(rk.Tokens([]), X).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ACGT"], r"For one sequence, write \[ids\]"),
        ([[1, 2, 3]], "Sequence 0 of ids is 1, but ids must be an integer array"),
        ([np.ones((2, 3, 1), int)], r"Sequence 0 of ids has shape \(3, 1\)"),
        ([["AC", ""]], "Sequence 1 of ids has no tokens"),
        ([["AC", None]], "Sequence 1 of ids is None"),
        ([pd.Series(["AC", np.nan])], "Sequence 1 of ids is nan"),
        ([["AC", ["A"]]], "Sequence 1 of ids is not in the form of the first"),
        ([[["a", "b"], ["c", None]]], "Token 1 of sequence 1 of ids is None"),
        ([[[1, 2], ["c"]]], "Token 0 of sequence 1 of ids is 'c'"),
        ([np.array([[1, -100]])], "Token 1 of sequence 0 of ids is -100.*from_padded"),
        ([np.array([[1, np.nan]])], "Token 1 of sequence 0 of ids is nan"),
        ([[[1, 0.5]]], "is 0.5"),
        ([{"input_ids": [[1]]}], "Tokens.from_padded"),
        ([pd.DataFrame({"peptide": ["AC"]})], "Pass the column itself"),
        ([[[0], [1, 4]], TABLE], "Token 1 of sequence 1 of ids is 4. The embeddings have 4 rows"),
        ([["AX"], {"A": [1.0]}], "Token 1 of sequence 0 of ids is 'X'"),
        ([np.array([["AC"], ["GT"]])], "Pass the column itself"),
        ([np.ma.masked_equal([[1, 2], [1, 0]], 0)], "masked entries"),
        ([[[0, 1], [1, 0]], [[1, 1], [1, 0]]], "embeddings looks like a mask"),
        ([["A"], {"A": [1], None: [2]}], "only text, or only ids"),
        ([["AC"], TABLE], "Text needs embeddings that map each symbol"),
        ([[[0]], TABLE[0]], r"embeddings must have shape \(rows, d\)"),
        ([[[0]], [[1.0], [np.inf]]], r"embeddings\[1, 0\] is NaN or infinite"),
        ([["A"], pd.DataFrame(TABLE, list("ABCA"))], "several rows for the symbol A"),
    ],
)
def test_bad_ids_and_embeddings(arguments, message):
    with pytest.raises(InputError, match=message):
        rk.Tokens(*arguments)


def test_bad_positions_and_masks():
    with pytest.raises(
        InputError, match="Sequence 1 of ids has 5 tokens, but positions has only 4"
    ):
        rk.Tokens(["AC", "ACGTA"], positions=TABLE)
    with pytest.raises(InputError, match="the embeddings' width, 3, but has 2"):
        rk.Tokens([[0]], TABLE, positions=np.eye(2))
    with pytest.raises(InputError, match=r"mask\[0\] must hold True or False"):
        rk.Tokens.from_padded([[1, 1]], [[7, 4]])
    with pytest.raises(InputError, match="Sequence 1 of ids has no tokens"):
        rk.Tokens.from_padded([[1], [1]], [[1], [0]])


@pytest.mark.parametrize(
    ("other", "found"),
    [
        (rk.Tokens([[0, 1]]), "one-hot ids"),
        (np.ones((1, 2, 2)), "vectors"),
        (rk.Tokens(["ab"], positions=np.eye(2)), "one-hot text with positions of width 2"),
    ],
)
def test_tokens_without_a_dot_product(other, found):
    with pytest.raises(InputError, match=f"X are one-hot text, but those of Y are {found}"):
        rk.AttentionKernel()(["ab"], other)


@pytest.mark.parametrize(
    "X",
    [
        [["0.5", "1"], ["2", "3e4"]],
        [["ACGT"], ["GT"]],
        "ACGT",
        [b"AC", b"GT"],
        pd.DataFrame({"name": ["a", "b"], "peptide": ["AC", "GT"]}),
    ],
)
def test_text_that_is_likely_a_mistake(X):
    with pytest.raises(InputError, match=r"holds text, but not as .* rk\.Tokens\(X\)"):
        rk.AttentionKernel(query="mean")(X)


def test_a_tokenizers_whole_output():
    with pytest.raises(InputError, match=r"Tokens\.from_padded"):
        rk.AttentionKernel()({"input_ids": [[1, 2]], "attention_mask": [[1, 1]]})


@pytest.mark.parametrize("side", [slice(None), slice(None, None, -1)])
def test_padded_ids_need_their_mask(side, rng):
    ids, mask = rng.integers(20, size=(30, 9)), np.arange(9) < rng.integers(3, 10, (30, 1))
    with pytest.raises(InputError, match="looks padded with the id 50256"):
        rk.Tokens(padded := np.where(mask, ids, 50256)[:, side])
    assert rk.Tokens.from_padded(padded, np.ones_like(mask)).lengths.min() == 9
    for real in (np.sort(ids % 4)[:, side], np.column_stack([ids, [99] * 30])[:, side]):
        assert spelled(rk.Tokens(real)) == real.tolist()


def test_a_string_among_words_is_one_query():
    assert spelled(rk.CrossSequences(["cat", "a"], [["the", "cat"], ["a"]]).queries) == [
        ["cat"],
        ["a"],
    ]
    assert spelled(rk.CrossSequences(["at", "a"], ["cat", "a"]).queries) == [["a", "t"], ["a"]]


def test_room_follows_neither_the_longest_word_nor_a_wide_type():
    assert len(pickle.dumps(rk.Tokens([["a"] * 1000, ["x" * 1000]]))) < 50_000
    table = np.ones((1000, 10)) / 4  # As a float32 tensor arrives.
    assert len(pickle.dumps(rk.Tokens([[0]], table))) < 0.6 * table.nbytes
