"""Finding the place of each of a release's tensors in transformers' model, by transformers' own loading rules."""

import re
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from orcasaq.errors import OrcaError, some
from orcasaq.planning.layout import Layout
from orcasaq.planning.tensors import ModelTensor
from orcasaq.progress import tell

from .modules import Experts, Linear
from .sites import Conversion, Site, Target, stored_shape


def bind_sites(model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> list[Site]:
    """Also puts the stand-in modules in the model."""
    binder = _Binder(model, dtype, device)
    for tensor in layout.tensors:
        if tensor.role == "vision" or layout.is_mtp(tensor.name):
            continue
        if tensor.role == "routed":
            binder.add_experts(tensor)
        else:
            binder.add_parameter(tensor)
    sites = binder.finish()
    _tie_head(model, sites, layout)
    _refuse_unfilled(model, sites, layout)
    _warn_of_unused(sites, layout)
    # Users' metrics send inputs to model.device, which is that of the first parameter, loaded or not.
    marker = torch.empty(0, dtype=dtype, device=device)
    model.register_parameter("device_marker", nn.Parameter(marker, requires_grad=False))
    return sites


class _Binder:
    """Collects tensors into sites. A key is a parameter's name in the model's state dict."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._model = model
        self._dtype = dtype
        self._device = device
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._expected = model.state_dict()  # Taken first, as the stand-ins add three keys for every expert.
        self._experts_of_layer = _install_stand_ins(model)
        self._sites: dict[str, Site] = {}

    def add_experts(self, tensor: ModelTensor) -> None:
        if tensor.layer not in self._experts_of_layer or not tensor.is_matrix or not tensor.projection:
            raise OrcaError(f"transformers holds {tensor.name} in a form that the runner can't stream")
        name = f"{self._experts_of_layer[tensor.layer]}.{tensor.projection}_proj"
        targets = [Target(linear, "weight") for linear in self._model.get_submodule(name)]
        if tensor.shape[:-2] != (len(targets),):
            raise OrcaError(f"the runtime stacks {tensor.name} otherwise than transformers, so it can't be measured")
        self._sites[name] = Site(name, self._dtype, self._device, [tensor], targets)

    def add_parameter(self, tensor: ModelTensor) -> None:
        """Does nothing if the model has no place for the tensor."""
        source_name = tensor.sources[0]
        key, pattern = self._rename(source_name)
        if key not in self._expected:
            return
        if key not in self._sites:
            self._sites[key] = Site(key.removesuffix(".weight"), self._dtype_of(key), self._device)
        site = self._sites[key]
        site.tensors.append(tensor)
        if pattern:
            if site.conversion is None:
                rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
                site.conversion = Conversion(self._model, key, rule)
            site.conversion.add_input(source_name, pattern)

    def finish(self) -> list[Site]:
        """What a conversion fills is known only once it has all its inputs."""
        for key, site in self._sites.items():
            if site.tensor.role != "routed":
                site.targets = self._find_targets(key, site)
        return list(self._sites.values())

    def _rename(self, source_name: str) -> tuple[str, str | None]:
        """The key, and the pattern of the converter that applies, if one does."""
        prefix = self._model.base_model_prefix
        key, pattern = loading.rename_source_key(source_name, self._renamings, self._converters, prefix, self._expected)
        if key in self._expected:
            return key, pattern
        return source_name, None

    def _dtype_of(self, key: str) -> torch.dtype:
        if not self._expected[key].is_floating_point():
            return self._expected[key].dtype
        for pattern in self._model._keep_in_fp32_modules_strict or ():
            if re.search(pattern, key):
                return torch.float32
        return self._dtype

    def _find_targets(self, key: str, site: Site) -> list[Target]:
        hollow = [torch.empty(stored_shape(tensor), device="meta") for tensor in site.tensors]
        parameters = site.conversion.apply(hollow) if site.conversion else {key: hollow[0]}
        targets = []
        for name, value in parameters.items():
            found = list(value.shape)
            wanted = list(self._expected[name].shape)
            if found != wanted:
                raise OrcaError(f"{site.tensor.name} is {found}, but config.json calls for {wanted}")
            module_name, _, attribute = name.rpartition(".")
            targets.append(Target(self._model.get_submodule(module_name), attribute))
        return targets


def _install_stand_ins(model: Any) -> dict[int, str]:
    """Returns the name of each layer's experts, by the layer's number."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        if type(module) is nn.Linear:
            module.__class__ = Linear
    experts_of_layer = {}
    for number, layer in enumerate(model.get_decoder().layers):
        for module in list(layer.modules()):
            if Experts.can_replace(module):
                model.set_submodule(names[module], Experts(module))
                experts_of_layer[number] = names[module]
    return experts_of_layer


def _tie_head(model: Any, sites: list[Site], layout: Layout) -> None:
    """A head that the layout kept has a site of its own, and is used whatever the config says."""
    head = Target(model.get_output_embeddings(), "weight")
    embedding = Target(model.get_input_embeddings(), "weight")
    is_tied = getattr(model.config, "tie_word_embeddings", False) or layout.tied
    if not is_tied or any(head in site.targets for site in sites):
        return
    for site in sites:
        if embedding in site.targets:
            site.targets.append(head)


def _refuse_unfilled(model: Any, sites: list[Site], layout: Layout) -> None:
    filled = set()
    for site in sites:
        filled.update(site.targets)
    modules = dict(model.get_decoder().named_modules())
    modules["lm_head"] = model.get_output_embeddings()
    missing = []
    for path, module in modules.items():
        for attribute, value in (module._parameters | module._buffers).items():
            is_stored = value is not None and attribute not in module._non_persistent_buffers_set
            if is_stored and Target(module, attribute) not in filled:
                missing.append(f"{path}.{attribute}")
    if missing:
        raise OrcaError(f"{layout.source.store.name} lacks {some(missing)}, which transformers' model needs")


def _warn_of_unused(sites: list[Site], layout: Layout) -> None:
    bound = set()
    for site in sites:
        bound.update(site.tensors)
    unused = []
    for tensor in layout.tensors:
        is_in_decoder = tensor.layer is not None and not layout.is_mtp(tensor.name)
        if is_in_decoder and tensor not in bound and layout.split(tensor):
            unused.append(tensor.name)
    if unused:
        tell(f"Warning: transformers' model runs without {some(unused)}.")
