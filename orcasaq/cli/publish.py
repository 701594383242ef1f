from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options
from .output import print_json, print_table, say, size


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
    as_json: options.AsJson = False,
) -> None:
    """Verify builds and upload them to the Hub with a model card. After an interruption, run it again."""
    from .. import api

    result = api.publish(out, repo, dry_run=dry_run, public=public, layout=layout, base_model=base_model)
    if as_json:
        print_json(result)
        return
    for entry in result["repos"]:
        files = entry["files"]
        totals = f"{'public' if entry['public'] else 'private'}, {len(files):,} files, {size(sum(files.values()))}"
        if dry_run:
            say(f"Would publish {entry['repo']}: {totals}")
            print_table(("File", "Size"), [(name, size(count)) for name, count in files.items()])
        else:
            deleted = f"; deleted {len(entry['deleted']):,} of the earlier build's" if entry["deleted"] else ""
            say(f"Published {entry['url']}: {totals}{deleted}")
    for note in result["notes"]:
        say(note)
