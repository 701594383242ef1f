"""Saying why a request to the Hub failed, without giving away a secret."""

import logging
import re

from huggingface_hub import errors, utils

FAILURES = (utils.httpx.HTTPError, OSError, errors.HFValidationError)

# The Hub redirects to URLs whose query is a signature. With it, anyone can read or write that file.
_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s'\"]+")
_PASSWORD = re.compile(r"(https?://)[^\s/@]+@")


def describe_failure(error: BaseException) -> str:
    """One line. Raise it `from None`, as the error's own text is not safe to show."""
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated; accept its terms and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such repository, or it is private and needs `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "no such revision"
    line = " ".join(str(error).split())
    return without_secrets(line) or type(error).__name__


def root_of(error: BaseException) -> BaseException:
    """A failed upload comes in a wrapper that gives no reason."""
    return error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def without_secrets(text: str) -> str:
    text = _QUERY.sub(r"\1", text)
    return _PASSWORD.sub(r"\1", text)


def keep_secrets_out_of_retry_warnings() -> None:
    """huggingface_hub logs the URL of each request that it retries."""
    logging.getLogger("huggingface_hub.utils._http").addFilter(_redact)


def _redact(record: logging.LogRecord) -> bool:
    record.msg = without_secrets(record.getMessage())
    record.args = ()
    return True
