"""Transformers that hand a kernel to any scikit-learn estimator."""

from typing import Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from rfkernels._checks import FloatArray, check_integer
from rfkernels._estimators.base import KernelEstimator, all_or_nothing
from rfkernels._estimators.diagnostics import sample_of, warn_if_degenerate
from rfkernels._estimators.fitting import blas_threads
from rfkernels._estimators.inputs import own_kernel, read_random_state, read_sequences
from rfkernels._estimators.operators import KernelOperator
from rfkernels._estimators.reference import Reference
from rfkernels._kernels.base import Kernel
from rfkernels._memory import require_memory
from rfkernels._sequences import Sequences
from rfkernels._solvers.nystrom import DEFAULT_RANK, choose_landmarks
from rfkernels._solvers.pivoted import LowRank, whiten


class _ReferenceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """Gives one column for each of the sequences that it keeps."""

    _reference: Reference

    @property
    def _n_features_out(self) -> int:
        return len(self._reference.sequences)

    def _read_training(self, X: object) -> Reference:
        self.kernel_ = kernel = own_kernel(self.kernel)
        sequences = read_sequences(self, kernel, X, reset=True)
        return Reference(kernel, sequences, kernel._prepare(sequences))

    def _read_new(self, X: object) -> Sequences:
        self._require_fitted()
        return read_sequences(self, self.kernel_, X, reset=False)


class GramTransformer(_ReferenceTransformer):
    """Turn sequences into their kernel values against the training set.

    Put it before any estimator that takes ``kernel="precomputed"``, such as ``SVC``.

    Parameters
    ----------
    kernel : kernel, optional
        None is ``AttentionKernel()``.
    n_jobs : int, optional
        Threads. None follows CPU affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores.

    Attributes
    ----------
    kernel_ : kernel
    n_features_in_ : int
        The dimension of the tokens.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(30, n_keys=4, d=3)
    >>> rk.preprocessing.GramTransformer().fit(X[:20]).transform(X[20:]).shape
    (10, 20)
    """

    def __init__(self, kernel: Kernel | None = None, *, n_jobs: int | None = None) -> None:
        self.kernel = kernel
        self.n_jobs = n_jobs

    def fit(self, X: object, y: object = None) -> Self:
        """Keep the training sequences.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        y : ignored

        Returns
        -------
        self
        """
        with all_or_nothing(self):
            self._reference = data = self._read_training(X)
            sample = data.prepared[sample_of(np.arange(len(data.sequences)))]
            warn_if_degenerate(data.kernel._gram(sample, n_jobs=self.n_jobs), data.kernel)
        return self

    def transform(self, X: object) -> FloatArray:
        """Compute the kernel between new sequences and the n of the training set.

        Parameters
        ----------
        X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or Sequences

        Returns
        -------
        ndarray of shape (m, n)
        """
        sequences = self._read_new(X)
        new = self._reference.prepare(sequences)
        return self.kernel_._gram(
            new, self._reference.prepared, n_jobs=self.n_jobs, progress="auto"
        )

    def fit_transform(self, X: object, y: object = None) -> FloatArray:
        """Fit, and compute the training Gram matrix from one triangle.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        y : ignored

        Returns
        -------
        ndarray of shape (n, n)
        """
        with all_or_nothing(self):
            self._reference = data = self._read_training(X)
            matrix = data.kernel._gram(data.prepared, n_jobs=self.n_jobs, progress="auto")
            sample = sample_of(np.arange(len(matrix)))
            warn_if_degenerate(matrix[np.ix_(sample, sample)], data.kernel)
        return matrix


class NystromFeatures(_ReferenceTransformer):
    """Turn sequences into features F for which ``F @ F.T`` approximates the kernel.

    The landmarks are those that ``KernelRidge(solver="nystrom")`` picks, by randomly pivoted
    Cholesky.

    Parameters
    ----------
    kernel : kernel, optional
        None is ``AttentionKernel()``.
    rank : int, optional
        The number of features (default 1,000). There are fewer if the Gram matrix has a lower rank.
    random_state : int, RandomState or None
    n_jobs : int, optional
        Threads. None follows CPU affinity, CPU quota and OMP_NUM_THREADS; -1 is all cores.

    Attributes
    ----------
    kernel_ : kernel
    landmarks_ : ndarray of shape (features,)
        The landmarks' indices in the training set.
    trace_left_out_ : float
        The share of the training Gram matrix's trace that the features miss. When the landmarks
        come from a subsample, it is estimated from that.
    n_features_in_ : int
        The dimension of the tokens.

    Examples
    --------
    >>> import rfkernels as rk
    >>> X = rk.datasets.sphere_sequences(200, n_keys=4, d=3)
    >>> nystrom = rk.preprocessing.NystromFeatures(rank=50)
    >>> nystrom.fit_transform(X).shape, nystrom.trace_left_out_ < 0.05
    ((200, 50), True)
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        rank: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.rank = rank
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: object, y: object = None) -> Self:
        """Pick landmarks among the training sequences.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        y : ignored

        Returns
        -------
        self
        """
        self._fit(X)
        return self

    def transform(self, X: object) -> FloatArray:
        """Compute the features of new sequences.

        Parameters
        ----------
        X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or Sequences

        Returns
        -------
        ndarray of shape (m, features)
        """
        sequences = self._read_new(X)
        new, features = self._reference.prepare(sequences), self._empty(len(sequences))
        with blas_threads(self.n_jobs):
            for part, block in self._reference.blocks(new, self.n_jobs):
                features[part] = whiten(block.T, self._triangle)
        return features

    def fit_transform(self, X: object, y: object = None) -> FloatArray:
        """Fit and transform, without evaluating the landmarks' columns twice.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or Sequences
        y : ignored

        Returns
        -------
        ndarray of shape (n, features)
        """
        data, low_rank = self._fit(X)
        features = self._empty(len(data.sequences))
        features[low_rank.rows] = low_rank.factor
        rest = np.setdiff1d(np.arange(len(features)), low_rank.rows, assume_unique=True)
        with blas_threads(self.n_jobs):
            for part, block in self._reference.blocks(data.prepared[rest], self.n_jobs):
                features[rest[part]] = whiten(block.T, self._triangle)
        return features

    def _fit(self, X: object) -> tuple[Reference, LowRank]:
        rank = DEFAULT_RANK if self.rank is None else check_integer(self.rank, "rank", minimum=1)
        rng = read_random_state(self.random_state)
        with all_or_nothing(self), blas_threads(self.n_jobs):
            data = self._read_training(X)
            operator, n = KernelOperator(data, self.n_jobs), len(data.sequences)
            sample = sample_of(np.arange(n))
            warn_if_degenerate(operator.block(sample, sample), data.kernel)
            diagonal = operator.diagonal()
            low_rank = choose_landmarks(operator, diagonal, np.ones(n), rank, rng)
            self.landmarks_, self._triangle = low_rank.landmarks, low_rank.triangle
            self._reference = Reference(data.kernel, data.sequences[self.landmarks_])
            # Landmarks leave nothing out. Every other sample is like the others in the subsample.
            found = len(self.landmarks_)
            growth = (n - found) / max(len(low_rank.rows) - found, 1)
            self.trace_left_out_ = float(growth * low_rank.unexplained.sum() / diagonal.sum())
        return data, low_rank

    def _empty(self, n: int) -> FloatArray:
        shape = n, len(self.landmarks_)
        require_memory(
            8 * shape[0] * shape[1],
            f"A {shape[0]:,} x {shape[1]:,} feature matrix",
            'Transform fewer sequences at a time, or fit KernelRidge(solver="nystrom").',
        )
        return np.empty(shape)
