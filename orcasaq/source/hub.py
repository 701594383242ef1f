"""Byte ranges of a Hub repository at one pinned revision."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from ..errors import OrcaError
from ..formats.safetensors import Read, Span
from .folder import Folder, read_file
from .hub_failures import describe_failure, http_status, keep_secrets_out_of_retry_warnings
from .prefetching import read_together
from .store import Store

RETRIES = 10
LISTING_RETRIES = 4
FIRST_WAIT = 0.25
TIMEOUT = 60
LARGEST_WHOLE_FILE = 64 << 20  # Some endpoints answer a range of a small file with all of it.
WORTH_A_REQUEST = 1 << 18  # A smaller gap between two ranges is cheaper to download than to skip.
FAILURES = (utils.httpx.HTTPError, OSError, errors.HFValidationError)


class _Reply(NamedTuple):
    data: bytes  # As much of the span as arrived.
    file_size: int


class HubRepo:
    """A `Store` that streams. Files that are in the Hub's cache already are read from there."""

    folder: Path | None = None

    def __init__(self, name: str, revision: str, files: list[str], sizes: dict[str, int]) -> None:
        self.name = name
        self.revision: str | None = revision
        self.files = files
        self._sizes = sizes

    def size(self, file: str) -> int:
        if file not in self._sizes:
            cached = self.local_path(file)
            self._sizes[file] = cached.stat().st_size if cached else self._get(Span(file, 0, 1)).file_size
        return self._sizes[file]

    def read(self, span: Span) -> bytes:
        if cached := self.local_path(span.file):
            return read_file(cached, span)
        data = b""
        for _ in range(RETRIES):
            rest = span._replace(start=span.start + len(data))
            data += self._get(rest).data
            if len(data) == span.nbytes:
                return data
        raise OrcaError(f"{self.name}: the Hub keeps sending too few bytes of {span.file}")

    def prefetch(self, spans: Iterable[Span]) -> Read:
        return read_together(self.read, spans, WORTH_A_REQUEST)

    def local_path(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def _get(self, span: Span) -> _Reply:
        keep_secrets_out_of_retry_warnings()
        url = hub.hf_hub_url(self.name, span.file, revision=self.revision)
        headers = utils.build_hf_headers()
        headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
        headers["Accept-Encoding"] = "identity"
        try:
            with utils.http_stream_backoff(
                "GET", url, headers=headers, timeout=TIMEOUT, max_retries=RETRIES, base_wait_time=FIRST_WAIT
            ) as response:
                return self._receive(response, span)
        except FAILURES as error:
            raise OrcaError(f"{self.name}: can't fetch {span.file}: {describe_failure(error)}") from None

    def _receive(self, response: Any, span: Span) -> _Reply:
        if response.status_code == 416:  # The answer for an empty file.
            return _Reply(b"", 0)
        utils.hf_raise_for_status(response)
        if ranged := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", "")):
            first_byte = int(ranged[1])
            file_size = int(ranged[2])
            usable = first_byte <= span.start
        else:
            first_byte = 0
            file_size = int(response.headers.get("content-length", -1))
            usable = 0 <= file_size <= LARGEST_WHOLE_FILE
        if not usable:
            raise OrcaError(f"{self.name}: the endpoint ignores byte ranges of {span.file}; download the release first")
        received = []
        with suppress(utils.httpx.TransportError):  # The caller asks again for the rest.
            for part in response.iter_bytes():
                received.append(part)
        body = b"".join(received)
        return _Reply(body[span.start - first_byte : span.stop - first_byte], file_size)


def open_hub(name: str, revision: str | None) -> Store:
    if constants.HF_HUB_OFFLINE:
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            raise OrcaError(f"{name} is not a folder, is not in the Hub cache, and offline mode is on")
        return Folder(Path(config).parent)
    info = _model_info(name, revision)
    listed = info.siblings or []
    files = sorted(file.rfilename for file in listed)
    sizes = {file.rfilename: file.size for file in listed if file.size is not None}
    return HubRepo(name, str(info.sha), files, sizes)


def _model_info(name: str, revision: str | None) -> hub.ModelInfo:
    attempt = 0
    while True:
        try:
            return hub.HfApi().model_info(name, revision=revision, files_metadata=True, timeout=TIMEOUT)
        except FAILURES as error:
            status = http_status(error)
            may_pass = status is None or status == 429 or status >= 500
            if attempt == LISTING_RETRIES or not may_pass:
                cause = describe_failure(error)
                raise OrcaError(f"{name} is not a folder, and the Hub can't give it: {cause}") from None
        time.sleep(FIRST_WAIT * 2**attempt)
        attempt += 1
