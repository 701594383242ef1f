"""What a user should know of a plan before converting: notes on the release, and warnings about its builds."""

from collections.abc import Iterator, Sequence

from ..artifact.naming import build_label
from ..errors import size_text, some
from ..rounding.methods import Repack
from ..source.side_files import has_tokenizer
from ..source.stop_tokens import stop_token_note
from .cache import Cache
from .layout import Layout
from .macs import macs_with_room
from .plan import Build
from .summary import is_likely_poor


def notes_on_release(layout: Layout, side_files: dict[str, bytes], described_by_user: bool) -> Iterator[str]:
    if not layout.is_encoded:
        yield "Nothing in the source is quantized, so its matrices were selected by role."
    if not (layout.trace or described_by_user or layout.family.built_in):
        yield f"No runtime or family describes {layout.source.config['model_type']}, so generic rules apply."
    if disagreement := stop_token_note(layout.source, side_files):
        yield disagreement
    if layout.family.note:
        yield layout.family.note
    if layout.inventory.has_own_head and layout.source.text_config.get("tie_word_embeddings"):
        yield "config.json says tied, but the stored lm_head differs. It is kept, as transformers keeps it."
    if layout.trace:
        yield f"The layout was traced from {layout.runtime}."
    elif layout.why_not_traced and layout.family.built_in:
        yield f"The layout follows the family's rules, as it couldn't be traced ({layout.why_not_traced})."
    if layout.dtype == "F16" and layout.float_types.released != "F16":
        yield "Some BF16 models' activations overflow float16. `orcasaq eval --dtype float16` shows whether these do."
    for reason, names in layout.dropped.items():
        yield f"Dropped {some(names, 1)}: {reason}."


def notes_on_memory(builds: Sequence[Build], cache: Cache) -> Iterator[str]:
    unloaded = [build.tensor_bytes - build.loaded_bytes for build in builds]
    if any(unloaded):
        amount = size_text(max(unloaded)) if len(set(unloaded)) == 1 else f"Up to {size_text(max(unloaded))}"
        yield f"{amount} of a build is MTP layers, which take no memory. --no-mtp leaves them out."
    for build in builds:
        by_default = macs_with_room(build.loaded_bytes, cache.nbytes)
        when_raised = macs_with_room(build.loaded_bytes, cache.nbytes, raised=True)
        if when_raised != by_default:
            mac = when_raised[0]
            yield f"After `{mac.raising_command}`, a {mac.memory_gb} GB Mac would hold the {_label(build)} build too."
    if memory_note := builds[0].layout.family.memory_note:
        yield memory_note
    if not cache.is_from_runtime:
        yield "The KV cache is estimated from config.json, as no runtime could show its own."


def warnings_about(builds: Sequence[Build], side_files: dict[str, bytes], is_calibrated: bool) -> Iterator[str]:
    layout = builds[0].layout
    yield from filter(None, map(_misleading_name, builds))
    poor = [] if is_calibrated else [_label(build) for build in builds if is_likely_poor(build)]
    if poor:
        yield (
            f"Likely to be poor, with so few bits and no data: {', '.join(poor)}. A small model may emit gibberish. "
            "Try --rounding calibrated or a larger build, and measure with `orcasaq eval` before you publish."
        )
    if not has_tokenizer(side_files):
        yield "The source has no tokenizer files, so its builds can't generate text or be published."
    if loses_tower(layout):
        yield f"The builds have no vision tower, which needs mlx-vlm. {layout.why_not_traced}."


def loses_tower(layout: Layout) -> bool:
    """Because mlx-vlm couldn't trace it, and not because a family file asked for mlx-lm."""
    return bool(layout.trace and layout.inventory.has_tower and layout.runtime != "mlx-vlm" and layout.why_not_traced)


def _label(build: Build) -> str:
    return build_label(build.name)


def _misleading_name(build: Build) -> str | None:
    """Copies are never widened."""
    packed = [entry for entry in build.entries if entry.quant]
    copied = [entry for entry in packed if isinstance(entry.action, Repack)]
    is_mostly_copied = 2 * sum(entry.tensor.size for entry in copied) > sum(entry.tensor.size for entry in packed)
    widest = max((entry.quant.bits for entry in copied if entry.quant), default=build.bits)
    if build.target or not is_mostly_copied or widest >= build.bits:
        return None
    return f"The {build.name} build holds mostly the source's {widest}-bit weights, as --bits {widest} would."
