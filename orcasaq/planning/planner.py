"""From a user's arguments to a plan."""

from dataclasses import replace
from importlib.util import find_spec

from ..errors import OrcaError
from ..runtimes.check import UNCHECKED, check_planned
from ..source.checkpoint import open_checkpoint
from ..source.side_files import read_license, read_side_files
from .cache import find_cache
from .choosing import BALANCED, PUBLISHED, base_widths, choose_policy, read_given_policy, with_options
from .families.family import find_family
from .layout import Layout
from .plan import Build, Plan
from .policy import ChosenPolicy, load_policy
from .remarks import loses_tower, notes_on_memory, notes_on_release, warnings_about
from .request import Request
from .selection import Selection
from .sizing import Sizer
from .targets import fit_targets
from .tensors import ModelTensor
from .tracing.trace import LAYOUT
from .tracing.tracer import find_layout

# Some built-in policies leave these float by design, and in a small model they can be most of it.
_FLOAT_BY_DESIGN = ("embedding", "head", "vision")


def make_plan(request: Request) -> Plan:
    """No entry is calibrated until a calibrator says which can be."""
    macs = request.macs()
    sizes = request.sizes()
    context = request.context_tokens()
    choices = request.choices()
    given = read_given_policy(request)

    checkpoint = open_checkpoint(request.source, request.revision)
    layout = find_layout(checkpoint, find_family(checkpoint.config["model_type"], request.family), choices)
    _refuse_needless_loss_of_tower(layout)
    side_files = read_side_files(checkpoint)
    if layout.trace:
        side_files[LAYOUT] = layout.trace.to_bytes()
    chosen = ChosenPolicy(given) if given else choose_policy(request, layout)
    selection = Selection(layout, with_options(chosen.policy, request))
    cache = find_cache(layout, context)
    rounding = request.rounding.without_data
    notes = [*notes_on_release(layout, side_files, described_by_user=request.family is not None), *chosen.notes]

    rooms = {}
    if request.is_sized:
        sizer = Sizer(selection, rounding)
        _refuse_mostly_float(sizer.ladder[0], selection)
        sized = fit_targets(sizer, macs, sizes, cache, side_files)
        builds = sized.builds
        rooms = sized.rooms
        notes += sized.notes
    else:
        builds = [Build.at(selection, base, rounding) for base in base_widths(request, selection.policy, chosen.bits)]
        _refuse_mostly_float(builds[0], selection)
    notes += notes_on_memory(builds, cache)
    warnings = warnings_about(builds, side_files, is_calibrated=request.rounding.needs_data)
    return Plan(
        layout=layout,
        builds=tuple(builds),
        policy=selection.policy,
        rooms=rooms,
        side_files=side_files,
        license=read_license(checkpoint.store),
        cache=cache,
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def with_alternatives(plan: Plan, request: Request) -> Plan:
    """Where the published method is used only because it is the default, what `balanced` would give as well."""
    if request.policy is not None or plan.builds[0].policy.name != PUBLISHED:
        return plan
    selection = Selection(plan.layout, with_options(load_policy(BALANCED), request))
    alternatives = [Build.at(selection, build.bits, request.rounding.without_data) for build in plan.builds]
    return replace(plan, alternatives=tuple(alternatives))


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


def _refuse_needless_loss_of_tower(layout: Layout) -> None:
    if loses_tower(layout) and not find_spec("mlx_vlm"):
        raise OrcaError(
            f"{layout.source.store.name} has a vision tower, and keeping it takes mlx-vlm: install OrcaSAQ with its "
            "`vlm` extra. For a text-only build, give a family file (--family) that says `runtimes: [mlx-lm]`"
        )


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


def _why_not_traced(layout: Layout) -> str:
    if layout.trace or not layout.why_not_traced:
        return ""
    return f" The layout couldn't be traced ({layout.why_not_traced})."


def _looks_like_experts(tensor: ModelTensor, layout: Layout) -> bool:
    is_stack = len(tensor.shape) == 3 and min(tensor.shape[1:]) >= 32
    return is_stack and tensor.shape[0] == layout.source.expert_count and tensor.role in ("other", "dense")
