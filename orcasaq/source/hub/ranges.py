"""Downloading byte ranges. The Hub limits how often files are resolved, so a signed URL is used until it expires."""

import re
import threading
from functools import partial
from typing import Any

from huggingface_hub import HfFileMetadata, constants, get_hf_file_metadata, utils

from ...stopping import raise_if_stopped
from ..store import CONNECTIONS
from .retrying import persistently
from .transport import bulk_client

_LARGEST_WHOLE_FILE = 64 << 20  # Some endpoints answer a range of a small file with all of it.
_EXPIRED = (400, 401, 403, 404, 410)  # Storage services differ.
_connections = threading.Semaphore(CONNECTIONS)


class RemoteFile:
    """One file of a repository, for any number of threads."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._resolved: HfFileMetadata | None = None
        self._resolving = threading.Lock()

    def size(self) -> int:
        resolved, _ = persistently(self._resolve)
        if resolved.size is None:
            raise OSError("the endpoint doesn't give its size; download the release first")
        return resolved.size

    def download(self, start: int, into: memoryview, is_whole: bool) -> None:
        """A connection that drops after some bytes is no failure. The next one asks for the rest."""
        received = 0
        while received < len(into):
            rest = into[received:]
            if is_whole:  # A signed URL would be used only once.
                received += persistently(partial(_receive, self._url, self._url, start + received, rest))
            else:
                received += persistently(partial(self._receive_resolved, start + received, rest))

    def _resolve(self) -> tuple[HfFileMetadata, bool]:
        """And whether this very call asked the Hub. It names no range, or the URL would be signed for that alone."""
        with self._resolving:
            if self._resolved:
                return self._resolved, False
            plainly = {"Accept": "*/*"}  # Not as a Xet client.
            self._resolved = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, headers=plainly)
            return self._resolved, True

    def _receive_resolved(self, start: int, into: memoryview) -> int:
        while True:
            resolved, is_fresh = self._resolve()
            try:
                return _receive(self._url, resolved.location, start, into)
            except utils.HfHubHTTPError as error:
                if is_fresh or error.response.status_code not in _EXPIRED:
                    raise
            with self._resolving:
                if self._resolved is resolved:  # Or another thread has been quicker.
                    self._resolved = None


def _receive(url: str, location: str, start: int, into: memoryview) -> int:
    """How many bytes arrived, which is at least one."""
    headers = utils.build_hf_headers(token=None if _origin(location) == _origin(url) else False)
    headers["Range"] = f"bytes={start}-{start + len(into) - 1}"
    headers["Accept-Encoding"] = "identity"
    with _connections:
        raise_if_stopped()
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with bulk_client().stream("GET", location, headers=headers, timeout=timeout) as response:
            utils.hf_raise_for_status(response)
            return _copy_body(response, start - _first_byte(response, start), into)


def _origin(url: str) -> tuple[str, bytes]:
    parts = utils.httpx.URL(url)
    return parts.scheme, parts.netloc


def _first_byte(response: Any, wanted: int) -> int:
    """Where in the file the reply's body starts."""
    if ranged := re.match(r"bytes (\d+)-", response.headers.get("content-range", "")):
        if int(ranged[1]) <= wanted:
            return int(ranged[1])
    elif wanted == 0 or 0 <= int(response.headers.get("content-length", -1)) <= _LARGEST_WHOLE_FILE:
        return 0
    raise OSError("the endpoint ignores byte ranges; download the release first")


def _copy_body(response: Any, unwanted: int, into: memoryview) -> int:
    """Without its first `unwanted` bytes."""
    filled = 0
    try:
        for part in response.iter_bytes():
            raise_if_stopped()
            wanted = memoryview(part)[unwanted:]
            unwanted = max(0, unwanted - len(part))
            count = min(len(wanted), len(into) - filled)
            into[filled : filled + count] = wanted[:count]
            filled += count
            if count < len(wanted):
                break
    except utils.httpx.TransportError:
        if not filled:
            raise
    if not filled:
        raise ConnectionError("the reply was empty")
    return filled
