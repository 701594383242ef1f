"""`convert --best`: an audit before the calibrated conversion, and an evaluation after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from orcasaq import defaults
from orcasaq.artifact.evaluation import read_evaluation
from orcasaq.artifact.naming import AUDIT_FOLDER, AUDIT_PAGE
from orcasaq.disk import try_to_lock
from orcasaq.documents import write_atomically
from orcasaq.errors import OrcaError, some
from orcasaq.planning.copying import is_copied_at
from orcasaq.planning.plan import Plan
from orcasaq.planning.request import Request
from orcasaq.rounding.methods import Rounding

from . import texts
from .auditing.auditor import Audit
from .auditing.ledger import LEDGER, OtherAudit
from .auditing.reporting import PAGE, WRITTEN
from .auditing.request import AuditRequest
from .evaluation import evaluate_builds
from .running.cost import describe_work

_PROBED_BITS = 4
_READS = 5  # Two to audit, and one each to convert, calibrate and evaluate.
_PASSES_TO_CALIBRATE = 2  # The Hessians cost about as much as the pass itself.


class BestBuilds:
    """Making one refuses bad input, and changes nothing. Each step keeps its work in OUT, and carries on from there."""

    def __init__(
        self, request: Request, plan: Plan, out: Path, calib: str | Path | None, text: str | Path | None, device: str
    ) -> None:
        self._request = request
        self._plan = plan
        self._folder = out / AUDIT_FOLDER
        self._text = text
        self._device = device
        audit_request = AuditRequest(
            builds=replace(request, rounding=Rounding.SEARCH),
            calib=calib,
            text=text,
            device=device,
            probed_bits=_probed_bits(plan),
        )
        self._audit = Audit(audit_request, plan)

    @property
    def has_begun(self) -> bool:
        return (self._folder / LEDGER).exists()

    def cost(self, calibration_tokens: int) -> str:
        subject = self._audit.subject
        corpus = subject.held_out.corpus
        tokenizer = subject.runner.tokenizer
        windows = texts.cut_windows(corpus, tokenizer, defaults.EVALUATION_WINDOW, defaults.EVALUATION_TOKENS)
        evaluation_tokens = sum(len(window.ids) for window in windows)
        tokens = self._audit.work_in_tokens + _PASSES_TO_CALIBRATE * calibration_tokens
        tokens += (1 + len(self._plan.builds)) * evaluation_tokens
        return (
            f"Cost: an audit of up to {self._audit.measurements} measurements, calibration on {calibration_tokens:,} "
            f"tokens and an evaluation on {evaluation_tokens:,}, in {_READS} reads of the source. "
            f"{describe_work(subject.runner, tokens)}"
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The conversion has a lock of its own, but only while it writes."""
        self._folder.mkdir(exist_ok=True)
        with (self._folder / ".lock").open("ab") as lock:
            if not try_to_lock(lock.fileno()):
                raise OrcaError(f"another process is already converting into {self._folder.parent}")
            yield

    def fit(self, force: bool, progress: bool) -> Plan:
        """The plan, with the audit's choice for each build."""
        try:
            _, chosen = self._audit.run(self._folder, progress)
        except OtherAudit as error:
            if not force:
                raise OrcaError(f"{error}, or add --force to replace it") from None
            self._delete_audit()
            _, chosen = self._audit.run(self._folder, progress)
        return replace(self._plan, builds=tuple(chosen))

    def evaluate(self, folders: dict[str, Path], progress: bool) -> dict[str, dict[str, Any]]:
        """Leaves the report and the figures beside each build, and returns those by its name."""
        page = (self._folder / PAGE).read_bytes()
        for folder in folders.values():
            write_atomically(folder / AUDIT_PAGE, page)
        figures = {}
        for name, folder in folders.items():
            earlier = read_evaluation(folder)
            if earlier and self._text is None:  # It may be the user's own. A text that is named may have changed.
                figures[name] = earlier.model_dump()
        unmeasured = {name: folder for name, folder in folders.items() if name not in figures}
        if unmeasured:
            results = evaluate_builds(
                list(unmeasured.values()),
                self._request.source,
                self._text,
                max_tokens=defaults.EVALUATION_TOKENS,
                window=defaults.EVALUATION_WINDOW,
                revision=self._request.revision,
                device=self._device,
                dtype="auto",
                progress=progress,
                resume_in=self._folder,
            )
            figures |= {name: result.evaluation.model_dump() for name, result in zip(unmeasured, results)}
        return figures

    def _delete_audit(self) -> None:
        paths = list(self._folder.glob("[!.]*"))
        if others := [path.name for path in paths if path.name != LEDGER and not WRITTEN.fullmatch(path.name)]:
            raise OrcaError(f"{self._folder} holds {some(others)}, which OrcaSAQ didn't write. Move that away first")
        for path in sorted(paths, key=lambda path: path.name == LEDGER):  # Without it, the rest would be in the way.
            path.unlink()


def _probed_bits(plan: Plan) -> int:
    """The same whichever builds are asked for, so that none depends on the others, and one audit serves later ones."""
    if plan.policy.base_bits:
        return plan.policy.base_bits
    matrices = [tensor for tensor in plan.layout.forms if tensor.is_matrix]
    is_four_bit = any(is_copied_at(plan.layout, tensor, _PROBED_BITS) for tensor in matrices)
    return _PROBED_BITS - 1 if is_four_bit else _PROBED_BITS
