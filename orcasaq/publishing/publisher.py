"""`orcasaq publish`: check everything first, then change each repo."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, get_token

from ..errors import OrcaError
from ..progress import tell
from ..source.hub.failures import without_secrets
from ..source.hub.retrying import persistently
from ..verifying.builds import verify_builds
from .builds import find_publishable, read_local_build, refuse_collapsed
from .card import write_card
from .failures import hub_errors
from .quota import quota_warning
from .remote import Remote, inspect_repo
from .results import Publication, PublishedRepo
from .siblings import find_published_widths
from .targets import Target, check_layout, check_repo_id, choose_targets, series_of
from .upload import Change, upload
from .widths import Width


def publish_builds(
    out: str | Path,
    repo: str,
    *,
    dry_run: bool,
    public: bool,
    layout: str,
    base_model: str | None,
    allow_collapsed: bool,
) -> dict[str, Any]:
    """A `Publication` as plain data. `api.publish` explains the arguments."""
    check_layout(layout)
    check_repo_id(repo)
    if base_model is not None:
        check_repo_id(base_model)
    manifests = find_publishable(out)
    verify_builds(out)
    builds = [read_local_build(folder, manifest) for folder, manifest in manifests.items()]
    if not allow_collapsed:
        refuse_collapsed(builds)
    targets = choose_targets(builds, repo, layout)
    base_model = base_model or builds[0].hub_source

    api = HfApi()
    # Every repo is checked before any is changed.
    remotes = [Remote() if dry_run else _checked_remote(api, target, public) for target in targets]
    homes: dict[Width, Target] = {}
    for target, remote in zip(targets, remotes):
        homes |= dict.fromkeys([*target.builds, *remote.kept], target)
    if layout == "repos" and not dry_run:
        with hub_errors(repo):
            homes |= find_published_widths(api, series_of(builds, repo), targets, public)
    changes = []
    for target, remote in zip(targets, remotes):
        card = write_card(target, homes, base_model, remote.card)
        if not dry_run:
            with hub_errors(target.repo):
                persistently(ModelCard(card.text).validate)
        changes.append(Change(target, remote, card))

    with nullcontext() if dry_run else hub_errors(repo):
        warnings = _warnings(None if dry_run else api, changes, public)
    if warnings and not dry_run:  # The notes come too late to stop.
        tell("\n".join(f"Warning: {warning}" for warning in warnings))

    repos = []
    for change in changes:
        commit = None
        if not dry_run:
            with hub_errors(change.target.repo, "A rerun doesn't resend the shards that have arrived"):
                commit = upload(api, change, public)
        repos.append(_report(api, change, public, commit))
    return Publication(repos=repos, notes=warnings + _notes(changes, base_model)).model_dump()


def _checked_remote(api: HfApi, target: Target, public: bool) -> Remote:
    with hub_errors(target.repo):
        if not get_token():
            raise OrcaError("publishing needs a Hub token that can write: run `hf auth login`, or set HF_TOKEN")
        return inspect_repo(api, target, public)


def _report(api: HfApi, change: Change, public: bool, commit: str | None) -> PublishedRepo:
    repo = change.target.repo
    return PublishedRepo(
        repo=repo,
        url=without_secrets(f"{api.endpoint}/{repo}"),  # A mirror's address may hold a password.
        public=public,
        files=change.sizes,
        deleted=change.deleted,
        commit=commit,
        card=change.card.text,
    )


def _warnings(api: HfApi | None, changes: list[Change], public: bool) -> list[str]:
    warnings = []
    for change in changes:
        for build in change.target.builds:
            if build.is_suspect:
                warnings.append(
                    f"The {build.label} build is likely to be poor, and unmeasured. Run `orcasaq eval` on it."
                )
    owner = changes[0].target.repo.partition("/")[0]
    new_bytes = sum(sum(change.sizes.values()) for change in changes)
    if not public and (warning := quota_warning(api, owner, new_bytes)):
        warnings.append(warning)
    return warnings


def _notes(changes: list[Change], base_model: str | None) -> list[str]:
    notes = []
    if base_model is None:
        notes.append("The source was a local folder, so the card names no base model. Give one with --base-model.")
    for change in changes:
        for width in (*change.target.builds, *change.remote.kept):
            notes += width.notes
        notes += change.card.notes
    return list(dict.fromkeys(notes))  # Each card may have the same one.
