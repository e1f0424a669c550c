"""Time contenders fairly on a noisy machine."""

import statistics
import time

import numpy as np


def seconds(call, at_least=0.0):
    """The time of one call, averaged over as many as fill `at_least` seconds."""
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - start < at_least:
        call()
        count += 1
    return (time.perf_counter() - start) / count


def contest(calls, repeats):
    """Median seconds by name. Contenders alternate, so that a slow spell hits them all."""
    times = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            if repeats > 1:
                time.sleep(0.15)  # BLAS and OpenMP threads spin for a while after a call.
            times[name].append(seconds(call, at_least=0.5 if repeats > 1 else 0.0))
    return {name: statistics.median(values) for name, values in times.items()}


def fastest(variants, expected, tolerance):
    """The fastest way to call a peer. Every way is compiled first, and must agree with us."""
    for call in variants:
        error = np.abs(call() - expected).max() / np.abs(expected).max()
        if not error < tolerance:
            raise AssertionError(f"{call} differs from rfkernels by {error:.1e}.")
    return min(variants, key=seconds) if len(variants) > 1 else variants[0]
