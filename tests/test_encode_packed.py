"""The test encoders, against other people's decoders."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_vlm.quantization.checkpoint import transform_quantized_weights
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from transformers.core_model_loading import Inkling2LoopDequantizeExperts
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tools.encode_packed import ENCODINGS

NAME = "proj.weight"
MATRIX = (256, 384)
STACK = (3, 128, 256)


def random_weight(shape=MATRIX):
    """Its groups differ in size, so that a scale from the wrong one shows."""
    torch.manual_seed(0)
    gains = 2.0 ** torch.randint(3, (*shape[:-1], shape[-1] // 16))
    return 0.02 * torch.randn(shape) * gains.repeat_interleave(16, -1)


def round_trip(encoding, shape=MATRIX):
    stored = ENCODINGS[encoding].encode(NAME, random_weight(shape))
    return stored, ENCODINGS[encoding].decode(NAME, stored)


def as_bytes(tensor):
    return mx.array(tensor.view(torch.uint8).numpy())


def to_torch(array):
    return torch.from_numpy(np.array(array.astype(mx.float32)))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoding_gives_back_the_weight_within_rounding(encoding):
    weight = random_weight(STACK)
    decoded = round_trip(encoding, STACK)[1]
    limit = 0.14 if encoding.partition("-")[0].endswith("4") else 0.03
    assert decoded.dtype == torch.float32
    assert 0 < (decoded - weight).norm() / weight.norm() < limit


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_zeros_stay_zeros(encoding):
    stored = ENCODINGS[encoding].encode(NAME, torch.zeros(STACK))
    assert not ENCODINGS[encoding].decode(NAME, stored).any()


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("mxfp4-deepseek", {"weight": ("int8", 256, 192), "scale": ("float8_e8m0fnu", 256, 12)}),
        ("mxfp4-compressed-tensors", {"weight_packed": ("uint8", 256, 192), "weight_scale": ("uint8", 256, 12)}),
        ("mxfp4-mimo", {"weight": ("uint8", 256, 192), "weight_scale": ("uint8", 256, 12)}),
        ("mxfp8-minimax", {"weight": ("float8_e4m3fn", 256, 384), "weight_scale_inv": ("uint8", 256, 12)}),
        ("fp8-e8m0-32", {"weight": ("float8_e4m3fn", 256, 384), "scale": ("float8_e8m0fnu", 8, 12)}),
        ("int8", {"weight": ("int8", 256, 384), "weight_scale": ("bfloat16", 256, 1)}),
        (
            "int4",
            {"weight_packed": ("int32", 256, 48), "weight_scale": ("bfloat16", 256, 12), "weight_shape": ("int64", 2)},
        ),
        (
            "nvfp4-modelopt",
            {
                "weight": ("uint8", 256, 192),
                "weight_scale": ("float8_e4m3fn", 256, 24),
                "weight_scale_2": ("float32",),
                "input_scale": ("float32",),
            },
        ),
        (
            "nvfp4-compressed-tensors",
            {
                "weight_packed": ("uint8", 256, 192),
                "weight_scale": ("float8_e4m3fn", 256, 24),
                "weight_global_scale": ("float32", 1),
                "input_global_scale": ("float32", 1),
            },
        ),
    ],
)
def test_names_dtypes_and_shapes_are_the_releases(encoding, expected):
    stored = round_trip(encoding)[0]
    found = {
        name.removeprefix("proj."): (str(value.dtype).removeprefix("torch."), *value.shape)
        for name, value in stored.items()
    }
    assert found == expected


@pytest.mark.parametrize(
    "encoding", ["mxfp4-deepseek", "fp8-e8m0-128", "fp8-e8m0-32", "mxfp8-minimax", "fp8", "fp8-mistral-small"]
)
def test_transformers_decodes_fp8_releases_alike(encoding):
    stored, decoded = round_trip(encoding)
    codes, scales, *_ = stored.values()
    assert torch.equal(Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32), decoded)


def test_transformers_decodes_gpt_oss_alike():
    stored, decoded = round_trip("mxfp4-gpt-oss", STACK)
    blocks, scales = stored[f"{NAME}_blocks"], stored[f"{NAME}_scales"]
    assert blocks.shape == (3, 256, 4, 16)
    assert torch.equal(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32), decoded)


def test_transformers_decodes_inkling_2_alike():
    stored, decoded = round_trip("nvfp4-inkling2", STACK)
    found = Inkling2LoopDequantizeExperts().convert(stored, list(stored), [NAME])
    assert torch.equal(found[NAME], decoded.bfloat16())


@pytest.mark.parametrize(
    ("encoding", "element"),
    [("mxfp4-compressed-tensors", torch.float4_e2m1fn_x2), ("mxfp8-modelopt", torch.float8_e4m3fn)],
)
def test_torchao_decodes_mx_alike(encoding, element):
    stored, decoded = round_trip(encoding)
    codes, scales = stored.values()
    assert torch.equal(to_dtype(codes, scales.view(torch.float8_e8m0fnu), element, 32, torch.float32), decoded)


def test_torchao_decodes_nvfp4_alike():
    stored, decoded = round_trip("nvfp4-modelopt")
    codes, scales, factor, _ = stored.values()
    found = NVFP4Tensor(codes, scales, 16, torch.float32, factor).dequantize()
    torch.testing.assert_close(found, decoded, rtol=1e-6, atol=0)


@pytest.mark.parametrize("encoding", ["mxfp4-deepseek", "mxfp4-mimo", "mxfp8-deepseek", "mxfp8-inkling2"])
def test_mlx_holds_mx_codes_as_they_are(encoding):
    stored, decoded = round_trip(encoding)
    codes, scales = map(as_bytes, stored.values())
    found = mx.dequantize(codes.view(mx.uint32), scales, mode=encoding.partition("-")[0], dtype=mx.float32)
    assert torch.equal(to_torch(found), decoded)


@pytest.mark.parametrize("encoding", ["int4", "nvfp4-modelopt", "nvfp4-compressed-tensors"])
def test_mlx_vlm_reads_the_names_and_config_alike(encoding, tmp_path):
    stored, decoded = round_trip(encoding)
    save_file(stored, tmp_path / "model.safetensors")
    settings = ENCODINGS[encoding].config["quantization_config"]
    weights, grid = transform_quantized_weights(mx.load(str(tmp_path / "model.safetensors")), settings)
    if grid["mode"] == "affine":
        scales, biases = (weights[f"proj.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        found = mx.dequantize(weights[NAME], scales, biases, **grid)
    else:
        found = mx.dequantize(weights[NAME], weights["proj.scales"], dtype=mx.float32, **grid)
        found = found * weights.get(f"{NAME}_scale_2", 1) / weights.get(f"{NAME}_global_scale", 1)
    torch.testing.assert_close(to_torch(found), decoded, rtol=1e-6, atol=0)


def test_torch_decodes_int8_alike():
    stored, decoded = round_trip("int8")
    codes, scales = stored.values()
    identity = torch.eye(codes.shape[1])
    assert torch.equal(torch._weight_int8pack_mm(identity, codes, scales.float().flatten()).T, decoded)
