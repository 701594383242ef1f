"""What a long job tells the user while it runs. It all goes to stderr."""

import sys

from tqdm import tqdm

from .errors import printable


def progress_bar(label: str, total: int, shown: bool, unit: str = "B", initial: int = 0) -> tqdm:
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        disable=not shown,
        mininterval=interval,
    )


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
