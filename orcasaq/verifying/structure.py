"""Whether a build's index and config.json agree with its tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from ..artifact.reader import BuildReader
from ..errors import some
from ..formats.quant import AFFINE
from ..formats.safetensors import Stored
from ..source.checkpoint import INDEX


class ModuleProblem(NamedTuple):
    key: str
    problem: str


def index_problems(reader: BuildReader) -> Iterator[str]:
    build = reader.checkpoint
    if build.index is not None:
        wrong = [name for name, tensor in build.tensors.items() if build.index.get(name) != tensor.file]
        if wrong:
            yield f"{INDEX} omits or misplaces {some(wrong)}"
    # mlx-lm ignores the index and loads every such file.
    loaded = {file for file in build.store.files if file.startswith("model") and file.endswith(".safetensors")}
    if stray := sorted(loaded.difference(build.shards)):
        yield f"{some(stray)} is not in the index, but mlx-lm would load it"


def module_problems(reader: BuildReader) -> Iterator[ModuleProblem]:
    """At most one for each module."""
    for key, held in reader.modules.items():
        for stored in held.values():
            if problem := _find_problem(reader, key, stored):
                yield ModuleProblem(key, problem)
                break


def _find_problem(reader: BuildReader, key: str, stored: Stored) -> str | None:
    scales = reader.companion(stored, "scales")
    override = reader.overrides.get(key)
    if scales is None:
        is_meant_to_be_packed = override or stored.dtype == "U32"
        return f"{stored} has no scales, but is packed or has an override" if is_meant_to_be_packed else None
    for path in (key, reader.fused_key(key)):
        quant = reader.declared_quant(path)
        fits = False
        if isinstance(quant.bits, int) and isinstance(quant.group_size, int) and scales.shape and override is not False:
            columns = scales.shape[-1] * quant.group_size
            fits = stored.shape == (*scales.shape[:-1], quant.words(columns))
        if not fits:
            origin = f"the default, as {path} has no override"
            if path in reader.overrides:
                origin = f"the override for {path}"
            declared = f"{quant.bits} bits in groups of {quant.group_size}"
            return f"{stored} {list(stored.shape)} doesn't fit {declared} ({origin})"
        biases = reader.companion(stored, "biases")
        if quant.mode == AFFINE and (biases is None or biases.shape != scales.shape):
            return f"{stored} has no biases that match its scales"
    return None
