"""Widths from measured sensitivity, as a multiple-choice knapsack.

The proxy: a unit's KL at any width is its measured KL times the ratio of squared weight errors, and units add up.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from orcasaq.errors import OrcaError
from orcasaq.formats.quant import BITS, GROUP_SIZES, Quant
from orcasaq.planning.layout import Layout
from orcasaq.planning.plan import Build
from orcasaq.planning.selection import Selection
from orcasaq.planning.tensors import ModelTensor
from orcasaq.rounding.methods import Quantize, Rounding

from ..running.variants import slab_values, stored_forms
from .units import Unit

# One layer's figure from a short text is noisy, so it is pulled toward the mean of its role.
TRUST_IN_LAYER = 0.8
_SAMPLE_ROWS = 128


class Option(NamedTuple):
    widths: dict[ModelTensor, Quant]
    nbytes: int
    kl: float


def action_at(prior: Build, tensor: ModelTensor, quant: Quant, rounding: Rounding) -> Quantize | None:
    """What a build at the prior's base would do to the tensor, if its policy asked for `quant`."""
    fitted = quant.fitted_to(tensor.shape[-1])
    return Quantize(fitted, rounding.at(prior.bits, quant.bits), prior.layout.dtype) if fitted else None


def list_options(prior: Build, measured: dict[Unit, float], at: Quant, rounding: Rounding) -> list[list[Option]]:
    """For each unit, what every width would cost in bytes and, by the proxy, in KL."""
    layout, quantized = prior.layout, {entry.tensor.name: entry.tensor for entry in prior.entries if entry.quant}
    by_role = defaultdict(list)
    for unit, kl in measured.items():
        by_role[unit.role].append(kl / len(unit.layers))
    widths, options = [Quant(bits, size) for bits in BITS for size in GROUP_SIZES], []
    for unit, kl in measured.items():
        tensors = [
            quantized[form.name] for site in unit.sites for form in stored_forms(site, layout) if form.name in quantized
        ]
        smoothed = TRUST_IN_LAYER * kl + (1 - TRUST_IN_LAYER) * np.mean(by_role[unit.role]) * len(unit.layers)
        choices = {
            width: {tensor: width.fitted_to(tensor.shape[-1]) or width for tensor in tensors} for width in widths
        }
        errors = {
            width: sum(_error(layout, tensor, action_at(prior, tensor, width, rounding)) for tensor in chosen)
            for width, chosen in choices.items()
        }
        options.append(
            [
                Option(
                    chosen,
                    sum(its.nbytes(tensor.size) for tensor, its in chosen.items()),
                    max(smoothed, 1e-12) * errors[width] / (errors[at] or 1),
                )
                for width, chosen in choices.items()
            ]
        )
    return options


def allocate(prior: Build, options: list[list[Option]], tensor_bytes: int, rounding: Rounding) -> Build:
    """The build with the least proxy KL in at most `tensor_bytes`. Tensors in no unit keep the prior's widths."""
    free = {tensor.name for choices in options for tensor in choices[0].widths}
    budget = tensor_bytes - sum(entry.nbytes for entry in prior.entries if entry.tensor.name not in free)
    flat = [option for choices in options for option in choices]
    one_each = sparse.block_diag([np.ones((1, len(choices))) for choices in options])
    costs, sizes = np.array([option.kl for option in flat]), np.array([option.nbytes for option in flat])
    # Scaled for the solver, whose tolerance could otherwise overspend by a few bytes.
    constraints = [
        optimize.LinearConstraint(one_each, 1, 1),
        optimize.LinearConstraint(sizes / budget * 1e4, 0, 1e4 - 1e-3),
    ]
    solution = optimize.milp(
        costs / (np.median(costs) or 1),
        integrality=1,
        bounds=(0, 1),
        constraints=constraints,
        options={"mip_rel_gap": 1e-4},
    )
    if solution.x is None:
        raise OrcaError(f"no choice of widths fits in {tensor_bytes:,} bytes")
    widths = {
        tensor: width
        for option, share in zip(flat, solution.x)
        if share > 0.5
        for tensor, width in option.widths.items()
    }
    policy = prior.policy.with_quants(widths, prior.bits, "fitted", f"Fitted by an audit of {prior.policy.name}.")
    return Build.at(Selection(prior.layout, policy), prior.bits, rounding)


def _error(layout: Layout, tensor: ModelTensor, action: Quantize | None) -> float:
    """Relative squared error, on a sample of rows."""
    sample = tensor.parts[0].cut(0, _SAMPLE_ROWS)
    exact, rounded = (slab_values(layout, tensor, each)(sample) for each in (None, action))
    return float(np.square(rounded - exact).sum() / max(np.square(exact).sum(), 1e-30))
