"""The model card: its metadata, its list of widths, and how to run one."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from huggingface_hub import ModelCardData

from ..artifact.evaluation import EVALUATION_PLOT
from ..errors import size_text
from .additions import with_additions
from .markdown import code_block, hub_link, table, text
from .quality import draw_plot, quality_section
from .recipe import recipe_section
from .targets import Target
from .widths import Width, labels_of, widest_first

CARD = "README.md"


@dataclass(frozen=True)
class Card:
    """A repo's front page, and the plot that it shows. Both are made when publishing, and exist only in memory."""

    text: str
    plot: bytes | None
    notes: tuple[str, ...]

    @property
    def files(self) -> dict[str, bytes]:
        files = {CARD: self.text.encode()}
        if self.plot:
            files[EVALUATION_PLOT] = self.plot
        return files


def write_card(target: Target, homes: dict[Width, Target], base_model: str | None, earlier_card: str | None) -> Card:
    """`homes` says where each width is: those being published, and those of the same source that were before."""
    # Nothing below asks which widths are new, so republishing one of them leaves the card as it is.
    listed = widest_first(homes)
    here = [width for width in listed if homes[width] is target]

    notes = []
    try:
        plot = draw_plot(listed)
    except ModuleNotFoundError as error:
        plot = None
        notes.append(f"The card has no plot, which needs {error.name}: install OrcaSAQ with its `audit` extra.")

    source = hub_link(base_model) if base_model else text(here[0].manifest.source.name)
    blocks = [
        f"# {text(target.name)}",
        f"An MLX conversion of {source}, quantized with OrcaSAQ.",
    ]
    blocks += _widths_section(listed, homes)
    blocks += quality_section(listed, has_plot=plot is not None)
    blocks += _running_section(target, here)
    for width in here:
        blocks += recipe_section(width, target.prefix(width))
    card = with_additions(_metadata(here, base_model), "\n\n".join(blocks), earlier_card)
    return Card(card, plot, tuple(notes))


def _metadata(here: list[Width], base_model: str | None) -> dict[str, Any]:
    license_fields: dict[str, Any] = here[0].manifest.license
    labels = [width.label for width in here]
    metadata = ModelCardData(
        base_model=base_model,
        base_model_relation="quantized" if base_model else None,
        library_name="mlx",
        pipeline_tag="text-generation",
        tags=["mlx", "orcasaq", *labels],
        **license_fields,
    )
    return metadata.to_dict()


def _widths_section(listed: list[Width], homes: dict[Width, Target]) -> Iterator[str]:
    rows = []
    for width in listed:
        home = homes[width]
        summary = width.manifest.summary
        where = f"`{home.prefix(width)}`" if home.in_folders else hub_link(home.repo)
        memory = f"{min(summary.fits_mac_memory_gb)} GB" if summary.fits_mac_memory_gb else "fits no single Mac"
        if summary.context:
            memory += f", with {summary.context:,} tokens"
        rows.append((width.label, where, size_text(summary.tensor_bytes), f"{summary.bits_per_weight:.2f}", memory))
    yield "## Widths"
    yield table(("Width", "Where", "Size", "Bits a weight", "Mac memory"), rows)
    yield "Mac memory is an estimate: the smallest Mac that holds the weights and a context, on macOS 26 by default."
    yield from dict.fromkeys(text(note) for width in listed if (note := width.manifest.summary.memory_note))


def _running_section(target: Target, here: list[Width]) -> Iterator[str]:
    yield "## Run it"
    for width in here:
        if width.runtime:
            yield code_block("sh", _run_commands(target, width, width.runtime))
            yield _checked_runtimes(width)
            break
    yield from dict.fromkeys(text(note) for width in here if (note := width.manifest.summary.family_note))
    unloaded = [width for width in here if not width.runtime]
    if unloaded:
        yield f"No runtime was seen to load these weights: {labels_of(unloaded)}."


def _checked_runtimes(width: Width) -> str:
    sentences = []
    for record in width.checked:
        verb = "loads" if record.loads else "doesn't load"
        sentences.append(f"{text(record.name)} {text(record.version)} {verb} the {width.label} build.")
    return " ".join(sentences)


def _run_commands(target: Target, width: Width, runtime: str) -> str:
    # An older runtime may load a build and ignore some of its settings.
    versions = [record.version for record in width.checked if record.name == runtime]
    packages = [f"{runtime}>={versions[0]}" if versions else runtime]
    flags = []
    if any(name.startswith("tokenization") and name.endswith(".py") for name in width.manifest.files):
        flags.append("--trust-remote-code")
    if any("tiktoken" in name for name in width.manifest.files):
        packages.append("tiktoken")
    commands = [["pip", "install", *packages]]
    model = target.repo
    if target.in_folders:  # The runtimes take a folder or a whole repo, never a folder in a repo.
        pattern = f"{target.prefix(width)}*"
        commands.append(["hf", "download", target.repo, "--include", pattern, "--local-dir", target.name])
        model = f"{target.name}/{width.manifest.name}"
    package = runtime.replace("-", "_")
    commands.append([f"{package}.generate", "--model", model, *flags, "--prompt", "Hello"])
    return "\n".join(map(shlex.join, commands))
