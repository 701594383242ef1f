"""Committing any number of files, while the main branch changes only once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from huggingface_hub import CommitInfo, CommitOperation, HfApi

from ..errors import OrcaError
from ..source.hub.failures import FAILURES
from ..source.hub.repo import TIMEOUT
from ..source.hub.retrying import persistently

FILES_IN_A_COMMIT = 50  # The Hub checks each one, gives up after 60 s, and advises 50 to 100.


def head_of(api: HfApi, repo: str) -> str:
    return str(persistently(partial(api.model_info, repo, timeout=TIMEOUT)).sha)


def commit_at_once(api: HfApi, repo: str, operations: Sequence[CommitOperation], message: str, parent: str) -> str:
    """Returns main's new commit. What is too much for one is gathered in a pull request, which is then merged."""
    if len(operations) <= FILES_IN_A_COMMIT:
        return _commit(api, repo, operations, message, parent)
    starts = range(0, len(operations), FILES_IN_A_COMMIT)
    batches = (operations[start : start + FILES_IN_A_COMMIT] for start in starts)
    opening = _open_pull_request(api, repo, batches, message, parent)
    if opening is None:
        return parent
    assert opening.pr_num is not None
    try:
        tip = opening.oid
        for batch in batches:
            tip = _commit(api, repo, batch, message, tip, opening.pr_revision)
        if head_of(api, repo) != parent:
            raise OrcaError(f"someone has committed to {repo} since it was checked. Run the same command again")
    except Exception:
        with suppress(*FAILURES):  # If it stays open, it changes nothing.
            api.change_discussion_status(repo, opening.pr_num, "closed")
        raise
    persistently(partial(_merge, api, repo, opening.pr_num))
    return head_of(api, repo)


def _open_pull_request(
    api: HfApi, repo: str, batches: Iterator[Sequence[CommitOperation]], message: str, parent: str
) -> CommitInfo | None:
    """With the first batch that changes anything. Those after it are left in `batches`."""
    open_with = partial(
        api.create_commit,
        repo,
        commit_message=message,
        commit_description="OrcaSAQ merges this when the build is whole. Don't merge it by hand.",
        parent_commit=parent,
        create_pr=True,
    )
    for batch in batches:
        commit = persistently(partial(open_with, batch))
        if commit.pr_url:
            return commit
    return None


def _commit(
    api: HfApi, repo: str, operations: Sequence[CommitOperation], message: str, parent: str, revision: str | None = None
) -> str:
    tries = 0

    def try_once() -> str:
        nonlocal tries
        tries += 1
        if tries > 1:  # A commit that timed out may have been made all the same.
            latest, *earlier = api.list_repo_commits(repo, revision=revision)
            if earlier and earlier[0].commit_id == parent and latest.title == message:
                return latest.commit_id
        return api.create_commit(repo, operations, commit_message=message, revision=revision, parent_commit=parent).oid

    return persistently(try_once)


def _merge(api: HfApi, repo: str, number: int) -> None:
    if api.get_discussion_details(repo, number).status != "merged":  # By a try whose answer was lost.
        api.merge_pull_request(repo, number)
