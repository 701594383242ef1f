"""Sites tie a release's tensors to the parameters that they fill in transformers' model."""

import copy
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from orcasaq.errors import OrcaError, printable, some
from orcasaq.planning.layout import Layout
from orcasaq.planning.tensors import ModelTensor
from orcasaq.source.slabs import Slab

from .modules import Experts, Linear

Pieces = Iterable[tuple[Slab, np.ndarray]]


class Loaded(NamedTuple):
    weight: torch.Tensor
    input_scale: torch.Tensor | None = None


@dataclass(eq=False)
class Site:
    """The smallest thing whose weights are swapped: one parameter, or one projection of all of a layer's experts."""

    name: str
    dtype: torch.dtype
    device: torch.device
    tensors: list[ModelTensor] = field(default_factory=list)
    targets: list[tuple[nn.Module, str]] = field(default_factory=list)
    conversion: Any = None  # For the few parameters that transformers joins or splits as it loads them.

    @property
    def tensor(self) -> ModelTensor:
        return self.tensors[0]

    @property
    def linears(self) -> list[Linear]:
        plain = len(self.tensors) == 1 and self.tensor.is_matrix
        return [module for module, _ in self.targets if plain and isinstance(module, Linear)]

    def assemble(self, pieces: Iterable[Pieces]) -> list[Loaded]:
        """One value for each target, from each tensor's pieces in order."""
        values = [self._fill(tensor, its_pieces) for tensor, its_pieces in zip(self.tensors, pieces, strict=True)]
        if self.conversion:
            values = list(self.conversion(values).values())
        elif self.tensor.role == "routed":
            values = list(values[0].view(self.tensor.shape))
        return [Loaded(value) for value in values * (len(self.targets) // len(values))]  # A tied head repeats.

    def install(self, values: list[Loaded] | None) -> None:
        for number, (module, name) in enumerate(self.targets):
            slots: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            if values:
                slots[name] = values[number].weight
            else:
                slots[name] = nn.Parameter(torch.empty(slots[name].shape, dtype=self.dtype, device="meta"), False)
            if isinstance(module, Linear) and name == "weight":
                module.__dict__["input_scale"] = values[number].input_scale if values else None

    def _fill(self, tensor: ModelTensor, pieces: Pieces) -> torch.Tensor:
        routed = tensor.role == "routed"
        shape = tensor.shape if routed else tensor.parts[0].weight.stored.shape
        if self.device.type == "cpu":  # numpy asks for huge pages, which fault in far faster.
            whole = torch.from_numpy(np.empty(prod(shape) * self.dtype.itemsize, np.uint8)).view(self.dtype)
        else:
            whole = torch.empty(prod(shape), dtype=self.dtype, device=self.device)
        matrix, row = whole.view(-1, shape[-1] if shape else 1), 0
        for slab, array in pieces:
            values = torch.from_numpy(array)
            if routed:
                matrix[row : row + len(values)] = values
                row += len(values)
            else:
                place = matrix[slab.rows.start : slab.rows.stop, slab.columns.start : slab.columns.stop]
                place.copy_(values.T if slab.transposed else values)
        return whole.view(shape)


def bind_sites(model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> list[Site]:
    """Also puts the stand-in modules in the model."""
    rules, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    exact = "|".join(model._keep_in_fp32_modules_strict or ["^$"])
    experts = dict(_adopt_modules(model))
    sites: dict[str, Site] = {}
    for tensor in layout.tensors:
        if tensor.role == "vision" or layout.is_mtp(tensor.name):
            continue
        if tensor.role == "routed":
            if tensor.layer not in experts or not tensor.is_matrix or not tensor.projection:
                raise OrcaError(f"transformers holds {tensor.name} in a form that the runner can't stream")
            name = f"{experts[tensor.layer]}.{tensor.projection}_proj"
            sites[name] = Site(
                name, dtype, device, [tensor], [(linear, "weight") for linear in model.get_submodule(name)]
            )
            continue
        source = tensor.sources[0]
        key, pattern = loading.rename_source_key(source, renamings, converters, model.base_model_prefix, expected)
        if key not in expected:
            key, pattern = source, None
        if key in expected:
            kind = torch.float32 if re.search(exact, key) else dtype
            kind = kind if expected[key].is_floating_point() else expected[key].dtype
            site = sites.setdefault(key, Site(key.removesuffix(".weight"), kind, device))
            site.tensors.append(tensor)
            if pattern:
                rule = next(rule for rule in converters if pattern in rule.source_patterns)
                site.conversion = site.conversion or _Conversion(model, key, rule)
                site.conversion.sources.append((source, pattern))
    for key, site in sites.items():
        if site.tensor.role != "routed":
            _aim(model, site, key, expected)
    _check_complete(model, sites, layout)
    # Users' metrics send inputs to model.device, which is that of the first parameter, loaded or not.
    model.register_parameter("device_marker", nn.Parameter(torch.empty(0, dtype=dtype, device=device), False))
    return list(sites.values())


class _Conversion:
    def __init__(self, model: Any, key: str, rule: Any) -> None:
        self.model, self.key, self.rule = model, key, rule
        self.sources: list[tuple[str, str]] = []

    def __call__(self, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(self.rule)
        for (source, pattern), value in zip(self.sources, values):
            rule.add_tensor(self.key, source, pattern, value)
        converted = rule.convert(self.key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def _adopt_modules(model: Any) -> Iterator[tuple[int, str]]:
    """Yields each layer's number with the name of its experts."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        if type(module) is nn.Linear:
            module.__class__ = Linear
    for number, layer in enumerate(model.get_decoder().layers):
        for module in list(layer.modules()):
            if Experts.can_replace(module):
                model.set_submodule(names[module], Experts(module))
                yield number, names[module]


def _aim(model: Any, site: Site, key: str, expected: dict[str, torch.Tensor]) -> None:
    hollow = [torch.empty(tensor.parts[0].weight.stored.shape, device="meta") for tensor in site.tensors]
    for name, value in (site.conversion(hollow) if site.conversion else {key: hollow[0]}).items():
        if value.shape != expected[name].shape:
            raise OrcaError(
                f"{site.tensor.name} is {list(value.shape)}, but config.json calls for {list(expected[name].shape)}"
            )
        owner, _, attribute = name.rpartition(".")
        site.targets.append((model.get_submodule(owner), attribute))


def _check_complete(model: Any, sites: dict[str, Site], layout: Layout) -> None:
    filled = {target: site for site in sites.values() for target in site.targets}
    head, embedding = (model.get_output_embeddings(), "weight"), (model.get_input_embeddings(), "weight")
    tied = getattr(model.config, "tie_word_embeddings", False) or layout.tied
    if head not in filled and embedding in filled and tied:
        filled[embedding].targets.append(head)
        filled[head] = filled[embedding]
    modules = [*model.get_decoder().named_modules(), ("lm_head", head[0])]
    needed = [
        (module, name, path)
        for path, module in modules
        for name, value in (module._parameters | module._buffers).items()
        if value is not None and name not in module._non_persistent_buffers_set
    ]
    if missing := [f"{path}.{name}" for module, name, path in needed if (module, name) not in filled]:
        raise OrcaError(f"{layout.source.store.name} lacks {some(missing)}, which transformers' model needs")
    bound = {tensor for site in sites.values() for tensor in site.tensors}
    in_layers = [tensor for tensor in layout.tensors if tensor.layer is not None and not layout.is_mtp(tensor.name)]
    if unused := [tensor.name for tensor in in_layers if tensor not in bound]:
        print(printable(f"Warning: transformers' model runs without {some(unused)}."), file=sys.stderr)
