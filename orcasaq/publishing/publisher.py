"""Putting finished builds on the Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token

from ..errors import OrcaError
from ..verifying.builds import verify_builds
from .builds import find_finished
from .card import CARD, write_card
from .remote import Remote, hub_errors, inspect_repo
from .targets import check_repo_id, choose_targets
from .upload import upload


def publish_builds(
    out: str | Path,
    repo: str,
    *,
    dry_run: bool = False,
    public: bool = False,
    layout: str = "repos",
    base_model: str | None = None,
) -> dict[str, Any]:
    """Verify a build, or each width in a folder, and upload it. Returns the same data as `orcasaq publish --json`."""
    builds = find_finished(out)
    targets = choose_targets(builds, repo, layout)
    if base_model is not None:
        check_repo_id(base_model)
    base_model = base_model or builds[0].hub_source
    verify_builds(out)

    api, cards, remotes = HfApi(), {}, {}
    for target in targets:  # Every repo is checked before any is changed.
        with hub_errors(target.repo):
            if not dry_run and not get_token():
                raise OrcaError("publishing needs a Hub token that can write: run `hf auth login`, or set HF_TOKEN")
            remotes[target] = Remote() if dry_run else inspect_repo(api, target, public)
            cards[target] = write_card(target, targets, remotes[target].kept, base_model)
            if not dry_run:
                cards[target].validate()

    repos = []
    for target in targets:
        card, remote = str(cards[target]), remotes[target]
        sizes = {name: path.stat().st_size for name, path in target.files.items()} | {CARD: len(card.encode())}
        with hub_errors(target.repo, "A rerun doesn't resend the shards that have arrived"):
            commit = None if dry_run else upload(api, target, remote, card, public)
        repos.append(
            {
                "repo": target.repo,
                "url": f"{api.endpoint}/{target.repo}",
                "public": public,
                "files": dict(sorted(sizes.items())),
                "deleted": remote.stale,
                "commit": commit,
                "card": card,
            }
        )
    unknown = "The source was a local folder, so the card names no base model. Give one with --base-model."
    return {"repos": repos, "notes": [] if base_model else [unknown]}
