"""Embeddings in the ways that people save them."""

import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import rfkernels as rk

X = np.arange(1.0, 25.0).reshape(3, 4, 2)
LENGTHS = np.array([2, 4, 3])
MASK = (np.arange(4) < LENGTHS[:, np.newaxis]).astype(np.int64)
RAGGED = [x[:length] for x, length in zip(X, LENGTHS, strict=True)]
Y = np.array([0, 1, 0])
IDS = np.array([[101, 7, 8, 102], [101, 9, 7, 102], [101, 8, 8, 102]])


def numpy_file(path, arrays):
    with open(path, "wb") as file:
        np.savez(file, **arrays)


def tensor_file(path, arrays):
    safetensors.numpy.save_file({name: np.array(a) for name, a in arrays.items()}, path)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "input"

    def read(arrays, save=numpy_file, **options):
        save(path, arrays)
        return rk.read_sequences(path, **options)

    return read


def lists(sequences):
    return [x.tolist() for x in sequences]


@pytest.mark.parametrize("save", [numpy_file, tensor_file])
@pytest.mark.parametrize(
    ("arrays", "expected", "has_labels"),
    [
        ({"arr_0": X}, X, False),
        ({"arr_0": X, "arr_1": Y}, X, True),
        ({"X": X.astype(np.float16), "y": Y[:, np.newaxis]}, X, True),
        ({"layer_12": X, "labels": Y}, X, True),
        ({"states": X[:1]}, X[:1], False),
        ({"protein": X[0]}, X[:1], False),
        ({"last_hidden_state": X, "attention_mask": MASK, "input_ids": MASK}, RAGGED, False),
        ({"embeddings": X, "mask": MASK > 0, "pooler_output": X[:, 0], "label": Y}, RAGGED, True),
        ({"packed": np.concatenate(RAGGED), "lengths": LENGTHS, "target": Y}, RAGGED, True),
        ({f"arr_{i}": x for i, x in enumerate(RAGGED)} | {"y": Y}, RAGGED, True),
        ({f"s{i + 9}": x[np.newaxis] for i, x in enumerate(RAGGED)}, RAGGED, False),
    ],
)
def test_usual_layouts(read, save, arrays, expected, has_labels):
    data = read(arrays, save)
    assert lists(data.X) == lists(expected)
    assert data.y.tolist() == Y.tolist() if has_labels else data.y is None


@given(st.lists(st.integers(1, 4), min_size=2, max_size=13))
def test_separate_sequences_keep_the_order_of_saving(read, lengths):
    sequences = [np.full((length, 2), i + 1.0) for i, length in enumerate(lengths)]
    names = [f"p{length}-{-i}" for i, length in enumerate(lengths)]
    data = read(dict(zip(names, sequences, strict=True)))
    assert (lists(data.X), data.ids.tolist()) == (lists(sequences), names)
    for save in (numpy_file, tensor_file):
        data = read({f"arr_{i}": x for i, x in enumerate(sequences)}, save)
        assert (lists(data.X), data.ids.tolist()) == (lists(sequences), [*range(len(lengths))])


def test_bfloat16(read):
    tokens = (X / 7).astype(ml_dtypes.bfloat16)
    assert lists(read({"tokens": tokens}, tensor_file).X) == lists(tokens.astype(float))


def test_text_beside_the_embeddings_is_left_out(read):
    with pytest.warns(UserWarning, match="'tokens'.*'model'.*'layer'"):
        data = read({"tokens": MASK.astype(str), "embeddings": X, "model": "bert", "layer": 3})
    assert lists(data.X) == lists(X)


