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
from orcasaq.planning.tracing.arranging import as_released

from .experts import Experts
from .modules import Linear
from .sites import Conversion, Site, Target, stored_shape
from .skeleton import decoder_of, language_model_of, layers_of
from .tables import Shard, Table


def bind_sites(model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> list[Site]:
    """Also puts the stand-in modules in the model."""
    binder = _Binder(model, layout, dtype, device)
    for tensor in layout.tensors:
        if tensor.role == "vision" or layout.is_mtp(tensor.name):
            continue
        if tensor.role == "routed":
            binder.add_routed(tensor)
        else:
            binder.add_parameter(tensor, layout.split(tensor))
    sites = binder.finish()
    language_model = language_model_of(model)
    _tie_head(language_model, sites, layout)
    _refuse_unfilled(language_model, sites, layout)
    # Users' metrics send inputs to model.device, which is that of the first parameter, loaded or not.
    marker = torch.empty(0, dtype=dtype, device=device)
    language_model.register_parameter("device_marker", nn.Parameter(marker, requires_grad=False))
    return sites


class _Binder:
    """Collects tensors into sites. A key is a parameter's name in the model's state dict."""

    def __init__(self, model: Any, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self._model = model
        self._layout = layout
        self._dtype = dtype
        self._device = device
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._experts_of_layer = _install_stand_ins(model)
        self._expected = model.state_dict()
        self._sites: dict[str, Site] = {}
        self._site_of_weight: dict[str, Site] = {}  # By name in the release.

    def add_routed(self, tensor: ModelTensor) -> None:
        """Experts are streamed. Their biases are parameters, as is a shared expert that is stacked with them."""
        streamed: set[str] = set()
        if tensor.is_matrix and tensor.projection and tensor.layer in self._experts_of_layer:
            module_name, experts = self._experts_of_layer[tensor.layer]
            name = f"{module_name}.{tensor.projection}_proj"
            if len(tensor.shape) != 3 or tensor.shape[0] < experts.count:
                raise OrcaError(
                    f"the runtime stacks {tensor.name} otherwise than transformers, so it can't be measured"
                )
            site = Site(name, self._dtype, self._device, [tensor], [tensor], experts=experts)
            self._sites[name] = site
            streamed = {slab.weight.name for slab in site.slabs_of(range(experts.count))}
        for name in tensor.sources:
            if name in self._site_of_weight:  # The runtime splits it.
                self._site_of_weight[name].forms.append(tensor)
            elif name not in streamed:
                self.add_parameter(as_released(self._layout.weights[name], [tensor]), [tensor])

    def add_parameter(self, tensor: ModelTensor, forms: list[ModelTensor]) -> None:
        """Does nothing if the model has no place for the tensor."""
        source_name = tensor.sources[0]
        key, pattern = self._rename(source_name)
        if key not in self._expected:
            return
        if key not in self._sites:
            self._sites[key] = Site(key.removesuffix(".weight"), self._dtype_of(key), self._device)
        site = self._sites[key]
        site.tensors.append(tensor)
        site.forms += [form for form in forms if form not in site.forms]
        self._site_of_weight[source_name] = site
        if pattern:
            if site.conversion is None:
                rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
                site.conversion = Conversion(self._model, key, rule)
            site.conversion.add_input(source_name, pattern)

    def finish(self) -> list[Site]:
        """What a conversion fills is known only once it has all its inputs."""
        sites = []
        for key, site in self._sites.items():
            if not site.experts:
                site.targets = self._find_targets(key, site)
            is_sharded_table = site.conversion and isinstance(site.module, nn.Embedding)
            sites += _shards_of(site) if is_sharded_table and site.tensor.layer is not None else [site]
        return sites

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


def _shards_of(site: Site) -> list[Site]:
    """A site for each, as transformers would join them: in the order of the numbers in their names."""
    assert isinstance(site.module, nn.Embedding)
    table = Table(site.module, site.dtype, site.device)
    shards = []
    first_row = 0
    for tensor in sorted(site.tensors, key=lambda tensor: loading.dot_natural_key(tensor.sources[0])):
        name = tensor.sources[0]
        forms = [form for form in site.forms if name in form.sources]
        shard = Shard(table, first_row)
        shards.append(Site(name.removesuffix(".weight"), site.dtype, site.device, [tensor], forms, shard=shard))
        first_row += stored_shape(tensor)[0]
    return shards


def _install_stand_ins(model: Any) -> dict[int, tuple[str, Experts]]:
    """Returns each layer's experts and their name, by the layer's number."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        if type(module) is nn.Linear:
            module.__class__ = Linear
    experts_of_layer = {}
    for number, layer in enumerate(layers_of(language_model_of(model))):
        for module in list(layer.modules()):
            if Experts.can_stand_in_for(module):
                parent = model.get_submodule(names[module].rpartition(".")[0])
                experts_of_layer[number] = (names[module], Experts(module, parent))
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
    modules = dict(decoder_of(model).named_modules())
    modules["lm_head"] = model.get_output_embeddings()
    missing = []
    for path, module in modules.items():
        for attribute, value in (module._parameters | module._buffers).items():
            is_stored = value is not None and attribute not in module._non_persistent_buffers_set
            if is_stored and Target(module, attribute) not in filled:
                missing.append(f"{path}.{attribute}")
    if missing:
        raise OrcaError(f"{layout.source.store.name} lacks {some(missing)}, which transformers' model needs")


def warning_of_unused(sites: list[Site], layout: Layout) -> str | None:
    """About the decoder's tensors for which transformers' model has no place."""
    bound: set[ModelTensor] = set()
    for site in sites:
        bound.update(site.tensors, site.forms)
    unused = []
    for tensor in layout.tensors:
        is_in_decoder = tensor.layer is not None and not layout.is_mtp(tensor.name)
        if is_in_decoder and tensor not in bound and layout.split(tensor):
            unused.append(tensor.name)
    if not unused:
        return None
    return f"transformers' model runs without {some(unused)}, so what is measured leaves that out."
