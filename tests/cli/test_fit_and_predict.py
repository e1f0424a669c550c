"""From a table to predictions, against the same steps in Python."""

import io
import re
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline

import rfkernels as rk
from rfkernels import _cli
from rfkernels.preprocessing import StandardTokens, UnitTokens

rng = np.random.default_rng(0)
X = [rng.normal(size=(length, 3)) * [1, 100, 0.01] for length in rng.integers(2, 5, size=30)]
VALUES = np.array([np.mean(x[:, 0] ** 2) for x in X])
CLASSES = np.where(VALUES > 0.8, "high", "low")
IDS = [f"m{i}" for i in range(len(X))]
SCALE = StandardTokens(length=1).fit(X)
FIT = "fit train.csv --by molecule --label label -o model.npz"
PREDICT = "predict model.npz new.csv --by molecule"


def table(labels=None, ids=IDS):
    lengths = list(map(len, X))
    frame = pd.DataFrame(np.concatenate(X), columns=["x", "y", "z"])
    frame.insert(0, "molecule", np.repeat(ids, lengths))
    return frame if labels is None else frame.assign(label=np.repeat(labels, lengths))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().to_csv("new.csv", index=False)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert _cli.main(shlex.split(line)) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def fit(run):
    def fit(labels, options="--kernel set", status=0):
        table(labels).to_csv("train.csv", index=False)
        return run(f"{FIT} {options}", status)

    return fit


def parsed(text):
    return pd.read_csv(io.BytesIO(text.encode()), engine="pyarrow")


def test_the_automatic_choice_gives_the_numbers_of_python(fit, run):
    report = fit(CLASSES, "").out
    scaled = SCALE.transform(X)
    model = rk.select_kernel(rk.KernelRidgeClassifier(probability=True), "auto", scaled, CLASSES)
    assert repr(model.kernel_).split()[0] in report
    assert "with one standard error" in report
    run(f"{PREDICT} --probabilities -o out.csv")
    found = parsed(Path("out.csv").read_text())
    assert list(found) == ["id", "prediction", "probability_high", "probability_low"]
    assert (list(found.id), list(found.prediction)) == (IDS, list(model.predict(scaled)))
    np.testing.assert_array_equal(found.iloc[:, 2:], model.predict_proba(scaled))


@pytest.mark.parametrize("scales", [True, False])
def test_a_named_kernel_gives_the_numbers_of_python(fit, run, scales):
    report = fit(VALUES, "--kernel attention --query mean" + " --no-scale" * (not scales)).out
    data = SCALE.transform(X) if scales else X
    model = rk.KernelRidge(rk.AttentionKernel(query="mean")).fit(data, VALUES)
    root, guess = model.loo_error_**0.5, model.baseline_error_**0.5
    spread = model.loo_standard_error_ / (2 * root)
    assert f"{root:.3g} +/- {spread:.2g} root mean square, against {guess:.3g}" in report
    found = parsed(run(f"{PREDICT} --std").out)
    np.testing.assert_array_equal(found[["prediction", "std"]].T, model.predict(data, True))


def test_the_reported_error_is_that_of_refitting_without_each_sequence(fit):
    labels = np.digitize(VALUES, [0.5, 1.0])
    model = rk.KernelRidgeClassifier(rk.SetKernel(), alpha=0.5)
    data, targets = list(SCALE.transform(X)), 2 * np.eye(3)[labels] - 1
    scores = cross_val_predict(model, data, labels, cv=LeaveOneOut(), method="decision_function")
    shifts = [targets.mean(axis=0) - np.delete(targets, i, 0).mean(axis=0) for i in range(len(X))]
    assert 0 < (missed := np.mean((scores + shifts).argmax(axis=1) != labels)) < 1
    assert f" {missed:.1%} +/- " in fit(labels, "--kernel set --alpha 0.5").out


@pytest.mark.parametrize(
    ("labels", "option", "task", "example"),
    [
        (VALUES > 0.8, "", "classification", "True"),
        ((VALUES > 0.8) * 2.0 - 1, "", "classification", "-1"),
        (np.arange(30), "", "regression", None),
        (np.arange(30) % 3, "--task regression", "regression", None),
        ((VALUES > 0.8) + 0.5, "--task classification", "classification", "0.5"),
    ],
)
def test_the_task_is_guessed_or_given(fit, run, labels, option, task, example):
    line = re.search("Task: +(.*)", fit(labels, f"--kernel set {option}").out)[1]
    assert (line.split()[0], "guessed" in line) == (task, not option)
    scored = run("predict model.npz train.csv --by molecule --label label")
    assert example is None or f",{example}\n" in scored.out
    found = parsed(scored.out).prediction
    if example is None:
        assert f" {np.sqrt(np.mean((found - labels) ** 2)):.3g} root" in scored.err
    else:
        assert f" {np.mean(found != labels):.1%} misclassified" in scored.err


