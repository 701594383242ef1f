"""From a user's arguments to a plan."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..errors import OrcaError, some
from ..formats.quant import BITS
from ..rounding.methods import Repack, Rounding
from ..runtimes.check import UNCHECKED, check_planned
from ..source.checkpoint import open_checkpoint
from ..source.side_files import has_tokenizer, read_license, read_side_files
from ..source.stop_tokens import stop_token_note
from .families.family import find_family
from .layout import Layout
from .plan import Build, Plan
from .policy import Policy, load_policy
from .selection import Selection
from .sizing import fit_to_size, parse_size
from .tensors import ModelTensor
from .tracing.trace import LAYOUT
from .tracing.tracer import find_layout

DEFAULT_BITS = 4
# The built-in policies leave these float by design, and in a small model they can be most of it.
_FLOAT_BY_DESIGN = ("embedding", "head", "vision")


def make_plan(
    source: str | Path,
    bits: int | str | Iterable[int] | None = None,
    policy: str | Path | Policy | None = None,
    rounding: Rounding = Rounding.SEARCH,
    *,
    target_size: str | int | None = None,
    family: str | Path | None = None,
    revision: str | None = None,
) -> Plan:
    """The arguments are those of `orcasaq.convert`. No entry is calibrated until a calibrator says which can be."""
    if target_size is not None and bits is not None:
        raise OrcaError("give either bits or a target size, not both")
    chosen = load_policy(policy or ("orcasaq" if target_size is None else "always-on"))
    bases = _base_widths(bits, chosen)
    size_limit = None if target_size is None else parse_size(target_size)

    checkpoint = open_checkpoint(source, revision)
    layout = find_layout(checkpoint, find_family(checkpoint.config["model_type"], family))
    selection = Selection(layout, chosen)
    side_files = read_side_files(checkpoint)
    if layout.trace:
        side_files[LAYOUT] = layout.trace.to_bytes()
    if size_limit is None:
        builds = [Build.at(selection, base, rounding.without_data) for base in bases]
    else:
        builds = [fit_to_size(selection, rounding.without_data, size_limit, side_files)]
    _refuse_mostly_float(builds[0], selection)

    warnings = list(filter(None, map(_misleading_name, builds)))
    if not has_tokenizer(side_files):
        warnings.append("The source has no tokenizer files, so its builds can't generate text or be published.")
    if layout.trace and layout.inventory.has_tower and layout.runtime != "mlx-vlm" and layout.why_not_traced:
        warnings.append(f"The builds have no vision tower, which needs mlx-vlm. {layout.why_not_traced}.")
    notes = _notes(layout, side_files, described_by_user=family is not None)
    return Plan(layout, tuple(builds), side_files, read_license(checkpoint.store), tuple(notes), tuple(warnings))


def with_loading_checked(plan: Plan, runtime_check: bool) -> Plan:
    """Raises if a runtime knows the model, and none accepts the builds."""
    if not runtime_check:
        return replace(plan, warnings=(*plan.warnings, f"{UNCHECKED}, as asked."))
    loading = check_planned(plan.builds)
    if loading.is_rejected:
        raise OrcaError(
            f"{loading.note}{_why_not_traced(plan.layout)} A family file (--family) can describe the difference; "
            "--no-runtime-check converts regardless."
        )
    if loading.runtime is None:
        return replace(plan, warnings=(*plan.warnings, loading.note))
    return replace(plan, notes=(*plan.notes, loading.note), runtime=loading.runtime, checked=tuple(loading.checked))


def _base_widths(bits: int | str | Iterable[int] | None, policy: Policy) -> list[int]:
    if bits is None:
        return [policy.base_bits or DEFAULT_BITS]
    if isinstance(bits, str):
        given = bits.replace(",", " ").split()
    elif isinstance(bits, Iterable):
        given = list(map(str, bits))
    else:
        given = [str(bits)]
    allowed = list(map(str, BITS))
    if not given or not set(given).issubset(allowed):
        raise OrcaError(f"bits must be one or more of {', '.join(allowed)}, not {bits!r}")
    bases = list(dict.fromkeys(map(int, given)))
    if policy.base_bits and bases != [policy.base_bits]:
        raise OrcaError(f"policy {policy.name} fixes its base width at {policy.base_bits} bits, so leave out --bits")
    return bases


def _refuse_mostly_float(build: Build, selection: Selection) -> None:
    """Such a build would be as large as its source, or larger. Most often its experts weren't recognised."""
    if not any(entry.quant for entry in build.entries):
        raise OrcaError(
            f"nothing in {build.layout.source.store.name} would be quantized by policy {build.policy.name}."
            f"{_why_not_traced(build.layout)}"
        )
    counted = [entry for entry in build.entries if entry.tensor.role not in _FLOAT_BY_DESIGN]
    unasked = [entry for entry in counted if not entry.quant and entry.tensor not in selection.kept_float]
    share = sum(entry.tensor.size for entry in unasked) / sum(entry.tensor.size for entry in build.entries)
    unrecognised = [entry for entry in unasked if _looks_like_experts(entry.tensor, build.layout)]
    if share <= 0.5 and not unrecognised:
        return
    largest = max(unrecognised or unasked, key=lambda entry: entry.tensor.size)
    reason = "experts under a name that OrcaSAQ doesn't know" if unrecognised else largest.remark
    raise OrcaError(
        f"{share:.0%} of the parameters would stay float, such as {largest.tensor.name} "
        f"{list(largest.tensor.shape)} ({reason}).{_why_not_traced(build.layout)} "
        "A family file (--family) can say what they are, "
        "and a policy can take them in with include_float or leave them with keep_float"
    )


def _misleading_name(build: Build) -> str | None:
    packed = [entry for entry in build.entries if entry.quant]
    if not all(isinstance(entry.action, Repack) for entry in packed):
        return None
    widest = max(entry.quant.bits for entry in packed if entry.quant)
    if widest >= build.bits:
        return None
    return f"The {build.name} build holds only the source's {widest}-bit weights, as --bits {widest} would."


def _why_not_traced(layout: Layout) -> str:
    if layout.trace or not layout.why_not_traced:
        return ""
    return f" The layout couldn't be traced ({layout.why_not_traced})."


def _looks_like_experts(tensor: ModelTensor, layout: Layout) -> bool:
    is_stack = len(tensor.shape) == 3 and min(tensor.shape[1:]) >= 32
    return is_stack and tensor.shape[0] == layout.source.expert_count and tensor.role in ("other", "dense")


def _notes(layout: Layout, side_files: dict[str, bytes], described_by_user: bool) -> list[str]:
    notes = []
    if not layout.is_encoded:
        notes.append("Nothing in the source is quantized, so attention and MLP matrices were selected by role.")
    if not (layout.trace or described_by_user or layout.family.built_in):
        notes.append(f"No runtime or family describes {layout.source.config['model_type']}, so generic rules apply.")
    if disagreement := stop_token_note(layout.source, side_files):
        notes.append(disagreement)
    if layout.family.note:
        notes.append(layout.family.note)
    if layout.inventory.has_own_head and layout.source.text_config.get("tie_word_embeddings"):
        notes.append("config.json says tied, but the stored lm_head differs. It is kept, as transformers keeps it.")
    if layout.trace:
        notes.append(f"The layout was traced from {layout.runtime}.")
    elif layout.why_not_traced and layout.family.built_in:
        notes.append(f"The layout follows the family's rules, as it couldn't be traced ({layout.why_not_traced}).")
    for reason, names in layout.dropped.items():
        notes.append(f"Dropped {some(names, 1)}: {reason}.")
    return notes
