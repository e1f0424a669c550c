"""The kernel that `from_torch` returns."""

from dataclasses import KW_ONLY

import numpy as np

from rfkernels._base.checks import (
    BoolArray,
    bad_input,
    check_count,
    check_flag,
    check_integer,
)
from rfkernels._base.messages import sample_name
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import Samples, sequences_of, with_tokens
from rfkernels._base.tokens import Spelling, form_of, nature_of
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.network.kernel import NetworkKernel
from rfkernels._kernels.network.module_checks import CHANCE
from rfkernels._kernels.parameters import non_negative, parameter
from rfkernels._runtime.memory import require_memory

LARGEST_EPS = 0.03  # Of the variance that a norm sees.


def _check_id(value: object, name: str) -> int | None:
    return None if value is None else check_integer(value, name, minimum=0)


class ModuleKernel(NetworkKernel):
    """A `NetworkKernel` that reads its input as the module does. `from_torch` builds it.

    Parameters
    ----------
    d_model : int, optional
        The dimension of a module's input vectors. Without it the input is token ids.
    vocabulary : int, optional
        The number of ids.
    padding : int, optional
        The id whose embedding is zero.
    centres : bool
        Whether the module's output ignores the mean of a vector's coordinates.
    eps : float
        That of the module's norms.
    """

    _: KW_ONLY
    d_model: int | None = parameter(default=None, check=check_count)
    vocabulary: int | None = parameter(default=None, check=check_count, largest_saved=2**24)
    padding: int | None = parameter(default=None, check=_check_id)
    centres: bool = parameter(default=False, check=check_flag)
    eps: float = parameter(default=0.0, check=non_negative)

    @property
    def traits(self) -> Traits:
        return super().traits

    def prepare(self, samples: Samples, request: Request) -> Batch:
        samples = self._as_read(samples, request.name)
        if request.draw and self.vocabulary and len(given := sequences_of(samples)):
            ids, remedy = Spelling.of(given).symbols, "Renumber the ids, and lower vocab_size."
            require_memory(32 * len(ids) * self.vocabulary, "A sampled language model", remedy)
            samples = with_tokens(samples, 1.0 * (ids[:, np.newaxis] == np.arange(self.vocabulary)))
        return super().prepare(samples, request)

    def _as_read(self, samples: Samples, name: str) -> Samples:
        """Check the samples, and centre vectors."""
        own, given = self._checked(), sequences_of(samples)

        def refuse(is_bad: BoolArray, fault: str) -> None:
            if is_bad.any():
                i = int(owners_of(given.offsets, np.flatnonzero(is_bad))[0])
                raise bad_input(sample_name(i, name, "Sequence"), fault, i)

        if not len(given):
            return samples
        if own.d_model is None:
            form = nature_of(given) if form_of(given) == "one-hot Tokens" else form_of(given)
            if form != "one-hot ids":
                wanted = "rk.Tokens(ids), with the ids from its tokenizer"
                raise bad_input(name, f"holds {form}, but a language model takes {wanted}.")
            ids, count = Spelling.of(given).symbols, own.vocabulary or np.inf
            refuse(ids >= count, f"has an id beyond the model's vocabulary of {count:,}.")
            refuse(
                ids == own.padding,
                f"has the model's padding id {own.padding}, whose embedding is zero. Use "
                "Tokens.from_padded(ids, mask), or a config with pad_token_id=None.",
            )
            return samples

        if form_of(given).startswith("one-hot") or given.shape[2] != own.d_model:
            raise bad_input(name, f"must hold the module's input: vectors with d={own.d_model}.")
        tokens = np.asarray(given.tokens, np.float64)
        means, variances = tokens.mean(axis=1), tokens.var(axis=1)
        refuse(
            variances * LARGEST_EPS < own.eps,
            f"has a token whose variance is below {own.eps / LARGEST_EPS:.2g}, where LayerNorm's "
            "eps counts. Scale the input up, lower layer_norm_eps, or leave padding out.",
        )
        refuse(
            (means**2 * own.d_model > CHANCE**2 * variances) & (not own.centres),
            "has a token whose coordinates have a mean far from 0, which this module removes on "
            "some paths only. Give both the module and the kernel X - X.mean(-1, keepdims=True).",
        )
        return with_tokens(samples, tokens - means[:, np.newaxis])

    def _as_network(self) -> NetworkKernel:
        """The kernel of the samples that `_as_read` returns."""
        return NetworkKernel(
            **{each.name: getattr(self, each.name) for each in NetworkKernel.parameters}
        )
