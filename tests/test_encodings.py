import mlx.core as mx
import pytest
import torch
from helpers import assert_rounded_as_mlx, convert, mlx_tensors, plan, to_mlx, write_policy

from orcasaq import OrcaError
from tools.encode_fp8 import encode, expand, fp8_settings

UP = "model.layers.0.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts"
SWITCH = "model.layers.0.mlp.switch_mlp"
CHANNELS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}},
}


def fp8(shape, block, scale_dtype=torch.float32):
    """Codes, scales and torch's decoding. Magnitudes vary widely, so that a wrong scale shows."""
    torch.manual_seed(sum(shape))
    values = (
        torch.randn(shape)
        * torch.rand(*shape[:-1], 1)
        * torch.logspace(-2, 0, shape[-1])
        * torch.logspace(-1, 0, shape[-2])[:, None]
    )
    codes, scale = encode(values, block, scale_dtype)
    return codes, scale, codes.float() * expand(scale.float(), block, codes.shape)


def built(folder, out):
    convert(folder, out, policy="uniform", rounding="nearest")
    return mlx_tensors(out)


@pytest.mark.parametrize("block", [(128, 128), (64, 256), (1, 32), (100, 48)])
@pytest.mark.parametrize(
    "scale_dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8]
)
def test_block_scales_with_short_edge_blocks(source, out, block, scale_dtype, monkeypatch):
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 50_000)
    codes, scale, expected = fp8((576, 320), block, torch.float8_e8m0fnu if scale_dtype == torch.uint8 else scale_dtype)
    folder = source({f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scale.view(scale_dtype)}, fp8_settings(block))
    assert_rounded_as_mlx(built(folder, out), UP, expected, 4, 64)


@pytest.mark.parametrize(
    ("block", "shape", "suffix", "settings"),
    [
        ((1, 192), (128, 1), "weight_scale", CHANNELS),
        ((1, 192), (128,), "weight_scale", CHANNELS),
        ((128, 192), (1,), "weight_scale", {"quant_method": "fp8"}),
        ((128, 192), (), "weight_scale_inv", {"quant_method": "fp8", "weight_block_size": None}),
        ((128, 128), (1, 2), "scale", fp8_settings((128, 128))),
    ],
)
def test_channel_and_tensor_scales_decode_and_leftover_scales_are_dropped(source, out, block, shape, suffix, settings):
    codes, scale, expected = fp8((128, 192), block)
    leftovers = {
        name: torch.ones(1)
        for name in (f"{UP}.input_scale", f"{UP}.activation_scale", "model.layers.0.self_attn.k_scale")
    }
    tensors = built(source({f"{UP}.weight": codes, f"{UP}.{suffix}": scale.reshape(shape)} | leftovers, settings), out)
    assert_rounded_as_mlx(tensors, UP, expected, 4, 64)
    assert len(tensors) == 3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["block", "channel", "expert"])
def test_fused_experts_are_split_along_the_right_axis(source, out, transposed, kind):
    tensors, expected = {}, {}
    for name, shape in {"gate_up_proj": (3, 384, 320), "down_proj": (3, 320, 192)}.items():
        codes, scale, expected[name] = fp8(shape, {"block": (128, 128), "channel": (1, 320), "expert": shape[1:]}[kind])
        tensors[f"{EXPERTS}.{name}"] = codes.mT if transposed else codes
        tensors[f"{EXPERTS}.{name}_scale_inv"] = scale.mT if transposed else scale
    found = built(source(tensors, fp8_settings((128, 128)) if kind == "block" else CHANNELS), out)
    expected["gate_proj"], expected["up_proj"] = expected.pop("gate_up_proj").chunk(2, 1)
    for name, values in expected.items():
        assert_rounded_as_mlx(found, f"{SWITCH}.{name}", values, 4, 64)


def test_mimo_blocks_run_from_each_heads_keys_into_its_values(source, out):
    codes, scale, expected = fp8((4, 320, 128), (128, 128))
    tensors = {}
    for name, rows, blocks in (("k", slice(192), slice(2)), ("v", slice(192, None), slice(2, None))):
        tensors[f"model.layers.0.self_attn.{name}_proj.weight"] = codes[:, rows].flatten(0, 1)
        tensors[f"model.layers.0.self_attn.{name}_proj.weight_scale_inv"] = scale[:, blocks].flatten(0, 1)
    found = built(
        source(tensors, fp8_settings((128, 128)), model_type="mimo_v2_flash", head_dim=192, v_head_dim=128),
        out,
    )
    assert_rounded_as_mlx(found, "model.layers.0.self_attn.k_proj", expected[:, :192].flatten(0, 1), 4, 64)
    assert_rounded_as_mlx(found, "model.layers.0.self_attn.v_proj", expected[:, 192:].flatten(0, 1), 4, 64)


