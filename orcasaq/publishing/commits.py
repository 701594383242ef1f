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
_IN_PARTS = " with OrcaSAQ, in parts"


def head_of(api: HfApi, repo: str) -> str:
    return str(persistently(partial(api.model_info, repo, timeout=TIMEOUT)).sha)


def commit_at_once(api: HfApi, repo: str, operations: Sequence[CommitOperation], message: str, parent: str) -> str:
    """Returns main's new commit. What is too much for one is gathered in a pull request, which is then merged."""
    if len(operations) <= FILES_IN_A_COMMIT:
        return _commit(api, repo, operations, message, parent)
    title = message + _IN_PARTS
    try:
        _gather_and_merge(api, repo, operations, title, parent)
    except Exception:
        _close_leftovers(api, repo)
        raise
    _close_leftovers(api, repo)
    return head_of(api, repo)


def _gather_and_merge(api: HfApi, repo: str, operations: Sequence[CommitOperation], title: str, parent: str) -> None:
    starts = range(0, len(operations), FILES_IN_A_COMMIT)
    batches = (operations[start : start + FILES_IN_A_COMMIT] for start in starts)
    opening = _open_pull_request(api, repo, batches, title, parent)
    if opening is None:
        return
    assert opening.pr_num is not None
    tip = opening.oid
    for batch in batches:
        tip = _commit(api, repo, batch, title, tip, opening.pr_revision)
    if head_of(api, repo) != parent:
        raise OrcaError(f"someone has committed to {repo} since it was checked. Run the same command again")
    persistently(partial(_merge, api, repo, opening.pr_num))


def _close_leftovers(api: HfApi, repo: str) -> None:
    """Our pull requests that weren't merged, in this run or an interrupted one. If they stay, they change nothing."""
    with suppress(*FAILURES):
        for each in list(api.get_repo_discussions(repo, discussion_type="pull_request", discussion_status="open")):
            if each.title.endswith(_IN_PARTS):
                api.change_discussion_status(repo, each.num, "closed")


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
    def commit() -> str:
        return api.create_commit(repo, operations, commit_message=message, revision=revision, parent_commit=parent).oid

    def commit_unless_made() -> str:
        latest, *earlier = api.list_repo_commits(repo, revision=revision)
        is_made = earlier and earlier[0].commit_id == parent and latest.title == message
        return latest.commit_id if is_made else commit()

    return persistently(commit, again=commit_unless_made)


def _merge(api: HfApi, repo: str, number: int) -> None:
    if api.get_discussion_details(repo, number).status != "merged":  # By a try whose answer was lost.
        api.merge_pull_request(repo, number)
