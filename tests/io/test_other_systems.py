"""Windows and macOS, simulated by removing what they lack."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from child_process import python, reported

import rfkernels as rk

LACKING = {
    "macOS": ("", "posix_fallocate sched_getaffinity"),
    "Windows": ("fcntl resource", "posix_fallocate sched_getaffinity O_NOFOLLOW fchmod pwrite"),
}


@pytest.mark.slow
@pytest.mark.parametrize("system", LACKING)
def test_files_and_memory_guards(system, tmp_path):
    source = """
        import psutil, sklearn.base, warnings  # On Linux, these take their Linux routes.
        sys.modules.update(dict.fromkeys(sys.argv[1].split()))
        for name in sys.argv[2].split():
            delattr(os, name)
        warnings.filterwarnings("ignore", "only soft file lock")  # Windows has a lock of its own.
        from rfkernels._cli import main

        kernel, X = rk.AttentionKernel(), rk.datasets.sphere_sequences(30, 2, 3)
        np.save("X.npy", X)
        kernel(X, out="direct.npy")
        sys.stdout = sys.stderr = open("log", "w")
        assert not main(["gram", "X.npy", "-o", "command.npy"])
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        for _ in range(2):
            rk.KernelRidge(kernel, cache_dir="cache").fit(X, X[:, 1, 0]).save("model.npz")
        try:
            kernel(np.ones((10**6, 2, 1)))
        except MemoryError as error:
            report(error=str(error))
    """
    assert "available" in reported(python(source, *LACKING[system]), cwd=tmp_path)["error"]
    expected = rk.AttentionKernel()(np.load(tmp_path / "X.npy"))
    for path in (tmp_path / "direct.npy", tmp_path / "command.npy", *tmp_path.glob("cache/*")):
        np.testing.assert_allclose(np.load(path), expected)


def test_a_file_system_without_modes(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for owner, name in ((os, "chmod"), (os, "fchmod"), (Path, "chmod")):
        monkeypatch.setattr(owner, name, refuse)
    kernel, X = rk.AttentionKernel(), rk.datasets.sphere_sequences(8, 2, 3)
    for n in (6, 8):  # The second replaces the first.
        kernel(X[:n], out=tmp_path / "K.npy")
        rk.KernelRidge().fit(X[:n], X[:n, 1, 0]).save(tmp_path / "model.npz")
    np.testing.assert_allclose(np.load(tmp_path / "K.npy"), kernel(X))
    assert len(rk.load(tmp_path / "model.npz").dual_coef_) == 8
