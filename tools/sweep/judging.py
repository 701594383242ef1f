"""Converting a replica, and judging the build in the runtimes."""

import json
import re
import shutil
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import orcasaq

from .measures import logit_error, one_line, tensor_errors
from .replicas import Replica, architecture_replica, line_replica
from .runtimes import EXPERTS, Held, Loaded

# Relative errors of a tensor.
_EXACT = 1e-6
_BF16_ROUNDING = 0.005
_MXFP8_ROUNDING = 0.05

_EXPERT_MATRIX = re.compile(r"\.experts\.\d+\.\w+\.weight$")


class Outcome(StrEnum):
    """From best to worst."""

    CORRECT = "correct"
    NO_CONTROL = "no control"  # No runtime reproduces the oracle, so nothing can be concluded.
    REFUSED = "refused"
    CRASHED = "crashed"
    DOES_NOT_LOAD = "doesn't load"
    LEFT_FLOAT = "left float"
    NOT_COPIED = "not copied"  # It rounded a tensor that it could have held exactly.
    WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str
    runtimes: tuple[str, ...] = ()  # Those in which the build was judged correct.

    @property
    def is_correct(self) -> bool:
        return self.outcome is Outcome.CORRECT


def check_architecture(model_type: str, root: Path, bits: int = 8, *, fp8: bool = False) -> Verdict:
    return check(architecture_replica(model_type, root, fp8=fp8), bits)


def check_line(name: str, root: Path, bits: int = 8) -> Verdict:
    return check(line_replica(name, root), bits)


def check(replica: Replica, bits: int) -> Verdict:
    """The build is left in the replica's folder, as `8bit` or the like."""
    if not replica.evidence.judges:
        return Verdict(Outcome.NO_CONTROL, _by_runtime(replica.evidence.controls))
    build = replica.folder / f"{bits}bit"
    shutil.rmtree(build, ignore_errors=True)
    try:
        orcasaq.convert(replica.source, build, bits, progress=False)
        orcasaq.verify(build, replica.source)
    except orcasaq.OrcaError as error:
        return Verdict(Outcome.REFUSED, str(error))
    except Exception as error:
        return Verdict(Outcome.CRASHED, one_line(error))
    return judge_build(replica, build, bits)


def judge_build(replica: Replica, build: Path, bits: int) -> Verdict:
    """It must run in the runtime that its manifest names and in a judge, and be right wherever it loads."""
    named = json.loads((build / "orcasaq.json").read_text()).get("runtime")
    if not named:
        return Verdict(Outcome.DOES_NOT_LOAD, "the manifest names no runtime")
    judges = replica.evidence.judges
    runtimes = dict.fromkeys([named, *replica.evidence.loaders])
    verdicts = {runtime: _judge_in(runtime, replica, build, bits) for runtime in runtimes}
    detail = _by_runtime({runtime: verdict.detail for runtime, verdict in verdicts.items()})
    outcomes = {runtime: verdict.outcome for runtime, verdict in verdicts.items()}
    judged = [outcomes[judge] for judge in judges if outcomes[judge] is not Outcome.DOES_NOT_LOAD]
    if Outcome.WRONG in outcomes.values():
        return Verdict(Outcome.WRONG, detail)
    if not judged or outcomes[named] is Outcome.DOES_NOT_LOAD:
        return Verdict(Outcome.DOES_NOT_LOAD, detail)
    worst = max(judged, key=list(Outcome).index)
    return Verdict(worst, detail, tuple(judge for judge in judges if outcomes[judge] is Outcome.CORRECT))


def _judge_in(runtime: str, replica: Replica, build: Path, bits: int) -> Verdict:
    try:
        loaded = Loaded(build, runtime)
        logits = None if replica.logits is None else loaded.logits()
    except Exception as error:
        return Verdict(Outcome.DOES_NOT_LOAD, one_line(error))
    if runtime not in replica.evidence.loaders:
        return Verdict(Outcome.NO_CONTROL, "runs, but can't load the control to compare with")

    held = loaded.held()
    control = Loaded(replica.control, runtime)
    control_held = control.held()
    errors = tensor_errors(held.values, control_held.values)
    for name, tensor_error in errors.items():
        if tensor_error > _rounding_limit(held.modes.get(name), bits):
            return Verdict(Outcome.WRONG, f"{name} is off by {tensor_error:.3f}")
    is_exact = max(errors.values()) <= _EXACT
    detail = "every tensor exact" if is_exact else f"worst tensor {max(errors.values()):.3f}"

    if logits is None or replica.logits is None:
        detail += ", tensors only (the forward pass needs Metal)"
    else:
        # A random model can magnify rounding tenfold, so the test is the control holding the build's own values.
        control.replace(held.values)
        from_twin = logit_error(logits, control.logits())
        from_oracle = logit_error(logits, replica.logits)
        detail += f", logits {from_oracle:.0e} from the oracle and {from_twin:.0e} from the float twin"
        must_match_oracle = is_exact and runtime in replica.evidence.judges
        limit = replica.recipe.logit_limit
        if from_twin >= limit or (must_match_oracle and from_oracle >= limit):
            return Verdict(Outcome.WRONG, detail)

    for name in _bulk_tensors(replica, control_held):
        if name not in held.modes:
            return Verdict(Outcome.LEFT_FLOAT, f"{name} is float")
    for name, exact_bits in replica.evidence.exact_bits.get(runtime, {}).items():
        if bits >= exact_bits and errors[name] > _EXACT:
            return Verdict(Outcome.NOT_COPIED, f"{name} is off by {errors[name]:.3f}")
    return Verdict(Outcome.CORRECT, detail)


def _rounding_limit(mode: str | None, bits: int) -> float:
    if mode is None:
        return _BF16_ROUNDING
    # Rounding Gaussian weights costs about 1.5 / 2**bits. A runtime that splits a matrix may round it again.
    limit = 3 / 2**bits + _BF16_ROUNDING
    return max(limit, _MXFP8_ROUNDING) if mode == "mxfp8" else limit


def _bulk_tensors(replica: Replica, control: Held) -> list[str]:
    """Those that make up a real release's size."""
    recipe = replica.recipe
    names = []
    for name, value in control.values.items():
        # A runtime may stack the shared expert with the others.
        is_stack = value.ndim == 3 and len(value) in (EXPERTS, EXPERTS + 1) and value.shape[-1] % 32 == 0
        is_table = recipe.tables and re.search(recipe.tables, name)
        is_excused = recipe.may_stay_float and re.search(recipe.may_stay_float, name)
        if (is_stack or is_table or _EXPERT_MATRIX.search(name)) and not is_excused:
            names.append(name)
    if not names:
        raise ValueError(f"{replica.name} has no tensor that looks like experts")
    return names


def _by_runtime(findings: dict[str, str]) -> str:
    return "; ".join(f"{runtime}: {finding}" for runtime, finding in findings.items())
