"""Small data sets of token sequences that need no download."""

import numpy as np

from rfkernels._base.checks import FloatArray, IntArray, check_integer
from rfkernels._runtime.memory import require_memory

__all__ = ["digit_sequences", "sphere_sequences"]


def sphere_sequences(n: int, n_keys: int, d: int, *, seed: int = 0) -> FloatArray:
    """Draw sequences of independent tokens, uniform on the unit sphere.

    Parameters
    ----------
    n : int
        The number of sequences.
    n_keys : int
        The number of tokens after the first, which is the query.
    d : int
        The dimension of a token.
    seed : int
        With the other arguments equal, a smaller `n` gives a prefix of a larger one.

    Returns
    -------
    ndarray of shape (n, n_keys + 1, d)

    Examples
    --------
    >>> sphere_sequences(5, n_keys=4, d=3).shape
    (5, 5, 3)
    """
    n = check_integer(n, "n", minimum=0)
    length = check_integer(n_keys, "n_keys", minimum=0) + 1
    d = check_integer(d, "d", minimum=1)
    generator = np.random.default_rng(check_integer(seed, "seed", minimum=0))
    require_memory(8 * n * length * (d + 2), f"Drawing {n:,} sequences", "Draw them in batches.")
    tokens = generator.standard_normal((n, length, d))
    tokens /= np.sqrt(np.einsum("ijk,ijk->ij", tokens, tokens))[..., np.newaxis]
    return tokens


def digit_sequences() -> tuple[FloatArray, IntArray]:
    """Cut scikit-learn's bundled handwritten digits into patch tokens with positions.

    Each 8 x 8 image gives nine overlapping 4 x 4 patches. A patch is scaled to unit length, joined
    by a position code of the same length, and scaled to unit length again. No image affects
    another's tokens, so any split into training and test data is fair.

    Returns
    -------
    X : ndarray of shape (1797, 9, 24)
        Nine unit tokens for each image.
    y : ndarray of shape (1797,)
        The digits, as labelled by Alpaydin and Kaynak (1998).

    Examples
    --------
    >>> X, y = digit_sequences()
    >>> X.shape, y[:3].tolist()
    ((1797, 9, 24), [0, 1, 2])
    """
    # Imported here, so that `sphere_sequences` does not load scikit-learn.
    from sklearn.datasets import load_digits
    from sklearn.pipeline import make_pipeline

    from rfkernels._preprocessing.cutting import ImagePatches
    from rfkernels._preprocessing.tokens import PositionalEncoding, UnitTokens

    digits = load_digits()
    tokenize = make_pipeline(
        ImagePatches(4, stride=2),
        UnitTokens(center=False),
        PositionalEncoding(),
        UnitTokens(center=False),
    )
    return tokenize.fit_transform(digits.images), digits.target.astype(np.int64)
