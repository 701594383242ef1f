"""Firefly's reference folder, which stores a float model's taps."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from orcasaq.artifact.manifest import SourceRecord
from orcasaq.documents import json_bytes, parse_json, validate, write_atomically
from orcasaq.errors import OrcaError, some
from orcasaq.planning.layout import Layout
from orcasaq.verifying.identity import SourceIdentity

from ..texts import Batch
from .taps import Taps, run_taps
from .workload import Workload

MANIFEST = "manifest.json"
ACTIVATIONS = "weights.safetensors"
MASK = "attention_mask.safetensors"  # Ours. Firefly's folders don't say where the padding is.

# What we add to the manifest goes in `env`, where Firefly takes any strings.
_TOKENS_KEY = "tokens_sha256"
_SOURCE_KEY = "orcasaq_source"  # A SourceRecord, as JSON.


class ReferenceManifest(BaseModel):
    """The fields of Firefly's manifest.json that we use."""

    model_id: str
    model_fingerprint: str
    tap_points: list[str]
    shapes: dict[str, list[int]]
    dtypes: dict[str, str]
    captured_at: str
    schema_version: Literal[1] = 1
    dtype: str = "float32"
    env: dict[str, str] = {}

    @property
    def is_ours(self) -> bool:
        """Whether `capture` wrote it, and not Firefly."""
        return _TOKENS_KEY in self.env


class Reference(NamedTuple):
    """What one model gave on some inputs. One that Firefly wrote can't say which inputs or weights those were."""

    manifest: ReferenceManifest
    taps: Taps
    mask: torch.Tensor | None  # False at padding.
    source: SourceRecord | None

    def check_inputs(self, batches: Sequence[Batch]) -> None:
        if self.manifest.is_ours and self.manifest.env[_TOKENS_KEY] != _tokens_digest(batches):
            raise OrcaError("the reference was captured on other inputs")

    def check_weights(self, layout: Layout, model_id: str) -> None:
        """Refuses another model, even a fine-tune that differs in one expert. That takes a read of the whole source."""
        if self.source:
            is_same = SourceIdentity(layout, progress=True).has_weights_of(self.source)
        elif self.manifest.is_ours:  # From before references had a record, so only samples can tell.
            is_same = layout.source.fingerprint.startswith(self.manifest.model_fingerprint)
        else:
            return
        if not is_same:
            raise OrcaError(f"the reference was captured from other weights than {model_id} holds; capture it again")


def capture(workload: Workload, out: Path) -> ReferenceManifest:
    _refuse_to_overwrite_others(out)
    runner = workload.open_runner()
    batches = workload.padded_batches(runner)
    source = runner.layout.source
    record = SourceIdentity(runner.layout, progress=True).record()
    taps = run_taps(runner, {}, batches)
    manifest = ReferenceManifest(
        model_id=str(source.store.folder or workload.model),
        model_fingerprint=source.fingerprint[:16],
        tap_points=list(taps),
        shapes={name: list(values.shape) for name, values in taps.items()},
        dtypes={name: str(values.dtype).removeprefix("torch.") for name, values in taps.items()},
        captured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        dtype=runner.dtype_name,
        env={_TOKENS_KEY: _tokens_digest(batches), _SOURCE_KEY: record.model_dump_json()},
    )
    attended = torch.cat([batch.attended for batch in batches])
    write_atomically(out / ACTIVATIONS, save(taps))
    write_atomically(out / MASK, save({"mask": attended}))
    write_atomically(out / MANIFEST, json_bytes(manifest.model_dump()))
    return manifest


def read_reference(folder: Path) -> Reference:
    path = folder / MANIFEST
    manifest = validate(parse_json(path.read_bytes(), path), ReferenceManifest, str(path))
    source = None
    if _SOURCE_KEY in manifest.env:
        origin = f"{path}: env {_SOURCE_KEY}"
        source = validate(parse_json(manifest.env[_SOURCE_KEY], origin), SourceRecord, origin)
    try:
        stored = load_file(folder / ACTIVATIONS)
        taps = {name: stored[name] for name in manifest.tap_points}
        mask = load_file(folder / MASK)["mask"] if manifest.is_ours else None
    except (SafetensorError, KeyError) as error:
        raise OrcaError(f"{folder} is a damaged reference ({error}); capture it again") from error
    return Reference(manifest, taps, mask, source)


def _refuse_to_overwrite_others(out: Path) -> None:
    """Only an earlier reference may be replaced."""
    names = [path.name for path in out.glob("[!.]*")]
    others = [name for name in names if name not in (MANIFEST, ACTIVATIONS, MASK)]
    if others:
        raise OrcaError(f"{out} is not a reference folder: it holds {some(others)}")
    if ACTIVATIONS in names or MANIFEST in names:
        read_reference(out)


def _tokens_digest(batches: Sequence[Batch]) -> str:
    ids = torch.cat([batch.ids for batch in batches])
    return hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:16]
