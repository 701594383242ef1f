"""Changing a repo all at once, so that nobody downloads half of two builds."""

from dataclasses import dataclass
from functools import partial

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..source.hub.retrying import persistently
from .card import Card
from .commits import commit_at_once, head_of
from .remote import Remote, inspect_repo
from .targets import Target
from .widths import labels_of

# Xet registers files only when a call ends, so an interruption can cost as many as this.
FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Change:
    """All that happens to a repo: it gains builds and a card, and loses what they supersede."""

    target: Target
    remote: Remote
    card: Card

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each file that is added, by its path in the repo."""
        sizes = {}
        for name, path in self.target.files.items():
            sizes[name] = path.stat().st_size
        for name, data in self.card.files.items():
            sizes[name] = len(data)
        return dict(sorted(sizes.items()))

    @property
    def deleted(self) -> list[str]:
        return sorted(self.remote.superseded.difference(self.target.files, self.card.files))


def upload(api: HfApi, change: Change, public: bool) -> str:
    """Returns the commit. Not `upload_folder`, which with Xet spreads a large folder over several commits."""
    repo = change.target.repo
    parent = change.remote.commit
    if not change.remote.exists:
        parent = _create(api, change.target, public)
    build_files = [CommitOperationAdd(name, path) for name, path in change.target.files.items()]
    for start in range(0, len(build_files), FILES_AT_ONCE):
        persistently(partial(api.preupload_lfs_files, repo, build_files[start : start + FILES_AT_ONCE]))
    card_files = [CommitOperationAdd(name, data) for name, data in change.card.files.items()]
    deletions = [CommitOperationDelete(name) for name in change.deleted]
    message = f"Publish {labels_of(change.target.builds)}"
    return commit_at_once(api, repo, [*deletions, *build_files, *card_files], message, str(parent))


def _create(api: HfApi, target: Target, public: bool) -> str:
    """Returns its first commit. Not with exist_ok: a repo that has appeared since the check must not be written to."""

    def create() -> None:
        api.create_repo(target.repo, private=not public)

    def create_unless_made() -> None:
        found = inspect_repo(api, target, public)
        if not found.exists or found.superseded or found.kept:  # An empty one is ours.
            create()

    persistently(create, again=create_unless_made)
    return head_of(api, target.repo)
