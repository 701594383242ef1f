"""Waiting out the Hub's outages and rate limits. Every request goes through `persistently`."""

from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time
from typing import Any

from huggingface_hub import constants, errors, utils

from ...progress import explain_wait
from ...stopping import abandonably, pause
from .failures import describe_failure, http_status, root_of

PATIENCE = 15 * 60  # Seconds with nothing but failures.
FIRST_CONTACT = 4  # For a command's first request. A machine that is offline should be told so at once.
LONGEST_ASKED_WAIT = 65 * 60  # The Hub counts commits by the hour.
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 10
_LONGEST_FAILURE = 60  # A try that took longer, such as an upload, was working for the rest of that time.
_CAUSE_SHOWN = 50
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LOST_CONNECTION = (
    utils.httpx.TimeoutException,
    utils.httpx.NetworkError,
    utils.httpx.RemoteProtocolError,
    utils.httpx.ProxyError,
    ConnectionError,  # This and the next are what Xet raises.
    TimeoutError,
)

_resume_at = 0.0  # When the Hub asks one thread to wait, all of them do.


def limit_etag_timeout() -> None:
    """Before a download into the Hub's cache. Users of mirrors set it to decades, and a socket can't wait so long."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, PATIENCE)


def persistently[Result](
    request: Callable[[], Result], patience: float | None = None, again: Callable[[], Result] | None = None
) -> Result:
    """Raises a failure that waiting can't cure, or the last one after `patience` seconds of others.

    `again` takes over after the first try, for a request that may have had its effect although its answer was lost.
    """
    global _resume_at
    patience = PATIENCE if patience is None else patience
    failing_for = 0.0
    asked_in_all = 0.0
    wait = _FIRST_WAIT
    while True:
        while (held := _resume_at - monotonic()) > 0:
            pause(held)
        began = monotonic()
        try:
            result = abandonably(request)
        except Exception as error:
            cause = root_of(error)
            asked = _asked_wait(getattr(cause, "response", None))
            asked_in_all += asked
            is_too_long = asked_in_all > LONGEST_ASKED_WAIT if asked else failing_for > patience
            if is_too_long or not _may_pass(cause):
                raise
            explain_wait(_reason(cause, asked))
            # Its frames hold the request's buffer, in a cycle that could wait long to be collected.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        else:
            if monotonic() >= _resume_at:
                explain_wait("")
            return result
        request = again or request
        if asked:
            _resume_at = max(_resume_at, monotonic() + asked)
        else:
            failing_for += min(monotonic() - began, _LONGEST_FAILURE) + wait
            pause(wait)
            wait = min(2 * wait, _LONGEST_WAIT)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, errors.OfflineModeIsEnabled | errors.EgressLimitError):
        return False
    return isinstance(error, _LOST_CONNECTION) or http_status(error) in _PASSING_STATUSES


def _asked_wait(response: Any) -> float:
    """In seconds, or 0 if the reply names none."""
    if response is None:
        return 0
    waits = [0.0]
    limit = utils.parse_ratelimit_headers(response.headers)
    if limit and response.status_code == 429 and limit.remaining == 0:
        waits.append(limit.reset_in_seconds + 1)  # It is rounded down.
    retry_after = response.headers.get("retry-after", "")
    if retry_after.isdecimal():
        waits.append(int(retry_after))
    with suppress(ValueError):
        waits.append(parsedate_to_datetime(retry_after).timestamp() - time())
    return max(waits)


def _reason(error: BaseException, asked: float) -> str:
    """Short, as it shares a line with the progress bar."""
    status = http_status(error)
    if status is None:
        cause = f"no answer from the Hub ({describe_failure(error)[:_CAUSE_SHOWN]})"
    elif status == 429:
        cause = "the Hub's rate limit"
    else:
        cause = f"HTTP {status} from the Hub"
    return f"{cause}, waiting {asked:.0f} s" if asked else f"{cause}, retrying"
