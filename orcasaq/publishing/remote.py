"""What a repo holds already, and whether publishing may change it."""

import re
from dataclasses import dataclass
from functools import partial

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from ..artifact.evaluation import EVALUATION, EVALUATION_PLOT
from ..artifact.manifest import MANIFEST, Manifest
from ..artifact.naming import AUDIT_PAGE, BUILD_NAME
from ..errors import OrcaError, some
from ..source.hub.repo import TIMEOUT, HubRepo
from ..source.hub.retrying import FIRST_CONTACT, persistently
from ..source.store import read_whole
from .card import CARD
from .earlier import fetch_kept_width, fetch_manifest
from .targets import Target
from .widths import Width

MAX_CARD_BYTES = 5_000_000
_MANIFEST_PATH = re.compile(rf"(({BUILD_NAME.pattern})/)?{re.escape(MANIFEST)}")


@dataclass(frozen=True)
class Remote:
    """A repo as it was when it was checked. The defaults describe one that doesn't exist."""

    exists: bool = False
    commit: str | None = None
    superseded: frozenset[str] = frozenset()  # Files that are deleted, unless they are uploaded again.
    kept: tuple[Width, ...] = ()  # Widths in other folders, which the card still describes.
    card: str | None = None  # Its README.md, to which a person may have added.


def inspect_repo(api: HfApi, target: Target, public: bool) -> Remote:
    """Raises if the repo is not one to publish to."""
    try:
        info = persistently(partial(api.model_info, target.repo, files_metadata=True, timeout=TIMEOUT), FIRST_CONTACT)
    except RepositoryNotFoundError:
        return Remote()
    store = HubRepo.of(target.repo, info)
    held = set(store.files)
    held.discard(".gitattributes")  # Every new repo has one.
    earlier_prefixes = {name.removesuffix(MANIFEST) for name in held if _MANIFEST_PATH.fullmatch(name)}
    new_prefixes = set(map(target.prefix, target.builds))
    _check_contents(target, held, earlier_prefixes, new_prefixes)
    _check_visibility(target.repo, is_public=not info.private, wants_public=public)

    superseded = {EVALUATION_PLOT}
    kept_manifests = {}
    for prefix in sorted(earlier_prefixes):
        manifest = fetch_manifest(store, prefix)
        superseded.add(prefix + EVALUATION_PLOT)  # Earlier versions put a plot beside each width.
        if prefix in new_prefixes:
            superseded |= _files_of(manifest, prefix, held)
        else:
            kept_manifests[prefix] = manifest
    _check_same_source(target, kept_manifests)
    kept = [fetch_kept_width(store, prefix, manifest) for prefix, manifest in kept_manifests.items()]
    card = read_whole(store, CARD, MAX_CARD_BYTES).decode("utf-8-sig", errors="replace") if CARD in held else None
    return Remote(exists=True, commit=info.sha, superseded=frozenset(superseded & held), kept=tuple(kept), card=card)


def _files_of(manifest: Manifest, prefix: str, held: set[str]) -> set[str]:
    """The paths that belong to an earlier build."""
    paths = {prefix + name for name in (*manifest.files, MANIFEST, EVALUATION, AUDIT_PAGE)}
    for path in held:
        # mlx-lm would load these whether or not a manifest lists them.
        if re.fullmatch(rf"{prefix}model[^/]*\.safetensors", path):
            paths.add(path)
    return paths


def _check_contents(target: Target, held: set[str], earlier_prefixes: set[str], new_prefixes: set[str]) -> None:
    for prefix in earlier_prefixes:
        is_in_folder = prefix != ""
        if is_in_folder != target.in_folders:
            raise OrcaError(f"{target.repo} was published with the other --layout. Give another --repo")
    foreign = held
    if earlier_prefixes:  # The repo is ours, so only files where a new width would go are in the way.
        unclaimed = tuple(new_prefixes - earlier_prefixes)
        foreign = {path for path in held if path.startswith(unclaimed)}
    if foreign:
        raise OrcaError(f"{target.repo} holds {some(sorted(foreign))}, not from an OrcaSAQ build. Give another --repo")
    if ".gitignore" in held:
        raise OrcaError(f"{target.repo} has a .gitignore, which can make the Hub drop files silently. Delete it first")


def _check_visibility(repo: str, is_public: bool, wants_public: bool) -> None:
    if is_public and not wants_public:
        raise OrcaError(f"{repo} exists and is public. Add --public to upload to it")
    if wants_public and not is_public:
        raise OrcaError(
            f"{repo} exists and is private, and publishing never changes that. Leave out --public, "
            f"or run `hf repos settings {repo} --public`, which also shows its history to everyone"
        )


def _check_same_source(target: Target, kept_manifests: dict[str, Manifest]) -> None:
    strangers = []
    for prefix, manifest in kept_manifests.items():
        if not all(manifest.source.is_same_release(build.manifest.source) for build in target.builds):
            strangers.append(prefix)
    if strangers:
        raise OrcaError(
            f"{target.repo} holds {some(strangers)} from a different source. "
            "Publish those widths too, or give another --repo"
        )
