"""The steps of `convert` around the writing itself: calibration, a cluster, and the audit and evaluation of --best."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import naming_extras
from ..planning.plan import Plan
from ..planning.planner import with_loading_checked
from ..planning.request import Request
from ..planning.summary import summarize
from ..progress import tell
from ..rounding.calibration import Calibrator
from ..threads import threads_to_read
from .converter import check_destination, write_builds
from .options import Options
from .workers import Threads, Workers


@dataclass(frozen=True)
class Conversion:
    request: Request
    options: Options
    out: Path

    def run(self, plan: Plan) -> dict[str, Any]:
        """A `PlanSummary` as plain data."""
        self._tell(*plan.notes, *plan.warnings)
        with naming_extras():
            if self.options.best:
                return self._make_best(plan)
            calibrator = self._calibrator(plan) if self.request.rounding.needs_data else None
            return summarize(*self._write(plan, calibrator)).model_dump()

    def _make_best(self, priors: Plan) -> dict[str, Any]:
        options = self.options
        calibrator = self._calibrator(priors)
        from firefly_bridge.best import BestBuilds

        best = BestBuilds(self.request, priors, self.out, options.calib, options.text, options.device)
        unfitted = priors.calibrating(calibrator.tensors)
        check_destination(unfitted, self.out, calibrator, force=options.force, is_resumed=best.has_begun)
        self._tell(best.cost(calibrator.text.tokens))
        with best.locked():
            fitted = best.fit(options.force, options.progress)
            plan, folders = self._write(_checked_again(fitted), calibrator)
            figures = best.evaluate(folders, options.progress)
        summary = summarize(plan, folders).model_dump()
        for build in summary["builds"]:
            build["evaluation"] = figures[build["name"]]
        return summary

    def _calibrator(self, plan: Plan) -> Calibrator:
        from firefly_bridge.environment import prepare_torch

        prepare_torch()
        from firefly_bridge.calibrate.calibrator import FeedbackCalibrator

        options = self.options
        calibrator = FeedbackCalibrator(plan.layout, options.calib, options.device, options.max_tokens, options.window)
        self._tell(*calibrator.notes)
        return calibrator

    def _write(self, plan: Plan, calibrator: Calibrator | None) -> tuple[Plan, dict[str, Path]]:
        """The plan as it was carried out, and each build's folder."""
        options = self.options
        if calibrator:
            plan = plan.calibrating(calibrator.tensors)
        with ExitStack() as stack:
            workers: Workers = Threads(options.threads or threads_to_read(plan.layout.source.store))
            if options.scheduler:
                from .cluster import Cluster

                workers = stack.enter_context(closing(Cluster(options.scheduler, self.out)))
            folders = write_builds(plan, self.out, workers, calibrator, force=options.force, progress=options.progress)
        self._tell(*(f"Warning: {warning}" for warning in plan.warnings))
        return plan, folders

    def _tell(self, *lines: str) -> None:
        if self.options.progress and lines:
            tell("\n".join(lines))


def _checked_again(fitted: Plan) -> Plan:
    """What a runtime said of the priors needn't hold for their fits."""
    if fitted.runtime is None:
        return fitted
    checked = with_loading_checked(replace(fitted, runtime=None, checked=()), runtime_check=True)
    return replace(checked, notes=tuple(dict.fromkeys(checked.notes)))
