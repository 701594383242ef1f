"""Byte ranges of a Hub repository at one pinned revision."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from ..errors import OrcaError
from .store import Folder, Read, Span, Store, read_file

RETRIES = 10
FIRST_WAIT = 0.25
TIMEOUT = 60
LARGEST_WHOLE_FILE = 64 << 20  # Some endpoints answer a range of a small file with all of it.
WORTH_A_REQUEST = 1 << 18  # A smaller gap between two ranges is cheaper to download than to skip.
_FAILURES = (utils.httpx.HTTPError, OSError, errors.HFValidationError)


class HubRepo:
    folder: Path | None = None

    def __init__(self, name: str, revision: str, files: list[str], sizes: dict[str, int]) -> None:
        self.name, self.files, self._sizes = name, files, sizes
        self.revision: str | None = revision

    def size(self, file: str) -> int:
        if file not in self._sizes:
            cached = self._cached(file)
            self._sizes[file] = cached.stat().st_size if cached else self._get(Span(file, 0, 1))[1]
        return self._sizes[file]

    def read(self, span: Span) -> bytes:
        if cached := self._cached(span.file):
            return read_file(cached, span)
        data = b""
        for _ in range(RETRIES):
            data += self._get(span._replace(start=span.start + len(data)))[0]
            if len(data) == span.stop - span.start:
                return data
        raise OrcaError(f"{self.name}: the Hub keeps sending too few bytes of {span.file}")

    def prefetch(self, spans: Iterable[Span]) -> Read:
        merged: list[Span] = []
        for span in sorted(spans):
            if merged and merged[-1].file == span.file and span.start - merged[-1].stop < WORTH_A_REQUEST:
                merged[-1] = merged[-1]._replace(stop=max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        bodies = [memoryview(self.read(span)) for span in merged]

        def read(span: Span) -> memoryview:
            index = bisect_right(merged, span[:2], key=lambda held: held[:2]) - 1
            return bodies[index][span.start - merged[index].start : span.stop - merged[index].start]

        return read

    def _cached(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def _get(self, span: Span) -> tuple[bytes, int]:
        """As much of the span as arrives, and the size of the whole file."""
        url = hub.hf_hub_url(self.name, span.file, revision=self.revision)
        headers = utils.build_hf_headers() | {
            "Range": f"bytes={span.start}-{span.stop - 1}",
            "Accept-Encoding": "identity",
        }
        chunks = []
        try:
            with utils.http_stream_backoff(
                "GET", url, headers=headers, timeout=TIMEOUT, max_retries=RETRIES, base_wait_time=FIRST_WAIT
            ) as response:
                if response.status_code == 416:  # The answer for an empty file.
                    return b"", 0
                utils.hf_raise_for_status(response)
                ranged = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", ""))
                first, size = map(int, ranged.groups() if ranged else (0, response.headers.get("content-length", -1)))
                if first > span.start or not (ranged or 0 <= size <= LARGEST_WHOLE_FILE):
                    raise OrcaError(
                        f"{self.name}: the endpoint ignores byte ranges of {span.file}; download the release first"
                    )
                with suppress(utils.httpx.TransportError):  # The caller asks again for the rest.
                    for chunk in response.iter_bytes():
                        chunks.append(chunk)
        except _FAILURES as error:
            raise OrcaError(f"{self.name}: can't fetch {span.file}: {_cause(error)}") from error
        return b"".join(chunks)[span.start - first : span.stop - first], size


def open_hub(name: str, revision: str | None) -> Store:
    if constants.HF_HUB_OFFLINE:
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            raise OrcaError(f"{name} is not a folder, is not in the Hub cache, and offline mode is on")
        return Folder(Path(config).parent)
    attempt = 0
    while True:
        try:
            info = hub.HfApi().model_info(name, revision=revision, files_metadata=True, timeout=TIMEOUT)
            break
        except _FAILURES as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if attempt == 4 or (status < 500 and status != 429):
                raise OrcaError(f"{name} is not a folder, and the Hub can't give it: {_cause(error)}") from error
            time.sleep(FIRST_WAIT * 2**attempt)
            attempt += 1
    listed = info.siblings or []
    sizes = {file.rfilename: file.size for file in listed if file.size is not None}
    return HubRepo(name, str(info.sha), sorted(file.rfilename for file in listed), sizes)


def _cause(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated; accept its terms and run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such repository, or it is private and needs `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "no such revision"
    return " ".join(str(error).split()) or type(error).__name__
