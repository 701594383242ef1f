"""Builds for Macs and target sizes, and what to tell a user about their room."""

from dataclasses import dataclass, field, replace

from ..artifact.naming import mac_name
from ..errors import OrcaError, size_text
from .cache import Cache
from .entries import Entry
from .macs import Mac
from .plan import Build
from .request import Size
from .sizing import Sizer, overhead

# Raising the wired limit is worth a note if it would bring the expected KL down to this share.
_WORTH_RAISING = 0.85
_NEGLIGIBLE_KL = 0.005


@dataclass
class SizedBuilds:
    builds: list[Build] = field(default_factory=list)
    rooms: dict[str, int] = field(default_factory=dict)  # By build name: the bytes that it could have loaded.
    notes: list[str] = field(default_factory=list)

    def add(self, sizer: Sizer, chosen: list[Entry], name: str, room: int) -> None:
        prior = sizer.ladder[0].policy.name
        build = sizer.build(chosen, f"{prior}-sized", f"{prior}, fitted to {name}.")
        self.builds.append(replace(build, target=name))
        self.rooms[name] = room


def fit_targets(
    sizer: Sizer, macs: list[Mac], sizes: list[Size], cache: Cache, side_files: dict[str, bytes]
) -> SizedBuilds:
    """Raises unless every one gets a build."""
    extra = overhead(sizer.ladder[0], side_files)
    result = SizedBuilds()
    for mac in macs:
        chosen = sizer.choose(mac.room(cache.nbytes))
        if chosen is None:
            raise OrcaError(_too_small(sizer, mac, cache, extra))
        result.add(sizer, chosen, mac_name(mac.memory_gb), mac.room(cache.nbytes))
        result.notes += _gain_from_raising(sizer, chosen, mac, cache)
    for size in sizes:
        chosen = sizer.choose(size.nbytes - extra)
        if chosen is None:
            raise OrcaError(
                f"no {sizer.ladder[0].policy.name} build fits in {size.nbytes:,} bytes: "
                f"the smallest needs {sizer.least_bytes + extra:,}{_other_policy(sizer)}"
            )
        result.add(sizer, chosen, size.name, size.nbytes - extra)
    if len(sizer.ladder) == 1 and not _is_flexible(sizer):
        result.notes.append(f"Policy {sizer.ladder[0].policy.name} fixes every width, so it was only checked to fit.")
    result.notes += _same_builds(result.builds)
    return result


def _too_small(sizer: Sizer, mac: Mac, cache: Cache, extra: int) -> str:
    least = sizer.least_bytes
    message = (
        f"no {sizer.ladder[0].policy.name} build fits the {mac.memory_gb} GB Mac: the smallest loads "
        f"{size_text(least)}, and there is room for {size_text(max(0, mac.room(cache.nbytes)))} beside a cache of "
        f"{size_text(cache.nbytes)} for {cache.context:,} tokens{_other_policy(sizer)}"
    )
    if least < mac.room(0):
        message += ". A shorter --context would leave enough"
    raised_room = mac.room(cache.nbytes, raised=True)
    if least + extra <= raised_room:
        message += f". After `{mac.raising_command}` it would hold --target-size {_as_argument(raised_room)}"
    return message


def _is_flexible(sizer: Sizer) -> bool:
    return any(rule.flexible for rule in sizer.ladder[0].policy.rules)


def _other_policy(sizer: Sizer) -> str:
    return "" if _is_flexible(sizer) else "; policy balanced can go smaller"


def _gain_from_raising(sizer: Sizer, chosen: list[Entry], mac: Mac, cache: Cache) -> list[str]:
    raised_room = mac.room(cache.nbytes, raised=True)
    sensitivity = sizer.sensitivity
    kl = sensitivity.expected_kl(chosen)
    if kl < _NEGLIGIBLE_KL or sensitivity.expected_kl(sizer.choose(raised_room) or chosen) >= _WORTH_RAISING * kl:
        return []
    return [
        f"After `{mac.raising_command}`, the {mac.memory_gb} GB Mac would hold a better build: "
        f"--target-size {_as_argument(raised_room)}."
    ]


def _as_argument(nbytes: int) -> str:
    return f"{nbytes // 10**8 / 10:g}GB"


def _same_builds(builds: list[Build]) -> list[str]:
    first_with: dict[tuple[Entry, ...], Build] = {}
    notes = []
    for build in builds:
        first = first_with.setdefault(build.entries, build)
        if first is not build:
            notes.append(f"The {build.name} build has the same weights as the {first.name} build.")
    return notes
