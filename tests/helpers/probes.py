"""Look in on a kernel at work, through the protocol that the library itself uses."""

import rfkernels as rk
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import bind, read


def ignore(x, y):
    pass


class Spy(Batch):
    """Another batch, which reports each block and each whole matrix before it is computed."""

    def __init__(self, inner, on_block=ignore, on_matrix=ignore):
        self.inner, self.on_block, self.on_matrix = inner, on_block, on_matrix
        super().__init__(dtype=inner.dtype, advice=inner.advice)

    @property
    def loads(self):
        return self.inner.loads

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, selection):
        return Spy(self.inner[selection], self.on_block, self.on_matrix)

    def block(self, other):
        self.on_block(self, other)
        return self.inner.block(other.inner)

    def plan(self, other):
        self.on_matrix(self, other)
        return super().plan(other)


def bound(kernel, X):
    return bind(kernel, read(kernel, X))


def watched(kernel, **reports):
    """Make `kernel` bind its input to a `Spy`. It keeps its class, and so its fingerprint."""
    kernel.prepare = lambda *arguments: Spy(type(kernel).prepare(kernel, *arguments), **reports)
    return kernel


def subclass_with_offset(offset):
    """Versions of a user's kernel, alike in name and parameters."""

    class Edited(rk.AttentionKernel):
        def prepare(self, *arguments):
            return rk.AttentionKernel(offset=offset).prepare(*arguments)

    return Edited()


def small_cluster():
    """A client of one worker, on ports that no other test can want."""
    from dask.distributed import Client

    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=1, threads_per_worker=2, dashboard_address=None, scheduler_kwargs=quiet)
