import os
import re
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from child_process import COMMAND, python, reported, run

import rfkernels as rk
from rfkernels import _cli

X = rk.datasets.sphere_sequences(7, n_keys=3, d=3)
Y = rk.datasets.sphere_sequences(5, n_keys=3, d=3, seed=1)
LENGTHS = np.array([2, 4, 3, 2, 4, 3, 4])
MASK = np.arange(4) < LENGTHS[:, np.newaxis]
RAGGED = [x[:length] for x, length in zip(X, LENGTHS, strict=True)]
BIAS = np.arange(9.0).reshape(3, 3) / 9


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", Y)
    np.save("bias.npy", BIAS)


def main(line):
    try:
        return _cli.main(shlex.split(line))
    except SystemExit as stop:
        return stop.code


def gram(line):
    assert main(f"gram {line} -o out.npy --quiet") == 0
    return np.load("out.npy")


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ("", rk.AttentionKernel()),
        ("--kernel biased", rk.BiasedAttentionKernel()),
        ("--kernel biased --bias -2.5", rk.BiasedAttentionKernel(-2.5)),
        ("--kernel exp", rk.ExpAttentionKernel()),
        ("--kernel exp --bias bias.npy", rk.ExpAttentionKernel(BIAS)),
        ("--kernel set --gamma 0.3", rk.SetKernel(0.3)),
        ("--kernel mlp --n-jobs -1", rk.MLPKernel()),
        (
            "--weight-variance 0.5 --offset 0 --query mean",
            rk.AttentionKernel(weight_variance=0.5, offset=0, query="mean"),
        ),
        ("--width 9 --seed 3 --head-dim 2", rk.AttentionKernel().finite(9, seed=3, head_dim=2)),
        ("--kernel mlp --width 9", rk.MLPKernel().finite(9)),
        ("--ntk --query last", rk.AttentionKernel(query="last").ntk()),
        ("--kernel mlp --ntk --width 9 --seed 1", rk.MLPKernel().ntk().finite(9, seed=1)),
        (
            "--kernel smooth --activation erf --bias 1 --tol 1e-4 --ntk",
            rk.SmoothAttentionKernel("erf", 1.0, tol=1e-4).ntk(),
        ),
        ("--kernel softmax --seed 2", rk.SoftmaxAttentionKernel(seed=2)),
        ("--kernel softmax --width 9 --ntk", rk.SoftmaxAttentionKernel(width=9).ntk()),
    ],
)
def test_options_mean_what_they_mean_in_python(options, kernel, capsys):
    # To a file as well: in memory, a finite kernel's last bit depends on the number of threads.
    np.testing.assert_array_equal(gram(f"x.npy {options}"), kernel(X, out="square.npy"))
    np.testing.assert_array_equal(gram(f"x.npy y.npy {options}"), kernel(X, Y, out="cross.npy"))
    assert capsys.readouterr() == ("", "")


def test_float32():
    expected = rk.AttentionKernel()(X, dtype=np.float32)
    np.testing.assert_array_equal(gram("x.npy --dtype float32"), expected, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("arrays", "meaning"),
    [
        ({"tokens": X}, X),
        ({"tokens": np.where(MASK[..., None], X, np.nan), "mask": MASK}, RAGGED),
        ({"tokens": X[:, ::-1], "mask": MASK[:, ::-1].astype(int)}, [x[::-1] for x in RAGGED]),
        ({"tokens": X, "lengths": LENGTHS}, RAGGED),
        ({"tokens": np.concatenate(RAGGED), "lengths": LENGTHS.astype(np.uint64)}, RAGGED),
    ],
    ids=["plain", "mask", "padded in front", "lengths", "packed"],
)
def test_archives(save, arrays, meaning):
    save("in.npz", **arrays)
    np.testing.assert_array_equal(gram("in.npz"), rk.AttentionKernel()(meaning))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "tokens",
    [np.asfortranarray(X), X.astype(">f4"), X.astype("f2"), (9 * X).astype("i1"), X > 0, X[:0]],
    ids=["fortran", "big-endian", "half", "integers", "booleans", "no sequences"],
)
def test_layouts_and_types(tokens, version):
    with open("in.npy", "wb") as file:
        np.lib.format.write_array(file, tokens, version)
    np.testing.assert_array_equal(gram("in.npy"), rk.AttentionKernel()(tokens.astype(float)))


