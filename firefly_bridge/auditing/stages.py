"""The stages of an audit: what each one measures, and what it concludes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from orcasaq.errors import OrcaError, OverBudget
from orcasaq.formats.quant import BITS, Quant
from orcasaq.planning.plan import Build, Plan
from orcasaq.planning.policy import load_policy
from orcasaq.planning.selection import Selection
from orcasaq.rounding.methods import Rounding

from .. import texts
from ..running.measure import interval
from ..running.runner import Runner
from ..running.sites import Site
from ..running.variants import Candidate, Rounded, planned_candidate, stored_forms
from ..schemes import Scheme
from .allocate import action_at, allocate, list_options
from .ledger import Ledger, Score
from .units import Unit, make_units, measurable_sites, prior_role
from .verdicts import Payoff, judge, verdicts

_FRONTIER_PASSES = 9  # Uniform, prior and fitted, at up to three sizes.


class Stages:
    def __init__(self, plan: Plan, runner: Runner, scheme: Scheme | None, rounding: Rounding) -> None:
        (self.prior,), self.runner, self.scheme, self.rounding = plan.builds, runner, scheme, rounding
        self.sites, self.skipped = measurable_sites(runner, self.prior, scheme)
        if not self.sites:
            raise OrcaError(f"nothing can be measured: {next(iter(self.skipped.values()))}")
        step = min(BITS.index(self.prior.bits), len(BITS) - 2)
        self.width, self.wider = (
            Quant(bits, self.prior.policy.default(self.prior.bits).group_size) for bits in BITS[step : step + 2]
        )
        self.roles: dict[str, list[Site]] = defaultdict(list)
        for site in self.sites:
            self.roles[prior_role(site)].append(site)

    def units_within(self, cap: int) -> tuple[list[Unit], int]:
        """The finest units that the cap allows, and the measurements in all."""
        fixed = len(self.roles) if self.scheme else 2 * len(self.roles) + _FRONTIER_PASSES
        for band in range(1, len(self.runner.layers) + 1):
            units = make_units(self.sites, len(self.runner.layers), band)
            if not cap or fixed + len(units) <= cap:
                return units, fixed + len(units)
        raise OverBudget(
            f"this audit needs at least {fixed + len(units)} measurements, and --max-measurements is {cap}"
        )

    def quantizing(self, sites: Sequence[Site], width: Quant) -> Candidate:
        layout = self.runner.layout
        if self.scheme:
            return {site: self.scheme.variant(site, layout) for site in sites}
        return {
            site: Rounded(
                tuple(action_at(self.prior, form, width, self.rounding) for form in stored_forms(site, layout))
            )
            for site in sites
        }

    def judge_roles(self, ledger: Ledger, batches: list[texts.Batch]) -> dict[str, Any]:
        """Each role alone, at the base width and one step wider. With a scheme, the wider step is float."""
        widths = (self.width,) if self.scheme else (self.width, self.wider)
        scores = ledger.scores(
            "Roles",
            {
                f"{role} {width}": self.quantizing(sites, width)
                for role, sites in self.roles.items()
                for width in widths
            },
            batches,
        )
        payoffs, rows = {}, []
        for role, sites in self.roles.items():
            narrow, weights = (
                scores[f"{role} {self.width}"],
                sum(tensor.size for site in sites for tensor in site.tensors),
            )
            if self.scheme:
                spent, saved, resampled = (
                    2 * weights - sum(map(self.scheme.exact_bytes, sites)),
                    narrow.kl,
                    narrow.resampled,
                )
            else:
                wide, spent = scores[f"{role} {self.wider}"], self.wider.nbytes(weights) - self.width.nbytes(weights)
                saved, resampled = narrow.kl - wide.kl, narrow.resampled - wide.resampled
            payoff = payoffs[role] = Payoff(saved * 1e9 / spent, resampled * 1e9 / spent)
            rows.append(
                {
                    "role": role,
                    **score_figures(narrow),
                    "bytes_spent": spent,
                    "kl_saved_per_gb": payoff.value,
                    "kl_saved_per_gb_interval": interval(payoff.resampled),
                }
            )
        return {
            "verdicts": verdicts(payoffs, narrow.windows),
            "roles": sorted(rows, key=lambda row: -row["kl_saved_per_gb"]),
        }

    def fit(
        self, measured: dict[Unit, float], limit: int | None, ledger: Ledger, batches: list[texts.Batch]
    ) -> tuple[Build, dict[str, Any]]:
        prior, options = self.prior, list_options(self.prior, measured, self.width, self.rounding)
        rung = BITS.index(prior.bits)
        bases = [prior.bits] if prior.policy.base_bits else BITS[max(0, rung - 1) : rung + 2]
        uniform, as_given = (Selection(prior.layout, policy) for policy in (load_policy("uniform"), prior.policy))
        builds = {}
        for base in bases:
            builds["uniform", base], builds["prior", base] = (
                Build.at(uniform, base, self.rounding),
                Build.at(as_given, base, self.rounding),
            )
            builds["fitted", base] = allocate(
                builds["prior", base], options, limit or builds["prior", base].tensor_bytes, self.rounding
            )
        candidates = {str(key): planned_candidate(build, self.runner.sites) for key, build in builds.items()}
        scores = ledger.scores("Policies", candidates, batches)
        before, after = (scores[str((name, prior.bits))] for name in ("prior", "fitted"))
        wins = judge(before.resampled - after.resampled, before.windows) == "supported"
        figures = f"KL {after.kl:.4f} against the prior's {before.kl:.4f} on unseen text"
        return builds["fitted" if wins else "prior", prior.bits], {
            "chosen": "fitted" if wins else "prior",
            "conclusion": f"The fitted policy wins: {figures}."
            if wins
            else f"The fit did not clearly win ({figures}), so policy.yaml keeps the prior.",
            "frontier": [
                {
                    "policy": name,
                    "bits": base,
                    "tensor_bytes": build.tensor_bytes,
                    **score_figures(scores[str((name, base))]),
                }
                for (name, base), build in builds.items()
            ],
        }


def score_figures(score: Score) -> dict[str, Any]:
    return {"kl": score.kl, "kl_interval": interval(score.resampled), "divergence": score.divergence}
