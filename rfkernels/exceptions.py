"""The categories of errors and warnings.

Every error is a `ValueError` and every warning a `UserWarning`. Both have the fields ``argument``,
the name of the argument at fault, and ``sample``, the number of the sample or sequence at fault.
A field is None where the message names none.

>>> import rfkernels as rk
>>> try:
...     rk.AttentionKernel()([[[1.0], [2.0]], [[3.0]]])
... except rk.exceptions.InputError as error:
...     print(error.argument, error.sample)
X 1
"""

__all__ = [
    "AccuracyWarning",
    "DataWarning",
    "DegenerateKernelWarning",
    "FileError",
    "InputError",
    "NumericalError",
    "ParameterError",
    "PerformanceWarning",
    "UnsupportedError",
]


class _WithFields(Exception):
    def __init__(self, message: str, *, argument: str | None = None, sample: int | None = None):
        super().__init__(message)
        # A composed message knows the sample that it names.
        self.argument: str | None = argument or getattr(message, "argument", None)
        self.sample: int | None = (
            getattr(message, "sample", None) if sample is None else int(sample)
        )


class InputError(_WithFields, ValueError):
    """Sequences, labels, weights or other arrays have a wrong shape, type or value."""


class ParameterError(_WithFields, ValueError):
    """A setting is out of range, of the wrong type, or at odds with another."""


class UnsupportedError(_WithFields, ValueError):
    """The arguments are valid, but this kernel, solver or formula does not cover them."""


class NumericalError(_WithFields, ValueError):
    """A result would overflow, or miss its stated accuracy."""


class FileError(_WithFields, ValueError):
    """A file is damaged, or is not in a format that can be read."""


class DataWarning(_WithFields, UserWarning):
    """The data or settings are likely not what is meant, as with padding that has no mask."""


class AccuracyWarning(_WithFields, UserWarning):
    """A result may be far off, through rounding, too few sampled heads or too few iterations."""


class DegenerateKernelWarning(_WithFields, UserWarning):
    """A Gram matrix is nearly diagonal or nearly constant, so a model learns little from it."""


class PerformanceWarning(_WithFields, UserWarning):
    """The result is right, but work is repeated or runs more slowly than it could."""
