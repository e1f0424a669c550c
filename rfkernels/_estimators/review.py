"""Warnings about a fit's data and Gram matrix, and the samples that choose its ridge."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfkernels._base.checks import BoolArray, FloatArray, IntArray, items_of
from rfkernels._base.messages import compose, sample_name, worded
from rfkernels._base.samples import PerToken, is_cross, sequences_of, unpacked
from rfkernels._base.sequences import Sequences
from rfkernels._estimators.copies import (
    by_sequence,
    equal_sequences,
    equal_to_kernel,
    repeat_by_chance,
)
from rfkernels._estimators.fitted import TrainingSet
from rfkernels._gram.batch import Advice
from rfkernels._gram.local import LocalOperator
from rfkernels._solvers.arrays import outlying
from rfkernels._solvers.operator import Entries, MatrixOperator
from rfkernels._solvers.problem import Problem, Solution, equal_rows, merge_groups
from rfkernels.exceptions import DataWarning, DegenerateKernelWarning

Report = Callable[[Warning], object]

_SAMPLE_SIZE = 256
_FEWEST_SAMPLES = 5
_NEARLY_DIAGONAL = 0.01  # The typical sample's cosine with its nearest neighbour.
_NEARLY_CONSTANT = 0.001  # The share of the diagonal that centring leaves.
_CLEARLY_NEGATIVE = 1e-4  # An eigenvalue over the largest; leaves room for float32.
_OUTWEIGHING = 1e4  # Balancing rare classes gives far smaller ratios.
_POOR_SHARE = 0.5  # Of the targets' variance, for a left-out error.
_SPELT_MISSING = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null", "missing"}

_FOR_PRECOMPUTED = Advice(
    nearly_diagonal="Use a wider kernel, or rescale its input.",
    nearly_constant="Use a narrower kernel, or rescale its input.",
    uneven="Scale the matrix to a unit diagonal, or drop such samples.",
)


def warn(warning: Warning) -> None:
    warnings.warn(warning, stacklevel=3)


def ignore(warning: Warning) -> None:
    """The `Report` for fits that the user never sees."""


def in_python(expression: str) -> str:
    """The advice to pass something that the command line has no option for."""
    return worded(f"pass {expression}", f"fit in Python, with {expression}")


@dataclass(frozen=True)
class Review:
    """The checks of one fit. Each gives its warnings to `report`."""

    training: TrainingSet | None  # None with a precomputed matrix.
    report: Report = warn
    numbers: IntArray | None = None  # The user's number of each sample, if they were reordered.

    def _warn(self, argument: str, template: str, *parts: object) -> None:
        self.report(DataWarning(compose(template, *parts), argument=argument))

    def targets(self, targets: FloatArray) -> None:
        if self.training is None or self._per_token or targets.ndim != 2:
            return
        longest = self.training.samples.shape[1]
        if self.training.kernel.traits.per_token and targets.shape[1] == longest > 1:
            self._warn(
                "y",
                "y has shape {}, as if it held one label for each token. But the kernel pools a "
                "sequence into one sample, so these are fitted as {} separate targets of the whole "
                "sequence. To label tokens, {}.",
                *(targets.shape, longest, in_python("rk.PerToken(X)")),
            )

    def suggests_tokens(self, y: object) -> bool:
        """Whether labels that were refused are likely those of the tokens."""
        if self.training is None or not isinstance(samples := self.training.samples, Sequences):
            return False
        if not self.training.kernel.traits.per_token:
            return False
        if len(items := items_of(y) or []) != len(samples):
            return len(items) == len(samples.tokens)
        return np.array_equal([len(items_of(item) or ()) for item in items], samples.lengths)

    def classes(self, classes: NDArray[Any]) -> None:
        names = [name.decode("latin-1") if isinstance(name, bytes) else name for name in classes]
        odd = [str(name) for name in names if str(name).strip().lower() in _SPELT_MISSING]
        if self._per_token and -100 in names:  # PyTorch's label for a token to ignore.
            odd.append("-100")
        if odd := [name for name in odd if name != "none"]:  # As in none, mild and severe.
            self._warn(
                "y",
                "y has the label {!r}, which looks like a missing one but is fitted as a class. "
                "Drop such samples, or rename the class.",
                odd[0],
            )

    def batch(self, n_jobs: int | None) -> FloatArray:
        """Check the Gram matrix of a fit that solves no ridge problem. Return its diagonal."""
        assert self.training is not None
        operator = LocalOperator(self.training.batch, n_jobs)
        diagonal = operator.diagonal()
        self.matrix(operator, diagonal, np.ones(len(diagonal)), np.arange(len(diagonal)))
        return diagonal

    def matrix(
        self, entries: Entries, diagonal: FloatArray, weights: FloatArray, numbers: IntArray
    ) -> BoolArray:
        """Check the Gram matrix of the samples `numbers`. Return which count in left-out errors."""
        ordinary = weights > 0
        if np.count_nonzero(ordinary) >= _FEWEST_SAMPLES:
            ordinary &= ~self._dominant(np.abs(diagonal) * ordinary, weights, numbers)
        rows = np.flatnonzero(ordinary)
        sample = rows[:: -(-len(rows) // _SAMPLE_SIZE)]
        matrix = entries.block(sample, sample)
        matrix = matrix / (np.abs(matrix).max() or 1.0)
        is_kernel = self.training is not None or self._is_kernel(matrix, diagonal)
        if is_kernel and len(matrix) >= _FEWEST_SAMPLES:
            self._degenerate(matrix)
        return ordinary

    def groups(
        self, given: IntArray | None, rows: IntArray, weighted: BoolArray, entries: Entries
    ) -> IntArray:
        """Label `rows` so that copies, and `given` groups, are left out together."""
        own = (rows if given is None else given[rows])[weighted]
        independent = given is not None and np.bincount(own).max() == 1
        copies = [] if independent else self._copies(rows, weighted, entries)
        labels, merged = np.zeros(len(rows), dtype=np.int64), merge_groups(own, *copies)
        tied = given is not None and _largest_share(merged) > 0.5 >= _largest_share(own)
        labels[weighted] = own if tied or not merged.any() else merged
        if given is not None and np.ptp(own) > 0 and (tied or not merged.any()):
            self._warn(
                "groups",
                "Identical samples tie most of the groups together, so only the groups are left "
                "out whole, and the error that chooses alpha is optimistic. Drop the copies.",
            )
        return labels

    def solution(self, problem: Problem, solution: Solution, grouped: bool) -> None:
        labels = problem.groups[problem.weights > 0]
        if problem.alpha is None and not grouped:
            self._shared_keys(len(np.unique(labels)))
        grouped = grouped or self._per_token
        if problem.alpha is None and not grouped and len(labels) >= 3 * len(np.unique(labels)):
            error = solution.loo_error or solution.holdout_error or 0.0
            if error > _POOR_SHARE * problem.mean_error(problem.targets):
                self._warn(
                    "groups",
                    "Most samples have several copies, which were left out together. So alpha "
                    "suits inputs that were never seen, and those are predicted poorly. If new "
                    "inputs will repeat the old ones, {}.",
                    in_python("groups=np.arange(n)"),
                )
        if (better := solution.better_ridge) is not None:
            alpha = solution.alpha[0]
            self._warn(
                "alphas",
                "The best of alphas is its {}, {:.3g}, and alpha={:.3g} does clearly better. "
                "Extend alphas, or leave it out for a grid that follows the kernel's scale.",
                *("largest" if better > alpha else "smallest", alpha, better),
            )

    def _shared_keys(self, n_left_out: int) -> None:
        """Warn if many samples share their keys, which new samples may or may not do."""
        if self.training is None or not is_cross(self.training.samples):
            return
        keys = unpacked(self.training.samples).keys()
        count = int(equal_sequences(keys, np.arange(len(keys))).max()) + 1
        if count > 1 and n_left_out >= 3 * count:
            self._warn(
                "groups",
                f"The samples share {count:,} sets of keys, so the left-out error and alpha suit "
                "new queries on those same keys. If that is the aim, pass groups=np.arange(n). For "
                "new keys, pass groups with one label for each set.",
            )

    @property
    def _advice(self) -> Advice:
        return _FOR_PRECOMPUTED if self.training is None else self.training.batch.advice

    @property
    def _per_token(self) -> bool:
        return self.training is not None and isinstance(self.training.samples, PerToken)

    def _copies(self, rows: IntArray, weighted: BoolArray, entries: Entries) -> list[IntArray]:
        found, fair = [], np.zeros(np.count_nonzero(weighted), dtype=bool)
        if self.training is not None:
            if isinstance(samples := self.training.samples, PerToken):
                return [by_sequence(samples[rows[weighted]])]
            sequences = sequences_of(samples)
            found.append(equal := equal_sequences(sequences, rows[weighted]))
            if (fair := repeat_by_chance(sequences, rows[weighted], equal)).all():
                return []
            if not isinstance(entries, MatrixOperator):  # Then `rows` are all the samples.
                found.append(equal_to_kernel(sequences, equal, entries, rows[weighted]))
        if isinstance(entries, MatrixOperator):
            found.append(equal_rows(entries.matrix)[weighted])
        return [np.where(fair, -1 - np.arange(len(fair)), labels) for labels in found]

    def _dominant(self, diagonal: FloatArray, weights: FloatArray, numbers: IntArray) -> BoolArray:
        large = outlying(diagonal)
        weighty = outlying(weights * ~large, _OUTWEIGHING)
        shares = weights * ~large / weights[~large].max()
        # Enough weighty samples can choose a ridge by themselves, as their user means them to.
        weighty &= shares.sum() ** 2 < _FEWEST_SAMPLES * (shares @ shares)
        kind = "Sample" if self.training is None or self._per_token else "Sequence"
        numbers = numbers if self.numbers is None else self.numbers[numbers]
        for argument, found, values, remedy in (
            ("X", large, diagonal, self._advice.uneven),
            ("sample_weight", weighty, weights, "Lower such weights if that is not meant."),
        ):
            if found.any():
                others = np.count_nonzero(found) - 1
                more = f", with {others:,} more" if others else ""
                worst = int(np.argmax(values * found))
                usual = np.median(values[~found & (values > 0)])
                what = "kernel value with itself" if argument == "X" else argument
                name = sample_name(numbers[worst], word=kind)
                self._warn(
                    argument,
                    "{} dominates the fit{}: its {} is {:.3g}, where {:.3g} is usual. Such samples "
                    "are fitted, but count in no left-out error, and predictions for their like "
                    "are unreliable. {}",
                    *(name, more, what, values[worst], usual, remedy),
                )
        return large | weighty

    def _is_kernel(self, matrix: FloatArray, diagonal: FloatArray) -> bool:
        values = np.linalg.eigvalsh(matrix)
        if diagonal.min() < -_CLEARLY_NEGATIVE * np.abs(diagonal).max():
            evidence = "its diagonal has a negative entry"
        elif values[0] < -_CLEARLY_NEGATIVE * values[-1]:
            evidence = "it has a clearly negative eigenvalue"
        else:
            return True
        self._warn(
            "X",
            "The precomputed matrix is no kernel, since it is not positive semidefinite: "
            f"{evidence}. If it holds distances D, pass np.exp(-gamma * D**2).",
        )
        return False

    def _degenerate(self, matrix: FloatArray) -> None:
        diagonal = np.abs(matrix.diagonal())
        varying = 1 - matrix.mean() / diagonal.mean() if diagonal.any() else 0.0
        norms = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
        cosines = np.abs(matrix) / norms / norms[:, np.newaxis]
        np.fill_diagonal(cosines, 0)
        nearest = float(np.median(cosines.max(axis=1)))
        if abs(varying) < _NEARLY_CONSTANT:
            fault = f"constant: only {abs(varying):.1g} of its trace varies between samples"
            parts = fault, "they all look alike", self._advice.nearly_constant
        elif nearest < _NEARLY_DIAGONAL:
            fault = f"diagonal: a typical sample has cosine {nearest:.1g} with its nearest"
            parts = f"{fault} neighbour", "a model can only memorise", self._advice.nearly_diagonal
        else:
            return
        message = compose("The Gram matrix is nearly {}, so {}. {}", *parts)
        self.report(DegenerateKernelWarning(message))


def _largest_share(labels: IntArray) -> float:
    return float(np.bincount(labels).max() / len(labels))
