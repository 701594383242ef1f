"""Whether private repos would pass what the Hub stores for free."""

from contextlib import suppress

from huggingface_hub import HfApi

from ..errors import size_text
from ..source.hub.failures import FAILURES
from ..source.hub.retrying import FIRST_CONTACT, persistently

FREE_PRIVATE_BYTES = 100 * 10**9


def quota_warning(api: HfApi | None, owner: str, new_bytes: int) -> str | None:
    """With no `api`, or a token that can't see the account, it goes by the upload alone."""
    stored = 0
    if api:
        with suppress(*FAILURES, ValueError, KeyError, TypeError):  # A mirror may answer with anything.
            is_own, is_paid = persistently(lambda: _account(api, owner), FIRST_CONTACT)
            if is_paid:
                return None
            repos = persistently(lambda: list(api.list_user_repos(None if is_own else owner)), FIRST_CONTACT)
            stored = sum(repo.storage for repo in repos if repo.visibility != "public")
    if stored + new_bytes <= FREE_PRIVATE_BYTES:
        return None
    beside = f" beside the {size_text(stored)} that {owner} has there" if stored else ""
    return (
        f"This puts up to {size_text(new_bytes)} in private storage{beside}. A free account gets "
        f"{FREE_PRIVATE_BYTES / 10**9:g} GB, and the Hub refuses the rest. Add --public, or use a paid account."
    )


def _account(api: HfApi, owner: str) -> tuple[bool, bool]:
    """Whether it is the token's own and not an organization's, and whether it has a paid plan."""
    user = api.whoami()
    if user["name"].lower() == owner.lower():
        return True, bool(user.get("isPro"))
    return False, bool(api.get_organization_overview(owner).plan)
