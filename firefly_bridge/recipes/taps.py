"""Each layer's outputs, and Firefly's reference folder that stores them."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from orcasaq.documents import json_bytes, parse_json, validate, write_atomically
from orcasaq.errors import OrcaError, some

from ..running.runner import Runner
from ..running.variants import Candidate
from ..texts import Batch
from .study import Setup

MANIFEST, ACTIVATIONS = "manifest.json", "weights.safetensors"
_MASK = "attention_mask.safetensors"  # Ours. Firefly's folders don't say where the padding is.
_BLOCKS = {"self_attn": ("self_attn", "linear_attn"), "mlp": ("mlp", "block_sparse_moe", "feed_forward")}
Taps = dict[str, torch.Tensor]


class Manifest(BaseModel):
    model_id: str
    model_fingerprint: str
    tap_points: list[str]
    shapes: dict[str, list[int]]
    dtypes: dict[str, str]
    captured_at: str
    schema_version: Literal[1] = 1
    dtype: str = "float32"
    env: dict[str, str] = {}


class Reference(NamedTuple):
    manifest: Manifest
    taps: Taps
    mask: torch.Tensor | None


def run_taps(runner: Runner, candidate: Candidate, batches: Sequence[Batch]) -> Taps:
    outputs: dict[str, list[torch.Tensor]] = defaultdict(list)

    def keep(name: str, _: Any, __: Any, output: Any) -> None:
        outputs[name].append((output[0] if isinstance(output, tuple) else output).to("cpu", copy=True))

    with runner.whole(candidate) as model, ExitStack() as hooks:
        for number, layer in enumerate(runner.layers):
            for tap, names in _BLOCKS.items():
                for block in [getattr(layer, name) for name in names if hasattr(layer, name)][:1]:
                    hooks.enter_context(block.register_forward_hook(partial(keep, f"layer.{number}.{tap}")))
            hooks.enter_context(layer.register_forward_hook(partial(keep, f"layer.{number}")))
        for batch in batches:
            keep("final_norm", None, None, model.get_decoder()(**batch.inputs(runner.device)).last_hidden_state)
    return {name: torch.cat(parts).contiguous() for name, parts in outputs.items()}


def mask_of(batches: Sequence[Batch]) -> torch.Tensor:
    return torch.cat([batch.mask for batch in batches])


def capture(setup: Setup, out: Path) -> Manifest:
    if others := [path.name for path in out.glob("[!.]*") if path.name not in (MANIFEST, ACTIVATIONS, _MASK)]:
        raise OrcaError(f"{out} is not a reference folder: it holds {some(others)}")
    if (out / ACTIVATIONS).exists() or (out / MANIFEST).exists():
        read_reference(out)  # Only an earlier reference may be replaced.
    runner = setup.open()
    batches = setup.batches(runner, padded=True)
    taps = run_taps(runner, {}, batches)
    manifest = Manifest(
        model_id=str(runner.layout.source.store.folder or setup.model),
        model_fingerprint=runner.layout.source.fingerprint[:16],
        tap_points=list(taps),
        shapes={name: list(values.shape) for name, values in taps.items()},
        dtypes={name: str(values.dtype).removeprefix("torch.") for name, values in taps.items()},
        captured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        dtype=runner.dtype_name,
        env={"tokens_sha256": _tokens_digest(batches)},
    )
    write_atomically(out / ACTIVATIONS, save(taps))
    write_atomically(out / _MASK, save({"mask": torch.cat([batch.attended for batch in batches])}))
    write_atomically(out / MANIFEST, json_bytes(manifest.model_dump()))
    return manifest


def read_reference(folder: Path) -> Reference:
    path = folder / MANIFEST
    manifest = validate(parse_json(path.read_bytes(), path), Manifest, str(path))
    try:
        stored = load_file(folder / ACTIVATIONS)
        mask = load_file(folder / _MASK)["mask"] if "tokens_sha256" in manifest.env else None
        return Reference(manifest, {name: stored[name] for name in manifest.tap_points}, mask)
    except (SafetensorError, KeyError) as error:
        raise OrcaError(f"{folder} is a damaged reference ({error}); capture it again") from error


def drift(runner: Runner, candidate: Candidate, batches: Sequence[Batch], reference: Reference) -> list[dict[str, Any]]:
    """How far each tap is from the reference, in forward order."""
    if reference.manifest.env.get("tokens_sha256") not in (None, _tokens_digest(batches)):
        raise OrcaError("the reference was captured on other inputs")
    taps, mask, rows = run_taps(runner, candidate, batches), mask_of(batches), []
    for name, wanted in reference.taps.items():
        if name not in taps or taps[name].shape != wanted.shape:
            raise OrcaError(f"the reference's {name} {list(wanted.shape)} doesn't fit this model and these inputs")
        change, size = (taps[name].float() - wanted.float())[mask].abs(), wanted[mask].float().abs().mean().item()
        rows.append({"tap": name, "rel_mean": change.mean().item() / (size or 1), "max_abs_diff": change.max().item()})
    return rows


def attribution(rows: list[dict[str, Any]], worst: int) -> dict[str, Any]:
    return {
        "first_divergent_tap": next((row["tap"] for row in rows if row["max_abs_diff"] > 1e-5), None),
        "worst_taps": sorted(rows, key=lambda row: -row["rel_mean"])[:worst],
    }


def _tokens_digest(batches: Sequence[Batch]) -> str:
    return hashlib.sha256(torch.cat([batch.ids for batch in batches]).numpy().tobytes()).hexdigest()[:16]
