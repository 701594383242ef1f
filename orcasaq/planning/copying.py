"""Which tensors a build can take from a quantized release as they are."""

from ..formats.quant import GLOBAL_DIVISOR, GLOBAL_MULTIPLIER
from ..rounding.methods import Repack
from ..source.encodings.scales import TwoLevelScales
from ..source.slabs import Slab
from .layout import Layout
from .tensors import ModelTensor


def find_repack(layout: Layout, tensor: ModelTensor) -> Repack | str | None:
    """How to copy it; or why it can't be, although MLX has its encoding; or None if MLX doesn't."""
    if not all(part.weight.exact_quant for part in tensor.parts):
        return None
    siblings = layout.fused_with(tensor)
    outcomes = {_for_part(layout, part) for sibling in siblings for part in sibling.parts}
    if len(outcomes) > 1:
        return "the runtime joins it with weights in another encoding"
    (outcome,) = outcomes
    if isinstance(outcome, Repack) and outcome.global_scale:
        return _nvfp4_obstacle(layout, tensor, is_fused=len(siblings) > 1) or outcome
    return outcome


def is_copied_at(layout: Layout, tensor: ModelTensor, bits: int) -> bool:
    """Whether a policy that asks for this width gets a copy."""
    repack = find_repack(layout, tensor)
    return isinstance(repack, Repack) and bits >= repack.quant.bits


def _for_part(layout: Layout, part: Slab) -> Repack | str | None:
    quant = part.weight.exact_quant
    scales = part.weight.scales
    if quant is None or scales is None:
        return None
    if not part.has_whole_rows or quant.fitted_to(len(part.columns)) != quant:
        return "the runtime needs its groups to run another way"
    # F16 holds any sound BF16 scale: exactly, or to within 2**-25 if it is under 2**-17.
    if quant.is_affine and scales.tensors[0].dtype not in (layout.dtype, "BF16"):
        return f"its scales are {scales.tensors[0].dtype}, and the build's are {layout.dtype}"
    if not isinstance(scales, TwoLevelScales):
        return Repack(quant, layout.dtype)
    covered = part.covered
    if covered[0] // scales.rows_per_global != covered[-1] // scales.rows_per_global:
        return "it has two global scales, and the runtime takes one"
    return Repack(quant, layout.dtype, GLOBAL_DIVISOR if scales.divides else GLOBAL_MULTIPLIER)


def _nvfp4_obstacle(layout: Layout, tensor: ModelTensor, is_fused: bool) -> str | None:
    """mlx-lm takes a global scale for experts alone, under another name, and can't run that on a CPU."""
    if layout.runtime != "mlx-vlm":
        return "only mlx-vlm runs NVFP4's global scale everywhere (a family file with `runtimes: [mlx-vlm]` picks it)"
    if not layout.family.copy_nvfp4:
        return "this family's builds must load in mlx-lm too, which rejects mlx-vlm's global scale"
    is_linear = tensor.role != "embedding" and (len(tensor.shape) == 2 or tensor.role == "routed")
    matrices = tensor.shape[0] if len(tensor.shape) == 3 else 1
    if is_fused or not is_linear or len(tensor.parts) != matrices:
        return "the runtime takes a global scale only for a linear layer that it doesn't join or split"
    return None
