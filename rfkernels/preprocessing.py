"""scikit-learn transformers for sequences of any lengths."""

from rfkernels._estimators.transformers import GramTransformer, NystromFeatures
from rfkernels._preprocessing.patches import ImagePatches
from rfkernels._preprocessing.tokens import PositionalEncoding, StandardTokens, UnitTokens
from rfkernels._preprocessing.windows import SlidingWindows

__all__ = [
    "GramTransformer",
    "ImagePatches",
    "NystromFeatures",
    "PositionalEncoding",
    "SlidingWindows",
    "StandardTokens",
    "UnitTokens",
]
