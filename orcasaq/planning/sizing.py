"""The best build in a given number of bytes, from expected KL."""

from functools import cache

from ..documents import json_bytes
from ..formats.quant import BITS
from ..rounding.methods import Rounding
from .entries import Entry, fused_groups
from .knapsack import Item, solve_knapsack
from .pinning import pinned
from .plan import Build
from .selection import Selection
from .sensitivity import Sensitivity

_SETTINGS_BYTES = 8192

Option = tuple[Entry, ...]  # One format for siblings that the runtime holds in one module.


def overhead(build: Build, side_files: dict[str, bytes]) -> int:
    """An upper estimate of a build's bytes outside its tensors. It is the same at any widths."""
    listings = 0
    room_for_policy = _SETTINGS_BYTES
    for tensor in build.layout.forms:
        # A header, the index and the manifest each name a tensor, or a matrix's three.
        listing = 3 * len(tensor.name) + 160
        if tensor.is_matrix:
            override = len(tensor.path) + 70  # The config holds them twice, and siblings under both names.
            listings += 3 * listing + (2 if build.layout.fused_path(tensor) == tensor.path else 4) * override
            room_for_policy += override
        else:
            listings += listing
    policy = max(room_for_policy, len(json_bytes({"policy": build.policy.document()})))
    config = len(json_bytes(build.layout.source.config))
    return sum(map(len, side_files.values())) + listings + policy + config + _SETTINGS_BYTES


class Sizer:
    """Fits one policy to sizes. A size counts only the tensors that the runtime loads.

    Where the policy is flexible, any format may be chosen. Elsewhere a module is as the policy has it at the widest
    base that fits, or at the next.
    """

    def __init__(self, selection: Selection, rounding: Rounding, sensitivity: Sensitivity | None = None) -> None:
        self._selection = selection
        self._rounding = rounding
        self.sensitivity = sensitivity or Sensitivity(selection.layout)
        bases = [selection.policy.base_bits] if selection.policy.base_bits else BITS
        self.ladder = [Build.at(selection, base, rounding) for base in bases]
        self._options = cache(self._list_options)

    @property
    def least_bytes(self) -> int:
        return sum(min(options.values()).size for options in self._options(0))

    def choose(self, limit: int) -> list[Entry] | None:
        """The loaded entries with the least expected KL, or None if nothing fits."""
        fitting = [rung for rung, build in enumerate(self.ladder) if build.loaded_bytes <= limit]
        groups = self._options(max(fitting, default=0))
        places = solve_knapsack([list(options.values()) for options in groups], limit)
        if places is None:
            return None
        chosen: list[Entry] = []
        for options, place in zip(groups, places):
            chosen += list(options)[place]
        return chosen

    def build(self, chosen: list[Entry], policy_name: str, description: str) -> Build:
        """With a policy of its own that gives it again. Its base is the one that has most weights at their width."""
        quants = {entry.tensor: entry.quant for entry in chosen if entry.quant}

        def weights_at_their_width(build: Build) -> int:
            total = 0
            for entry in build.loaded:
                if entry.quant and entry.quant.bits == quants[entry.tensor].bits:
                    total += entry.tensor.size
            return total

        nearest = max(self.ladder, key=weights_at_their_width)
        changed = {}
        for entry in nearest.loaded:
            if entry.quant and entry.quant != quants[entry.tensor]:
                changed[entry.tensor] = quants[entry.tensor]
        if not changed:
            return nearest
        policy = pinned(nearest, changed, policy_name, description)
        return Build.at(Selection(nearest.layout, policy), nearest.bits, self._rounding)

    def _list_options(self, rung: int) -> list[dict[Option, Item]]:
        """For each module, or other tensor, its options with their size and expected KL."""
        build = self.ladder[rung]
        wider = self.ladder[min(rung + 1, len(self.ladder) - 1)]
        wider_entries = {entry.tensor: entry for entry in wider.entries}
        modules = list(fused_groups(build.layout, build.loaded).values())
        modules += [[entry] for entry in build.loaded if not entry.tensor.is_matrix]
        groups = []
        for siblings in modules:
            options = self._flexible_options(siblings, build.bits)
            if not options:
                options = [tuple(siblings), tuple(wider_entries[entry.tensor] for entry in siblings)]
            groups.append({option: self._priced(option) for option in options})
        return groups

    def _flexible_options(self, siblings: list[Entry], base: int) -> list[Option]:
        if not all(entry.quant for entry in siblings):
            return []
        tensors = [entry.tensor for entry in siblings]
        allowed = [set(self._selection.flexible_quants(tensor, base)) for tensor in tensors]
        options = []
        for quant in sorted(set.intersection(*allowed)):
            options.append(tuple(self._selection.entry_for(tensor, quant, self._rounding) for tensor in tensors))
        return options

    def _priced(self, option: Option) -> Item:
        return Item(sum(entry.nbytes for entry in option), self.sensitivity.expected_kl(option))
