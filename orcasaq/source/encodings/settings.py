"""A release's `quantization_config`."""

from typing import Any

from ...errors import OrcaError
from ..checkpoint import Checkpoint


def quantization_settings(source: Checkpoint) -> dict[str, Any]:
    settings = source.config.get("quantization_config") or source.text_config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise OrcaError("config.json: quantization_config must hold keys and values")
    return settings


def weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors describes each group of weights apart."""
    groups = settings.get("config_groups")
    if not isinstance(groups, dict):
        return []
    schemes = []
    for group in groups.values():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            schemes.append(group["weights"])
    return schemes
