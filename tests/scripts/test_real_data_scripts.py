"""The demo, the text example and the accuracy benchmark. None downloads anything here."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import rfkernels as rk
from rfkernels._cli import demo

ROOT = Path(__file__).parents[2]


def load_script(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def example():
    return load_script("examples/classify_text.py")


@pytest.fixture
def benchmark_script():
    return load_script("benchmarks/real_data.py")


def embed_letters(texts, model_name=None):
    return rk.Sequences([np.eye(32)[[ord(letter) % 32 for letter in text]] for text in texts])


@pytest.fixture
def small_demo(monkeypatch):
    X, y = rk.datasets.digit_sequences()
    monkeypatch.setattr(rk.datasets, "digit_sequences", lambda: (X[:300], y[:300]))
    monkeypatch.setattr(demo, "_IMAGES_COMPARED", 30)


@pytest.mark.usefixtures("small_demo")
@pytest.mark.slow
def test_the_demo_classifies_converges_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    demo.run(tmp_path / "demo.png")
    printed = capsys.readouterr().out
    accuracies = [float(number) for number in re.findall(r"([\d.]+)% ±", printed)]
    slopes = [float(number) for number in re.findall(r"\d +(-[\d.]+)$", printed, re.MULTILINE)]
    assert len(accuracies) == 8
    assert min(accuracies) > 90
    assert len(slopes) == 5
    assert max(slopes) < -0.25
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("small_demo")
@pytest.mark.slow
def test_the_demo_goes_on_without_matplotlib(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    demo.run(tmp_path / "demo.png")
    assert re.search(r"slope.*No plot.*pip install matplotlib", capsys.readouterr().out, re.DOTALL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("separate_test_file", [False, True])
def test_the_example_classifies_a_file(
    example, separate_test_file, rng, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(example, "embed", embed_letters)
    lines = [
        f"{label}\t{''.join(rng.choice(list(letters), size=rng.integers(5, 9)))}\n"
        for label, letters in [("early", "abcdé"), ("late", "vwxyz")] * 25
    ]
    (tmp_path / "train").write_text("\n".join(lines), encoding="utf-8")
    (tmp_path / "test").write_text("early abba\nlate xyz zy\nlate dad\nlate wax wy", "utf-8-sig")
    test = ["--test", str(tmp_path / "test")] if separate_test_file else []
    example.main([str(tmp_path / "train"), *test])
    expected = "4 held-out texts: 75.0%" if separate_test_file else "10 held-out texts: 100.0%"
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        (b"0 fine\n1\n", "Line 2 of"),
        (b"0 caf\xe9 noir\n", "try --encoding latin-1"),
        (b"0 one\n1 two\n", r'pip install ".[text]"'),
    ],
)
def test_the_example_explains_a_failure(example, content, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    if content is not None:
        (tmp_path / "texts").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        example.main([str(tmp_path / "texts")])
    assert message in capsys.readouterr().err


def test_a_weak_query_goes_in_front_of_all_tokens(example):
    X = [np.array([[3.0, 0.0], [0.0, 4.0]]), np.zeros((1, 2))]
    first, blank = example.with_weak_query(X, share=0.6)
    np.testing.assert_allclose(first, [[0.36, 0.48, 0.8], [3, 0, 0], [0, 4, 0]])
    np.testing.assert_allclose(blank, [[0, 0, 0.8], [0, 0, 0]])


@pytest.mark.slow
def test_the_benchmark_runs(benchmark_script, capsys):
    benchmark_script.main(["--tiny"])
    printed = capsys.readouterr().out
    accuracies = dict(re.findall(r"^\| ([^|]+) \| ([\d.]+) ±", printed, re.MULTILINE))
    assert list(accuracies) == list(benchmark_script.contenders())
    assert float(accuracies["attention"]) > 85
    assert printed.count("Gram matrix in") == len(accuracies)


def test_nothing_held_out_is_used_for_tuning_or_training(benchmark_script, tmp_path, monkeypatch):
    monkeypatch.setitem(benchmark_script.EXAMPLE, "embed", embed_letters)
    train, test = tmp_path / "train", tmp_path / "test"
    train.write_text("".join(f"{i % 2} {'a' * (i % 20 + 1)}\n" for i in range(30)))
    test.write_text("0 a\n1 b\n")
    data = benchmark_script.trec(train, test, tmp_path / "cache", n_tuning=4)
    assert data.X.lengths.tolist() == [*range(2, 21), 1, 1]  # Each text once.

    tuning, splits = data.split()
    held_out = [i for pairs in splits.values() for _, held in pairs for i in held]
    assert sorted([*tuning, *held_out]) == list(range(21))
    for pairs in splits.values():
        for training, held in pairs:
            assert set(training) == set(range(19)) - set(held)

    monkeypatch.setitem(benchmark_script.EXAMPLE, "embed", None)
    cached = benchmark_script.trec(train, test, tmp_path / "cache")
    assert np.array_equal(cached.X.tokens, data.X.tokens)


def letter_vectors():
    table = np.random.default_rng(0).standard_normal((26, 6))
    return list, lambda letters: table[[ord(letter) - ord("a") for letter in letters]]


@pytest.fixture
def pair_files(rng, tmp_path):
    """Pairs of words, which are as related as the second has the first one's letter often."""
    for name in ("train", "test"):
        lines = ["sentence_A\tsentence_B\trelatedness_score\tentailment_judgment"]
        for letters in rng.choice(list("abcd"), (150, 9)):
            count = np.sum(letters[1:] == letters[0])
            lines.append(f"{letters[0]}\t{''.join(letters[1:])}\t{count}\t{count > 1}")
        (tmp_path / name).write_text("\r\n".join(lines), "utf-8-sig")
    return [str(tmp_path / name) for name in ("train", "test")]


@pytest.mark.slow
def test_the_example_relates_sentences(pair_files, tmp_path, capsys, monkeypatch):
    example = load_script("examples/sentence_pairs.py")
    monkeypatch.setattr(example, "word_vectors", letter_vectors)
    example.main([*pair_files, "--output", str(tmp_path / "shares.png")])
    error, accuracy = re.findall(r"(?:error|accuracy) ([\d.]+)", capsys.readouterr().out)
    assert float(error) < 0.05  # The variance is 1.5.
    assert float(accuracy) > 90
    assert (tmp_path / "shares.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_names_the_columns_that_pairs_need(tmp_path, capsys):
    (tmp_path / "pairs").write_text("sentence_A,sentence_B\na,b\n")
    with pytest.raises(SystemExit, match="1"):
        load_script("examples/sentence_pairs.py").main([str(tmp_path / "pairs")] * 2)
    assert "relatedness_score, entailment_judgment, with tabs" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_of_queries_runs(pair_files, capsys, monkeypatch):
    example, script = map(load_script, ["examples/sentence_pairs.py", "benchmarks/real_queries.py"])
    monkeypatch.setattr(example, "word_vectors", letter_vectors)
    script.compare(*example.load(*pair_files, 150), n_tuning=100, budget=4)
    errors = dict(re.findall(r"^\| ([^|]+) \| ([\d.]+) ±", capsys.readouterr().out, re.MULTILINE))
    assert list(errors) == [*script.FAMILIES, '`"auto"`']
    assert float(errors["RBF set kernel"]) > 0.5 > 10 * float(errors["Biased attention"])