def test_kv_b_proj_is_split_and_rounded_once_with_overrides(source, out, tmp_path):
    name = "model.layers.0.self_attn"
    codes, scale, expected = fp8((3 * 160, 128), (128, 128))
    heads = {"model_type": "deepseek_v3", "num_attention_heads": 3, "qk_nope_head_dim": 64, "v_head_dim": 96}
    folder = source(
        {f"{name}.kv_b_proj.weight": codes, f"{name}.kv_b_proj.weight_scale_inv": scale},
        fp8_settings((128, 128)),
        **heads,
    )
    summary = convert(
        folder, out, policy=write_policy(tmp_path, {"pattern": "kv_b_proj", "bits": 6}), rounding="nearest"
    )
    keys, values = expected.view(3, 160, 128).split([64, 96], 1)
    for module, wanted in ((f"{name}.embed_q", keys.mT), (f"{name}.unembed_out", values)):
        assert_rounded_as_mlx(mlx_tensors(out), module, wanted, 6, 64)
        assert summary["builds"][0]["quantization"][module] == {"group_size": 64, "bits": 6}


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.bfloat16, mx.bfloat16), (torch.float16, mx.float16), (torch.float32, mx.bfloat16)],
)
def test_float_sources_are_selected_by_role(source, out, dtype, scales):
    values = torch.randn(48, 128).to(dtype)
    folder = source({f"{UP}.weight": values, "model.embed_tokens.weight": values.clone()})
    tensors = built(folder, out)
    assert_rounded_as_mlx(tensors, UP, values, 4, 64, scales)
    assert "model.embed_tokens.scales" not in tensors
    assert "Nothing in the source is quantized" in plan(folder)["notes"][0]


def test_groups_shrink_to_fit_or_the_tensor_stays_float(source, out):
    tensors, expected = {}, {}
    for layer, columns in enumerate((32, 96, 100)):
        name = f"model.layers.{layer}.mlp.up_proj"
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"], expected[name] = fp8((8, columns), (128, 128))
    build = convert(source(tensors, fp8_settings((128, 128))), out, policy="2bit-lite", rounding="nearest")["builds"][0]
    assert [remark["outcome"] for remark in build["remarks"]] == ["groups of 32", "groups of 32", "float"]
    found, (first, second, third) = mlx_tensors(out), expected
    for name in (first, second):
        assert_rounded_as_mlx(found, name, expected[name], 2, 32)
    assert mx.array_equal(found[f"{third}.weight"], to_mlx(expected[third]))


def test_other_tensors_keep_their_bytes_and_dtype(source, out):
    codes, scale, _ = fp8((128, 64), (128, 128))
    kept = {
        "model.layers.0.mlp.gate.e_score_correction_bias": torch.linspace(6.82, 7.06, 12),
        "model.layers.0.mlp.down_proj.weight": torch.randn(64, 64).half(),
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 4),
        "table": torch.arange(7),
        "odd": torch.tensor([True, False, True]),
    }
    found = built(
        source(kept | {f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scale}, fp8_settings((128, 128))), out
    )
    for name, value in kept.items():
        wanted = mx.array(value.numpy())
        assert (found[name].dtype, found[name].shape, found[name].tolist()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tolist(),
        )


CODES, BLOCKS = torch.zeros(384, 128).to(torch.float8_e4m3fn), fp8_settings((128, 128))
PACKED = {"weight_packed": torch.ones(8, 16).int(), "weight_scale": torch.ones(8, 1)}


