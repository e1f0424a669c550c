"""Kernels from kernels: the operations that every kernel has, and the wrapper that they return."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, cast

from rfkernels._base.checks import FloatArray
from rfkernels._base.samples import Samples
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import Kernel, Request, Term, Traits, grams_by_layer
from rfkernels._kernels.operations import (
    FINITE,
    NORMALIZED,
    OPERATIONS,
    PREPROCESSED,
    PRODUCT,
    READOUT,
    READOUT_ADVICE,
    SCALED,
    SUM,
    TANGENT,
    Formula,
    Operation,
    Step,
    check_part,
)
from rfkernels._kernels.parameters import NO_DEFAULT, brief, fold, non_negative, step_of, walk
from rfkernels._kernels.preprocessed import preprocess
from rfkernels._kernels.sampling.layer import NoHeadsError
from rfkernels._kernels.sampling.sampled import SampledKernel
from rfkernels._kernels.sampling.seeds import Draw
from rfkernels._kernels.several import Combination
from rfkernels.exceptions import ParameterError, UnsupportedError


class Combinable(Kernel):
    """A kernel with the operations that make other kernels of it, as all in this library have.

    ``k1 + k2`` and ``k1 * k2`` have the parameters ``k1`` and ``k2``, and ``2.0 * k`` has
    ``kernel`` and ``factor``. Those three, `normalized` and `readout` hold copies of their parts.
    """

    __array_ufunc__ = None  # So that a NumPy number leaves the product to `__rmul__`.

    def __add__(self, other: Kernel) -> Wrapper:
        if not isinstance(other, Kernel):
            return NotImplemented
        return wrap(SUM, k1=copy.deepcopy(self), k2=copy.deepcopy(other))

    def __radd__(self, other: int) -> Combinable:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    def __mul__(self, other: Kernel | float) -> Wrapper:
        if isinstance(other, Kernel):
            return wrap(PRODUCT, k1=copy.deepcopy(self), k2=copy.deepcopy(other))
        return self.__rmul__(other)

    def __rmul__(self, factor: float) -> Wrapper:
        if not isinstance(factor, Real):
            return NotImplemented
        checked = non_negative(factor, "factor")
        return wrap(SCALED, kernel=copy.deepcopy(self), factor=checked)

    def normalized(self) -> Wrapper:
        """Return the kernel ``K(x, x') / sqrt(K(x, x) K(x', x'))``, which ignores a sample's size.

        Returns
        -------
        kernel
            It is 0 wherever ``K(x, x)`` is. An exact K may itself lie far out of float64's range.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(2, n_keys=4, d=3)
        >>> rk.ExpAttentionKernel().normalized().diag(X).tolist()
        [1.0, 1.0]
        """
        return wrap(NORMALIZED, kernel=copy.deepcopy(self))

    def readout(self, gamma: float = 1.0) -> Wrapper:
        """Return the RBF kernel of this one's features, which is not linear in the keys.

        Parameters
        ----------
        gamma : float
            In ``exp(-gamma * (K(x, x) + K(x', x') - 2 K(x, x')))``. It must be positive.

        Returns
        -------
        kernel

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.BiasedAttentionKernel(-4.0).normalized().readout(0.5)(X).shape
        (5, 5)
        """
        return wrap(READOUT, kernel=copy.deepcopy(self), gamma=gamma)

    def ntk(self) -> Wrapper:
        """Return the neural tangent kernel, for which the network's random weights are trained too.

        For one layer it is the limit of the inner product of the gradients of::

            f(x) = sum over m of  <v_m, psi(x; W0 + sqrt(weight_variance) Z_m)> / sqrt(width)

        in the standard normal v_m and Z_m, where psi is the feature of one head or hidden unit. In
        a transformer, every matrix is trained.

        Returns
        -------
        kernel
            It holds this one as ``kernel``, uncopied. For a finite or softmax kernel it is the
            tangent kernel of those very weights, and its ``features(X)`` are their gradients. For
            sums and multiples it is the same combination of their parts' tangent kernels.

        Raises
        ------
        UnsupportedError
            For any other kernel. Combine tangent kernels instead: ``kernel.ntk().normalized()``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(2, n_keys=1, d=3)
        >>> rk.AttentionKernel().ntk().diag(X).round(10).tolist()
        [2.0, 2.0]
        >>> rk.AttentionKernel().finite(10).ntk().features(X).shape  # 10 * (4 + 4 * 4)
        (2, 200)
        """

        def tangent_of(node: Kernel, parts: dict[str, Wrapper]) -> Wrapper:
            if isinstance(node, Wrapper) and _commutes_with_ntk(node):
                return node._with(node._checked_parts() | parts)
            return wrap(TANGENT, kernel=_require_tangent(node))

        kernel = copy.deepcopy(self) if _is_formula(self) else self
        return fold(cast(Kernel, kernel), tangent_of, _commutes_with_ntk)

    def finite(
        self, width: int, *, seed: int = 0, heads: int | None = None, head_dim: int | None = None
    ) -> SampledWrapper:
        """Sample the network of finite width whose limit this kernel is.

        Parameters
        ----------
        width : int
            The number of heads, or of an MLP's hidden units. For a transformer, the size of the
            residual stream; its MLPs are four times as wide.
        seed : int
            Names the same weights for good. In one layer, a smaller width is a prefix of a larger.
        heads : int, optional
            A transformer's, by default ``ceil(sqrt(width))``. Its errors are of order
            ``1 / sqrt(heads)``, with a bias of order ``1 / heads + 1 / head_dim``.
        head_dim : int, optional
            The inner dimension of separate query and key matrices. The limit is this kernel only
            as it grows too. By default one layer draws one full matrix, which its tangent kernel
            needs, and a transformer takes ``ceil(sqrt(width))``.

        Returns
        -------
        kernel
            It holds this one as ``kernel``, uncopied, and also has ``features(X)``.

        Raises
        ------
        UnsupportedError
            If this is the limit of no network. Combine finite kernels instead, as in
            ``k1.finite(100) + k2.finite(100)``.

        Examples
        --------
        >>> import rfkernels as rk
        >>> X = rk.datasets.sphere_sequences(5, n_keys=4, d=3)
        >>> rk.AttentionKernel().finite(100).features(X).shape
        (5, 400)
        >>> rk.TransformerKernel(2).finite(64, heads=8).features(X).shape
        (5, 64)
        """
        draw = Draw(width, seed, heads, head_dim)
        return SampledWrapper(FINITE, {"kernel": _require_widths(self), **draw._asdict()})


class Wrapper(Combinable):
    """The kernel that an `Operation` makes of others. Its parameters are its attributes."""

    def __init__(self, operation: Operation, values: dict[str, Any]) -> None:
        self.operation, self.parameters = operation, operation.parameters
        vars(self).update(values)

    @property
    def traits(self) -> Traits:
        def traits_of(node: Kernel, parts: dict[str, Traits]) -> Traits:
            return node._traits_from(parts) if isinstance(node, Wrapper) else node.traits

        return fold(cast(Kernel, self), traits_of, _is_wrapper)

    def prepare(self, samples: Samples, request: Request) -> Batch:
        if self.operation is PREPROCESSED:
            samples = preprocess(samples, request.name, **self._settings())
            return cast(Batch, self._checked_parts()["kernel"].prepare(samples, request))
        if self.operation.formula is None:
            part, request = self._forwarded(request)
            return part.prepare(samples, request)
        batch = Combination.of(formula_of(self), leaves_of(self), samples, request)
        node: Kernel = self
        while _is_formula(node) and not is_made_by(node, READOUT):
            node = next(iter(node._parts().values()))
        if is_made_by(node, READOUT):
            return replace(batch, advice=batch.advice._replace(**READOUT_ADVICE))
        return batch

    def shared_term(self, d: int, request: Request) -> Term | None:
        if self.operation is not TANGENT:
            return None
        part, request = self._forwarded(request)
        return part.shared_term(d, request)

    def finite(self, width: int, **options: Any) -> SampledWrapper:
        if self.operation is TANGENT:  # The defaults are its part's.
            finite = self._checked_parts()["kernel"].finite(width, **options)
            return cast(SampledWrapper, finite.ntk())
        return super().finite(width, **options)

    def by_layer(self, X: object, Y: object = None, **options: Any) -> FloatArray:
        """For the tangent kernel of a network, as `NetworkKernel.by_layer`."""
        part = self._parts().get("kernel")
        if (
            self.operation is not TANGENT
            or not hasattr(part, "by_layer")
            or isinstance(part, Wrapper)
        ):
            raise UnsupportedError(
                f"by_layer is for the exact kernel of a network and its ntk(), not {brief(self)}."
            )
        return grams_by_layer(self, X, Y, **options)

    def __repr__(self) -> str:
        def text_of(node: Kernel, parts: dict[str, tuple[str, int]]) -> tuple[str, int]:
            if not isinstance(node, Wrapper):
                return repr(node), 2
            own, *least = node.operation.precedence
            needed = dict(zip(node.operation.parts, least, strict=True))
            texts = node._changed(step_of(node)[1])
            options = [f", {name}={texts[name]}" for name in Draw._fields[1:] if name in texts]
            for name, (text, precedence) in parts.items():
                texts[name] = f"({text})" if precedence < needed[name] else text
            return node.operation.template.format(**texts, options="".join(options)), own

        return fold(cast(Kernel, self), text_of, _is_wrapper)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (_postfix(self),)

    def __copy__(self) -> Wrapper:
        return self._with({})

    def __sklearn_clone__(self) -> Kernel:
        # Each leaf is copied alone, so that two places which held one kernel come apart.
        return assemble(map(copy.deepcopy, _postfix(self)))

    @property
    def _name(self) -> str:
        return self.operation.name

    def _with(self, parts: dict[str, Any]) -> Wrapper:
        return wrap(self.operation, **self.get_params(deep=False) | parts)

    def _parts(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.operation.parts}
        return {name: value for name, value in values.items() if isinstance(value, Kernel)}

    def _checked_parts(self) -> dict[str, Any]:
        return {name: check_part(getattr(self, name), name) for name in self.operation.parts}

    def _settings(self) -> dict[str, Any]:
        """Its checked parameters, apart from its parts."""
        values = {p.name: p.check(getattr(self, p.name), p.name) for p in self.parameters}
        return {name: value for name, value in values.items() if name not in self.operation.parts}

    def _for_separate_queries(self) -> Kernel:
        return self._with({k: v._for_separate_queries() for k, v in self._parts().items()})

    def _traits_from(self, parts: dict[str, Traits]) -> Traits:
        self._checked_parts()
        if self.operation is PREPROCESSED:
            return parts["kernel"]
        if self.operation is TANGENT:
            return parts["kernel"]._replace(tangent=False)
        if self.operation is FINITE:
            return parts["kernel"]._replace(finite=True, finite_options=())
        traits, is_linear = parts.values(), self.operation.is_linear
        return Traits(
            flat=any(each.flat for each in traits),
            per_token=all(each.per_token for each in traits),
            cross=all(each.cross for each in traits),
            causal=all(each.causal for each in traits),
            mean_over_keys=is_linear and all(each.mean_over_keys for each in traits),
            tangent=is_linear and all(each.tangent for each in traits),
        )

    def _forwarded(self, request: Request) -> tuple[Kernel, Request]:
        """The part of a tangent or finite kernel, and what to ask of it."""
        settings, part = self._settings(), self._parts()["kernel"]
        if self.operation is TANGENT:
            return _require_tangent(part), request._replace(tangent=True)
        options = _require_widths(part).traits.finite_options
        for name, value in settings.items():
            if value is not None and name not in options:
                users = "a transformer" if name == "heads" else "attention kernels"
                raise UnsupportedError(f"{name} is for {users}, not {part!r}.", argument=name)
        return part, request._replace(draw=Draw(**settings))


class SampledWrapper(Wrapper, SampledKernel):
    """A finite width, or the tangent kernel of sampled heads."""


def wrap(operation: Operation, /, **values: Any) -> Wrapper:
    is_sampled = operation is TANGENT and isinstance(values["kernel"], SampledKernel)
    return (SampledWrapper if is_sampled or operation is FINITE else Wrapper)(operation, values)


def _postfix(kernel: Kernel) -> list[Kernel | tuple[str, dict[str, Any]]]:
    """Take `kernel` apart, for `assemble`."""
    return [step_of(node) if _is_wrapper(node) else node for node in walk(kernel, _is_wrapper)]


def assemble(steps: Iterable[Kernel | tuple[str, dict[str, Any]]]) -> Kernel:
    """Build a kernel from postfix order. An operation takes the parts it lacks from before it."""
    stack: list[Kernel] = []
    for step in steps:
        if not isinstance(step, Kernel):
            operation, values = OPERATIONS[step[0]], {}
            for name, default, _, _ in reversed(operation.parameters):
                takes_part = name in operation.parts and name not in step[1] and stack
                values[name] = stack.pop() if takes_part else step[1].get(name, default)
            if step[1].keys() - values.keys() or any(v is NO_DEFAULT for v in values.values()):
                raise ParameterError(f"its {operation.name} has the wrong parameters")
            step = wrap(operation, **values)
        stack.append(step)
    if len(stack) != 1:
        raise ParameterError("its parts do not make one kernel")
    return stack[0]


def is_made_by(kernel: object, operation: Operation) -> bool:
    return isinstance(kernel, Wrapper) and kernel.operation is operation


def leaves_of(kernel: Kernel) -> list[Kernel]:
    """The kernels that are no formula of others, from left to right."""
    return [node for node in walk(kernel, _is_formula) if not _is_formula(node)]


def formula_of(kernel: Kernel) -> Formula:
    """What `kernel` makes of the entries of its leaves."""
    steps: list[Step] = []
    for node in walk(kernel, _is_formula):
        if isinstance(node, Wrapper) and node.operation.formula is not None:
            function = partial(node.operation.formula, **node._settings())
            steps.append((function, len(node.operation.parts)))
        else:
            steps.append((None, 0))
    return Formula(steps, any(is_made_by(node, NORMALIZED) for node in walk(kernel, _is_formula)))


def _is_wrapper(kernel: Kernel) -> bool:
    return isinstance(kernel, Wrapper)


def _is_formula(kernel: Kernel) -> bool:
    return isinstance(kernel, Wrapper) and kernel.operation.formula is not None


def _commutes_with_ntk(kernel: Kernel) -> bool:
    """Layers side by side are one wider network, and a finite width keeps its weights."""
    is_linear = isinstance(kernel, Wrapper) and kernel.operation.is_linear
    return is_linear or is_made_by(kernel, FINITE)


def _require_tangent(kernel: Kernel) -> Kernel:
    if is_made_by(kernel, TANGENT):
        raise UnsupportedError(f"{kernel!r} has no tangent kernel, since it is one already.")
    if _commutes_with_ntk(kernel):  # Only `set_params` can have put it there.
        raise UnsupportedError(f"Write ({kernel!r}).ntk() for its tangent kernel.")
    if not kernel.traits.tangent:
        raise UnsupportedError(
            f"{brief(kernel)} has no tangent kernel, since it is the limit of no network with "
            "random weights. You can combine tangent kernels instead, as in "
            "kernel.ntk().normalized()."
        )
    return kernel


def _require_widths(kernel: Kernel) -> Kernel:
    if is_made_by(kernel, FINITE):
        raise UnsupportedError(
            f"{kernel!r} is finite already. Only an exact kernel has other widths: use its "
            "attribute kernel."
        )
    if not kernel.traits.finite_options:
        raise NoHeadsError(
            f"{brief(kernel)} has no heads of its own to sample, and so no finite-width features. "
            "You can combine finite kernels instead, as in k1.finite(100) + k2.finite(100)."
        )
    return kernel
