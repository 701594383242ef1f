"""What builds are called, and finding them in a folder."""

import re
from pathlib import Path

from ..errors import OrcaError

CONFIG = "config.json"
BUILD_NAME = re.compile(r"\dbit")
JOURNAL = ".orcasaq-journal"  # Present for as long as a conversion is unfinished.


def build_name(bits: int) -> str:
    """A build's folder among several, the end of its repo's name, and its key in a journal."""
    return f"{bits}bit"


def build_label(bits: int) -> str:
    """The same, for sentences, tables and the Hub's tags."""
    return f"{bits}-bit"


def find_builds(out: str | Path) -> list[Path]:
    """The folder itself, or the builds in it, widest first."""
    folder = Path(out).expanduser()
    if not folder.is_dir():
        raise OrcaError(f"{out} is not a folder")
    if (folder / JOURNAL).exists() or (folder.resolve().parent / JOURNAL).exists():
        raise OrcaError(f"{out} is unfinished: run the same convert command again to finish it")
    inside = [path for path in folder.iterdir() if BUILD_NAME.fullmatch(path.name) and path.is_dir()]
    if not inside or (folder / CONFIG).exists():
        return [folder]
    return sorted(inside, reverse=True)