def test_the_fitted_columns_are_found_among_others(fit, run):
    fit(VALUES)
    expected = run(PREDICT).out
    other = table(VALUES).assign(note="n", extra=1)[["z", "extra", "y", "note", "x", "molecule"]]
    other.rename(columns=str.upper).to_csv("new.csv", index=False, sep=";", decimal=",")
    assert run(PREDICT) == (expected, "")
    other.drop(columns="y").to_csv("new.csv", index=False)
    assert "needs the column 'y', which is not there" in run(PREDICT, 1).err


@pytest.mark.filterwarnings("default:.*matched in order")
def test_tables_without_a_header(run):
    table(VALUES).iloc[:, [0, 4, 1, 2, 3]].to_csv("a.data", index=False, header=False)
    table().to_csv("b.data", index=False, header=False)
    run("fit a.data --by 0 --label 1 --kernel set -o model.npz")
    with_labels, without = (run(f"predict model.npz {f}.data --by 0") for f in "ab")
    assert (with_labels.out, with_labels.err) == (without.out, "")
    assert "matched in order: 1, 2, 3" in without.err
    assert run("predict model.npz b.data --by 0 --columns 1-3") == (without.out, "")
    table(VALUES).assign(more=1).to_csv("b.data", index=False, header=False)
    assert (
        "5 features, but the model was fitted on 3" in run("predict model.npz b.data --by 0", 1).err
    )


def test_arrays_and_a_pipeline_from_python(run):
    targets = np.column_stack([VALUES, -VALUES])
    model = make_pipeline(make_pipeline(UnitTokens()), "passthrough", rk.KernelRidge())
    rk.save(model.fit(X, targets), "model.npz")
    np.savez("data.npz", *X, y=targets)
    found = parsed(run("predict model.npz data.npz").out)
    assert list(found) == ["id", "prediction_0", "prediction_1"]
    np.testing.assert_array_equal(found.iloc[:, 1:], model.predict(X))
    assert "--task regression" in run("fit data.npz -o model.npz", 1).err
    assert run("fit data.npz -o model.npz --task regression --kernel set -q").out == ""


@pytest.mark.filterwarnings("default:.*matched in order")
@pytest.mark.parametrize(
    "steps",
    [
        [rk.ConstrainedRegressor(rk.AttentionKernel().finite(8), k1=5, k2=5)],
        [rk.preprocessing.GramTransformer(rk.SetKernel()), rk.KernelRidge("precomputed")],
    ],
    ids=["constrained", "precomputed"],
)
def test_other_models_from_python(run, steps):
    rk.save(model := make_pipeline(UnitTokens(), *steps).fit(X, VALUES), "model.npz")
    result = run(f"{PREDICT} -o -")
    assert "matched in order: 'x', 'y', 'z'" in result.err
    np.testing.assert_array_equal(parsed(result.out).prediction, model.predict(X))


def test_a_nested_pipeline_may_do_nothing(run):
    model = make_pipeline(make_pipeline("passthrough"), rk.KernelRidge()).fit(X, VALUES)
    rk.save(model, "model.npz")
    np.savez("data.npz", *X)
    found = parsed(run("predict model.npz data.npz").out)
    np.testing.assert_array_equal(found.prediction, model[-1].predict(X))


def test_true_labels_may_be_spelt_otherwise(fit, run):
    fit(VALUES > 0.8)
    expected = run("predict model.npz train.csv --by molecule --label label").err
    table(1.0 * (VALUES > 0.8)).to_csv("new.csv", index=False)
    assert run(f"{PREDICT} --label label").err == expected


