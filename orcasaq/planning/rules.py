"""Arranging a release by a family's keys and the generic rules, where no runtime can be traced."""

from ..errors import OrcaError
from ..source.encodings.weight import Weight
from ..source.slabs import Slab
from .experts import ExpertCollector
from .families.family import Family, matches
from .inventory import Inventory
from .roles import role_of
from .tensors import LATENT_HALVES, ModelTensor

_LATENT = ".kv_b_proj.weight"


def arrange_by_rules(inventory: Inventory) -> dict[ModelTensor, list[ModelTensor]]:
    """Each tensor, with the forms that it takes if it is quantized."""
    family = inventory.family
    experts = ExpertCollector(inventory.source.expert_count)
    tensors = []
    for name, weight in _renamed(inventory).items():
        if not experts.take(name, weight):
            tensors.append(_single(family, name, weight))
    experts.refuse_incomplete()
    for stack in experts.stacks():
        name = family.stacked_name(stack.block, stack.projection, stack.leaf)
        tensors.append(_stack(family, name, stack.parts))
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise OrcaError(f"{inventory.source.store.name} holds the same experts in two layouts")
    forms = {}
    for tensor in tensors:
        is_latent = family.split_latent and tensor.name.endswith(_LATENT)
        forms[tensor] = _latent_halves(inventory, tensor) if is_latent else [tensor]
    return forms


def _renamed(inventory: Inventory) -> dict[str, Weight]:
    renamed: dict[str, Weight] = {}
    for name, weight in inventory.kept.items():
        new_name = inventory.family.renamed(name)
        if new_name in renamed:
            raise OrcaError(f"the family's rename rules give two tensors the name {new_name}")
        renamed[new_name] = weight
    return renamed


def _single(family: Family, name: str, weight: Weight) -> ModelTensor:
    shape = weight.shape
    if matches(family.channels_last, name):
        if len(shape) != 3 or shape[1] != 1:
            raise OrcaError(f"{weight.stored} {list(shape)} is not a depthwise convolution")
        shape = (shape[0], shape[2], 1)
    path = family.module_path(name)
    role = role_of(path)
    parts = Slab.of_weight(weight, by_matrix=role == "routed")
    obstacle = "the runtime keeps it as a bare array" if role == "router" and not family.linear_router else None
    return ModelTensor(name, path, shape, tuple(parts), add_one=matches(family.add_one, name), obstacle=obstacle)


def _stack(family: Family, name: str, parts: list[Slab]) -> ModelTensor:
    first = parts[0]
    shape_of_each = first.shape if len(first.weight.shape) > 1 else first.weight.shape
    return ModelTensor(name, family.module_path(name), (len(parts), *shape_of_each), tuple(parts))


def _latent_halves(inventory: Inventory, tensor: ModelTensor) -> list[ModelTensor]:
    """MLA's kv_b_proj as the two per-head stacks that the runtime would otherwise round a second time."""
    heads = inventory.source.setting("num_attention_heads") or 0
    key_rows = inventory.source.setting("qk_nope_head_dim") or 0
    value_rows = inventory.source.setting("v_head_dim") or 0
    head_rows = key_rows + value_rows
    whole = tensor.parts[0]
    if not (key_rows and value_rows) or tensor.shape[:-1] != (heads * head_rows,):
        raise OrcaError(f"{whole.weight.stored} {list(tensor.shape)} doesn't fit the head sizes in config.json")
    keys = []
    values = []
    for start in range(0, tensor.shape[0], head_rows):
        keys.append(whole.cut(start, start + key_rows)._replace(transposed=True))
        values.append(whole.cut(start + key_rows, start + head_rows))
    prefix = tensor.name.removesuffix(_LATENT)
    key_suffix, value_suffix = LATENT_HALVES
    return [
        _stack(inventory.family, prefix + key_suffix, keys),
        _stack(inventory.family, prefix + value_suffix, values),
    ]
