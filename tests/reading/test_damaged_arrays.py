"""Files of arrays, damaged by accident or by design."""

import io
import pickle
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rfkernels as rk
from rfkernels._runtime import memory

TOKENS = np.arange(1.0, 13.0).reshape(2, 3, 2)
LENGTHS = np.array([2, 3])
KEPT = np.delete(TOKENS.reshape(6, 2), 2, axis=0)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz(method=zipfile.ZIP_STORED, **members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:  # as NumPy does
                member.write(content)
    return file.getvalue()


def header(shape, descr="<f8"):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


NPY = npy(TOKENS)
STORED = npz(tokens=NPY, lengths=npy(LENGTHS))
DEFLATED = npz(zipfile.ZIP_DEFLATED, tokens=NPY, lengths=npy(LENGTHS))
each_file = pytest.mark.parametrize("content", [NPY, STORED, DEFLATED], ids=["npy", "npz", "zip"])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Read bytes as a file, giving sequences or the one kind of refusal that is allowed."""
    path = tmp_path_factory.mktemp("damaged") / "input"

    def read(content):
        path.write_bytes(content)
        try:
            with warnings.catch_warnings():  # What is no longer an array may be taken for text.
                warnings.filterwarnings("ignore", ".*Windows-1252")
                return rk.read_sequences(path).X
        except (ValueError, MemoryError) as error:
            refusal = str(error)
        assert refusal.startswith(f"{path}: ")
        assert len(refusal) < len(str(path)) + 400
        return refusal

    return read


def is_intact(sequences):
    return np.array_equal(sequences.tokens, KEPT) and np.array_equal(sequences.lengths, LENGTHS)


@each_file
def test_every_truncation_is_refused(read, content):
    assert not isinstance(read(content), str)
    for end in range(len(content)):
        assert isinstance(read(content[:end]), str), end


@pytest.mark.parametrize("content", [STORED, DEFLATED], ids=["npz", "zip"])
def test_no_damaged_byte_of_an_archive_changes_the_data_unnoticed(read, content):
    for position in range(len(content)):
        for bits in (0x01, 0x40, 0xFF):
            damaged = bytearray(content)
            damaged[position] ^= bits
            outcome = read(damaged)
            assert isinstance(outcome, str) or is_intact(outcome), (position, bits)


def test_no_damaged_byte_of_a_header_changes_the_shape_unnoticed(read):
    for position in range(len(NPY) - TOKENS.nbytes):
        for byte in b"\x00\n '(,-019L\\\xff":
            damaged = bytearray(NPY)
            damaged[position] = byte
            outcome = read(damaged)
            assert isinstance(outcome, str) or outcome.shape == TOKENS.shape, (position, byte)


splices = st.tuples(st.integers(0, len(STORED)), st.integers(0, 8), st.binary(max_size=8))


@each_file
@given(st.lists(splices, min_size=1, max_size=4))
def test_spliced_files_are_read_or_refused(read, content, edits):
    damaged = bytearray(content)
    for start, length, replacement in edits:
        damaged[start : start + length] = replacement
    outcome = read(damaged)
    assert isinstance(outcome, str) or content is NPY or is_intact(outcome)


sizes = st.integers(-2, 4) | st.sampled_from([True, 2**31, 2**63, 2**64, 10**400, 1.5, None])
types = st.sampled_from(["<f8", ">f2", "|b1", "<f16", "|O", "|S0", "<M8", "(2,)f8", "f8,f8", ""])


@given(st.lists(sizes, max_size=4).map(tuple), types, st.sampled_from([0, 8, 96]), st.booleans())
def test_invented_headers_are_read_or_refused(read, shape, descr, n_bytes, archived):
    content = header(shape, descr) + bytes(n_bytes)
    outcome = read(npz(tokens=content) if archived else content)
    assert isinstance(outcome, str) or len(outcome) == shape[0]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(read, tmp_path):
    trap = Trap(tmp_path / "sprung")
    assert "type object" in read(npy(np.array([trap])))
    assert "type object" in read(npz(tokens=npy(np.array([trap]))))
    assert "nothing is ever unpickled" in read(pickle.dumps(trap))
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"0.5,0.25\n", "`by` must name the column"),
        (b"\x93NUMPY\x04\x00" + NPY[8:], "format 4.0"),
        (NPY + b"\x00", "takes 96 bytes and there are 97"),
        (npz(tokens=b"text"), "not a NumPy array file"),
        (npz(zipfile.ZIP_BZIP2, tokens=NPY), "compressed by a method"),
        (header("(" * 3000), "damaged .npy header"),
    ],
    ids=["empty", "text", "newer", "trailing", "foreign member", "bzip2", "nested"],
)
def test_foreign_files_are_named_for_what_they_are(read, content, message):
    assert message in read(content)


@pytest.mark.parametrize(("n", "message"), [(9, "EOF"), (10**7, "more data than")])
def test_an_index_that_backs_up_a_lying_header_is_found_out(read, n, message):
    content, file = header((n, 1, 1)), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("tokens.npy", content + bytes(8))
        archive.getinfo("tokens.npy").file_size = len(content) + 8 * n
    assert message in read(file.getvalue())


def test_an_archive_larger_than_memory_is_not_even_opened(read, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100_000)
    assert "Reading this file needs 200 kB" in read(STORED.ljust(200_000))


ZEROS = bytes(2**23)
LARGE = header((2**10, 2**5, 2**5)) + ZEROS
LONG_HEADER = b"\x93NUMPY\x02\x00" + len(ZEROS).to_bytes(4, "little") + ZEROS


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: header((10**6, 10**3, 10**3)), "truncated or damaged"),
        (lambda: header((10**12, 0, 1)), "of memory"),
        (lambda: LARGE, "needs 44.6 MB of memory"),
        (lambda: npz(tokens=LARGE), "needs 44.6 MB of memory"),
        (lambda: npz(zipfile.ZIP_DEFLATED, tokens=LARGE), "needs 44.6 MB of memory"),
        (lambda: npz(zipfile.ZIP_DEFLATED, tokens=NPY, mask=LARGE), "needs 44.6 MB of memory"),
        (lambda: npz(zipfile.ZIP_DEFLATED, tokens=LONG_HEADER), "damaged .npy header"),
    ],
    ids=["lying", "empty axis", "npy", "npz", "compressed", "mask", "long header"],
)
def test_too_much_is_refused_before_memory_is_taken(read, monkeypatch, make, message):
    monkeypatch.setattr(memory, "available_bytes", lambda: 44_000_000)
    content = make()
    tracemalloc.start()
    try:
        refusal = read(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert message in refusal
    assert peak < len(ZEROS) / 8


def test_input_just_within_the_limit_is_read_in_pieces(read, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 45_000_000)
    tokens = np.arange(2.0**20).reshape(2**10, 2**5, 2**5)
    np.testing.assert_array_equal(read(npz(tokens=npy(tokens))).tokens, tokens.reshape(-1, 2**5))
