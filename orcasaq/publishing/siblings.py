"""Finding the repos in which other widths of the same source were published earlier."""

from functools import partial

from huggingface_hub import HfApi

from ..artifact.manifest import MANIFEST
from ..errors import OrcaError
from ..source.hub.repo import TIMEOUT, HubRepo
from ..source.hub.retrying import persistently
from .earlier import fetch_kept_width, fetch_manifest
from .series import Series
from .targets import Target
from .widths import Width


def find_published_widths(api: HfApi, series: Series, targets: list[Target], public: bool) -> dict[Width, Target]:
    """They are only read. A public card never names a private repo."""
    owner, _, start = series.before.partition("/")
    being_published = {target.repo.lower() for target in targets}
    source = targets[0].builds[0].manifest.source
    homes = {}
    models = persistently(lambda: list(api.list_models(author=owner, search=start.strip("-_.") or None)))
    for repo in sorted(model.id for model in models):
        if repo.lower() in being_published or not series.holds(repo):
            continue
        info = persistently(partial(api.model_info, repo, files_metadata=True, timeout=TIMEOUT))
        store = HubRepo.of(repo, info)
        if MANIFEST not in store.files or (public and info.private):
            continue
        try:
            manifest = fetch_manifest(store, "")
            if manifest.source.is_same_release(source):
                homes[fetch_kept_width(store, "", manifest)] = Target(repo, (), in_folders=False)
        except OrcaError:  # A damaged neighbour is no reason to stop, and is better left unlinked.
            continue
    return homes
