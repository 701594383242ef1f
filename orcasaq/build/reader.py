"""Reading any MLX build in terms of its source's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import kernels
from ..errors import OrcaError
from ..families import Family, find_family
from ..formats import BITS, GROUP_SIZES, Packed, Width, widen
from ..planning.layout import EXPERT, Layout, Tensor
from ..source.checkpoint import Checkpoint, open_checkpoint
from ..source.headers import Stored
from ..source.slabs import Slab
from .manifest import read_manifest


class BuildReader:
    def __init__(self, build: str | Path) -> None:
        self.checkpoint = open_checkpoint(build)
        self.folder = self.checkpoint.store.folder
        self.manifest = read_manifest(self.folder) if self.folder else None
        described = self.manifest["family"] if self.manifest else None
        self.family = find_family(self.checkpoint.config["model_type"]) if described is None else Family(**described)
        quantization = self.checkpoint.config.get("quantization")
        if not isinstance(quantization, dict) or not {"bits", "group_size"} <= quantization.keys():
            raise OrcaError(
                f"{build} is not an MLX build: its config.json has no quantization with bits and group_size"
            )
        self.default: dict[str, Any] = quantization
        self.overrides = {
            self.key(path): value for path, value in quantization.items() if isinstance(value, dict | bool)
        }
        # One stored tensor a module, or one for each expert where a tool left them unstacked.
        self.modules: dict[str, dict[int, Stored]] = defaultdict(dict)
        for name, stored in self.checkpoint.tensors.items():
            if not name.endswith((".scales", ".biases")):
                match = EXPERT.fullmatch(name)
                stacked = self.family.stacked_name(match[1], match[3], match[4]) if match else name
                self.modules[self.key(self.family.module_path(stacked))][int(match[2]) if match else 0] = stored

    def open_source(self, source: str | Path, revision: str | None) -> Checkpoint:
        """A Hub id means the revision that the build was made from, unless another is given."""
        if self.manifest and self.manifest["source"]["name"] == source and not Path(source).exists():
            revision = revision or self.manifest["source"]["revision"]
        return open_checkpoint(source, revision)

    @staticmethod
    def key(path: str) -> str:
        return re.sub(r"^(model\.)?language_model\.(model\.)?(?!lm_head)", "model.", path).removeprefix(
            "language_model."
        )

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.checkpoint.tensors.values())

    def settings(self, key: str) -> dict[str, Any]:
        override = self.overrides.get(key)
        settings = override if isinstance(override, dict) else self.default
        # What an entry leaves out is MLX's own default, not the top-level value.
        return {"bits": 4, "group_size": 64, "mode": "affine"} | {k: v for k, v in settings.items() if v is not None}

    def companion(self, stored: Stored, field: str) -> Stored | None:
        return self.checkpoint.tensors.get(f"{stored.name.removesuffix('.weight')}.{field}")

    def counterparts(self, layout: Layout, tensor: Tensor) -> list[Tensor]:
        """The tensor as this build holds it: whole, split, or not at all."""
        forms = ([tensor], layout.split(tensor))
        return next((form for form in forms if all(self.key(each.path) in self.modules for each in form)), [])

    def width(self, tensor: Tensor) -> Width | None:
        key = self.key(tensor.path)
        if not self.companion(next(iter(self.modules[key].values())), "scales"):
            return None
        settings = self.settings(key)
        bits, size, mode = settings["bits"], settings["group_size"], settings["mode"]
        if mode != "affine" or bits not in BITS or size not in GROUP_SIZES:
            raise OrcaError(f"{tensor.path} is {mode} with {bits} bits in groups of {size}, which OrcaSAQ can't decode")
        return Width(bits, size)

    def dtype(self, tensor: Tensor) -> str:
        return next(iter(self.modules[self.key(tensor.path)].values())).dtype

    def pieces(self, tensor: Tensor) -> Iterator[tuple[Slab, np.ndarray]]:
        """Each slab of the source, with the build's values for it in float32."""
        held, width = self.modules[self.key(tensor.path)], self.width(tensor)
        unstacked = len(held) > 1
        shape = tensor.shape[unstacked:]
        if width:
            shape = (*shape[:-1], shape[-1] * width.bits // 32)
        if (unstacked and set(held) != set(range(len(tensor.parts)))) or any(
            each.shape != shape for each in held.values()
        ):
            first = next(iter(held.values()))
            raise OrcaError(f"{first} is {list(first.shape)}, but the source and config.json call for {list(shape)}")
        for number, (first_row, part) in enumerate(tensor.placed_parts()):
            stored = held[number] if unstacked else next(iter(held.values()))
            for row, slab in part.pieces():
                yield slab, self._rows(stored, width, row + (0 if unstacked else first_row), *slab.shape)

    def _rows(self, stored: Stored, width: Width | None, row: int, rows: int, columns: int) -> np.ndarray:
        def read(tensor: Stored | None, length: int) -> np.ndarray:
            if tensor is None or (width and tensor.shape != (*stored.shape[:-1], length)):
                raise OrcaError(f"{stored} lacks scales and biases that fit {width}")
            span = tensor.elements(row * length, (row + rows) * length)
            values = tensor.array(self.checkpoint.store.read, span).reshape(rows, length)
            return values if width and tensor is stored else widen(values, tensor.dtype)

        if width is None:
            return read(stored, columns)
        grid = (read(self.companion(stored, field), columns // width.group_size) for field in Packed._fields[1:])
        return kernels.dequantize(Packed(read(stored, columns * width.bits // 32), *grid), width)
