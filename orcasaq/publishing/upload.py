"""Changing a repo in one commit, so that nobody downloads half of two builds."""

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .card import CARD
from .remote import Remote
from .targets import Target

# Xet registers files only when a call ends, so an interruption can cost as many as this.
FILES_AT_ONCE = 4


def upload(api: HfApi, target: Target, remote: Remote, card: str, public: bool) -> str:
    """Returns the commit. Not `upload_folder`, which with Xet spreads a large folder over several commits."""
    if not remote.exists:  # Without exist_ok: a repo that has appeared since the check must not be written to.
        api.create_repo(target.repo, private=not public)
    additions = [CommitOperationAdd(name, path) for name, path in target.files.items()]
    for start in range(0, len(additions), FILES_AT_ONCE):
        api.preupload_lfs_files(target.repo, additions[start : start + FILES_AT_ONCE])
    deletions = [CommitOperationDelete(name) for name in remote.stale]
    return api.create_commit(
        target.repo,
        [*additions, CommitOperationAdd(CARD, card.encode()), *deletions],
        commit_message="Publish " + ", ".join(f"{build.bits}-bit" for build in target.builds),
        parent_commit=remote.commit,
    ).oid
