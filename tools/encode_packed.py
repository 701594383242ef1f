"""The encodings that releases use, each under its writer's tensor names, for tests, benchmarks and the sweep.

    stored = ENCODINGS["mxfp4-deepseek"].encode("layers.0.ffn.experts.0.w1.weight", weight)
    values = ENCODINGS["mxfp4-deepseek"].decode("layers.0.ffn.experts.0.w1.weight", stored)

A weight is [..., rows, columns], with groups along the columns. Decoders return float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from .encode_fp8 import FP8_MAX, expand, fp8_settings

FP4_MAX = 6.0
NVFP4_RANGE = FP4_MAX * FP8_MAX
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E8M0_BIAS = 127
_INT4_OFFSET = 8
_SMALLEST_PEAK = 1e-12  # Keeps the scale of an all-zero group from being zero.

Parts = tuple[Tensor, ...]


class Codec(Protocol):
    """The arithmetic of an encoding. The first part holds the codes, and the second their scales."""

    def encode(self, weight: Tensor) -> Parts: ...

    def decode(self, parts: Parts) -> Tensor: ...


@dataclass(frozen=True)
class Mxfp4:
    code_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype = torch.uint8

    def encode(self, weight: Tensor) -> Parts:
        scales = _power_of_two_above(_peaks(weight, (1, 32)) / FP4_MAX)
        codes = _pack_fp4(weight / expand(scales, (1, 32), weight.shape))
        return codes.view(self.code_dtype), _to_e8m0(scales).view(self.scale_dtype)

    def decode(self, parts: Parts) -> Tensor:
        values = _unpack_fp4(parts[0])
        return values * expand(_from_e8m0(parts[1]), (1, 32), values.shape)


class GptOssMxfp4:
    """Its float matrices are [experts, columns, rows]. The packed ones aren't transposed, and have a group axis."""

    def encode(self, weight: Tensor) -> Parts:
        codes, scales = Mxfp4().encode(weight.mT.contiguous())
        return codes.unflatten(-1, (-1, 16)), scales

    def decode(self, parts: Parts) -> Tensor:
        return Mxfp4().decode((parts[0].flatten(-2), parts[1])).mT


class Nvfp4:
    """Each matrix has a global scale. As ModelOpt writes it, that multiplies."""

    def encode(self, weight: Tensor) -> Parts:
        factor = weight.abs().amax((-2, -1)).clamp(min=_SMALLEST_PEAK) / NVFP4_RANGE
        unit = weight / factor[..., None, None]
        smallest_scale = 2.0**-9
        scales = (_peaks(unit, (1, 16)) / FP4_MAX).clamp(smallest_scale, FP8_MAX).to(torch.float8_e4m3fn)
        codes = _pack_fp4(unit / expand(scales.float(), (1, 16), weight.shape))
        return codes, scales, factor

    def decode(self, parts: Parts) -> Tensor:
        codes, scales, factor = parts
        values = _unpack_fp4(codes)
        return values * expand(scales.float(), (1, 16), values.shape) * factor[..., None, None]


class DividedNvfp4:
    """compressed-tensors stores the inverse of the global scale, in a vector of one."""

    def encode(self, weight: Tensor) -> Parts:
        codes, scales, factor = Nvfp4().encode(weight)
        return codes, scales, (1 / factor)[..., None]

    def decode(self, parts: Parts) -> Tensor:
        codes, scales, divisor = parts
        return Nvfp4().decode((codes, scales, torch.ones(()))) / divisor[..., None]


class AmaxNvfp4:
    """Inkling 2 stores the global scale as a numerator for each expert, and a denominator."""

    def encode(self, weight: Tensor) -> Parts:
        codes, scales, factor = Nvfp4().encode(weight)
        return codes, scales, factor * NVFP4_RANGE, torch.tensor(NVFP4_RANGE)

    def decode(self, parts: Parts) -> Tensor:
        codes, scales, amax, denominator = parts
        return Nvfp4().decode((codes, scales, amax / denominator))


