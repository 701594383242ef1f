from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options
from .output import say


def verify(
    build: Annotated[Path, Argument(help="An MLX build, or a folder of widths.")],
    source: Annotated[str | None, Option(help="Also compare every tensor with this release.")] = None,
    revision: options.Revision = None,
) -> None:
    """Check a build's checksums, index and overrides."""
    from .. import api

    for result in api.verify(build, source, revision=revision):
        for note in result.notes:
            say(f"{result.build}: {note}")
        say(f"{result.build}: OK")
