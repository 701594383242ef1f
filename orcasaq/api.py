"""The Python interface. Each function is one verb of the command line.

Each imports its work when it is called, so that importing the package, and `orcasaq --help`, wait for nothing.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .runtimes.process import start_probe

if TYPE_CHECKING:
    from .planning.policy import Policy
    from .results import Verification


def plan(
    source: str | Path,
    bits: int | str | Iterable[int] | None = None,
    policy: "str | Path | Policy | None" = None,
    *,
    mac: int | str | Iterable[int | str] | None = None,
    target_size: int | str | Iterable[int | str] | None = None,
    context: int | str | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    dtype: str | None = None,
    mtp: bool = True,
    family: str | Path | None = None,
    revision: str | None = None,
    runtime_check: bool = True,
) -> dict[str, Any]:
    """What `convert` would write, without converting anything.

    Args:
        source: The release: a folder, or a Hub id such as "owner/name".
        bits: The base width, or several: 4, [6, 4] or "6,4". The default is the policy's own, or 4.
        policy: The name of a built-in policy, a YAML file, or a build to copy: its folder, Hub id or config.json.
            The default is "orcasaq" for `bits` of an FP8 MoE, and otherwise "balanced".
        mac: In place of `bits`, the memory of a Mac in GB, or of several: 128, [128, 256] or "128,256".
        target_size: In place of `bits`, the most that a build may take, MTP layers aside: bytes, "96GB" or several.
        context: The tokens whose KV cache a Mac must hold too. The default is 32,768, or the model's limit if lower.
        group_size: 32, 64 or 128 for every matrix, whatever the policy says.
        mode: "mxfp4", "nvfp4" or "mxfp8" for the matrices that get that width, which becomes the base.
        dtype: "float16" or "bfloat16" for scales and float tensors. The default is the release's own.
        mtp: Whether multi-token prediction layers stay, in a family that keeps them.
        family: A YAML file that describes the architecture.
        revision: A branch, tag or commit of a Hub source.
        runtime_check: Whether to ask the installed MLX runtimes if they would load the builds.

    Returns:
        A `results.PlanSummary` as plain data, the same as `orcasaq plan --json` prints.

    Raises:
        OrcaError: For bad input, or a build that the runtime would reject.
    """
    start_probe()
    from .planning.planner import make_plan, with_alternatives, with_loading_checked
    from .planning.request import Request
    from .planning.summary import summarize

    request = Request(
        source,
        bits,
        policy,
        mac=mac,
        target_size=target_size,
        context=context,
        group_size=group_size,
        mode=mode,
        dtype=dtype,
        mtp=mtp,
        family=family,
        revision=revision,
    )
    planned = with_alternatives(make_plan(request), request)
    return summarize(with_loading_checked(planned, runtime_check)).model_dump()


def convert(
    source: str | Path,
    out: str | Path,
    bits: int | str | Iterable[int] | None = None,
    policy: "str | Path | Policy | None" = None,
    rounding: str | None = None,
    *,
    mac: int | str | Iterable[int | str] | None = None,
    target_size: int | str | Iterable[int | str] | None = None,
    context: int | str | None = None,
    group_size: int | None = None,
    mode: str | None = None,
    dtype: str | None = None,
    mtp: bool = True,
    family: str | Path | None = None,
    revision: str | None = None,
    runtime_check: bool = True,
    best: bool = False,
    force: bool = False,
    calib: str | Path | None = None,
    text: str | Path | None = None,
    max_tokens: int | None = None,
    window: int | None = None,
    device: str = "auto",
    threads: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write MLX builds, or finish an interrupted run. `plan` explains the arguments that aren't below.

    Args:
        out: The build's folder. Several builds go in folders in it, such as 4bit, mac128 and 96GB.
        rounding: "search", the default, which needs no data; "nearest", as `mx.quantize` does; or "calibrated".
        best: Whether to audit the source, fit each build's widths to that, calibrate, and evaluate.
        force: Whether to replace a different or damaged build of ours, another unfinished job, or another audit.
        calib: Text for calibrated rounding: a file, a folder or hf://datasets/... The default is the built-in text.
        text: With `best`, the text to evaluate on. The default is the built-in one.
        max_tokens: The most calibration text to use. The default is 32,768.
        window: How many of its tokens the model sees together. The default is 512.
        device: Where calibration and `best` run the model: "auto", "cuda", "mps" or "cpu".
        threads: The default is one a core, or 8 for a Hub source.
        scheduler: The address of a dask.distributed cluster to run on.
        progress: Whether to show notes, warnings and progress bars on stderr.

    Returns:
        What `plan` returns, with each build's folder as its `path`, and with `best` its `evaluation`.

    Raises:
        OrcaError: For bad input, a damaged source, or a folder that holds something else.
        OSError: For a fault of the disk. The same call then carries on.
    """
    start_probe()
    from concurrent.futures import ThreadPoolExecutor
    from importlib import import_module

    from .converting.options import Options
    from .planning.planner import make_plan, with_loading_checked
    from .planning.request import Request

    options = Options(
        best=best,
        force=force,
        calib=calib,
        text=text,
        max_tokens=max_tokens,
        window=window,
        device=device,
        threads=threads,
        scheduler=scheduler,
        progress=progress,
    )
    request = Request(
        source,
        bits,
        policy,
        options.rounding_for(rounding, mode),
        mac=mac,
        target_size=target_size,
        context=context,
        group_size=group_size,
        mode=mode,
        dtype=dtype,
        mtp=mtp,
        family=family,
        revision=revision,
    )
    with ThreadPoolExecutor(1) as pool:  # numba starts up while the runtime answers.
        pool.submit(import_module, "orcasaq.converting.conversion")
        planned = with_loading_checked(make_plan(request), runtime_check)
    from .converting.conversion import Conversion

    return Conversion(request, options, Path(out).expanduser()).run(planned)


def verify(build: str | Path, source: str | Path | None = None, *, revision: str | None = None) -> "list[Verification]":
    """Check a build's checksums, index and overrides.

    Args:
        build: An MLX build, ours or another tool's, or a folder of widths.
        source: The release to compare every tensor with as well: a folder or a Hub id.
        revision: A branch, tag or commit of a Hub source. The default is the one that the build was made from.

    Returns:
        One result for each build, with its folder as `build`, and its `notes`.

    Raises:
        OrcaError: Unless every build is sound. It lists the problems.
    """
    from .verifying.builds import verify_builds

    return verify_builds(build, source, revision)


def publish(
    out: str | Path,
    repo: str,
    *,
    dry_run: bool = False,
    public: bool = False,
    layout: str = "repos",
    base_model: str | None = None,
    allow_collapsed: bool = False,
) -> dict[str, Any]:
    """Verify builds, and upload them to the Hub with a model card.

    Args:
        out: A build, or a folder of widths.
        repo: Where to publish, as "owner/name".
        dry_run: Whether only to list what would be uploaded, which needs no network.
        public: Whether to create public repos, and to upload to ones that are public.
        layout: "repos" for a repo such as owner/name-4bit for each width, or "folders" for one repo.
        base_model: The Hub id that the card credits. The default is the source's, if that was on the Hub.
        allow_collapsed: Whether to publish a build although its evaluation shows that its quality has collapsed.

    Returns:
        The same data as `orcasaq publish --json` prints.

    Raises:
        OrcaError: For an unfit build or repo, before any repo is changed, or for a failed upload.
    """
    from .publishing.publisher import publish_builds

    return publish_builds(
        out, repo, dry_run=dry_run, public=public, layout=layout, base_model=base_model, allow_collapsed=allow_collapsed
    )
