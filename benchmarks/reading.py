"""Time and peak memory of `read_sequences` on long tables, beside pandas, printed as Markdown.

    python benchmarks/reading.py    # writes up to 0.7 GB to a temporary folder

Needs Linux, for its memory readings.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import rfkernels as rk

N_FEATURES, MEAN_LENGTH, REPEATS = 32, 10, 3
FORMATS = {
    "CSV, 6 digits": ({"float_format": "%.6g"}, {}),
    "CSV, 17 digits": ({}, {}),
    "Semicolons, decimal commas": ({"float_format": "%.6g"}, {"sep": ";", "decimal": ","}),
    "Parquet": None,
}


def write(path, n_rows, form):
    """The rows of a sequence are scattered over the whole table."""
    rng = np.random.default_rng(0)
    owners = rng.integers(n_rows // MEAN_LENGTH, size=n_rows)
    frame = pd.DataFrame(rng.normal(size=(n_rows, N_FEATURES))).add_prefix("f")
    frame.insert(0, "name", [f"s{owner}" for owner in owners])
    frame["class"] = np.where(owners % 3, "yes", "no")
    if form is None:
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, **form[0], **form[1])


def with_rfkernels(path, form):
    return rk.read_sequences(path, by="name", label="class").X.tokens


def pandas_alone(path, form):
    return pd.read_parquet(path) if form is None else pd.read_csv(path, **form[1])


def with_pandas(path, form):
    """Is told the dialect, and checks nothing."""
    frame = pandas_alone(path, form)
    order = np.argsort(pd.factorize(frame["name"])[0], kind="stable")
    return frame.drop(columns=["name", "class"]).to_numpy()[order]


def measure(read, path, form):
    rk.read_sequences(pd.DataFrame({"name": ["a"], "x": [0.5]}), by="name")  # To time no import.
    start = time.perf_counter()
    tokens = read(path, form)
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return seconds, peak, tokens[:: max(len(tokens) // 1000, 1)].copy()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--repeats", type=int, default=REPEATS)
    arguments = parser.parse_args()

    readers = "`read_sequences` | pandas, gathered | pandas alone"
    print(f"| File | Rows | Size | {readers} |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table")
        for name in arguments.formats:
            for n_rows in arguments.rows:
                in_new_process(write, path, n_rows, FORMATS[name])
                cells, samples = [name, f"{n_rows:,}", f"{path.stat().st_size / 1e6:.0f} MB"], []
                for read in (with_rfkernels, with_pandas, pandas_alone):
                    job = measure, read, path, FORMATS[name]
                    runs = [in_new_process(*job) for _ in range(arguments.repeats)]
                    seconds, peaks, tokens = zip(*runs, strict=True)
                    cells.append(f"{np.median(seconds):.2f} s, {max(peaks) / 1e9:.2f} GB")
                    samples.append(tokens[0])
                np.testing.assert_allclose(*samples[:2], rtol=1e-12)  # pandas may round otherwise.
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
