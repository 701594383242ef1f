"""Formats from measured sensitivity.

The proxy: a unit's KL in any format is its measured KL times the ratio of squared weight errors, and units add up.
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np

from orcasaq.errors import OrcaError
from orcasaq.formats.quant import BITS, GROUP_SIZES, Quant
from orcasaq.planning.entries import Entry
from orcasaq.planning.knapsack import Item, solve_knapsack
from orcasaq.planning.layout import Layout
from orcasaq.planning.pinning import pinned
from orcasaq.planning.plan import Build
from orcasaq.planning.selection import Selection
from orcasaq.planning.tensors import ModelTensor
from orcasaq.rounding.methods import Quantize, Rounding

from ..running.variants import slab_values
from .probes import all_at, entries_by_site, probed_quants
from .request import Subject
from .units import Unit

# One layer's figure from a short text is noisy, so it is pulled toward the mean of its role.
TRUST_IN_LAYER = 0.8
_LEAST_KL = 1e-12  # A unit that measured as nothing still prefers less error.
_SAMPLE_ROWS = 128


class Option(NamedTuple):
    """One format for one unit: the entries that it would have, and its KL by the proxy."""

    entries: list[Entry]
    kl: float

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def list_options(subject: Subject, measured_kl: dict[Unit, float]) -> list[list[Option]]:
    """For each unit, an option in every format."""
    layout = subject.prior.layout
    probed, _ = probed_quants(subject.prior)
    entries = _entries_in_every_format(subject, list(measured_kl))
    options = []
    for unit, kl in smooth(measured_kl).items():
        errors = {}
        for quant, its_entries in entries[unit].items():
            errors[quant] = sum(_weight_error(layout, entry) for entry in its_entries)
        unit_options = []
        for quant, its_entries in entries[unit].items():
            proxy_kl = max(kl, _LEAST_KL) * errors[quant] / (errors[probed] or 1)
            unit_options.append(Option(its_entries, proxy_kl))
        options.append(unit_options)
    return options


def smooth(measured_kl: dict[Unit, float]) -> dict[Unit, float]:
    """Each unit's KL, pulled toward what as many layers of its role have on average."""
    per_layer = defaultdict(list)
    for unit, kl in measured_kl.items():
        per_layer[unit.role].append(kl / len(unit.layers))
    smoothed = {}
    for unit, kl in measured_kl.items():
        typical = float(np.mean(per_layer[unit.role])) * len(unit.layers)
        smoothed[unit] = TRUST_IN_LAYER * kl + (1 - TRUST_IN_LAYER) * typical
    return smoothed


def allocate(prior: Build, options: list[list[Option]], tensor_bytes: int, rounding: Rounding) -> Build:
    """The build with the least proxy KL in at most `tensor_bytes`. Tensors in no unit keep the prior's formats."""
    in_units: set[str] = set()
    groups = []
    for unit_options in options:
        in_units.update(entry.tensor.name for entry in unit_options[0].entries)
        groups.append([Item(option.nbytes, option.kl) for option in unit_options])
    fixed_bytes = sum(entry.nbytes for entry in prior.entries if entry.tensor.name not in in_units)
    places = solve_knapsack(groups, tensor_bytes - fixed_bytes)
    if places is None:
        raise OrcaError(f"no choice of widths fits in {tensor_bytes:,} bytes")

    quants: dict[ModelTensor, Quant] = {}
    for unit_options, place in zip(options, places):
        quants |= {entry.tensor: entry.quant for entry in unit_options[place].entries if entry.quant}
    policy = pinned(prior, quants, "fitted", f"Fitted by an audit of {prior.policy.name}.")
    return Build.at(Selection(prior.layout, policy), prior.bits, rounding)


def _entries_in_every_format(subject: Subject, units: list[Unit]) -> dict[Unit, dict[Quant, list[Entry]]]:
    sites = [site for unit in units for site in unit.sites]
    entries: dict[Unit, dict[Quant, list[Entry]]] = defaultdict(dict)
    for bits, group_size in product(BITS, GROUP_SIZES):
        quant = Quant(bits, group_size)
        by_site = entries_by_site(all_at(subject, quant), sites)
        for unit in units:
            entries[unit][quant] = [entry for site in unit.sites for entry in by_site[site]]
    return entries


def _weight_error(layout: Layout, entry: Entry) -> float:
    """Relative squared error, on a sample of rows."""
    if not isinstance(entry.action, Quantize):
        return 0.0
    sample = entry.tensor.parts[0].cut(0, _SAMPLE_ROWS)
    exact = slab_values(layout, entry.tensor, None)(sample)
    rounded = slab_values(layout, entry.tensor, entry.action)(sample)
    return float(np.square(rounded - exact).sum() / max(np.square(exact).sum(), 1e-30))
