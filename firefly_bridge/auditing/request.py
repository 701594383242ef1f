"""What an audit was asked to do, and the plan, runner and texts that follow from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orcasaq import defaults
from orcasaq.artifact.evaluation import TextRecord
from orcasaq.errors import OrcaError
from orcasaq.planning.plan import Build, Plan
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy, Rule
from orcasaq.planning.request import Request
from orcasaq.planning.roles import LINEAR_ROLES
from orcasaq.planning.selection import Selection

from .. import texts
from ..bootstrap import FEWEST_WINDOWS
from ..running.runner import Runner
from ..running.skeleton import pick_device
from ..schemes import TORCHAO, Scheme, dtype_for, parse_scheme


@dataclass(frozen=True, kw_only=True)
class AuditRequest:
    """The arguments of `firefly_bridge.audit`, which explains each."""

    builds: Request  # As `convert` would be asked for them.
    calib: str | Path | None
    text: str | Path | None
    device: str
    scheme: str | None = None
    max_tokens: int = defaults.AUDIT_TOKENS
    window: int = defaults.AUDIT_WINDOW
    max_measurements: int = 0
    dtype: str = "auto"
    probed_bits: int | None = None  # What units are measured at, if not the narrowest build's base width.


class Excerpt(NamedTuple):
    """The part of a corpus that is run."""

    corpus: texts.Corpus
    batches: list[texts.Batch]

    @property
    def tokens(self) -> int:
        return texts.count_tokens(self.batches)

    @property
    def windows(self) -> int:
        return sum(len(batch.ids) for batch in self.batches)

    def record(self) -> TextRecord:
        return TextRecord(name=self.corpus.name, tokens=self.tokens)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is audited, ready to measure."""

    plan: Plan  # Its builds are the priors: one for each width, size or Mac, as `convert` would make it.
    reach: Build  # At the base width that is probed, with all that a fit may quantize.
    asked: Request
    scheme: Scheme | None
    runner: Runner
    calibration: Excerpt  # The fit sees only this.
    held_out: Excerpt


def open_subject(request: AuditRequest, plan: Plan | None = None) -> Subject:
    """Refuses bad input. No weights are run, and nothing is written."""
    scheme = _torchao_scheme(request)
    calibration_corpus = texts.read_corpus(texts.CALIBRATION if request.calib is None else request.calib)
    held_out_corpus = texts.read_corpus(texts.EVALUATION if request.text is None else request.text)
    if texts.overlap(calibration_corpus, held_out_corpus):
        raise OrcaError("the calibration and evaluation texts overlap, and results must come from unseen text")

    plan = plan or make_plan(request.builds)
    rounding = request.builds.rounding
    narrowest = min(plan.builds, key=lambda build: build.loaded_bytes)
    reach = narrowest
    if scheme is None:
        bits = request.probed_bits or narrowest.bits
        reach = Build.at(Selection(plan.layout, opened_up(plan.policy)), bits, rounding)

    dtype = dtype_for(request.scheme, request.dtype, pick_device(request.device))
    runner = Runner(plan.layout, request.device, dtype)
    calibration = _excerpt(calibration_corpus, runner, request.window, request.max_tokens)
    # Verdicts rest on the held-out text, so it gets the larger share.
    fewest_tokens = FEWEST_WINDOWS * request.window
    held_out = _excerpt(held_out_corpus, runner, request.window, max(request.max_tokens * 5 // 3, fewest_tokens))
    _refuse_too_short(held_out, fewest_tokens)
    return Subject(
        plan=plan,
        reach=reach,
        asked=request.builds,
        scheme=scheme,
        runner=runner,
        calibration=calibration,
        held_out=held_out,
    )


def opened_up(policy: Policy) -> Policy:
    """With the whole text model taken in, but for what the policy keeps float on purpose."""
    whole_text_model = Rule(role=(*LINEAR_ROLES, "embedding", "head"), include_float=True)
    return policy.model_copy(update={"rules": (whole_text_model, *policy.rules)})


def _torchao_scheme(request: AuditRequest) -> Scheme | None:
    if request.scheme is None:
        return None
    if request.scheme not in TORCHAO:
        raise OrcaError(
            f"scheme must be one of {', '.join(TORCHAO)}, not {request.scheme}; MLX widths are set by --bits"
        )
    if request.builds.is_sized or len(request.builds.bases()) > 1:
        raise OrcaError("a torchao scheme has no widths to allocate, so it takes no target size, Mac or list of bits")
    return parse_scheme(request.scheme)


def _excerpt(corpus: texts.Corpus, runner: Runner, window: int, max_tokens: int) -> Excerpt:
    windows = texts.cut_windows(corpus, runner.tokenizer, window, max_tokens)
    return Excerpt(corpus, texts.make_batches(windows))


def _refuse_too_short(held_out: Excerpt, fewest_tokens: int) -> None:
    """Without intervals, every verdict would be inconclusive and even the best fit would be thrown away."""
    if held_out.windows >= FEWEST_WINDOWS:
        return
    characters = sum(len(texts.plain(sample)) for sample in held_out.corpus.samples)
    enough = math.ceil(characters * fewest_tokens / held_out.tokens)
    raise OrcaError(
        f"the evaluation text {held_out.corpus.name} is too short to tell a result from noise: its "
        f"{held_out.tokens:,} tokens make {held_out.windows} of the {FEWEST_WINDOWS} windows that an audit needs. "
        f"Give {fewest_tokens} tokens or more, about {enough:,} characters of such text, or leave out --text"
    )
