"""Small data sets of token sequences that need no download."""

import numpy as np
from numpy.typing import NDArray

__all__ = ["digit_sequences", "sphere_sequences"]


def sphere_sequences(n: int, n_keys: int, d: int, *, seed: int = 0) -> NDArray[np.float64]:
    """Draw sequences of independent tokens, uniform on the unit sphere."""
    tokens = np.random.default_rng(seed).standard_normal((n, n_keys + 1, d))
    tokens /= np.linalg.norm(tokens, axis=-1, keepdims=True)
    return tokens


def digit_sequences() -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Cut scikit-learn's bundled handwritten digits into patch tokens with positions."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    windows = np.lib.stride_tricks.sliding_window_view(images.reshape(-1, 8, 8), (4, 4), (1, 2))
    patches = windows[:, ::2, ::2].reshape(-1, 9, 16)
    patches = patches / np.maximum(np.linalg.norm(patches, axis=-1, keepdims=True), 1)
    angles = np.arange(9)[:, None] * 2 * np.pi / np.geomspace(4, 64, 4)
    positions = np.broadcast_to(np.c_[np.cos(angles), np.sin(angles)] / 2, (len(patches), 9, 8))
    tokens = np.concatenate([patches, positions], axis=-1)
    return tokens / np.linalg.norm(tokens, axis=-1, keepdims=True), labels.astype(np.int64)
