"""The MLX build that a recipe stands for."""

from collections.abc import Collection

from orcasaq.errors import OrcaError
from orcasaq.planning.layout import Layout
from orcasaq.planning.plan import Build
from orcasaq.planning.policy import Policy, Rule
from orcasaq.planning.roles import LINEAR_ROLES
from orcasaq.planning.selection import Selection
from orcasaq.planning.tensors import ModelTensor

from ..running.sites import Site
from ..schemes import Mlx, Scheme
from .treatments import Treatments


def require_mlx(scheme: Scheme, treatments: Treatments) -> Mlx:
    """The scheme, if a build can hold it with these treatments."""
    if not isinstance(scheme, Mlx):
        raise OrcaError(f"an MLX build can't hold {scheme.name}; search with a scheme such as mlx4 to export a policy")
    if treatments:
        raise OrcaError(f"an MLX build can't hold {treatments[0].name}: it has nowhere to keep the input scales")
    return scheme


def plan_build(layout: Layout, scheme: Mlx, quantized: Collection[Site]) -> Build:
    """It quantizes these sites, and MTP layers, which never run on text, so no search could pick them out to keep."""
    forms = _mtp_matrices(layout)
    for site in quantized:
        forms += site.forms
    rules = [Rule(keep_float=True)]
    if forms:
        paths = tuple(form.path for form in forms)
        rules.append(Rule(pattern=paths, include_float=True))
    quant = scheme.quant
    settings = {"name": "recipe", "base_bits": quant.bits, "group_size": quant.group_size, "rules": rules}
    selection = Selection(layout, Policy.model_validate(settings))
    return Build.at(selection, quant.bits, scheme.rounding)


def _mtp_matrices(layout: Layout) -> list[ModelTensor]:
    forms = []
    for tensor in layout.tensors:
        if layout.is_mtp(tensor.name) and tensor.is_matrix and tensor.role in LINEAR_ROLES:
            forms += layout.split(tensor)
    return forms
