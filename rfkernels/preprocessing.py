"""scikit-learn transformers for sequences of any lengths."""

from rfkernels._estimators.transformers import GramTransformer, NystromFeatures
from rfkernels._preprocessing.cutting import ImagePatches, SlidingWindows
from rfkernels._preprocessing.tokens import PositionalEncoding, StandardTokens, UnitTokens

__all__ = [
    "GramTransformer",
    "ImagePatches",
    "NystromFeatures",
    "PositionalEncoding",
    "SlidingWindows",
    "StandardTokens",
    "UnitTokens",
]
