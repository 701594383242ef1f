"""What an audit was asked to do, and the plan, runner and texts that follow from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orcasaq.artifact.evaluation import TextRecord
from orcasaq.errors import OrcaError
from orcasaq.planning import request as planning
from orcasaq.planning.plan import Build
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy
from orcasaq.planning.sizing import overhead
from orcasaq.rounding.methods import Rounding

from .. import texts
from ..bootstrap import FEWEST_WINDOWS
from ..running.runner import Runner
from ..running.skeleton import pick_device
from ..schemes import TORCHAO, Scheme, data_free_rounding, dtype_for, parse_scheme

WINDOW = 128
FEWEST_HELD_OUT_TOKENS = FEWEST_WINDOWS * WINDOW


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `firefly_bridge.audit`, which explains each."""

    source: str | Path
    bits: int | None
    policy: str | Path | Policy
    rounding: str
    calib: str | Path | None
    text: str | Path | None
    target_size: str | int | None
    scheme: str | None
    max_tokens: int
    max_measurements: int
    family: str | Path | None
    revision: str | None
    device: str
    dtype: str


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

    prior: Build  # As the given policy would build it.
    rounding: Rounding  # As it was asked for. A plan's entries say what each tensor gets.
    scheme: Scheme | None
    byte_limit: int | None  # For a fitted build's tensors, if a size was asked for.
    runner: Runner
    calibration: Excerpt  # The fit sees only this.
    held_out: Excerpt


def open_subject(request: Request) -> Subject:
    """Refuses bad input. No weights are run, and nothing is written."""
    rounding = data_free_rounding(request.rounding)
    scheme = _torchao_scheme(request)
    calibration_corpus = texts.read_corpus(request.calib or texts.CALIBRATION)
    held_out_corpus = texts.read_corpus(request.text or texts.EVALUATION)
    if texts.overlap(calibration_corpus, held_out_corpus):
        raise OrcaError("the calibration and evaluation texts overlap, and results must come from unseen text")

    plan_request = planning.Request(
        request.source,
        request.bits,
        request.policy,
        rounding,
        target_size=request.target_size,
        family=request.family,
        revision=request.revision,
    )
    plan = make_plan(plan_request)
    if len(plan.builds) > 1:
        raise OrcaError(f"an audit takes one base width or size, not {request.bits or request.target_size}")
    prior = plan.builds[0]
    byte_limit = None
    if request.target_size is not None:
        byte_limit = plan_request.sizes()[0].nbytes - overhead(prior, plan.side_files)
        byte_limit += prior.tensor_bytes - prior.loaded_bytes

    dtype = dtype_for(request.scheme, request.dtype, pick_device(request.device))
    runner = Runner(plan.layout, request.device, dtype)
    calibration = _excerpt(calibration_corpus, runner, request.max_tokens)
    # Verdicts rest on the held-out text, so it gets the larger share.
    held_out_tokens = max(request.max_tokens * 5 // 3, FEWEST_HELD_OUT_TOKENS)
    held_out = _excerpt(held_out_corpus, runner, held_out_tokens)
    _refuse_too_short(held_out)
    return Subject(
        prior=prior,
        rounding=rounding,
        scheme=scheme,
        byte_limit=byte_limit,
        runner=runner,
        calibration=calibration,
        held_out=held_out,
    )


def _torchao_scheme(request: Request) -> Scheme | None:
    if request.scheme is None:
        return None
    if request.scheme not in TORCHAO:
        raise OrcaError(
            f"scheme must be one of {', '.join(TORCHAO)}, not {request.scheme}; MLX widths are set by --bits"
        )
    if request.target_size is not None:
        raise OrcaError("a torchao scheme has no widths to allocate, so it takes no target size")
    return parse_scheme(request.scheme)


def _excerpt(corpus: texts.Corpus, runner: Runner, max_tokens: int) -> Excerpt:
    windows = texts.cut_windows(corpus, runner.tokenizer, WINDOW, max_tokens)
    return Excerpt(corpus, texts.make_batches(windows))


def _refuse_too_short(held_out: Excerpt) -> None:
    """Without intervals, every verdict would be inconclusive and even the best fit would be thrown away."""
    if held_out.windows >= FEWEST_WINDOWS:
        return
    characters = sum(len(texts.plain(sample)) for sample in held_out.corpus.samples)
    enough = math.ceil(characters * FEWEST_HELD_OUT_TOKENS / held_out.tokens)
    raise OrcaError(
        f"the evaluation text {held_out.corpus.name} is too short to tell a result from noise: its "
        f"{held_out.tokens:,} tokens make {held_out.windows} of the {FEWEST_WINDOWS} windows that an audit needs. "
        f"Give {FEWEST_HELD_OUT_TOKENS} tokens or more, about {enough:,} characters of such text, or leave out --text"
    )