def test_text_stays_text_in_a_spreadsheet(run):
    ids = ["=1+1", "@x", "-a", "+1", "007", "a;=b", *IDS[6:]]
    table(np.where(VALUES > 0.8, "=high", "-"), ids).to_csv("train.csv", index=False)
    run(f"{FIT} --kernel set")
    for suffix in ("csv", "tsv", "xlsx"):
        run(f"predict model.npz train.csv --by molecule --probabilities -o out.{suffix}")
    found = pd.read_csv("out.csv")
    assert list(found.id[:6]) == ["'=1+1", "'@x", "'-a", "+1", "007", "a;=b"]
    assert set(found.prediction) == {"'=high", "'-"}
    assert '"a;=b"' in Path("out.csv").read_text()
    assert pd.read_csv("out.tsv", sep="\t").equals(found)
    rows = list(openpyxl.load_workbook("out.xlsx").active)[1:]
    assert [row[0].value for row in rows] == ids
    assert {tuple(cell.data_type for cell in row) for row in rows} == {("s", "s", "n", "n")}


def test_gram_matches_the_columns_of_two_tables(run):
    table()[["molecule", "z", "x", "y"]].to_parquet("other.parquet")
    run("gram new.csv other.parquet --by molecule -o K.npy -q")
    np.testing.assert_array_equal(np.load("K.npy"), rk.AttentionKernel()(X, X[:]))


