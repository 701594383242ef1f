"""Checking a finished MLX build, ours or another tool's."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from . import kernels
from .build.checksums import damaged_files
from .build.journal import JOURNAL
from .build.manifest import read_manifest
from .build.reader import BuildReader
from .build.run import default_threads
from .errors import OrcaError, some
from .formats import Encoded, Width, widen
from .planning.layout import Layout, Tensor
from .planning.roles import LINEAR_ROLES, layer_of
from .rounding import decode_slab, float_values
from .source.checkpoint import INDEX
from .source.slabs import Slab

# Weighted and calibrated rounding trade weight error for output error, up to about twice nearest's.
ERROR_ALLOWANCE = 3.5
# A matrix of zeros scores 1, and an unrelated one 1.4.
MOST_RELATIVE_ERROR = 0.9
_SCALE_PRECISION = 2**-8


@dataclass
class Verification:
    build: Path
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def find_builds(out: str | Path) -> list[Path]:
    """The folder itself, or the widths in it, widest first."""
    folder = Path(out).expanduser()
    if not folder.is_dir():
        raise OrcaError(f"{out} is not a folder")
    if (folder / JOURNAL).exists() or (folder.resolve().parent / JOURNAL).exists():
        raise OrcaError(f"{out} is unfinished: run the same convert command again to finish it")
    widths = sorted((path for path in folder.glob("[0-9]bit") if path.is_dir()), reverse=True)
    return widths if widths and not (folder / "config.json").exists() else [folder]


def verify_build(folder: Path, source: str | Path | None = None, revision: str | None = None) -> Verification:
    result = Verification(folder)
    try:
        if manifest := read_manifest(folder):
            result.problems += damaged_files(folder, manifest)
        else:
            result.notes.append("There is no OrcaSAQ manifest, so there are no checksums to check.")
        reader = BuildReader(folder)
    except OrcaError as error:
        result.problems.append(str(error))
        return result
    result.problems += _index_problems(reader)
    depth = reader.checkpoint.setting("num_layers", "num_hidden_layers")
    for key, problem in _override_problems(reader):
        never_loaded = not manifest and depth and (layer_of(key) or 0) >= depth
        (result.notes if never_loaded else result.problems).append(problem)
    if source is not None:
        _compare(reader, Layout(reader.open_source(source, revision), reader.family), result)
    return result


def _index_problems(reader: BuildReader) -> Iterator[str]:
    build = reader.checkpoint
    if build.index is not None and (
        wrong := [name for name, tensor in build.tensors.items() if build.index.get(name) != tensor.file]
    ):
        yield f"{INDEX} omits or misplaces {some(wrong)}"
    # mlx-lm ignores the index and loads every such file.
    loaded = [file for file in build.store.files if file.startswith("model") and file.endswith(".safetensors")]
    if stray := [file for file in loaded if file not in build.shards]:
        yield f"{some(stray)} is not in the index, but mlx-lm would load it"


def _override_problems(reader: BuildReader) -> Iterator[tuple[str, str]]:
    for key, held in reader.modules.items():
        for stored in held.values():
            scales, override = reader.companion(stored, "scales"), reader.overrides.get(key)
            if scales is None:
                if override or stored.dtype == "U32":
                    yield key, f"{stored} has no scales, but is packed or has an override"
                    break
                continue
            problems = []
            for path in dict.fromkeys((key, reader.family.fused_path(key))):
                settings = reader.settings(path)
                bits, size = settings["bits"], settings["group_size"]
                fits = isinstance(bits, int) and isinstance(size, int) and bool(scales.shape) and override is not False
                if not fits or stored.shape != (*scales.shape[:-1], scales.shape[-1] * size * bits / 32):
                    origin = (
                        f"the override for {path}"
                        if path in reader.overrides
                        else f"the default, as {path} has no override"
                    )
                    problems.append(
                        f"{stored} {list(stored.shape)} doesn't fit {bits} bits in groups of {size} ({origin})"
                    )
                elif settings["mode"] == "affine":
                    biases = reader.companion(stored, "biases")
                    if biases is None or biases.shape != scales.shape:
                        problems.append(f"{stored} has no biases that match its scales")
            if problems:
                yield key, problems[0]
                break


def _compare(reader: BuildReader, layout: Layout, result: Verification) -> None:
    found = {tensor: reader.counterparts(layout, tensor) for tensor in layout.tensors}
    if not reader.manifest and layout.family.zero_centered_norms:  # Other tools store these as the runtime holds them.
        found |= {tensor: [] for tensor in found if "norm" in tensor.name or "conv" in tensor.name}
    absent = [tensor for tensor, forms in found.items() if not forms]
    if lost := [tensor.name for tensor in absent if reader.manifest or _is_essential(reader, layout, tensor)]:
        result.problems.append(f"the build lacks {some(lost)}")
    elif absent:
        result.notes.append(f"Not compared, as other tools drop or reshape them: {some(each.name for each in absent)}.")

    def check(tensor: Tensor) -> str | None:
        try:
            width = reader.width(tensor)
            if not width and reader.dtype(tensor) != tensor.dtype:
                return f"{tensor.name} is {reader.dtype(tensor)} in the build, but {tensor.dtype} in the source"
            for slab, values in reader.pieces(tensor):
                if (
                    fault := _rounding_fault(layout, slab, values, width)
                    if width
                    else _copy_fault(layout, tensor, slab, values)
                ):
                    return f"{tensor.name} differs from {slab.weight.stored.name} at row {slab.rows.start}: {fault}"
        except OrcaError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(default_threads()) as pool:
        result.problems += filter(
            None, pool.map(check, [form for forms in found.values() for form in forms if form.size])
        )


def _is_essential(reader: BuildReader, layout: Layout, tensor: Tensor) -> bool:
    fused = reader.key(layout.family.fused_path(tensor.path)) in reader.modules
    return tensor.is_matrix and tensor.role in LINEAR_ROLES and not fused and not layout.is_mtp(tensor.name)


def _copy_fault(layout: Layout, tensor: Tensor, slab: Slab, values: np.ndarray) -> str | None:
    expected = float_values(slab, layout.source.store.read, tensor.dtype, tensor.add_one)
    return None if values.tobytes() == widen(expected, tensor.dtype).tobytes() else "its bytes changed"


def _rounding_fault(layout: Layout, slab: Slab, values: np.ndarray, width: Width) -> str | None:
    exact = decode_slab(slab, layout.source.store.read)
    nearest = kernels.dequantize(kernels.quantize(Encoded.unscaled(exact), [width])[0], width)
    size, error, usual = (
        _length(array)
        for array in (exact, np.subtract(values, exact, out=values), np.subtract(nearest, exact, out=nearest))
    )
    allowed = max(min(ERROR_ALLOWANCE * usual + _SCALE_PRECISION * size, MOST_RELATIVE_ERROR * size), 1.1 * usual)
    # Written so that NaN fails.
    return (
        None
        if error <= allowed
        else f"its error is {error / max(size, 1e-30):.1%}, and {width} allows {allowed / max(size, 1e-30):.1%}"
    )


def _length(array: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", array, array)) ** 0.5
