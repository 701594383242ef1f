"""What a long job tells the user while it runs. It all goes to stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from .errors import printable

_open_bars: list[tqdm] = []
_reason_to_wait = ""


@contextmanager
def progress_bar(label: str, total: int, shown: bool, unit: str = "B", initial: int = 0) -> Iterator[tqdm]:
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 10
    bar = tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        disable=not shown,
        mininterval=interval,
    )
    _open_bars.append(bar)
    try:
        yield bar
    finally:
        _open_bars[:] = [other for other in _open_bars if other is not bar]  # To tqdm, bars on one line are equal.
        bar.close()


def explain_wait(reason: str) -> None:
    """On the progress bar, or in the log if there is none. An empty reason says that the wait is over."""
    global _reason_to_wait
    if reason == _reason_to_wait:
        return
    _reason_to_wait = reason
    bars = _open_bars[-1:]
    for bar in bars:
        bar.set_postfix_str(printable(reason))
    if reason and not bars:
        logging.getLogger("orcasaq").warning("Held up: %s", printable(reason))


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