class HalvedNvfp4:
    """A fused stack whose gate and up halves have a global scale each: [experts, 2]."""

    def encode(self, weight: Tensor) -> Parts:
        codes, scales, factors = Nvfp4().encode(weight.unflatten(1, (2, -1)))
        return codes.flatten(1, 2), scales.flatten(1, 2), factors

    def decode(self, parts: Parts) -> Tensor:
        codes, scales, factors = parts
        halves = Nvfp4().decode((codes.unflatten(1, (2, -1)), scales.unflatten(1, (2, -1)), factors))
        return halves.flatten(1, 2)


@dataclass(frozen=True)
class Int4:
    group_size: int = 32

    def encode(self, weight: Tensor) -> Parts:
        group = (1, self.group_size)
        scales = (_peaks(weight, group) / 7.5).bfloat16()
        levels = (weight / expand(scales.float(), group, weight.shape)).round().clamp(-8, 7)
        return _pack_nibbles(levels + _INT4_OFFSET).view(torch.int32), scales

    def decode(self, parts: Parts) -> Tensor:
        levels = _unpack_nibbles(parts[0]).float() - _INT4_OFFSET
        return levels * expand(parts[1].float(), (1, self.group_size), levels.shape)


class Int8:
    """One scale for each row."""

    def encode(self, weight: Tensor) -> Parts:
        scales = (_peaks(weight, (1, weight.shape[-1])) / 127.5).bfloat16()
        return (weight / scales).round().clamp(-128, 127).to(torch.int8), scales

    def decode(self, parts: Parts) -> Tensor:
        return parts[0].float() * parts[1].float()


@dataclass(frozen=True)
class BlockFp8:
    """A one-byte `scale_dtype` means E8M0."""

    block: tuple[int, int] = (128, 128)
    scale_dtype: torch.dtype = torch.float32

    def encode(self, weight: Tensor) -> Parts:
        scales = _with_uneven_headroom(_peaks(weight, self.block) / FP8_MAX)
        if self.scale_dtype.itemsize == 1:
            stored = _to_e8m0(_power_of_two_above(scales)).view(self.scale_dtype)
        else:
            stored = scales.to(self.scale_dtype)
        return _to_fp8(weight / self._spread(stored, weight.shape)), stored

    def decode(self, parts: Parts) -> Tensor:
        return parts[0].float() * self._spread(parts[1], parts[0].shape)

    def _spread(self, stored: Tensor, shape: torch.Size) -> Tensor:
        scales = _from_e8m0(stored) if stored.itemsize == 1 else stored.float()
        return expand(scales, self.block, shape)


@dataclass(frozen=True)
class TensorFp8:
    """One scale for each matrix: a scalar, or [experts, 1, 1] for a stack."""

    scale_dtype: torch.dtype = torch.float32

    def encode(self, weight: Tensor) -> Parts:
        peaks = weight.abs().amax((-2, -1), keepdim=weight.ndim > 2).clamp(min=_SMALLEST_PEAK)
        scales = _with_uneven_headroom(peaks / FP8_MAX).to(self.scale_dtype)
        return _to_fp8(weight / scales.float()), scales

    def decode(self, parts: Parts) -> Tensor:
        return parts[0].float() * parts[1].float()


