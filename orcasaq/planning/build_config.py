"""A build's config.json."""

from collections.abc import Iterable
from typing import Any

from ..documents import without_keys
from ..formats.quant import Quant
from ..source.local_paths import without_local_paths
from .entries import Entry
from .layout import Layout
from .tied_head import TIE_KEY


def quantization_section(layout: Layout, default: Quant, entries: Iterable[Entry]) -> dict[str, Any]:
    """The default format, and an override for each module that has another."""
    section = default.config_entry()
    for entry in entries:
        if entry.quant and entry.quant != default:
            section[entry.tensor.path] = entry.quant.config_entry()
            section[layout.family.fused_path(entry.tensor.path)] = entry.quant.config_entry()
    return section


def build_config(layout: Layout, quantization: dict[str, Any]) -> dict[str, Any]:
    config = without_keys(layout.source.config, "quantization_config", "_name_or_path", "name_or_path")
    config = without_local_paths(config)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key, alias in layout.family.setting_aliases.items():
        if alias in text:
            text.setdefault(key, text[alias])
    for key, value in _older_rope_settings(text.get("rope_parameters")).items():
        text.setdefault(key, value)
    if layout.has_own_head:
        config[TIE_KEY] = False
        text[TIE_KEY] = False
    config["model_type"] = layout.family.runtime_model_type or config["model_type"]
    config["quantization"] = quantization
    config["quantization_config"] = quantization
    return config


def _older_rope_settings(parameters: Any) -> dict[str, Any]:
    """transformers 5 saves only rope_parameters. mlx-lm reads these older keys, or silently takes its defaults."""
    if not isinstance(parameters, dict) or "rope_theta" not in parameters:
        return {}
    settings = {"rope_theta": parameters["rope_theta"]}
    if "partial_rotary_factor" in parameters:
        settings["partial_rotary_factor"] = parameters["partial_rotary_factor"]
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind != "default":
        settings["rope_scaling"] = parameters | {"type": kind}
    elif "mrope_section" not in parameters:
        settings["rope_scaling"] = None
    return settings
