"""Where a checkpoint's bytes come from."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from ..errors import OrcaError
from ..formats.safetensors import Read, Span
from .integrity import Ledgers, RunningHash

CONNECTIONS = 24  # The Hub's CDN caps each one. They also hide each other's round trips.
MAX_SIDE_FILE_BYTES = 500_000_000
LFS_POINTER = b"version https://git-lfs"


class Store(Protocol):
    """The files of a folder, or of a Hub repository at one commit."""

    name: str  # A Hub id or a folder's own name. It is published, so it is never a path.
    revision: str | None
    files: list[str]
    folder: Path | None

    @property
    def ledgers(self) -> Ledgers:
        """Of what `prefetch` has downloaded."""

    def size(self, file: str) -> int: ...

    def read(self, span: Span) -> bytes: ...

    def prefetch(self, spans: Iterable[Span]) -> Read:
        """A reader for these spans, which may have fetched them together."""

    def running_hash(self, file: str) -> RunningHash | None:
        """The check for one pass over the file, if it is downloaded and has a published hash."""

    def local_path(self, file: str) -> Path | None:
        """Where the file is read from, if that is on this machine."""


def read_whole(store: Store, file: str, limit: int = MAX_SIDE_FILE_BYTES) -> bytes:
    """A small file, such as a config or a tokenizer. What it holds may end up on the Hub."""
    size = store.size(file)
    if store.folder:
        _refuse_link_out(store.folder, file)
    if size > limit:
        raise OrcaError(f"{file} has {size:,} bytes, over the limit of {limit:,}")
    data = store.read(Span(file, 0, size)) if size else b""
    refuse_lfs_pointer(file, data)
    return data


def refuse_lfs_pointer(file: str, opening: bytes) -> None:
    if opening.startswith(LFS_POINTER):
        raise OrcaError(f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def _refuse_link_out(folder: Path, file: str) -> None:
    """A cloned repository can hold a link such as LICENSE -> ~/.ssh/id_rsa."""
    path = folder / file
    target = path.resolve()
    if target.is_relative_to(folder) or target.name == path.name or _is_in_hub_cache(target):
        return
    raise OrcaError(
        f"{file} links out of the source folder, to {target}, and builds get published. "
        "If it belongs to the model, replace the link with a copy"
    )


def _is_in_hub_cache(path: Path) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE  # Imported late, as few folders have such links.

    in_any_cache = path.match("models--*/blobs/*")
    return in_any_cache or path.is_relative_to(Path(HF_HUB_CACHE).resolve())
