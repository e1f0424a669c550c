"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rfkernels._base.checks import must_be

Advance = Callable[[float], object]
# True always shows a bar, and "auto" shows it for long work in a terminal or notebook. A part of a
# larger job gets the function that advances that job's bar.
Progress = bool | str | Advance

_SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_LOGGED_UPDATES = 10.0  # A log file keeps every one.


def check_progress(mode: object) -> None:
    if not (isinstance(mode, bool) or mode == "auto"):
        raise must_be("progress", "True, False or 'auto'", mode)


def is_shown(mode: Progress) -> bool:
    return _is_interactive() if mode == "auto" else mode not in (False, _ignore)


@contextmanager
def progress_bar(total: float, mode: Progress) -> Iterator[Advance]:
    """Yield a function that advances a bar on standard error."""
    if callable(mode) or not is_shown(mode):
        yield mode if callable(mode) else _ignore
        return

    from tqdm import tqdm

    interval = _SECONDS_BETWEEN_UPDATES if _is_interactive() else _SECONDS_BETWEEN_LOGGED_UPDATES
    with tqdm(
        total=total,
        delay=_SECONDS_BEFORE_SHOWING if mode == "auto" else 0,
        mininterval=interval,
        leave=mode != "auto",
        bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))  # Rounding must not overshoot.


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _ignore(amount: float) -> None:
    pass
