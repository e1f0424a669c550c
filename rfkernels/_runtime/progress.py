"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = bool | str

_SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_LOGGED_UPDATES = 10.0  # A log file keeps every one.


def check_progress(mode: object) -> None:
    if not (isinstance(mode, bool) or mode == "auto"):
        raise ValueError(f"progress must be True, False or 'auto', got {mode!r}.")


@contextmanager
def progress_bar(total: float, mode: Progress) -> Iterator[Callable[[float], object]]:
    """Yield a function that advances a bar on standard error.

    True always shows the bar, and "auto" shows it for long work in a terminal or notebook.
    """
    check_progress(mode)
    watched = mode and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()))
    if not (watched if mode == "auto" else mode):
        yield lambda amount: None
        return

    from tqdm import tqdm

    with tqdm(
        total=total,
        delay=_SECONDS_BEFORE_SHOWING if mode == "auto" else 0,
        mininterval=_SECONDS_BETWEEN_UPDATES if watched else _SECONDS_BETWEEN_LOGGED_UPDATES,
        leave=mode != "auto",
        bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    ) as bar:
        yield bar.update