def test_labels_and_ids_by_name(read):
    arrays = {"tokens": X, "kind": ["a", "é", "a"], "who": [b"p", b"q", b"r"], "y": Y}
    data = read(arrays, label="kind", by="who")
    assert (data.y.tolist(), data.ids.tolist()) == (["a", "é", "a"], ["p", "q", "r"])
    assert read({"arr_0": X, "arr_1": LENGTHS}, label="arr_1").y.tolist() == LENGTHS.tolist()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"arr_0": X, "arr_1": LENGTHS}, {}, "labels or lengths"),
        ({"arr_0": X, "arr_1": MASK}, {}, "role of 'arr_1' is unknown"),
        ({"arr_0": X[0]}, {}, "ambiguous"),
        ({"states": X, "attn_mask": MASK}, {}, "role of 'attn_mask' is unknown"),
        ({"tokens": X, "y": Y[:2]}, {}, r"3 sequences, but the labels have shape \(2,\)"),
        ({"tokens": X}, {"label": "active"}, "'active', but must be one of the arrays"),
        ({"tokens": X}, {"columns": [0]}, "for tables"),
        ({"tokens": X, "y": ["a"] * 3}, {"task": "regression"}, "real numbers"),
        ({"last_hidden_state": X, "input_ids": IDS * MASK}, {}, "padded with 0.*attention_mask"),
        ({"input_ids": (IDS * MASK)[:, ::-1]}, {}, "padded with 0.*attention_mask"),
        ({"input_ids": np.where(MASK, IDS, 50256)}, {}, "padded with 50256"),
        ({"a": X[0], "b": X[1] * np.nan}, {}, "NaN.*the array 'b'"),
        ({"a": X[0], "b": X[1].T}, {}, "d=4.*the array 'b'"),
        ({"tokens": np.array(RAGGED, dtype=object)}, {}, r"np.savez\(file, \*sequences\)"),
        ({"a": X[0], "target": X[1, :2], "c": X[2]}, {}, "look like one more sequence"),
        ({"p30": X[0], "p12": X[1], "y": Y[:2]}, {"save": tensor_file}, "does not keep the order"),
        ({"b": X[0], "a": X[1], "y": Y[:2]}, {"save": tensor_file}, "does not keep the order"),
    ],
)
def test_what_is_unclear_is_refused(read, arrays, options, message):
    with pytest.raises(ValueError, match=message):
        read(arrays, **options)


@pytest.mark.parametrize("pad", [0, np.nan, -1])
@pytest.mark.parametrize("side", ["left", "right"])
def test_lengths_fit_padding_on_either_side(read, pad, side):
    widths = [(4 - n, 0) if side == "left" else (0, 4 - n) for n in LENGTHS]
    padded = [
        np.pad(x, (w, (0, 0)), constant_values=pad) for x, w in zip(RAGGED, widths, strict=True)
    ]
    assert lists(read({"tokens": padded, "lengths": LENGTHS}).X) == lists(RAGGED)


def test_the_ids_tell_the_side_where_padding_has_embeddings(read):
    data = read({"embeddings": X, "input_ids": IDS * MASK[:, ::-1], "lengths": LENGTHS})
    assert lists(data.X) == [x[-n:].tolist() for x, n in zip(X, LENGTHS, strict=True)]


@pytest.mark.parametrize("save", [numpy_file, tensor_file])
def test_input_ids_are_tokens(read, save):
    ragged = [[101, 7], [101, 9, 7, 102], [101, 8, 8]]
    for arrays, expected in [
        ({"input_ids": IDS}, IDS.tolist()),
        ({"input_ids": IDS * MASK, "attention_mask": MASK, "token_type_ids": 0 * MASK}, ragged),
        ({"input_ids": IDS * MASK, "lengths": LENGTHS}, ragged),
        ({"input_ids": IDS[MASK > 0], "lengths": LENGTHS}, ragged),
    ]:
        data = read(arrays | {"labels": Y}, save)
        assert (type(data.X), lists(data.X), data.y.tolist()) == (rk.Tokens, expected, [0, 1, 0])
    assert lists(read({"input_ids": IDS, "last_hidden_state": X}, save).X) == lists(X)


def test_a_header_of_65536_bytes_is_no_byte_order_mark(tmp_path):
    header = b'{"tokens":{"dtype":"F64","shape":[3,4,2],"data_offsets":[0,192]}}'.ljust(2**16)
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + X.tobytes())
    assert lists(rk.read_sequences(tmp_path / "x").X) == lists(X)


def advice(path):
    with pytest.raises(ValueError, match="nothing is ever unpickled") as refusal:
        rk.read_sequences(path)
    return re.search("numpy.savez.*", str(refusal.value))[0]


def test_both_of_pytorchs_formats_are_named(tmp_path):
    old, new = tmp_path / "old.pt", tmp_path / "new.pt"
    old.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2))
    with zipfile.ZipFile(new, "w") as archive:
        archive.writestr("new/data.pkl", b"")
    assert advice(old) == advice(new)


@pytest.mark.slow
def test_the_advice_converts_a_tensor(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    torch.save(torch.tensor(X, dtype=torch.bfloat16, requires_grad=True), "x.pt")
    eval(advice("x.pt"), {"numpy": np, "x": torch.load("x.pt", weights_only=True)})
    assert lists(rk.read_sequences("out.npz").X) == lists(X)
