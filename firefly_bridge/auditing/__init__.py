"""Auditing the role prior on one model, and fitting a better policy."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orcasaq.documents import digest, prepare_folder
from orcasaq.errors import OrcaError
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy
from orcasaq.planning.sizing import overhead, parse_size

from .. import texts
from ..running.runner import Runner
from ..running.skeleton import pick_device
from ..schemes import TORCHAO, data_free_rounding, dtype_for, parse_scheme
from .ledger import Ledger
from .report import write_report
from .stages import Stages, score_figures

WINDOW = 128
FIT_TOKENS = 1536
HELD_OUT_TOKENS = 2560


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
    dtype: str = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Write policy.yaml, report.json and report.html in `out`, and return the report."""
    method = data_free_rounding(rounding)
    if scheme is not None and scheme not in TORCHAO:
        raise OrcaError(f"scheme must be one of {', '.join(TORCHAO)}, not {scheme}; MLX widths are set by --bits")
    if scheme and target_size is not None:
        raise OrcaError("a torchao scheme has no widths to allocate, so it takes no target size")
    corpora = texts.read_corpus(calib or texts.CALIBRATION), texts.read_corpus(text or texts.EVALUATION)
    if texts.overlap(*corpora):
        raise OrcaError("the calibration and evaluation texts overlap, and results must come from unseen text")
    plan = make_plan(
        source, bits, policy or "orcasaq", method, target_size=target_size, family=family, revision=revision
    )
    runner = Runner(plan.layout, device, dtype_for(scheme, dtype, pick_device(device)))
    limits = (max_tokens, max_tokens * HELD_OUT_TOKENS // FIT_TOKENS)
    fitting, held_out = (
        texts.make_batches(texts.cut_windows(corpus, runner.tokenizer, WINDOW, limit))
        for corpus, limit in zip(corpora, limits)
    )
    stages = Stages(plan, runner, parse_scheme(scheme) if scheme else None, method)
    units, count = stages.units_within(max_measurements)
    settings = {
        "orcasaq": version("orcasaq"),
        "source": [plan.layout.source.fingerprint, digest(plan.layout.source.config)],
        "policy": stages.prior.policy.document(),
        "bits": stages.prior.bits,
        "rounding": rounding,
        "scheme": scheme,
        "text": [corpus.sha256 for corpus in corpora],
        "max_tokens": max_tokens,
        "dtype": runner.dtype_name,
    }
    folder = Path(out).expanduser()
    prepare_folder(folder, plan.layout.source.store.folder)
    ledger = Ledger(folder, settings, runner, progress)
    tokens = texts.count_tokens(fitting), texts.count_tokens(held_out)
    if progress:
        work = len(units) * tokens[0] // 2 + (count - len(units)) * tokens[1]
        print(
            f"Cost: up to {count} measurements in {runner.dtype_name} on {runner.device} "
            f"({len(units)} units on {tokens[0]:,} tokens, the rest on {tokens[1]:,}), "
            f"about as much as running the model over {work:,} tokens.",
            file=sys.stderr,
        )
    scores = ledger.scores("Units", {unit.name: stages.quantizing(unit.sites, stages.width) for unit in units}, fitting)
    report = {
        "format": 1,
        "source": plan.layout.source.store.name,
        **{key: settings[key] for key in ("bits", "rounding", "scheme", "dtype")},
        "prior": stages.prior.policy.name,
        "measured_at": scheme or str(stages.width),
        "calibration": {"name": corpora[0].name, "tokens": tokens[0]},
        "held_out": {"name": corpora[1].name, "tokens": tokens[1]},
        **stages.judge_roles(ledger, held_out),
        "units": [
            {"role": unit.role, "layers": list(unit.layers), **score_figures(scores[unit.name])} for unit in units
        ],
        "skipped": [{"module": module, "reason": reason} for module, reason in stages.skipped.items()],
    }
    if scheme:
        conclusion = "MLX can't hold a torchao scheme, so no policy was fitted and policy.yaml is the prior."
        chosen, outcome = stages.prior, {"chosen": "prior", "conclusion": conclusion, "frontier": []}
    else:
        limit = None if target_size is None else parse_size(target_size) - overhead(stages.prior, plan.side_files)
        chosen, outcome = stages.fit({unit: scores[unit.name].kl for unit in units}, limit, ledger, held_out)
    report |= outcome
    write_report(folder, report, chosen.policy.model_copy(update={"base_bits": chosen.bits}))
    return report
