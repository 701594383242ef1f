import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_EXTRAS = {"distributed": "cluster"} | dict.fromkeys(
    ("torch", "torchao", "transformers", "safetensors", "scipy", "matplotlib", "jinja2"), "audit"
)


class OrcaError(Exception):
    """Bad input or a refused job. The message names the cause and is meant for the user."""


class OverBudget(OrcaError):
    """More measurements than the user allowed. As in Firefly, the exit code is 2."""


def printable(text: object) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def some(names: Iterable[object], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(map(str, names))
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turns a missing optional package into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        if not extra:
            raise
        raise OrcaError(f"this needs {error.name}: install OrcaSAQ with its `{extra}` extra") from error
