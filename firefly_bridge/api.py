"""The Python interface. Each function is one verb of the command line.

Each imports its work when it is called, so that importing the package doesn't wait for torch.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orcasaq.errors import naming_extras

if TYPE_CHECKING:
    from orcasaq.planning.policy import Policy


def evaluate(
    builds: str | Path | Iterable[str | Path],
    source: str | Path,
    text: str | Path | None = None,
    *,
    max_tokens: int = 16384,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Measure perplexity, KL and top-1 agreement against the source. OrcaSAQ's builds keep theirs for the card.

    Args:
        builds: An MLX build, ours or another tool's, or a folder of widths, or several of either.
        source: The release that they were made from: a folder, or a Hub id such as "owner/name".
        text: A .txt, .jsonl or .json file to measure on. The default is the built-in evaluation text.
        max_tokens: The most of the text to use.
        revision: A branch, tag or commit of a Hub source. The default is the one that the first build was made from.
        device: Where the model runs: "auto", "cuda", "mps" or "cpu".
        dtype: The arithmetic: "float32", "bfloat16", "float16", or "auto" for float32 if a layer is under 4 GiB.
        progress: Whether to show warnings and progress bars on stderr.

    Returns:
        For each build, an `orcasaq.artifact.evaluation.Evaluation` as plain data, with its folder as `build`.
        `warnings` lists any reasons not to trust the figures.

    Raises:
        OrcaError: For bad input, a damaged source, another source than a build's own, or its calibration text.
    """
    with naming_extras():
        from .evaluation import evaluate_builds

        given = [builds] if isinstance(builds, str | Path) else list(builds)
        results = evaluate_builds(
            given, source, text, max_tokens=max_tokens, revision=revision, device=device, dtype=dtype, progress=progress
        )
    return [result.as_plain_data() for result in results]


def audit(
    source: str | Path,
    out: str | Path,
    bits: int | None = None,
    policy: "str | Path | Policy | None" = None,
    rounding: str = "search",
    *,
    calib: str | Path | None = None,
    text: str | Path | None = None,
    target_size: str | int | None = None,
    scheme: str | None = None,
    max_tokens: int = 1536,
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
        out: The folder for policy.yaml, report.json, report.html, and the measurements so far.
        bits: The base width. The default is the policy's own, or 4.
        policy: The prior: the name of a built-in policy, or a YAML file. The default is "orcasaq".
        rounding: "search" or "nearest", as in `orcasaq.convert`.
        calib: The text file that the fit sees. The default is the built-in calibration text.
        text: The held-out text file that verdicts and policies are measured on. The default is the built-in one.
        target_size: In place of `bits`, the most that a build's folder may take: bytes, "96GB" or "90GiB".
        scheme: A torchao kernel to measure in place of MLX's widths: "w8a8", "int8wo" or "int4wo". Nothing is fitted.
        max_tokens: The most of `calib` to use. Of `text`, two thirds more is used, and at least five windows.
        max_measurements: Neighbouring layers are merged into one unit to stay within this. 0 is no limit.
        family: A YAML file that describes the architecture.
        revision: A branch, tag or commit of a Hub source.
        device: Where the model runs: "auto", "cuda", "mps" or "cpu".
        dtype: The arithmetic: "float32", "bfloat16", "float16", or "auto" for float32 if a layer is under 4 GiB.
        progress: Whether to show warnings, the cost and progress bars on stderr.

    Returns:
        An `auditing.report.Report` as plain data, the same as report.json holds.

    Raises:
        OrcaError: For bad input, a damaged source, too little text, or a folder that holds something else.
    """
    with naming_extras():
        from .auditing.auditor import run_audit
        from .auditing.request import Request

        request = Request(
            source=source,
            bits=bits,
            policy=policy or "orcasaq",
            rounding=rounding,
            calib=calib,
            text=text,
            target_size=target_size,
            scheme=scheme,
            max_tokens=max_tokens,
            max_measurements=max_measurements,
            family=family,
            revision=revision,
            device=device,
            dtype=dtype,
        )
        return run_audit(request, Path(out).expanduser(), progress).model_dump()
