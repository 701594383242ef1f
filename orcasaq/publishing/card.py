"""The model card."""

import shlex
from collections.abc import Iterator
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from rich.filesize import decimal

from ..artifact.evaluation import EVALUATION_PLOT, Evaluation, Interval
from ..planning.policy import built_in_policies, load_policy
from .builds import Finished
from .markdown import code_block, hub_link, table, text
from .targets import Target

CARD = "README.md"


def write_card(target: Target, targets: list[Target], kept: list[Finished], base_model: str | None) -> ModelCard:
    """`targets` are all the repos being published, and `kept` the widths that stay in this one."""
    homes = {build: home for home in targets for build in home.builds} | dict.fromkeys(kept, target)
    homes = dict(sorted(homes.items(), key=lambda item: -item[0].bits))
    here, first = [build for build, home in homes.items() if home == target], target.builds[0]
    metadata = ModelCardData(
        base_model=base_model,
        base_model_relation="quantized" if base_model else None,
        library_name="mlx",
        pipeline_tag="text-generation",
        tags=["mlx", "orcasaq", *(f"{build.bits}-bit" for build in here)],
        **dict[str, Any](first.manifest.license),
    )
    model = hub_link(base_model) if base_model else text(first.source.name)
    blocks = [
        f"# {text(target.repo.partition('/')[2])}",
        f"An MLX conversion of {model}, quantized with OrcaSAQ.",
        *_widths(homes),
        *_quality(list(homes)),
        *_plot(target, [*target.builds, *kept]),
        *_running(target, first),
        *(block for build in here for block in _recipe(build)),
    ]
    return ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(blocks) + "\n")


def _widths(homes: dict[Finished, Target]) -> Iterator[str]:
    rows = []
    for build, home in homes.items():
        summary = build.manifest.summary
        macs = summary.fits_mac_memory_gb
        rows.append(
            (
                f"{build.bits}-bit",
                f"`{home.prefix(build)}`" if home.in_folders else hub_link(home.repo),
                decimal(summary.tensor_bytes, precision=2),
                f"{summary.bits_per_weight:.2f}",
                f"{min(macs)} GB" if macs else "fits no single Mac",
            )
        )
    yield "## Widths"
    yield table(("Width", "Where", "Size", "Bits a weight", "Mac memory"), rows)
    yield "Mac memory is an estimate: the smallest Mac whose default GPU limit holds the weights and a short context."


def _quality(builds: list[Finished]) -> Iterator[str]:
    yield "## Quality"
    if rows := [(f"{build.bits}-bit", *_results(build.evaluation)) for build in builds if build.evaluation]:
        yield "Measured against the source by `orcasaq eval`, with 95% intervals in brackets."
        headings = ("Text", "Source perplexity", "Perplexity", "Change", "Mean KL", "99th percentile KL", "Same top-1")
        yield table(("Width", *headings), rows)
    if unmeasured := [f"{build.bits}-bit" for build in builds if not build.evaluation]:
        yield f"Not measured: {', '.join(unmeasured)}."


def _results(result: Evaluation) -> tuple[str, ...]:
    def estimate(value: float, interval: Interval, form: str) -> str:
        if interval is None:
            return f"{value:{form}}"
        return f"{value:{form}} ({interval[0]:{form}} to {interval[1]:{form}})"

    return (
        f"{text(result.text.name)}, {result.text.tokens:,} tokens",
        f"{result.source_perplexity:.3f}",
        f"{result.perplexity:.3f}",
        estimate(result.perplexity_change, result.perplexity_change_interval, "+.2%"),
        estimate(result.kl_mean, result.kl_mean_interval, ".3g"),
        estimate(result.kl_p99, result.kl_p99_interval, ".3g"),
        estimate(result.top1, result.top1_interval, ".1%"),
    )


def _plot(target: Target, builds: list[Finished]) -> list[str]:
    """The first that there is: widths evaluated together have the same plot."""
    paths = [target.prefix(build) + EVALUATION_PLOT for build in builds if EVALUATION_PLOT in build.files]
    return [f"![Size against KL divergence]({path})" for path in paths[:1]]


def _running(target: Target, build: Finished) -> Iterator[str]:
    runtime, model = build.manifest.runtime or "mlx-lm", target.repo
    commands = [["pip", "install", runtime]]
    if target.in_folders:  # The runtimes take a folder or a whole repo, never a folder in a repo.
        folder = target.repo.partition("/")[2]
        commands.append(["hf", "download", target.repo, "--include", f"{target.prefix(build)}*", "--local-dir", folder])
        model = f"{folder}/{target.prefix(build)}".rstrip("/")
    commands.append([f"{runtime.replace('-', '_')}.generate", "--model", model, "--prompt", "Hello"])
    yield "## Run it"
    yield code_block("sh", "\n".join(map(shlex.join, commands)))


def _recipe(build: Finished) -> Iterator[str]:
    manifest = build.manifest
    policy, calibration = manifest.policy, manifest.calibration
    rows = [
        (
            text(role.role),
            role.bits or "float",
            role.group_size or "",
            f"{role.tensors:,}",
            decimal(role.bytes, precision=2),
        )
        for role in manifest.summary.roles
    ]
    yield f"## How the {build.bits}-bit build was made"
    yield f"Policy {text(policy['name'])}, {text(manifest.rounding)} rounding, OrcaSAQ {text(manifest.orcasaq)}."
    yield table(("Role", "Bits", "Group", "Source tensors", "Size"), rows)
    if not build.hub_source:
        yield f"The source was a local folder named {text(build.source.name)}."
    if calibration:
        yield (
            f"Calibration text: {text(calibration.name)}, {calibration.tokens:,} tokens, "
            f"SHA-256 {text(calibration.sha256)}."
        )
    documents = {"policy": None if _is_built_in(policy) else policy, "family": manifest.family}
    for kind, document in documents.items():
        if document is not None:
            yield f"Save this as `{kind}.yaml`:"
            yield code_block("yaml", yaml.safe_dump(document, sort_keys=False))
    yield "To rebuild it:"
    yield code_block("sh", _rebuild_command(build))


def _rebuild_command(build: Finished) -> str:
    manifest = build.manifest
    policy, calibration = manifest.policy, manifest.calibration
    options: dict[str, Any] = {
        "--revision": build.source.revision,
        "--out": f"{build.bits}bit",
        "--bits": str(build.bits),
        "--policy": policy["name"] if _is_built_in(policy) else "policy.yaml",
        "--family": manifest.family is not None and "family.yaml",
        "--rounding": manifest.rounding,
        "--calib": calibration and calibration.name != "built-in" and calibration.name,
    }
    source = build.hub_source or f"./{build.source.name}"
    return shlex.join(
        ["orcasaq", "convert", source, *(word for option in options.items() if option[1] for word in option)]
    )


def _is_built_in(policy: dict[str, Any]) -> bool:
    # Not by name: load_policy would take any other name for a file on this machine.
    return any(load_policy(path).document() == policy for path in built_in_policies().values())