def test_an_iterative_solver_gives_no_uncertainty_and_says_so(fit, run):
    assert "a hold-out" in fit(CLASSES, "--kernel set --solver cg").out
    assert "--solver direct" in run(f"{PREDICT} --probabilities", 1).err
    assert "not estimated" in fit(VALUES, "--kernel set --solver cg --alpha 1").out
    assert "--solver direct" in run(f"{PREDICT} --std", 1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit train.csv --by molecule -o m.npz", "labels with --label"),
        ("fit train.csv --label label -o m.npz", "so --by must name"),
        (f"{FIT} --query mean", "--query needs --kernel"),
        (f"{FIT} -o train.csv", "is an input too"),
        (f"{PREDICT} -o model.npz", "is an input too"),
        (f"{PREDICT} -o out.parquet", ".csv, .tsv or .xlsx"),
        (f"{PREDICT} --probabilities", "use --std"),
        ("predict new.csv model.npz --by molecule", "Cannot load new.csv"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(fit, run, line, message):
    fit(VALUES)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    [error] = run(line, 1).err.splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_message_about_a_sequence_gives_its_id(fit, run):
    fit(VALUES, "--kernel attention")
    Path("new.csv").write_text("molecule,x,y,z\na,1,2,3\na,4,5,6\nlonely,1,2,3\n")
    assert "(id 'lonely')" in run(PREDICT, 1).err


def test_a_message_about_a_token_gives_its_sequence(run):
    Path("new.csv").write_text("molecule,x\na,1\na,1\nb,1\nb,1e200\nc,1\nd,1\n")
    error = run("gram new.csv --by molecule --query all --causal --per-token -o K.npy", 1).err
    assert "on sequence 1 of X (id 'b'):" in error


def test_labels_that_cannot_be_scored_leave_the_output_alone(fit, run):
    fit(VALUES)
    np.savez("data.npz", *X, y=np.column_stack([VALUES, VALUES]))
    assert "but the labels (30, 2)" in run("predict model.npz data.npz --label y -o out.csv", 1).err
    assert not Path("out.csv").exists()


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--kernel attention --causal", "--causal needs --query all, got --query first."),
        ("--kernel set --gamma 1e5", "or centre and scale the features."),
        ("--kernel set --columns 'a query=b'", "the column 'a query=b'"),
    ],
)
def test_advice_is_in_the_terms_of_the_command_line(capsys, options, advice):
    table(VALUES).to_csv("train.csv", index=False)
    _cli.main(shlex.split(f"{FIT} {options}"))
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("command", ["fit", "predict", "gram"])
def test_the_examples_in_the_help_parse(capsys, command):
    with pytest.raises(SystemExit):
        _cli.main([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    parsed = [_cli._build_parser().parse_args(line.split()[1:]) for line in examples]
    assert {arguments.command for arguments in parsed} == {command}


def test_a_leak_is_left_out_and_reported(run):
    labels = np.arange(30) // 15
    frame = table(np.where(labels, "yes", "no"))
    frame.to_csv("train.csv", index=False)
    clean = run(f"{FIT} --kernel set").out
    frame.assign(row=frame.index, is_yes=1 * (frame.label == "yes")).to_csv("train.csv")
    line = "Left out: 0 (an index), 'row' (a counter), 'is_yes' (the label)\n"
    report = run(f"{FIT} --kernel set").out
    assert line in report
    assert report.replace(line, "") == clean
    assert "standardised: 'x', 'y', 'z'\n" in clean


def test_predict_takes_the_columns_and_order_of_the_fit(run):
    frame = table(VALUES)
    frame = frame.assign(rank=-frame.groupby("molecule").cumcount(), row=frame.index)
    frame.to_csv("train.csv", index=False)
    report = run(f"{FIT} --kernel attention --no-scale --columns x,row --order rank").out
    assert "Order:    'rank'" in report
    data = [
        each[["x", "row"]].to_numpy()[::-1] for _, each in frame.groupby("molecule", sort=False)
    ]
    frame.drop(columns="label").to_csv("new.csv", index=False)
    expected = rk.KernelRidge(rk.AttentionKernel()).fit(data, VALUES).predict(data)
    np.testing.assert_array_equal(parsed(run(PREDICT).out).prediction, expected)


def test_repeated_by_adds_to_the_id(run):
    frame = table(VALUES)
    numbers = frame.pop("molecule").str[1:].astype(int)
    frame.assign(subject=numbers // 3, trial=numbers % 3).to_csv("train.csv", index=False)
    run("fit train.csv --by subject --by trial --label label --kernel set -o model.npz")
    found = parsed(run("predict model.npz train.csv --by subject --by trial").out)
    assert list(found) == ["id_subject", "id_trial", "prediction"]
    assert list(3 * found.id_subject + found.id_trial) == list(range(30))


@pytest.mark.parametrize(("flag", "weights"), [("balanced", "balanced"), ("high=3", {"high": 3})])
def test_groups_and_class_weights(run, flag, weights):
    groups, frame = np.arange(30) // 3, table(CLASSES)
    frame.assign(lab=np.repeat(groups, list(map(len, X)))).to_csv("train.csv", index=False)
    run(f"{FIT} --kernel set --groups lab --class-weight {flag}")
    expected = rk.KernelRidgeClassifier(rk.SetKernel(), class_weight=weights)
    expected.fit(SCALE.transform(X), CLASSES, groups=groups)
    found = rk.load("model.npz")[-1]
    assert found.loo_error_ == expected.loo_error_
    np.testing.assert_array_equal(found.dual_coef_, expected.dual_coef_)
    assert "some of 'high', 'low'" in run(f"{FIT} --class-weight tall=2", 1).err


@pytest.mark.parametrize("by", ["", "--by site"])
def test_windows(run, by):
    series = np.random.default_rng(1).normal(size=(40, 2))
    frame = pd.DataFrame({"site": np.repeat(["p", "q"], 20), "x": series[:, 0], "y": series[:, 1]})
    frame = frame.assign(date=pd.date_range("2024", periods=40), copy=2 * frame.y)
    frame[::-1].drop(columns=[] if by else "site").to_csv("train.csv", index=False)
    run(f"fit train.csv {by} --label y --window 5 --kernel attention --no-scale -o model.npz")
    starts = [*range(20, 36), *range(16)] if by else range(36)
    windows = [series[i : i + 5, :1] for i in starts]
    model = rk.KernelRidge(rk.AttentionKernel()).fit(windows, series[np.add(starts, 4), 1])
    found = parsed(run("predict model.npz train.csv").out)
    np.testing.assert_array_equal(found.prediction, model.predict(windows))
    assert list(found.row) == [41 - (i + 4) for i in starts]
    assert "fewer rows than --window" in run(f"predict model.npz train.csv {by} --window 41", 1).err


@pytest.mark.parametrize("leak", [np.arange(90) // 30, np.cumsum(rng.random(90))])
def test_windows_of_a_few_long_runs_hide_no_leak(run, leak):
    states = np.repeat(["sit", "walk", "run"], 30)
    pd.DataFrame({"x": rng.normal(size=90), "other": leak, "y": states}).to_csv(
        "t.csv", index=False
    )
    assert "'other' goes with the labels" in run("fit t.csv --label y --window 5 -o m.npz", 1).err


def test_a_rising_feature_may_predict_a_number(run):
    frame = pd.DataFrame({"x": np.cumsum(rng.random(60))})
    frame.assign(y=frame.x + rng.normal(size=60)).to_csv("t.csv", index=False)
    for options in ("--kernel mlp", "--kernel attention --window 3"):
        assert "standardised: 'x'" in run(f"fit t.csv --label y {options} -o m.npz").out


def test_predict_keeps_the_decimal_mark_of_the_fit(run):
    rows = [f"{i};{1 + 4 * (i % 2)},{100 + 7 * i};{'ab'[i % 2]}" for i in range(20) for _ in "ab"]
    Path("t.csv").write_text("\n".join(["id;x;y", *rows]))
    run("fit t.csv --by id --label y --columns x --decimal . --kernel attention -o m.npz")
    assert list(parsed(run("predict m.npz t.csv --by id").out).prediction) == [*"ab" * 10]


@pytest.mark.parametrize("kernel", ["attention", "auto"])
def test_query_rows(run, kernel):
    frame = table(VALUES)
    frame["asks"] = ~frame.duplicated("molecule", keep="last")
    frame.to_csv("train.csv", index=False)
    run(f"{FIT} --query-rows asks --no-scale --kernel {kernel}")
    cross = rk.CrossSequences([x[-1] for x in X], [x[:-1] for x in X])
    model = rk.KernelRidge("auto" if kernel == "auto" else rk.AttentionKernel()).fit(cross, VALUES)
    found = parsed(run("predict model.npz train.csv --by molecule").out)
    np.testing.assert_array_equal(found.prediction, model.predict(cross))
    assert "--query-rows needs the column 'asks'" in run(PREDICT, 1).err


@pytest.mark.parametrize("kernel", ["attention", "auto"])
def test_fasta_from_end_to_end(run, kernel):
    letters = ["".join(np.random.default_rng(i).choice([*"ACGT"], 3 + i % 4)) for i in range(30)]
    labels = ["rich" if each.count("G") > 1 else "poor" for each in letters]
    records = zip(IDS, labels, letters, strict=True)
    Path("train.fa").write_text("".join(f">{i} {y}\n{x}\n" for i, y, x in records))
    run(f"fit train.fa --label description --kernel {kernel} -o model.npz")
    model = rk.KernelRidgeClassifier("auto" if kernel == "auto" else rk.AttentionKernel())
    found = parsed(run("predict model.npz train.fa").out)
    assert list(found.id) == IDS
    assert list(found.prediction) == list(model.fit(letters, labels).predict(letters))
    Path("new.csv").write_text("sequence\nGGN\nAC\n")
    run("gram train.fa new.csv -o K.npy -q")
    expected = rk.AttentionKernel()(rk.Tokens(letters), rk.Tokens(["GGN", "AC"]))
    np.testing.assert_allclose(np.load("K.npy"), expected, rtol=1e-12)


@pytest.mark.parametrize("cells", [["ab", "cd", "ab", "ef"], [[0.5, 1.0], [2.0, 1.0]] * 2])
def test_one_row_is_one_token_if_it_was_in_the_fit(run, cells):
    frame = pd.DataFrame({"molecule": [*"ppqq"], "token": cells, "label": [0.5, 0.5, 2.5, 2.5]})
    frame.to_parquet("train.csv")
    frame[:1].drop(columns="label").to_parquet("new.csv")
    run(f"{FIT} --kernel set --alpha 1")
    [found] = parsed(run(PREDICT).out).prediction
    batch = rk.Tokens if isinstance(cells[0], str) else rk.Sequences
    assert found == rk.load("model.npz").predict(batch([cells[:1]]))[0]


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl"])
def test_dates_as_ids_are_written_back_as_they_were(fit, run, suffix):
    fit(VALUES)
    for step, spelling in ("D", "%Y-%m-%d"), ("61min", "%Y-%m-%d %H:%M:%S"):
        times = pd.date_range("2024-01-01 00:00", periods=len(X) + 1, freq=step)[1:]
        frame = table(ids=times.strftime(spelling) if suffix == "jsonl" else times)
        writers = {
            "parquet": frame.to_parquet,
            "xlsx": partial(frame.to_excel, index=False),
            "jsonl": partial(frame.to_json, orient="records", lines=True),
        }
        writers[suffix](f"new.{suffix}")
        rows = run(f"predict model.npz new.{suffix} --by molecule").out.splitlines()[1:]
        assert [row.split(",")[0] for row in rows] == list(times.strftime(spelling))


def test_a_missing_id_is_written_to_a_workbook(fit, run):
    fit(VALUES)
    np.savez("data.npz", *X[:2], ids=[1.5, np.nan])
    run("predict model.npz data.npz -o out.xlsx")
    assert [row[0] for row in openpyxl.load_workbook("out.xlsx").active.values] == [
        "id",
        1.5,
        "nan",
    ]
