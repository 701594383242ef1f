"""The part of a card that says how a build was made, and how to make it again."""

import shlex
from collections.abc import Iterator
from typing import Any

from ..artifact.manifest import CALIBRATION_TOKENS, CALIBRATION_WINDOW
from ..artifact.naming import AUDIT_PAGE
from ..documents import yaml_text
from ..errors import size_text
from ..formats.dtypes import DTYPE_NAMES
from ..formats.quant import AFFINE
from ..planning.policy import built_in_policies, load_policy
from ..results import RoleSummary
from .markdown import code_block, table, text
from .widths import Width

_POLICY_FILE = "policy.yaml"
_FAMILY_FILE = "family.yaml"


def recipe_section(width: Width, prefix: str) -> Iterator[str]:
    """`prefix` is where its files lie in the repo."""
    manifest = width.manifest
    policy_name = text(manifest.policy["name"])
    yield f"## How the {width.label} build was made"
    yield f"Policy {policy_name}, {text(manifest.rounding)} rounding, OrcaSAQ {text(manifest.orcasaq)}."
    yield table(("Role", "Bits", "Group", "Source tensors", "Size"), map(_role_row, manifest.summary.roles))
    if width.has_audit:
        yield f"[An audit]({prefix}{AUDIT_PAGE}) of the source chose between the policy's widths and fitted ones."
    if not width.hub_source:
        yield f"The source was a local folder named {text(manifest.source.name)}."
    if calibration := manifest.calibration:
        yield (
            f"Calibration text: {text(calibration.name)}, {calibration.tokens:,} tokens, "
            f"SHA-256 {text(calibration.sha256)}."
        )
    if not _is_built_in(manifest.policy):
        yield from _file_to_save(_POLICY_FILE, manifest.policy)
    if manifest.family is not None:
        yield from _file_to_save(_FAMILY_FILE, manifest.family)
    yield "To rebuild it:"
    yield code_block("sh", _rebuild_command(width))


def _role_row(role: RoleSummary) -> tuple[object, ...]:
    bits = str(role.bits or "float")
    if role.mode not in (None, AFFINE):
        bits += f", {text(role.mode or '')}"
    if role.copied:
        bits += ", copied exactly"
    return (text(role.role), bits, role.group_size or "", f"{role.tensors:,}", size_text(role.bytes))


def _file_to_save(name: str, document: dict[str, Any]) -> Iterator[str]:
    yield f"Save this as `{name}`:"
    yield code_block("yaml", yaml_text(document))


def _rebuild_command(width: Width) -> str:
    manifest = width.manifest
    source = width.hub_source or f"./{manifest.source.name}"
    policy = manifest.policy["name"] if _is_built_in(manifest.policy) else _POLICY_FILE
    words = ["orcasaq", "convert", source]
    if manifest.source.revision:
        words += ["--revision", manifest.source.revision]
    words += ["--out", manifest.name]
    words += ["--bits", str(manifest.bits)]
    words += ["--policy", policy]
    if manifest.dtype:
        words += ["--dtype", DTYPE_NAMES.get(manifest.dtype, manifest.dtype)]
    if not manifest.mtp:
        words.append("--no-mtp")
    if manifest.family is not None:
        words += ["--family", _FAMILY_FILE]
    words += ["--rounding", manifest.rounding]
    if manifest.calibration and manifest.calibration.name != "built-in":
        words += ["--calib", manifest.calibration.name]
    if manifest.calibration and manifest.calibration.max_tokens != CALIBRATION_TOKENS:
        words += ["--max-tokens", str(manifest.calibration.max_tokens)]
    if manifest.calibration and manifest.calibration.window != CALIBRATION_WINDOW:
        words += ["--window", str(manifest.calibration.window)]
    return shlex.join(words)


def _is_built_in(policy: dict[str, Any]) -> bool:
    # Not by name: load_policy would take any other name for a file on this machine.
    return any(load_policy(path).document() == policy for path in built_in_policies().values())
