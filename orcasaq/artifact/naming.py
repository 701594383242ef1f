"""What builds and their modules are called, and finding builds in a folder."""

import re
from pathlib import Path

from ..errors import OrcaError

CONFIG = "config.json"
BUILD_NAME = re.compile(r"\dbit|mac\d+|\d+(?:\.\d+)?(?:[KMGT]i?B|bytes)")
JOURNAL = ".orcasaq-journal"  # Present for as long as a conversion is unfinished.
REPLACED = ".orcasaq-replaced"  # In a build's folder: the one before it, until the conversion has finished.
AUDIT_FOLDER = "orcasaq-audit"  # In OUT: what --best has measured.
AUDIT_PAGE = "orcasaq-audit.html"  # In a build's folder: the report that its widths come from.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?(?!lm_head)")


def width_name(bits: int) -> str:
    """A build's name is its folder among several, the end of its repo's name, and its key in a journal."""
    return f"{bits}bit"


def mac_name(memory_gb: int) -> str:
    return f"mac{memory_gb}"


def build_label(name: str) -> str:
    """The name, for sentences, tables and the Hub's tags."""
    return re.sub(r"bit$", "-bit", name)


def module_key(path: str) -> str:
    """A module's path without the prefixes that differ from one tool to the next."""
    return _LANGUAGE_MODEL.sub("model.", path).removeprefix("language_model.")


def builds_in(folder: Path) -> list[Path]:
    """Its subfolders that are named as builds are. Of one kind, the largest comes first."""
    inside = [path for path in folder.iterdir() if BUILD_NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(inside, key=_by_kind_and_number, reverse=True)


def find_builds(out: str | Path) -> list[Path]:
    """The folder itself, or the builds in it, widest first."""
    folder = Path(out).expanduser()
    if not folder.is_dir():
        raise OrcaError(f"{out} is not a folder")
    is_being_written = (folder.resolve().parent / JOURNAL).exists() and not (folder / CONFIG).exists()
    if (folder / JOURNAL).exists() or is_being_written:
        raise OrcaError(f"{out} is unfinished: run the same convert command again to finish it")
    if (folder / CONFIG).exists():
        return [folder]
    return builds_in(folder) or [folder]


def _by_kind_and_number(build: Path) -> tuple[str, float]:
    before, number, after = re.split(r"([\d.]+)", build.name)
    return before + after, float(number)
