"""How large each experiment is: the paper's settings, and two smaller ones."""

from dataclasses import dataclass


def _powers_of_two(first: int, last: int, step: int = 1) -> tuple[int, ...]:
    return tuple(2**power for power in range(first, last + 1, step))


@dataclass(frozen=True)
class Scale:
    repeats: int
    n_test: int
    # Figures 2 to 5
    sizes: tuple[int, ...]
    width: int
    # The constrained estimator
    risk_sizes: tuple[int, ...]
    risk_widths: tuple[int, ...]
    # Separate query and key matrices
    head_widths: tuple[int, ...]
    # The ridges of Figures 2 to 5, in units of the kernel's mean diagonal
    ridges: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
    # Figure 1 shows BERT, or else random weights
    pretrained: bool = True


SCALES = {
    "full": Scale(
        repeats=5,
        n_test=1000,
        sizes=_powers_of_two(4, 12),
        width=1000,
        risk_sizes=_powers_of_two(4, 11),
        risk_widths=_powers_of_two(2, 7),
        head_widths=_powers_of_two(4, 16, 2),
    ),
    "quick": Scale(
        repeats=2,
        n_test=250,
        sizes=_powers_of_two(4, 9),
        width=250,
        risk_sizes=_powers_of_two(4, 8),
        risk_widths=_powers_of_two(2, 5),
        head_widths=_powers_of_two(4, 12, 2),
    ),
    "tiny": Scale(
        repeats=2,
        n_test=8,
        sizes=(4, 8),
        width=4,
        risk_sizes=(8, 16),
        risk_widths=(4, 8),
        head_widths=(4, 16),
        ridges=(0.1,),
        pretrained=False,
    ),
}
