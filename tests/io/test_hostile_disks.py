"""A read-only install and a full disk, both real. Each is skipped where it cannot be arranged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from child_process import python, reported, skip_unless_it_runs
from entry_points import X

import rfkernels as rk

# Root may write anywhere, so it hands over to `nobody`, who keeps only the right to read: the
# interpreter itself may live in root's home.
AS_NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"),
]

pytestmark = pytest.mark.slow


def test_a_read_only_install_runs_without_a_cache(tmp_path):
    unprivileged = AS_NOBODY if os.geteuid() == 0 else []
    skip_unless_it_runs([*unprivileged, "true"], "an unprivileged user")
    site, work = tmp_path / "site", tmp_path / "work"
    package = Path(rk.__file__).parent
    shutil.copytree(package, site / "rfkernels", ignore=shutil.ignore_patterns("__pycache__"))
    (site / "home").mkdir()
    contents = sorted(site.rglob("*"))
    for path in (site, *contents):
        path.chmod(0o555)
    work.mkdir()
    work.chmod(0o777)
    np.save(work / "x.npy", X)

    source = """
        import importlib, pkgutil
        from rfkernels import _cli, _kernels
        for module in pkgutil.walk_packages(_kernels.__path__, "rfkernels._kernels."):
            importlib.import_module(module.name)
        X = np.load("x.npy")
        rk.KernelRidge().fit(X, X[:, 0, 0]).save("model.npz")
        report(
            package=rk.__path__[0],
            written=_cli.main("gram x.npy -o gram.npy -q".split()),
            refused=_cli.main(["gram", "x.npy", "-o", os.environ["HOME"] + "/gram.npy"]),
            message=sys.stderr.getvalue(),
        )
    """
    capture = "\n        import io; sys.stderr = io.StringIO()"
    outcome = reported(
        [*unprivileged, *python(capture + source)],
        cwd=work,
        PYTHONPATH=site,
        HOME=site / "home",
        XDG_CACHE_HOME=None,
        NUMBA_CACHE_DIR=None,
    )
    assert outcome == {
        "package": str(site / "rfkernels"),
        "written": 0,
        "refused": 1,
        "message": f"rfkernels: error: {site}/home/gram.npy: Permission denied\n",
    }
    assert sorted(site.rglob("*")) == contents
    np.testing.assert_array_equal(np.load(work / "gram.npy"), rk.AttentionKernel()(X))
    assert rk.load(work / "model.npz").predict(X).shape == (len(X),)


@pytest.fixture
def small_disk(tmp_path):
    """A prefix that runs a command with a private 256 kB disk at `tmp_path / "disk"`."""
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=256k small "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    skip_unless_it_runs([*prefix, "true"], "a small disk")
    return prefix


FILL = """
    import contextlib
    from entry_points import *

    def fill_disk():
        with contextlib.suppress(OSError), open("disk/filler", "wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
"""


def test_a_full_disk_is_an_error_and_the_earlier_files_survive(small_disk, tmp_path):
    source = """
    import errno, io, pathlib, shutil
    kernel = rk.AttentionKernel()
    model = rk.KernelRidge().fit(X, y)
    model.save("disk/model.npz")
    np.save("x.npy", X)

    # The disk fills while the matrix is being written: its space was claimed, so it finishes.
    from probes import watched
    watched(kernel, on_block=lambda x, y: fill_disk())
    finished = np.array_equal(kernel(X, out="disk/gram.npy"), JOBS["attention"]())
    fill_disk()

    def files():
        return {path: path.read_bytes() for path in pathlib.Path("disk").iterdir()}

    def refusal(job):
        before = files()
        try:
            job()
        except OSError as error:
            return errno.errorcode[error.errno], files() == before

    refusals = {
        "save": refusal(partial(model.save, "disk/model.npz")),
        "gram": refusal(partial(kernel, X, out="disk/gram.npy")),
        "fit": refusal(partial(fit, solver="cg", cache_dir="disk")),
    }
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = _cli.main("gram x.npy -o disk/gram.npy".split())

    # The disk fills between the check and the claim.
    shutil.disk_usage = lambda _, elsewhere=shutil.disk_usage("."): elsewhere
    refusals["race"] = refusal(partial(kernel, X, out="disk/gram.npy"))
    report(finished=finished, refusals=refusals, status=status, message=errors.getvalue())
    """
    command = python(FILL + "    from rfkernels import _cli" + source)
    assert reported([*small_disk, *command], cwd=tmp_path) == {
        "finished": True,
        "refusals": {job: ["ENOSPC", True] for job in ("save", "gram", "fit", "race")},
        "status": 1,
        "message": "rfkernels: error: disk/gram.npy: A 40 x 40 matrix needs 12.8 kB of disk "
        "space and 0 bytes is free; use another disk or dtype float32\n",
    }


def test_a_full_disk_under_the_compiler_cache_is_no_error(small_disk, tmp_path):
    source = """
    kernel = rk.MLPKernel()
    fill_disk()
    report(gram=kernel(X).tolist())
    """
    command = [*small_disk, *python(FILL + source)]
    outcome = reported(command, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "disk")
    np.testing.assert_array_equal(outcome["gram"], rk.MLPKernel()(X))
