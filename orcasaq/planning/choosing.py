"""Which policy and base widths a request comes to."""

from pathlib import Path

from ..errors import OrcaError
from ..formats.dtypes import FP8
from ..formats.quant import AFFINE, BITS, FLOAT_MODES
from .borrowing import borrow_policy, names_a_build
from .layout import Layout
from .policy import ChosenPolicy, Policy, Rule, load_policy
from .request import Request

DEFAULT_BITS = 4
PUBLISHED = "orcasaq"
BALANCED = "balanced"


def read_given_policy(request: Request) -> Policy | None:
    """One that needs nothing of the source, so that a fault in it shows at once."""
    if request.policy is None or names_a_build(request.policy):
        return None
    return load_policy(request.policy)


def choose_policy(request: Request, layout: Layout) -> ChosenPolicy:
    """For a request that gives none, or names a build."""
    if request.policy is not None:
        assert isinstance(request.policy, str | Path)
        return borrow_policy(request.policy, layout)
    is_published_case = _is_fp8_moe(layout) and not request.is_sized
    return ChosenPolicy(load_policy(PUBLISHED if is_published_case else BALANCED))


def with_options(policy: Policy, request: Request) -> Policy:
    """With the request's group size and mode."""
    if request.mode is not None:
        policy = policy.model_copy(update={"mode": request.mode})
    if request.group_size is None or request.mode in FLOAT_MODES:
        return policy
    group_size = Policy(
        name=policy.name,
        description=policy.description,
        group_size=dict.fromkeys(BITS, request.group_size),  # type: ignore[arg-type]
        rules=(Rule.model_validate({"group_size": request.group_size}),),
    )
    return policy.extended_by(group_size)


def base_widths(request: Request, policy: Policy, borrowed_bits: int | None) -> list[int]:
    bits_of_mode = None if request.mode in (None, AFFINE) else FLOAT_MODES[request.mode].bits
    bases = request.bases() or [bits_of_mode or policy.base_bits or borrowed_bits or DEFAULT_BITS]
    if policy.base_bits and bases != [policy.base_bits]:
        option = "--bits" if request.bits is not None else "--mode"
        raise OrcaError(f"policy {policy.name} fixes its base width at {policy.base_bits} bits, so leave out {option}")
    return bases


def _is_fp8_moe(layout: Layout) -> bool:
    routed = [tensor for tensor in layout.tensors if tensor.role == "routed" and tensor.is_matrix]
    in_fp8 = [tensor for tensor in routed if tensor.parts[0].weight.dtype in FP8]
    return 2 * len(in_fp8) > len(routed)