@dataclass(frozen=True)
class Encoding:
    """In names, {name} is the float tensor's name, and {module} is that without `.weight`."""

    codec: Codec
    names: tuple[str, ...]
    config: Mapping[str, Any]  # What it adds to config.json.
    extras: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # Tensors that decoding ignores.
    side_files: Mapping[str, Any] = field(default_factory=dict)
    exact_bits: int | None = None  # The width at which every MLX runtime can hold the values with no error.

    def encode(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        parts = dict(zip(self.names, self.codec.encode(weight.float()), strict=True))
        extras = {template: make(weight) for template, make in self.extras.items()}
        return {_fill(template, name): part.contiguous() for template, part in (parts | extras).items()}

    def decode(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        return self.codec.decode(tuple(stored[_fill(template, name)] for template in self.names))


def _fill(template: str, name: str) -> str:
    return template.format(name=name, module=name.removesuffix(".weight"))


def _peaks(weight: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % block[1], 0, -rows % block[0]))
    row_peaks = padded.unflatten(-1, (-1, block[1])).amax(-1)
    return row_peaks.unflatten(-2, (-1, block[0])).amax(-2).clamp(min=_SMALLEST_PEAK)


def _with_uneven_headroom(scales: Tensor) -> Tensor:
    """Blocks of random weights have much the same peak, which would hide a reader that takes the wrong scale."""
    generator = torch.Generator().manual_seed(0)
    return scales * 2 ** torch.randint(4, scales.shape, generator=generator)


def _power_of_two_above(values: Tensor) -> Tensor:
    return values.log2().ceil().exp2()


def _to_e8m0(powers: Tensor) -> Tensor:
    return (powers.log2().round() + _E8M0_BIAS).to(torch.uint8)


def _from_e8m0(stored: Tensor) -> Tensor:
    return (stored.view(torch.uint8).float() - _E8M0_BIAS).exp2()


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def _pack_nibbles(nibbles: Tensor) -> Tensor:
    """The earlier element goes in the low nibble."""
    nibbles = nibbles.to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _unpack_nibbles(packed: Tensor) -> Tensor:
    octets = packed.view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _pack_fp4(values: Tensor) -> Tensor:
    midpoints = (_FP4_MAGNITUDES[:-1] + _FP4_MAGNITUDES[1:]) / 2
    magnitudes = torch.bucketize(values.abs().contiguous(), midpoints)
    return _pack_nibbles(magnitudes + 8 * (values < 0))


def _unpack_fp4(packed: Tensor) -> Tensor:
    values = torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])
    return values[_unpack_nibbles(packed).long()]


def _shape(weight: Tensor) -> Tensor:
    return torch.tensor(weight.shape)


def _input_scale(weight: Tensor) -> Tensor:
    """It isn't 1, so that applying it to the weights shows."""
    return torch.full(weight.shape[:-2], 0.03)


def _config(**settings: Any) -> dict[str, Any]:
    return {"quantization_config": settings}


def _compressed_tensors(packing: str, kind: str, bits: int, strategy: str, **layout: Any) -> dict[str, Any]:
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False} | layout
    return _config(
        quant_method="compressed-tensors",
        format=packing,
        quantization_status="compressed",
        config_groups={"group_0": {"format": packing, "targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
    )


def _modelopt(algorithm: str) -> dict[str, Any]:
    return _config(quant_method="modelopt", quant_algo=algorithm, ignore=["lm_head"])


def _modelopt_file(algorithm: str, **layout: Any) -> dict[str, Any]:
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]} | layout
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": settings}}


_E8M0 = torch.float8_e8m0fnu
_MXFP8 = BlockFp8((1, 32), torch.uint8)
_FP8_CONFIG = _config(**fp8_settings((128, 128)))
_E8M0_CONFIG = _config(**fp8_settings((128, 128)), scale_fmt="ue8m0")
_STATIC_CONFIG = _config(quant_method="fp8", activation_scheme="static", weight_block_size=None)
_NVFP4_FILE = _modelopt_file("NVFP4", group_size=16)
_INKLING2_FILE = {"hf_quant_config.json": {"quant_method": "inkling2"}}
_SCALE = ("{name}", "{name}_scale")
_SCALE_INV = ("{name}", "{name}_scale_inv")
_DEEPSEEK = ("{name}", "{module}.scale")
_PACKED = ("{name}_packed", "{name}_scale")
_MUSE = ("{name}", "{name}_weight_scale", "{name}_weight_scale_2")

