from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..errors import size_text
from . import options
from .output import print_json, print_table, say

if TYPE_CHECKING:
    from ..publishing.results import PublishedRepo


def publish(
    out: Annotated[Path, Argument(help="A build, or a folder of widths.")],
    repo: Annotated[str, Option(metavar="OWNER/NAME", help="Where to publish.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List repos, files and sizes. Needs no network.")] = False,
    public: Annotated[bool, Option("--public", help="Create public repos, or upload to ones that are.")] = False,
    layout: Annotated[
        str, Option(help="repos (OWNER/NAME-4bit for each width) or folders (4bit/ and so on in one repo).")
    ] = "repos",
    base_model: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="The model that the card credits.  [default: a Hub source]")
    ] = None,
    allow_collapsed: Annotated[
        bool, Option("--allow-collapsed", help="Publish a build whose measured quality has collapsed.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Verify builds and upload them to the Hub with a model card. After an interruption, run it again."""
    from .. import api
    from ..publishing.results import Publication

    result = api.publish(
        out, repo, dry_run=dry_run, public=public, layout=layout, base_model=base_model, allow_collapsed=allow_collapsed
    )
    if as_json:
        print_json(result)
        return
    publication = Publication(**result)
    for published in publication.repos:
        if dry_run:
            _print_planned(published)
        else:
            _print_uploaded(published)
    for note in publication.notes:
        say(note)


def _print_planned(published: PublishedRepo) -> None:
    say(f"Would publish {published.repo}: {_totals(published)}")
    rows = [(name, size_text(count)) for name, count in published.files.items()]
    print_table(("File", "Size"), rows)


def _print_uploaded(published: PublishedRepo) -> None:
    line = f"Published {published.url}: {_totals(published)}"
    if published.deleted:
        line += f"; deleted {len(published.deleted):,} of the earlier files"
    say(line)


def _totals(published: PublishedRepo) -> str:
    visibility = "public" if published.public else "private"
    total_bytes = sum(published.files.values())
    return f"{visibility}, {len(published.files):,} files, {size_text(total_bytes)}"