def test_the_mlp_kernel_reads_a_table():
    np.save("in.npy", X[:, 0])
    np.testing.assert_array_equal(gram("in.npy --kernel mlp"), rk.MLPKernel()(X[:, 0]))


def with_nan():
    tokens = X.copy()
    tokens[3, 1, 0] = np.nan
    return tokens


@pytest.mark.parametrize(
    ("line", "arrays", "status", "message"),
    [
        ("absent.npy", None, 1, "absent.npy: No such file"),
        (".", None, 1, "not a regular file"),
        ("'two\nlines'", None, 1, "two lines: No such file"),
        ("in.npz", {"tokens": with_nan()}, 1, r"in.npz: tokens\[3, 1, 0\] is NaN"),
        ("in.npz", {"tokens": X[0]}, 1, "ambiguous"),
        ("in.npz", {"tokens": X[0, 0]}, 1, r"must have shape \(n, tokens, d\)"),
        ("in.npz", {"tokens": X[None]}, 1, "at most the axes"),
        ("in.npz", {"tokens": X[:, :1]}, 1, "Sequence 0 .* no keys"),
        ("in.npz", {"tokens": X + 0j}, 1, "complex"),
        ("in.npz", {"tokens": X.astype(str)}, 1, "expected real numbers"),
        ("in.npz", {"a": X, "b": X}, 1, "expected 'tokens'.*found 'a', 'b'"),
        ("in.npz", {}, 1, "found nothing"),
        ("in.npz", {"tokens": X, "masks": MASK}, 1, "role of 'masks' is unknown"),
        ("in.npz", {"tokens": X, "mask": MASK, "lengths": LENGTHS}, 1, "'mask' or 'lengths'"),
        ("in.npz", {"tokens": X, "mask": MASK[1:]}, 1, "mask must have shape"),
        ("in.npz", {"tokens": X, "mask": MASK & False}, 1, "Sequence 0 .* no tokens"),
        ("in.npz", {"tokens": X, "lengths": LENGTHS + 1}, 1, r"lengths\[1\] is 5"),
        ("in.npz", {"tokens": X, "lengths": LENGTHS - 2}, 1, r"lengths\[0\] is 0"),
        ("in.npz", {"tokens": X, "lengths": LENGTHS / 1}, 1, "lengths must be integers"),
        ("in.npz", {"tokens": X, "lengths": LENGTHS[1:]}, 1, "6 lengths for 7 sequences"),
        ("in.npz", {"tokens": X[0], "lengths": LENGTHS}, 1, "lengths sum to 22"),
        ("in.npz", {"tokens": X[0, 0], "lengths": LENGTHS}, 1, r"or \(total, d\)"),
        ("in.npz --kernel exp", {"tokens": 7 * X}, 1, "overflow"),
        ("in.npz --kernel mlp", {"tokens": X, "lengths": LENGTHS}, 1, "length"),
        ("x.npy in.npz", {"tokens": X[..., :2]}, 1, "d=3, but Y has d=2"),
        ("x.npy --weight-variance 0", None, 1, "weight_variance must be"),
        ("x.npy --offset nan", None, 1, "offset must be"),
        ("x.npy --n-jobs 0", None, 1, "n_jobs"),
        ("x.npy --width 0", None, 1, "width"),
        ("x.npy --bias 2", None, 1, "--bias does not apply to --kernel attention"),
        ("x.npy --kernel mlp --width 3 --head-dim 2", None, 1, "--head-dim does not apply"),
        ("x.npy --kernel biased --bias y.npy", None, 1, "bias must be"),
        ("x.npy --activation erf", None, 1, "--activation does not apply"),
        ("x.npy --kernel smooth --activation relu", None, 1, "one of 'gelu'"),
        ("x.npy --ntk --width 3 --head-dim 2", None, 1, "no tangent kernel with head_dim"),
        ("x.npy --seed 1", None, 1, "--seed needs --width"),
        ("x.npy -o absent/out.npy", None, 1, "absent: No such folder"),
        ("x.npy -o .", None, 1, "Is a folder"),
        ("x.npy y.npy -o ./y.npy", None, 1, "is an input too"),
        ("x.npy --kernel rbf", None, 2, "invalid choice"),
        ("x.npy --width many", None, 2, "invalid int"),
        ("", None, 2, "required: X.*rfkernels gram --help"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    line, arrays, status, message, capsys, tmp_path
):
    if arrays is not None:
        np.savez("in.npz", **arrays)
    (tmp_path / "out.npy").write_bytes(b"earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(f"gram -o out.npy {line}") == status
    output, errors = capsys.readouterr()
    assert output == ""
    assert re.fullmatch(f"rfkernels: error: .*{message}.*\n", errors)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_pipe_is_refused_without_waiting(capsys):
    os.mkfifo("pipe")
    assert main("gram pipe -o out.npy") == 1
    assert "not a regular file" in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(tmp_path, capsys):
    (tmp_path / "out.npy.partial").write_bytes(b"from another run")
    gram("x.npy")
    assert re.fullmatch("rfkernels: warning: .*from the beginning\n", capsys.readouterr().err)


@pytest.mark.parametrize("command", ["", "gram", "demo"])
def test_version(command, capsys):
    assert main(f"{command} --version") == 0
    assert capsys.readouterr().out == f"rfkernels {rk.__version__}\n"


def test_no_command_is_misuse(capsys):
    assert main("") == 2
    assert "rfkernels --help" in capsys.readouterr().err


def test_the_examples_in_the_help_run(capsys):
    np.save("train.npy", X)
    np.savez("train.npz", tokens=X, mask=MASK)
    np.savez("test.npz", tokens=Y)
    with open("molecules.csv", "w") as file:
        file.write("molecule,x,active\na,0.5,1\na,1.5,1\n")
    assert main("gram --help") == 0
    examples = re.findall("^  rfkernels (gram .*)", capsys.readouterr().out, re.MULTILINE)
    assert examples
    assert [main(example) for example in examples] == [0] * len(examples)


@pytest.mark.parametrize(("line", "plot"), [("", "rfkernels-demo.png"), ("--plot a.png", "a.png")])
def test_demo_is_told_where_to_plot(monkeypatch, line, plot):
    calls = []
    monkeypatch.setitem(sys.modules, "rfkernels._cli.demo", SimpleNamespace(run=calls.append))
    assert main(f"demo {line}") == 0
    assert calls == [plot]


def test_a_real_run_writes_progress_to_standard_error_only():
    status, output, errors = run([*COMMAND, "gram", "x.npy", "-o", "out.npy"])
    assert (status, output) == (0, "")
    assert "100%" in errors
    np.testing.assert_array_equal(np.load("out.npy"), rk.AttentionKernel()(X))


def test_a_real_failure_has_a_status_and_no_traceback():
    outcome = run([*COMMAND, "gram", "absent.npy", "-o", "out.npy"])
    assert outcome == (1, "", "rfkernels: error: absent.npy: No such file or directory\n")


def test_gram_loads_nothing_it_does_not_need():
    source = """
        from rfkernels._cli import main
        main("gram x.npy -o out.npy -q".split())
        report(loaded=sorted({"sklearn", "matplotlib", "dask"} & set(sys.modules)))
    """
    assert reported(python(source)) == {"loaded": []}


def test_transformers_and_single_tokens(tmp_path, capsys):
    X = rk.datasets.sphere_sequences(3, n_keys=2, d=2)
    np.save(tmp_path / "x.npy", X)
    deep = rk.TransformerKernel(2, attention="exp", score_scale=0.5, attention_gain=2, mlp_gain=3)
    flags = "--depth 2 --attention exp --score-scale 0.5 --attention-gain 2 --mlp-gain 3"

    def run(options):
        paths = [str(tmp_path / "x.npy"), "-o", str(tmp_path / "k.npy")]
        return _cli.main(["gram", *paths, "-q", *options.split()])

    for options, expected in {
        f"--kernel transformer {flags} --ntk": deep.ntk()(X),
        f"--kernel transformer {flags} --width 8 --heads 2 --ntk": deep.finite(8, heads=2).ntk()(X),
        "--kernel transformer --causal --pooling first": rk.TransformerKernel(
            causal=True, pooling="first"
        )(X),
        "--query all --causal --per-token": rk.AttentionKernel(query="all", causal=True)(
            rk.PerToken(X)
        ),
    }.items():
        assert run(options) == 0
        np.testing.assert_allclose(np.load(tmp_path / "k.npy"), expected, atol=1e-12)
    for options, message in {
        "--per-token": "needs --query all",
        "--depth 2": "--depth does not apply",
        "--kernel transformer --per-token --pooling last": "--pooling does not apply",
    }.items():
        assert run(options) == 1
        assert message in capsys.readouterr().err
