"""Auditing the role prior on one model, and fitting a better policy."""

import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orcasaq.api import make_plan
from orcasaq.build.job import prepare_folder
from orcasaq.errors import OrcaError, OverBudget
from orcasaq.formats import BITS, Width
from orcasaq.planning.plan import Build, Plan
from orcasaq.planning.policy import Policy, load_policy
from orcasaq.planning.target_size import overhead, parse_size
from orcasaq.planning.widths import Selection, narrowed

from .. import texts
from ..running.measure import interval
from ..running.runner import Runner
from ..running.sites import Site
from ..running.skeleton import pick_device
from ..running.variants import Candidate, Rounded, planned_candidate, stored_forms
from ..schemes import TORCHAO, Scheme, dtype_for, is_search, parse_scheme
from .allocate import allocate, list_options
from .ledger import Ledger, Score
from .report import write_report
from .units import Unit, make_units, measurable_sites, prior_role
from .verdicts import Payoff, judge, verdicts

WINDOW = 128
FIT_TOKENS = 1536
HELD_OUT_TOKENS = 2560
_FRONTIER_PASSES = 9  # Uniform, prior and fitted, at up to three sizes.


def audit(
    source: str | Path,
    out: str | Path,
    bits: int | None = None,
    policy: str | Path | Policy | None = None,
    rounding: str = "search",
    *,
    calib: str | Path | None = None,
    text: str | Path | None = None,
    target_size: str | int | None = None,
    scheme: str | None = None,
    max_tokens: int = FIT_TOKENS,
    max_measurements: int = 0,
    family: str | Path | None = None,
    revision: str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Write policy.yaml, report.json and report.html in `out`, and return the report."""
    search = is_search(rounding)
    if scheme is not None and scheme not in TORCHAO:
        raise OrcaError(f"scheme must be one of {', '.join(TORCHAO)}, not {scheme}; MLX widths are set by --bits")
    if scheme and target_size is not None:
        raise OrcaError("a torchao scheme has no widths to allocate, so it takes no target size")
    corpora = texts.read_corpus(calib or texts.CALIBRATION), texts.read_corpus(text or texts.EVALUATION)
    if set(corpora[0].samples) & set(corpora[1].samples):
        raise OrcaError("the calibration and evaluation texts overlap, and results must come from unseen text")
    plan = make_plan(source, bits if target_size is None else None, policy or "orcasaq", target_size, family, revision)
    runner = Runner(plan.layout, device, dtype_for(scheme, "auto", pick_device(device)))
    limits = (max_tokens, max_tokens * HELD_OUT_TOKENS // FIT_TOKENS)
    fitting, held_out = (
        texts.make_batches(texts.cut_windows(corpus, runner.tokenizer, WINDOW, limit))
        for corpus, limit in zip(corpora, limits)
    )
    job = _Audit(plan, runner, parse_scheme(scheme) if scheme else None, search)
    units, count = job.units_within(max_measurements)
    settings = {
        "orcasaq": version("orcasaq"),
        "source": plan.layout.source.fingerprint,
        "policy": job.prior.policy.document(),
        "bits": job.prior.bits,
        "rounding": rounding,
        "scheme": scheme,
        "text": [corpus.sha256 for corpus in corpora],
        "max_tokens": max_tokens,
        "dtype": str(runner.dtype),
    }
    folder = Path(out).expanduser()
    prepare_folder(folder, plan.layout.source.store.folder)
    ledger = Ledger(folder, settings, runner, progress)
    tokens = texts.count_tokens(fitting), texts.count_tokens(held_out)
    if progress:
        work = len(units) * tokens[0] // 2 + (count - len(units)) * tokens[1]
        print(
            f"Cost: up to {count} measurements on {runner.device} ({len(units)} units on {tokens[0]:,} tokens, the "
            f"rest on {tokens[1]:,}), about as much as running the model over {work:,} tokens.",
            file=sys.stderr,
        )
    scores = ledger.scores("Units", {unit.name: job.quantizing(unit.sites, job.width) for unit in units}, fitting)
    report = {
        "format": 1,
        "source": plan.layout.source.store.name,
        **{key: settings[key] for key in ("bits", "rounding", "scheme")},
        "prior": job.prior.policy.name,
        "measured_at": scheme or str(job.width),
        "calibration": {"name": corpora[0].name, "tokens": tokens[0]},
        "held_out": {"name": corpora[1].name, "tokens": tokens[1]},
        **job.judge_roles(ledger, held_out),
        "units": [{"role": unit.role, "layers": list(unit.layers), **_figures(scores[unit.name])} for unit in units],
        "skipped": [{"module": module, "reason": reason} for module, reason in job.skipped.items()],
    }
    if scheme:
        chosen, outcome = (
            job.prior,
            {
                "chosen": "prior",
                "conclusion": "MLX can't hold a torchao scheme, so no policy was fitted and policy.yaml is the prior.",
                "frontier": [],
            },
        )
    else:
        limit = None if target_size is None else parse_size(target_size) - overhead(job.prior, plan.side_files)
        chosen, outcome = job.fit({unit: scores[unit.name].kl for unit in units}, limit, ledger, held_out)
    report |= outcome
    write_report(folder, report, chosen.policy.model_copy(update={"base_bits": chosen.bits}))
    return report


class _Audit:
    def __init__(self, plan: Plan, runner: Runner, scheme: Scheme | None, search: bool) -> None:
        (self.prior,), self.runner, self.scheme, self.search = plan.builds, runner, scheme, search
        self.sites, self.skipped = measurable_sites(runner, self.prior, scheme)
        if not self.sites:
            raise OrcaError(f"nothing can be measured: {next(iter(self.skipped.values()))}")
        step = min(BITS.index(self.prior.bits), len(BITS) - 2)
        self.width, self.wider = (
            Width(bits, self.prior.policy.default(self.prior.bits).group_size) for bits in BITS[step : step + 2]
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

    def quantizing(self, sites: Any, width: Width) -> Candidate:
        layout = self.runner.layout
        if self.scheme:
            return {site: self.scheme.variant(site, layout) for site in sites}
        return {
            site: Rounded(tuple(narrowed(form, width) for form in stored_forms(site, layout)), self.search)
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
                    **_figures(narrow),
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
        prior, options = self.prior, list_options(self.prior, measured, self.width, self.search)
        rung = BITS.index(prior.bits)
        bases = [prior.bits] if prior.policy.base_bits else BITS[max(0, rung - 1) : rung + 2]
        uniform, as_given = (Selection(prior.layout, policy) for policy in (load_policy("uniform"), prior.policy))
        builds = {}
        for base in bases:
            builds["uniform", base], builds["prior", base] = Build.at(uniform, base), Build.at(as_given, base)
            builds["fitted", base] = allocate(prior, options, limit or builds["prior", base].tensor_bytes)
        candidates = {
            str(key): planned_candidate(build, self.runner.sites, self.search) for key, build in builds.items()
        }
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
                    **_figures(scores[str((name, base))]),
                }
                for (name, base), build in builds.items()
            ],
        }


def _figures(score: Score) -> dict[str, Any]:
    return {"kl": score.kl, "kl_interval": interval(score.resampled), "divergence": score.divergence}
