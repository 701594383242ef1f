"""The Python interface. Each function is one verb of the command line.

Each imports its work when it is called, so that importing the package doesn't wait for torch.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orcasaq import defaults
from orcasaq.errors import naming_extras

from .environment import prepare_torch

if TYPE_CHECKING:
    from orcasaq.planning.policy import Policy


def evaluate(
    builds: str | Path | Iterable[str | Path],
    source: str | Path,
    text: str | Path | None = None,
    *,
    max_tokens: int = defaults.EVALUATION_TOKENS,
    window: int = defaults.EVALUATION_WINDOW,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Measure perplexity, KL and top-1 agreement against the source. OrcaSAQ's builds keep theirs for the card.

    Args:
        builds: An MLX build, ours or another tool's, as a folder or a Hub id; or a folder of widths; or several.
        source: The release that they were made from: a folder, or a Hub id such as "owner/name".
        text: A file, a folder or hf://datasets/... to measure on. The default is the built-in evaluation text.
        max_tokens: The most of the text to use.
        window: How many tokens the model sees together.
        revision: A branch, tag or commit of a Hub source. The default is the one that the first build was made from.
        device: Where the model runs: "auto", "cuda", "mps" or "cpu".
        dtype: The arithmetic: "auto", which is float32, or "bfloat16" or "float16".
        progress: Whether to show warnings and progress bars on stderr.

    Returns:
        For each build, an `orcasaq.artifact.evaluation.Evaluation` as plain data, with its folder as `build`.
        `warnings` lists any reasons not to trust the figures.

    Raises:
        OrcaError: For bad input, a damaged source, another source than a build's own, or its calibration text.
    """
    prepare_torch()
    with naming_extras():
        from .evaluation import evaluate_builds

        given = [builds] if isinstance(builds, str | Path) else list(builds)
        results = evaluate_builds(
            given,
            source,
            text,
            max_tokens=max_tokens,
            window=window,
            revision=revision,
            device=device,
            dtype=dtype,
            progress=progress,
        )
    return [result.as_plain_data() for result in results]


def audit(
    source: str | Path,
    out: str | Path,
    bits: int | str | Iterable[int] | None = None,
    policy: "str | Path | Policy | None" = None,
    rounding: str = "search",
    *,
    calib: str | Path | None = None,
    text: str | Path | None = None,
    mac: int | str | Iterable[int | str] | None = None,
    target_size: int | str | Iterable[int | str] | None = None,
    context: int | str | None = None,
    scheme: str | None = None,
    max_tokens: int = defaults.AUDIT_TOKENS,
    window: int = defaults.AUDIT_WINDOW,
    max_measurements: int = 0,
    family: str | Path | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Test a policy against measured sensitivity and fit a better one, or finish an interrupted audit.

    Args:
        source: The release: a folder, or a Hub id such as "owner/name".
        out: The folder for the policies, report.json, report.html, and the measurements so far.
        bits: The base width, or several: 4, [6, 4] or "6,4". Each gets a policy.
        policy: The prior: as in `orcasaq.convert`, and with the same default.
        rounding: "search" or "nearest", as in `orcasaq.convert`.
        calib: The text that the fit sees. The default is the built-in calibration text.
        text: The held-out text that verdicts and policies are measured on. The default is the built-in one.
        mac: In place of `bits`, one Mac or several, as in `orcasaq.plan`.
        target_size: In place of `bits`, one size or several, as in `orcasaq.plan`.
        context: The tokens whose KV cache a Mac must hold too.
        scheme: A torchao kernel to measure in place of MLX's widths: "w8a8", "int8wo" or "int4wo". Nothing is fitted.
        max_tokens: The most of `calib` to use. Of `text`, two thirds more is used, and at least five windows.
        window: How many tokens the model sees together.
        max_measurements: Neighbouring layers are merged into one unit to stay within this. 0 is no limit.
        family: A YAML file that describes the architecture.
        revision: A branch, tag or commit of a Hub source.
        device: Where the model runs: "auto", "cuda", "mps" or "cpu".
        dtype: The arithmetic: "auto", which is float32, or "bfloat16" or "float16".
        progress: Whether to show warnings, the cost and progress bars on stderr.

    Returns:
        An `auditing.report.Report` as plain data, the same as report.json holds.

    Raises:
        OrcaError: For bad input, a damaged source, too little text, or a folder that holds something else.
    """
    prepare_torch()
    with naming_extras():
        from orcasaq.planning.request import Request

        from .auditing.auditor import run_audit
        from .auditing.request import AuditRequest
        from .schemes import data_free_rounding

        builds = Request(
            source,
            bits,
            policy,
            data_free_rounding(rounding),
            mac=mac,
            target_size=target_size,
            context=context,
            family=family,
            revision=revision,
        )
        request = AuditRequest(
            builds=builds,
            calib=calib,
            text=text,
            scheme=scheme,
            max_tokens=max_tokens,
            window=window,
            max_measurements=max_measurements,
            device=device,
            dtype=dtype,
        )
        return run_audit(request, Path(out).expanduser(), progress).model_dump()
