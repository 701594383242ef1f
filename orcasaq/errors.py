from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class OrcaError(Exception):
    """Bad input or a refused job. The message names the cause and is meant for the user."""


def some(names: Iterable[object], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(map(str, names))
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise OrcaError(f"this needs {error.name}: install OrcaSAQ with its `{extra}` extra") from error
