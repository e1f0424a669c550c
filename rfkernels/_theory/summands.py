"""What the norm of a sum can hide: a small term that diverges, or large ones that cancel."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import TypeVar

from rfkernels._targets import sums
from rfkernels._targets.terms import Term, has_infinite_series
from rfkernels._targets.wide import total

Kind = TypeVar("Kind", bound=Term)
Key = TypeVar("Key")


def checked_shares(
    shares_of: Callable[[list[Kind]], dict[Key, Decimal]],
    terms: Sequence[Kind],
    what: str,
    *,
    can_hide: bool = True,
) -> dict[Key, Decimal]:
    """``shares_of(terms)``, for shares that add up to a squared norm."""
    infinite = [term for term in terms if has_infinite_series(term)]
    if len(infinite) > 1 and can_hide:
        # No term of finite norm can make up for the others, yet it can hide them for any length.
        doubtful = [term for term in infinite if not _has_finite_norm(shares_of, term)]
        if 0 < len(doubtful) < len(infinite):
            shares_of(doubtful)
    shares = shares_of(list(terms))
    # Each factor has norm 1, so only a large coefficient can blow rounding errors up.
    if len(terms) > 1 and any(term.size > sums.LARGE_COEFFICIENT for term in terms):
        with suppress(sums.DivergenceError, sums.UndecidedError):
            parts = total(total(shares_of([term]).values()).sqrt() for term in terms)
            sums.require_digits(total(shares.values()).sqrt(), parts, what)
    return shares


def _has_finite_norm(shares_of: Callable[[list[Kind]], object], term: Kind) -> bool:
    with suppress(sums.DivergenceError, sums.UndecidedError):
        shares_of([term])
        return True
    return False
