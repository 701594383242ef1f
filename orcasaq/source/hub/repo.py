"""A Hub repository at one pinned revision, as a `Store`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants
from huggingface_hub.hf_api import RepoSibling

from ...errors import OrcaError
from ...formats.dtypes import ceil_div
from ...formats.safetensors import Read, Span
from ...stopping import Pool, result_of
from ..folder import Folder, read_file
from ..integrity import Ledgers, PublishedHash, RunningHash
from ..prefetching import merge, read_run, serve_from
from ..store import CONNECTIONS, Store
from .failures import FAILURES, describe_failure
from .ranges import RemoteFile
from .retrying import FIRST_CONTACT, persistently

TIMEOUT = 60  # Of a listing.
PART_BYTES = 8 << 20  # About what one request asks for.
WORTH_A_REQUEST = 1 << 18  # A smaller gap between two ranges is cheaper to download than to skip.
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class HubRepo:
    """A `Store` that streams. Files that are in the Hub's cache already are read from there."""

    folder: Path | None = None

    def __init__(self, name: str, revision: str, listed: list[RepoSibling], uses_cache: bool = True) -> None:
        self.name = name
        self.revision: str | None = revision
        self.files = sorted(file.rfilename for file in listed)
        self._listed = listed
        self._sizes = {file.rfilename: file.size for file in listed if file.size is not None}
        self._published = _published_hashes(listed)
        self._cached: dict[str, Path | None] = {} if uses_cache else dict.fromkeys(self.files)
        self._remotes: dict[str, RemoteFile] = {}
        self._running: dict[str, RunningHash] = {}
        self.ledgers = Ledgers(self.size)

    @classmethod
    def of(cls, name: str, info: hub.ModelInfo) -> HubRepo:
        return cls(name, str(info.sha), info.siblings or [])

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker gets the listing alone. It uses no cache, as others' downloads rest on its hashing."""
        return partial(HubRepo, uses_cache=False), (self.name, self.revision, self._listed)

    def size(self, file: str) -> int:
        if file not in self._sizes:
            cached = self.local_path(file)
            with self._naming_failures(file):
                self._sizes[file] = cached.stat().st_size if cached else self._remote(file).size()
        return self._sizes[file]

    def read(self, span: Span) -> bytes:
        """A whole file is checked against its hash."""
        if cached := self.local_path(span.file):
            return read_file(cached, span)
        (body,) = self._download([span])
        if span.nbytes == self.size(span.file) and span.file in self._published:
            RunningHash(self._published[span.file], span.nbytes).add(span, body)
        return bytes(body)

    def prefetch(self, spans: Iterable[Span]) -> Read:
        bodies = {}
        streamed = []
        for run in merge(spans, WORTH_A_REQUEST):
            if self.local_path(run.file):
                bodies[run] = read_run(self.read, run)
            else:
                streamed.append(self.ledgers.whole_blocks(run))
        runs = merge(streamed, 0)
        for run, body in zip(runs, self._download(runs)):
            self.ledgers.note(run, body)
            bodies[run] = body
        return serve_from(bodies)

    def running_hash(self, file: str) -> RunningHash | None:
        if file not in self._published or self.local_path(file):
            return None
        return self._running.setdefault(file, RunningHash(self._published[file], self.size(file)))

    def local_path(self, file: str) -> Path | None:
        """The first answer stands, so that no file is read half from the cache."""
        if file not in self._cached:
            found = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            self._cached.setdefault(file, Path(found) if isinstance(found, str) else None)
        return self._cached[file]

    def _download(self, runs: list[Span]) -> list[memoryview]:
        """In parts, over several connections."""
        bodies = [np.empty(run.nbytes, np.uint8).data for run in runs]
        with Pool(CONNECTIONS) as pool:
            downloads = []
            for run, body in zip(runs, bodies):
                for part in _even_parts(run):
                    into = body[part.start - run.start : part.stop - run.start]
                    downloads.append(pool.submit(self._download_part, part, into))
            for each in downloads:
                result_of(each)
        return bodies

    def _download_part(self, span: Span, into: memoryview) -> None:
        with self._naming_failures(span.file):
            self._remote(span.file).download(span.start, into, span.nbytes == self.size(span.file))

    def _remote(self, file: str) -> RemoteFile:
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        return self._remotes.setdefault(file, RemoteFile(url))

    @contextmanager
    def _naming_failures(self, file: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise OrcaError(f"{self.name}: can't fetch {file}: {describe_failure(error)}") from None


def open_hub(name: str, revision: str | None) -> Store:
    if constants.HF_HUB_OFFLINE:
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            raise OrcaError(f"{name} is not a folder, is not in the Hub cache, and offline mode is on")
        return Folder(Path(config).parent)
    listing = partial(hub.HfApi().model_info, name, revision=revision, files_metadata=True, timeout=TIMEOUT)
    try:
        return HubRepo.of(name, persistently(listing, FIRST_CONTACT))
    except FAILURES as error:
        raise OrcaError(f"{name} is not a folder, and the Hub can't give it: {describe_failure(error)}") from None


def _even_parts(run: Span) -> list[Span]:
    count = max(1, round(run.nbytes / PART_BYTES))
    return run.cut(max(1, ceil_div(run.nbytes, count)))


def _published_hashes(listed: list[RepoSibling]) -> dict[str, PublishedHash]:
    """None for a Xet V2 repository. It has no LFS hashes, and its listing doesn't say which blobs are only pointers."""
    hashes: dict[str, PublishedHash] = {}
    if not any(file.lfs for file in listed):
        return hashes
    for file in listed:
        value = file.lfs.sha256 if file.lfs else file.blob_id
        if value and file.size is not None and _HASH.fullmatch(value):
            prefix = b"" if file.lfs else b"blob %d\0" % file.size
            hashes[file.rfilename] = PublishedHash("sha1" if len(value) == 40 else "sha256", value, prefix)
    return hashes
