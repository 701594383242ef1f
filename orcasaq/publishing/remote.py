"""What a repo holds already, and whether publishing may change it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import httpx

from ..artifact.evaluation import EVALUATION, EVALUATION_PLOT
from ..artifact.manifest import MANIFEST
from ..errors import OrcaError, some
from ..source.hub import TIMEOUT
from .builds import Finished, read_finished
from .targets import Target

_RECORDS = (MANIFEST, EVALUATION, EVALUATION_PLOT)


@dataclass(frozen=True)
class Remote:
    exists: bool = False
    commit: str | None = None
    stale: list[str] = field(default_factory=list)
    kept: list[Finished] = field(default_factory=list)  # Widths in other folders, which the card still describes.


def inspect_repo(api: HfApi, target: Target, public: bool) -> Remote:
    repo = target.repo
    try:
        info = api.model_info(repo, timeout=TIMEOUT)
    except RepositoryNotFoundError:
        return Remote()
    held = {file.rfilename for file in info.siblings or ()} - {".gitattributes"}
    prefixes = [name.removesuffix(MANIFEST) for name in held if re.fullmatch(rf"(\dbit/)?{re.escape(MANIFEST)}", name)]
    _check_contents(target, held, prefixes)
    _check_visibility(repo, not info.private, public)

    earlier = {prefix: _fetch_records(api, repo, info.sha, prefix, held) for prefix in prefixes}
    stale = set()
    for prefix in map(target.prefix, target.builds):
        if replaced := earlier.pop(prefix, None):
            stale |= held & {prefix + name for name in (*replaced.files, *_RECORDS)}
            # mlx-lm would load these whether or not a manifest lists them.
            stale |= {name for name in held if re.fullmatch(rf"{prefix}model[^/]*\.safetensors", name)}
    if others := sorted(
        prefix for prefix, build in earlier.items() if not build.source.is_same_release(target.builds[0].source)
    ):
        raise OrcaError(
            f"{repo} holds {some(others)} from a different source. Publish those widths too, or give another --repo"
        )
    return Remote(True, info.sha, sorted(stale - set(target.files)), list(earlier.values()))


@contextmanager
def hub_errors(repo: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        # A failed file upload comes wrapped in a RuntimeError that gives no reason.
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            advice = "Run `hf auth login` with a token that can write to it"
        reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        raise OrcaError(f"can't publish {repo}: {reason}. {advice}".rstrip()) from error


def _check_contents(target: Target, held: set[str], prefixes: list[str]) -> None:
    if any(bool(prefix) != target.in_folders for prefix in prefixes):
        raise OrcaError(f"{target.repo} was published with the other --layout. Give another --repo")
    unclaimed = tuple(set(map(target.prefix, target.builds)) - set(prefixes))
    if foreign := sorted(name for name in held if not prefixes or name.startswith(unclaimed)):
        raise OrcaError(f"{target.repo} holds {some(foreign)}, not from an OrcaSAQ build. Give another --repo")
    if ".gitignore" in held:
        raise OrcaError(f"{target.repo} has a .gitignore, which can make the Hub drop files silently. Delete it first")


def _check_visibility(repo: str, is_public: bool, public: bool) -> None:
    if is_public and not public:
        raise OrcaError(f"{repo} exists and is public. Add --public to upload to it")
    if public and not is_public:
        raise OrcaError(
            f"{repo} exists and is private, and publishing never changes that. Leave out --public, "
            f"or run `hf repos settings {repo} --public`, which also shows its history to everyone"
        )


def _fetch_records(api: HfApi, repo: str, commit: str | None, prefix: str, held: set[str]) -> Finished:
    with TemporaryDirectory() as scratch:
        for name in held & {prefix + record for record in _RECORDS}:
            api.hf_hub_download(repo, name, revision=commit, local_dir=scratch)
        try:
            return read_finished(Path(scratch, prefix))
        except OrcaError as error:
            raise OrcaError(f"{str(error).replace(scratch, repo)}. Give another --repo") from error
