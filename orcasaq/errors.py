"""Errors that are meant for the user, and help with wording them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_PACKAGES_BY_EXTRA = {
    "cluster": ("distributed",),
    "audit": ("torch", "torchao", "transformers", "safetensors", "matplotlib", "jinja2", "pyarrow"),
}
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class OrcaError(Exception):
    """Bad input or a refused job. The message names the cause and is meant for the user."""


class OverBudget(OrcaError):
    """More measurements than the user allowed. As in Firefly, the exit code is 2."""


def printable(text: object) -> str:
    """With control characters spelt out, so that a name from a checkpoint can't drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), str(text))


def some(names: Iterable[object], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(map(str, names))
    text = ", ".join(listed[:shown])
    if len(listed) > shown:
        text += f" and {len(listed) - shown:,} more"
    return text


def size_text(nbytes: float) -> str:
    """Such as 1.25 GB."""
    from rich.filesize import decimal  # Imported late, as `--help` has no need of it.

    return decimal(int(nbytes), precision=2)


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turns a missing optional package into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        for extra, packages in _PACKAGES_BY_EXTRA.items():
            if package in packages:
                raise OrcaError(f"this needs {error.name}: install OrcaSAQ with its `{extra}` extra") from error
        raise