ENCODINGS = {
    "fp8": Encoding(BlockFp8(), _SCALE_INV, _FP8_CONFIG),
    "fp8-mistral-large": Encoding(
        BlockFp8(scale_dtype=torch.bfloat16), ("{name}", "{module}.qscale_weight"), _FP8_CONFIG
    ),
    "fp8-mistral-small": Encoding(
        TensorFp8(torch.bfloat16), _SCALE_INV, _STATIC_CONFIG, extras={"{module}.activation_scale": _input_scale}
    ),
    "fp8-mistral-small-fused": Encoding(
        TensorFp8(torch.bfloat16), _SCALE_INV, _STATIC_CONFIG, extras={"{name}_activation_scale": _input_scale}
    ),
    "fp8-modelopt": Encoding(
        TensorFp8(),
        _SCALE,
        _modelopt("FP8"),
        extras={"{module}.input_scale": _input_scale},
        side_files=_modelopt_file("FP8"),
    ),
    "fp8-compressed-tensors": Encoding(
        BlockFp8(scale_dtype=torch.bfloat16),
        _SCALE,
        _compressed_tensors("float-quantized", "float", 8, "block", block_structure=[128, 128]),
    ),
    "fp8-e8m0-128": Encoding(BlockFp8((128, 128), _E8M0), _DEEPSEEK, _E8M0_CONFIG, exact_bits=8),
    "fp8-e8m0-32": Encoding(
        BlockFp8((32, 32), _E8M0), _DEEPSEEK, _config(**fp8_settings((32, 32)), scale_fmt="ue8m0"), exact_bits=8
    ),
    "mxfp8-deepseek": Encoding(BlockFp8((1, 32), _E8M0), _DEEPSEEK, _E8M0_CONFIG, exact_bits=8),
    "mxfp8-minimax": Encoding(
        _MXFP8, _SCALE_INV, _config(quant_method="mxfp8", weight_block_size=[1, 32]), exact_bits=8
    ),
    "mxfp8-modelopt": Encoding(_MXFP8, _SCALE, _modelopt("MXFP8"), exact_bits=8),
    "mxfp8-inkling2": Encoding(_MXFP8, _SCALE, {}, side_files=_INKLING2_FILE, exact_bits=8),
    "mxfp4-deepseek": Encoding(
        Mxfp4(torch.int8, _E8M0), _DEEPSEEK, _E8M0_CONFIG | {"expert_dtype": "fp4"}, exact_bits=4
    ),
    "mxfp4-gpt-oss": Encoding(
        GptOssMxfp4(), ("{name}_blocks", "{name}_scales"), _config(quant_method="mxfp4"), exact_bits=4
    ),
    "mxfp4-compressed-tensors": Encoding(
        Mxfp4(),
        _PACKED,
        _compressed_tensors("mxfp4-pack-quantized", "float", 4, "group", group_size=32),
        exact_bits=4,
    ),
    "mxfp4-mimo": Encoding(Mxfp4(), _SCALE, _config(**fp8_settings((128, 128)), store_dtype="mxfp4"), exact_bits=4),
    "nvfp4-modelopt": Encoding(
        Nvfp4(),
        (*_SCALE, "{name}_scale_2"),
        _modelopt("NVFP4"),
        extras={"{module}.input_scale": _input_scale},
        side_files=_NVFP4_FILE,
    ),
    "nvfp4-compressed-tensors": Encoding(
        DividedNvfp4(),
        (*_PACKED, "{name}_global_scale"),
        _compressed_tensors("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16),
        extras={"{module}.input_global_scale": lambda weight: _input_scale(weight)[..., None]},
    ),
    "nvfp4-inkling": Encoding(
        Nvfp4(),
        ("{name}", "{name}.scale", "{name}.scale2"),
        {},
        extras={"{name}.input_amax": _input_scale, "{name}.original_shape": _shape},
        side_files=_NVFP4_FILE,
    ),
    "nvfp4-inkling2": Encoding(
        AmaxNvfp4(), (*_SCALE, "{name}_amax", "{name}_outer_scale_denominator"), {}, side_files=_INKLING2_FILE
    ),
    "nvfp4-muse": Encoding(
        Nvfp4(), _MUSE, _modelopt("NVFP4"), extras={"{name}_input_scale": _input_scale}, side_files=_NVFP4_FILE
    ),
    "nvfp4-muse-fused": Encoding(
        HalvedNvfp4(), _MUSE, _modelopt("NVFP4"), extras={"{name}_input_scale": _input_scale}, side_files=_NVFP4_FILE
    ),
    "int4": Encoding(
        Int4(),
        _PACKED,
        _compressed_tensors("pack-quantized", "int", 4, "group", group_size=32),
        extras={"{name}_shape": _shape},
        exact_bits=4,
    ),
    "int8": Encoding(Int8(), _SCALE, _compressed_tensors("int-quantized", "int", 8, "channel")),
}
