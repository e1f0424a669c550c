"""Long work of every kind shows a bar, which ends full."""

import pytest
import tqdm

import rfkernels as rk
from rfkernels._runtime import progress

X = rk.datasets.sphere_sequences(40, n_keys=3, d=3)
Y = X[:, 1, 0]


@pytest.mark.parametrize("kernel", [rk.AttentionKernel(), rk.MLPKernel().finite(8)], ids=repr)
@pytest.mark.parametrize("work", ["predict", "diag", "nystrom"])
def test_a_watched_call_has_a_bar(kernel, work, monkeypatch):
    model, shares = rk.KernelRidge(kernel).fit(X, Y), []

    class Recorded(tqdm.tqdm):
        def __exit__(self, *error):
            shares.append(self.n / self.total)
            super().__exit__(*error)

    monkeypatch.setattr(tqdm, "tqdm", Recorded)
    monkeypatch.setattr(progress, "_is_interactive", lambda: True)
    {
        "predict": lambda: model.predict(X),
        "diag": lambda: kernel.diag(X),
        "nystrom": lambda: rk.preprocessing.NystromFeatures(kernel, rank=5).fit(X),
    }[work]()
    assert shares
    assert shares == pytest.approx([1] * len(shares))
