"""Transformers that give any scikit-learn estimator a Gram matrix or Nyström features."""

from abc import abstractmethod
from typing import Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from rfkernels._base.checks import FloatArray, IntArray, check_count
from rfkernels._estimators.conventions import KernelEstimator, all_or_nothing
from rfkernels._estimators.fitted import TrainingSet
from rfkernels._estimators.inputs import copy_kernel, read_random_state, read_samples
from rfkernels._estimators.review import review_matrix
from rfkernels._gram.batch import Batch
from rfkernels._gram.local import LocalOperator
from rfkernels._gram.matrix import gram_matrix
from rfkernels._kernels.base import Kernel
from rfkernels._runtime.memory import allocate
from rfkernels._runtime.threads import blas_threads
from rfkernels._solvers.arrays import Scaling
from rfkernels._solvers.nystrom import DEFAULT_RANK, LowRank, choose_landmarks, whiten
from rfkernels._solvers.operator import MatrixOperator


class _KernelTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """A transformer with one output column for each training sample that it keeps."""

    n_jobs: int | None
    _training: TrainingSet

    def fit(self, X: object, y: object = None) -> Self:
        """Keep the training sequences, or for `NystromFeatures` the landmarks among them.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        y : ignored

        Returns
        -------
        self
        """
        with all_or_nothing(self), blas_threads(self.n_jobs):
            self._fit(self._read_training(X))
        return self

    def transform(self, X: object) -> FloatArray:
        """Compute a column for each sequence that `fit` kept.

        Parameters
        ----------
        X : array of shape (m, tokens, d), list of (tokens_i, d) arrays, or a batch

        Returns
        -------
        ndarray of shape (m, kept)
        """
        check_is_fitted(self)
        new = self._training.bind(read_samples(self, self.kernel_, X, reset=False))
        with blas_threads(self.n_jobs):
            return self._transform(new)

    def fit_transform(self, X: object, y: object = None) -> FloatArray:
        """Fit and transform, without evaluating any entry twice.

        Parameters
        ----------
        X : array of shape (n, tokens, d), list of (tokens_i, d) arrays, or a batch
        y : ignored

        Returns
        -------
        ndarray of shape (n, kept)
        """
        with all_or_nothing(self), blas_threads(self.n_jobs):
            return self._fit_transform(self._read_training(X))

    @property
    def _n_features_out(self) -> int:
        return len(self._training)

    def _read_training(self, X: object) -> TrainingSet:
        self.kernel_ = kernel = copy_kernel(self.kernel)
        self._training = TrainingSet(kernel, read_samples(self, kernel, X, reset=True))
        return self._training

    @abstractmethod
    def _transform(self, new: Batch) -> FloatArray: ...

    @abstractmethod
    def _fit_transform(self, data: TrainingSet) -> FloatArray: ...

    @abstractmethod
    def _fit(self, data: TrainingSet) -> object: ...


class GramTransformer(_KernelTransformer):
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
        Its own copy of the kernel.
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

    def _fit(self, data: TrainingSet) -> None:
        review_matrix(LocalOperator(data.batch, self.n_jobs), data.batch.advice)

    def _transform(self, new: Batch) -> FloatArray:
        return gram_matrix(new, self._training.batch, n_jobs=self.n_jobs, progress="auto")

    def _fit_transform(self, data: TrainingSet) -> FloatArray:
        matrix = gram_matrix(data.batch, n_jobs=self.n_jobs, progress="auto")
        review_matrix(MatrixOperator(matrix), data.batch.advice)
        return matrix


class NystromFeatures(_KernelTransformer):
    """Turn sequences into features F for which ``F @ F.T`` approximates the kernel.

    The landmarks are those that ``KernelRidge(solver="nystrom")`` picks, by randomly pivoted
    Cholesky.

    Parameters
    ----------
    kernel, n_jobs
        As for `GramTransformer`.
    rank : int, optional
        The number of features (default 1,000). There are fewer if the Gram matrix has a lower rank.
    random_state : int, RandomState or None
        Draws the landmarks.

    Attributes
    ----------
    kernel_, n_features_in_
        As for `GramTransformer`.
    landmarks_ : ndarray of shape (features,)
        The landmarks' indices in the training set.
    trace_left_out_ : float
        The share of the training Gram matrix's trace that the features miss. When the landmarks
        come from a subsample, it is estimated from that.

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

    def _fit(self, data: TrainingSet) -> LowRank:
        rank = check_count(self.rank, "rank") or DEFAULT_RANK
        rng = read_random_state(self.random_state)
        operator, n = LocalOperator(data.batch, self.n_jobs), len(data)
        review_matrix(operator, data.batch.advice)
        diagonal = operator.diagonal()
        weights = Scaling.of(diagonal, np.ones(n)).factors
        low_rank = choose_landmarks(operator, diagonal, weights, rank, rng)
        self.landmarks_, self._triangle = low_rank.landmarks, low_rank.triangle
        self._training = data.subset(self.landmarks_)
        # Landmarks leave nothing out. Every other sample is like the others in the subsample.
        found = len(self.landmarks_)
        growth = (n - found) / max(len(low_rank.rows) - found, 1)
        ordinary = weights == 1
        left_out = growth * low_rank.unexplained @ ordinary[low_rank.rows]
        self.trace_left_out_ = float(left_out / (diagonal @ ordinary))
        return low_rank

    def _transform(self, new: Batch) -> FloatArray:
        return self._features(len(new), np.arange(len(new)), new)

    def _fit_transform(self, data: TrainingSet) -> FloatArray:
        low_rank = self._fit(data)
        rest = np.setdiff1d(np.arange(len(data)), low_rank.rows, assume_unique=True)
        features = self._features(len(data), rest, data.batch[rest])
        features[low_rank.rows] = low_rank.factor
        return features

    def _features(self, n: int, rows: IntArray, batch: Batch) -> FloatArray:
        """A matrix for n samples, with the features of `batch` in these rows."""
        remedy = 'Transform fewer sequences at a time, or fit KernelRidge(solver="nystrom").'
        features = allocate((n, len(self.landmarks_)), "feature matrix", remedy)
        for part, block in self._training.blocks(batch, self.n_jobs):
            features[rows[part]] = whiten(block.T, self._triangle)
        return features