def integers(bits=4, **weights):
    scheme = {"type": "int", "num_bits": bits} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": scheme}}}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (
            {"weight": CODES, "weight_scale_inv": torch.ones(4, 1)},
            BLOCKS,
            r"up_proj.weight.*\[4, 1\].*\[3, 1\]",
        ),
        ({"weight": CODES, "weight_scale_inv": torch.ones(3, 1)}, None, "no block size"),
        (
            {"weight": CODES, "weight_scale_inv": torch.ones(3, 1)},
            fp8_settings((0, 128)),
            "block size must be",
        ),
        ({"weight": CODES}, BLOCKS, r"model.safetensors: .*up_proj.weight is FP8 but has no scale"),
        ({"weight_scale_inv": torch.ones(3, 1)}, BLOCKS, "which is missing"),
        ({"weight": CODES.bfloat16(), "weight_scale_inv": torch.ones(3, 1)}, BLOCKS, "is BF16, not FP8"),
        ({"weight": CODES.view(torch.int8), "scale": torch.ones(384, 8)}, BLOCKS, r"scale grid of \[384, 8\]"),
        ({"weight": CODES.view(torch.uint8)}, BLOCKS, "has no scales that fit"),
        ({"weight": CODES.view(torch.float8_e4m3fnuz)}, BLOCKS, "up_proj.weight has the unsupported dtype"),
        ({"qweight": torch.ones(2, 2).int()}, {"quant_method": "gptq"}, "GPTQ"),
        ({"qweight": torch.ones(2, 2).int()}, {"quant_method": "awq"}, "AWQ"),
        (PACKED, integers(3), "packed INT3"),
        (PACKED, None, "doesn't say how many bits"),
        (PACKED, integers(symmetric=False), "asymmetrically"),
        (PACKED | {"weight_zero_point": torch.ones(1, 1).int()}, integers(), "asymmetrically"),
        (PACKED | {"weight_g_idx": torch.ones(128).int()}, integers(), "reordered groups"),
        (PACKED | {"pre_quant_scale": torch.ones(128)}, integers(), "smoothed inputs"),
        (PACKED, integers() | {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        ({"weight": CODES.view(torch.uint8), "weight_scale": CODES[:, :16]}, None, "NVFP4, but .*weight_scale_2"),
        (
            {"weight": CODES.view(torch.uint8), "weight.absmax": torch.ones(4)},
            {"quant_method": "bitsandbytes"},
            "BITSAND",
        ),
    ],
)
def test_other_encodings_are_refused_by_name_before_any_output(source, out, tensors, settings, message):
    with pytest.raises(OrcaError, match=message):
        convert(source({f"{UP}.{name}": value for name, value in tensors.items()}, settings), out)
    assert not out.exists()


def test_an_mlx_build_is_refused_as_a_source(release, out):
    convert(release, out)
    with pytest.raises(OrcaError, match="already an MLX build"):
        plan(out)


def test_each_tensor_takes_the_declared_block_that_fits_it(source, out):
    blocks = {
        "self_attn.q_proj": (128, 128),
        "mlp.up_proj": (1, 64),
        "mlp.down_proj": (1, 256),
        "mlp.gate_proj": (64, 32),
    }
    tensors, expected = {}, {}
    for module, block in blocks.items():
        name = f"model.layers.0.{module}"
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"], expected[name] = fp8((200, 256), block)
    tensors[f"{UP[:-7]}gate_proj.weight_scale"] = tensors[f"{UP[:-7]}gate_proj.weight_scale"][:, None, :, None]
    schemes = [{"block_structure": [128, 128]}, {"group_size": 64}, {"block_structure": [64, 32]}]
    settings = {"quant_method": "modelopt", "config_groups": {n: {"weights": each} for n, each in enumerate(schemes)}}
    found = built(source(tensors, settings), out)
    for name, values in expected.items():
        assert_rounded_as_mlx(found, name, values, 4, 64)


def test_the_shards_of_a_table_may_share_one_scale(source, out):
    codes, scale, expected = fp8((64, 64), (64, 64))
    table = "model.layers.0.ngram"
    tensors = {f"{table}.shard_{n}.weight": half.clone() for n, half in enumerate(codes.chunk(2))}
    found = built(source(tensors | {f"{table}.weight_scale": scale[0]}, BLOCKS), out)
    for n, half in enumerate(expected.chunk(2)):
        assert_rounded_as_mlx(found, f"{table}.shard_{n}", half, 4, 64)


@pytest.mark.parametrize(
    "settings",
    [{"quant_method": "gptq"}, {"quant_method": "mxfp4"}, {"quant_method": None}, integers(symmetric=False), BLOCKS],
)
def test_settings_and_kv_scales_left_beside_float_weights_are_ignored(source, out, settings):
    values = torch.randn(8, 64).bfloat16()
    tensors = {f"{UP}.weight": values, "model.layers.0.self_attn.k_scale": torch.ones(1)}
    found = built(source(tensors, settings, quantization={"bits": 4, "group_size": 64}), out)
    assert_rounded_as_mlx(found, UP, values, 4, 64)
    assert len(found) == 3
