"""Turning a failed request into one line of advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.utils import get_session, httpx

from ..errors import OrcaError
from ..source.hub.failures import describe_failure, http_status, keep_secrets_out_of_retry_warnings, root_of

SILENT_SECONDS = 120  # The Hub may take 60 over a commit.


@contextmanager
def hub_errors(repo: str, advice: str = "") -> Iterator[None]:
    """Goes around every request, because uploads use signed URLs that must not be shown."""
    keep_secrets_out_of_retry_warnings()
    session = get_session()
    its_own_timeout = session.timeout
    session.timeout = httpx.Timeout(SILENT_SECONDS)  # Or it would wait for ever, and nothing would be tried again.
    try:
        yield
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        if http_status(error) in (401, 403):  # Not those of storage, which are wrapped. It never sees the token.
            advice = "Run `hf auth login` with a token that can write to it"
        reason = describe_failure(root_of(error)).rstrip(".")
        raise OrcaError(f"can't publish {repo}: {reason}. {advice}".rstrip()) from None
    finally:
        session.timeout = its_own_timeout
