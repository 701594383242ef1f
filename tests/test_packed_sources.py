"""Sources in 4 bits, integers and MXFP8: copied where MLX can hold them, and rounded from their true values elsewhere.

The codes are random, so that every one occurs. Their values are worked out here from the formats' definitions.
"""

import mlx.core as mx
import numpy as np
import pytest
import torch
from helpers import assert_rounded_as_mlx, config_of, contents, convert, mlx_tensors, plan, to_mlx, write_policy

from orcasaq import OrcaError, verify

EXPERT = "model.layers.0.mlp.experts.{}.up_proj"
SWITCH = "model.layers.0.mlp.switch_mlp.up_proj"
ROWS, COLUMNS = 40, 384
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nibbles(rows=ROWS, columns=COLUMNS):
    codes = torch.randint(16, (rows, columns))
    return codes, (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()


def spread(scales, rows=1):
    return scales.float().repeat_interleave(rows, 0)[:ROWS].repeat_interleave(COLUMNS // scales.shape[1], 1)


def exponents(*shape):
    return torch.randint(115, 123, shape).byte()


def mxfp4(weight="weight_packed", scale="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    codes, packed = nibbles()
    scales = exponents(ROWS, COLUMNS // 32)
    values = E2M1[codes] * spread(2 ** (scales.float() - 127))
    return {weight: packed.view(dtypes[0]), scale: scales.view(dtypes[1])}, values


def nvfp4(divides):
    codes, packed = nibbles()
    scales = (torch.rand(ROWS, COLUMNS // 16) * 448).to(torch.float8_e4m3fn)
    factor = (1 + torch.rand(())) / 30_000
    tensors = {"weight_scale": scales, "input_global_scale" if divides else "input_scale": torch.ones(1)}
    if divides:
        tensors |= {"weight_packed": packed, "weight_global_scale": 1 / factor[None]}
        return tensors, E2M1[codes] * (spread(scales) / tensors["weight_global_scale"])
    return tensors | {"weight": packed, "weight_scale_2": factor}, E2M1[codes] * (spread(scales) * factor)


def int4(group_size, scale_dtype=torch.bfloat16):
    codes, packed = nibbles()
    scales = (torch.randn(ROWS, COLUMNS // group_size) / 100).to(scale_dtype)
    tensors = {"weight_packed": packed.view(torch.int32), "weight_shape": torch.tensor([ROWS, COLUMNS])}
    return tensors | {"weight_scale": scales}, (codes - 8) * spread(scales)


def int8(packed):
    codes = torch.randint(-128, 128, (ROWS, COLUMNS))
    scales = (torch.rand(ROWS, 1) / 1000 + 1e-4).bfloat16()
    stored = {"weight": codes.char()}
    if packed:
        stored = {"weight_packed": (codes + 128).byte().view(torch.int32), "weight_shape": torch.tensor(codes.shape)}
    return stored | {"weight_scale": scales}, codes * spread(scales)


def mxfp8(block_rows, block_columns, dtype=torch.float8_e4m3fn):
    codes = (torch.randn(ROWS, COLUMNS) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = exponents(-(-ROWS // block_rows), COLUMNS // block_columns)
    values = codes.float() * spread(2 ** (scales.float() - 127), block_rows)
    return {"weight": codes.view(dtype), "weight_scale_inv": scales}, values


# By name: a maker of one matrix, and the format that holds it exactly.
ENCODINGS = {
    "mxfp4": (mxfp4, (32, 4, "mxfp4")),
    "mxfp4-deepseek": (lambda: mxfp4("weight", "scale", (torch.int8, torch.float8_e8m0fnu)), (32, 4, "mxfp4")),
    "mxfp4-mimo": (lambda: mxfp4("weight"), (32, 4, "mxfp4")),
    "nvfp4-modelopt": (lambda: nvfp4(False), (16, 4, "nvfp4")),
    "nvfp4-compressed": (lambda: nvfp4(True), (16, 4, "nvfp4")),
    "int4-32": (lambda: int4(32), (32, 4, "affine")),
    "int4-channel": (lambda: int4(COLUMNS), (128, 4, "affine")),
    "int8": (lambda: int8(False), (128, 8, "affine")),
    "int8-packed": (lambda: int8(True), (128, 8, "affine")),
    "mxfp8": (lambda: mxfp8(1, 32), (32, 8, "mxfp8")),
    "mxfp8-bytes": (lambda: mxfp8(1, 32, torch.uint8), (32, 8, "mxfp8")),
    "e8m0-blocks": (lambda: mxfp8(32, 32), (32, 8, "mxfp8")),
    "e8m0-large-blocks": (lambda: mxfp8(128, 128), (32, 8, "mxfp8")),
}
SETTINGS = {
    "quant_method": "compressed-tensors",
    "weight_block_size": [128, 128],
    "config_groups": {"a": {"weights": {"group_size": 32}}, "b": {"weights": {"block_structure": [32, 32]}}},
}


@pytest.fixture
def experts(source, monkeypatch):
    """A release of three experts, and their values."""
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 3000)

    def write(*makers, change=lambda tensors: None):
        torch.manual_seed(0)
        tensors, values = {}, []
        for number, make in enumerate((makers * 3)[:3]):
            stored, its_values = make()
            tensors |= {f"{EXPERT.format(number)}.{field}": value for field, value in stored.items()}
            values.append(its_values)
        change(tensors)
        return source(tensors, SETTINGS), torch.stack(values)

    return write


@pytest.fixture
def for_vlm(tmp_path):
    (tmp_path / "family.yaml").write_text("runtimes: [mlx-vlm]")
    return tmp_path / "family.yaml"


def values_in(build):
    """As MLX decodes them."""
    tensors = {name.rpartition(".")[2]: value for name, value in mlx_tensors(build).items()}
    settings = config_of(build)["quantization"]
    settings = settings.get(SWITCH, settings)
    grids = [tensors[field] for field in ("scales", "biases") if field in tensors]
    grids = [grid.astype(mx.float32) if len(grids) == 2 else grid for grid in grids]
    form = settings["group_size"], settings["bits"], settings.get("mode", "affine")
    values = mx.dequantize(tensors["weight"], *grids, group_size=form[0], bits=form[1], mode=form[2], dtype=mx.float32)
    values = values * tensors.get("weight_scale_2", mx.ones(3))[:, None, None]
    return np.array(values / tensors.get("weight_global_scale", mx.ones(3))[:, None, None]), form


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_is_copied_at_its_width_and_above_and_rounded_below(experts, out, for_vlm, encoding):
    make, exact = ENCODINGS[encoding]
    release, values = experts(make)
    builds = convert(release, out, "8,4,3", "uniform", "nearest", family=for_vlm)["builds"]
    for build in builds:
        folder = out / f"{build['bits']}bit"
        (role,) = build["roles"]
        assert role["copied"] == (build["bits"] >= exact[1])
        assert build["tensor_bytes"] == sum(value.nbytes for value in mlx_tensors(folder).values())
        if role["copied"]:
            found, form = values_in(folder)
            assert form == exact
            np.testing.assert_allclose(found, values, rtol=3e-7 if "nvfp4" in encoding else 0)
        else:
            assert_rounded_as_mlx(mlx_tensors(folder), SWITCH, values, build["bits"], 64)
    verify(out, release)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_can_be_kept_float(experts, tmp_path, out, source, encoding):
    def add_attention(tensors):
        tensors |= {f"model.layers.0.self_attn.q_proj.{field}": value for field, value in mxfp4()[0].items()}

    release, values = experts(ENCODINGS[encoding][0], change=add_attention)
    convert(release, out, policy=write_policy(tmp_path, {"role": "routed", "keep_float": True}))
    assert mx.array_equal(mlx_tensors(out)[f"{SWITCH}.weight"], to_mlx(values))


@pytest.mark.parametrize(
    ("makers", "reason"),
    [
        ([lambda: nvfp4(False)], "only mlx-vlm runs NVFP4's global scale"),
        ([lambda: int4(32, torch.float32)], "its scales are F32"),
        ([mxfp4, lambda: int4(32)], "weights in another encoding"),
    ],
)
def test_the_plan_says_what_couldnt_be_copied(experts, out, cli, makers, reason):
    release, values = experts(*makers)
    printed = cli("plan", release, "--no-runtime-check").stdout
    assert "rounded to affine" in printed and "Rounded, " in printed and reason in printed
    convert(release, out, rounding="nearest")
    assert_rounded_as_mlx(mlx_tensors(out), SWITCH, values, 4, 64)
    verify(out, release)


@pytest.mark.parametrize("encoding", ["mxfp4", "int4-32", "mxfp8"])
def test_verify_demands_that_a_copy_is_exact(experts, out, monkeypatch, encoding):
    from orcasaq.converting import work

    def almost(*given):
        packed = repack(*given)
        return packed._replace(weight=packed.weight ^ (np.arange(packed.weight.shape[1]) == 0).astype(np.uint32))

    repack = work.repack_slab
    monkeypatch.setattr(work, "repack_slab", almost)
    release, _ = experts(ENCODINGS[encoding][0])
    convert(release, out, 8)
    with pytest.raises(OrcaError, match="should be an exact copy"):
        verify(out, release)


@pytest.mark.parametrize("bits", [3, 8])
@pytest.mark.parametrize(
    ("encoding", "field", "spoil", "message"),
    [
        ("mxfp4", "weight_scale", lambda scales: scales[3, 3].fill_(255), "NaN"),
        ("mxfp4", "weight_scale", lambda scales: scales.zero_(), "scale of zero"),
        ("mxfp4", "weight_scale", lambda scales: scales.view(-1)[5:300].zero_(), "scale of zero"),
        ("mxfp4", "weight_scale", lambda scales: scales.copy_(254 - scales), "true inverses"),
        ("mxfp4", "weight_scale", lambda scales: scales[3, 3].fill_(254), "too large"),
        ("mxfp8", "weight_scale_inv", lambda scales: scales[4:].zero_(), "scale of zero"),
        ("nvfp4-modelopt", "weight_scale", lambda scales: scales.view(torch.uint8).view(-1)[5:300].zero_(), "of zero"),
        ("mxfp4", "weight_packed", lambda codes: codes.view(-1)[-1000:].zero_(), "unfinished download"),
        ("mxfp8", "weight", lambda codes: codes.view(torch.uint8)[3, 3].fill_(0x7F), "NaN"),
        ("mxfp8", "weight", lambda codes: codes.view(torch.uint8)[3, 3].fill_(0xFF), "NaN"),
        ("int4-32", "weight_scale", lambda scales: scales[3].zero_(), "scale of zero"),
        ("int8", "weight_scale", lambda scales: scales.reciprocal_(), "true inverses"),
        ("nvfp4-modelopt", "weight_scale", lambda scales: scales.view(torch.uint8)[3, 3].fill_(0x7F), "NaN"),
        ("nvfp4-modelopt", "weight_scale", lambda scales: scales.view(torch.uint8)[3, 3].fill_(0xC0), "negative"),
        ("nvfp4-modelopt", "weight_scale_2", lambda scale: scale.zero_(), "zero"),
        ("nvfp4-modelopt", "weight_scale_2", lambda scale: scale.reciprocal_(), "true inverses"),
        ("nvfp4-compressed", "weight_global_scale", lambda scale: scale.reciprocal_(), "true inverses"),
    ],
)
def test_damage_is_refused_whether_it_is_copied_or_rounded(
    experts, out, for_vlm, bits, encoding, field, spoil, message
):
    release, _ = experts(ENCODINGS[encoding][0], change=lambda tensors: spoil(tensors[f"{EXPERT.format(1)}.{field}"]))
    with pytest.raises(OrcaError, match=f"model.safetensors: {EXPERT.format(1)}.*{message}"):
        convert(release, out, bits, family=for_vlm)


def test_large_mxfp4_weights_are_sound(experts, out):
    release, _ = experts(mxfp4, change=lambda tensors: tensors[f"{EXPERT.format(1)}.weight_scale"][3].fill_(136))
    convert(release, out, "4,3")
    verify(out, release)


def test_nvfp4_scales_may_underflow_in_single_groups_and_in_whole_rows(experts, out, for_vlm):
    def underflow(tensors):
        scales = tensors[f"{EXPERT.format(1)}.weight_scale"].view(torch.uint8)
        scales[10:25] = 0
        scales[3, 3] = 0

    release, _ = experts(ENCODINGS["nvfp4-modelopt"][0], change=underflow)
    convert(release, out, "4,3", family=for_vlm)
    assert all(result.ok for result in verify(out, release))


def test_a_copy_isnt_named_for_a_width_that_it_lacks(experts):
    release, _ = experts(mxfp4)
    assert plan(release, target_size="1GB")["builds"][0]["bits"] == 4
    warned = [note for note in plan(release, "6,4")["notes"] if "holds mostly the source's 4-bit weights" in note]
    assert len(warned) == 1 and "6bit" in warned[0]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([{"bits": 8}, {"mode": "affine"}], ("affine", 8)),
        ([{"bits": 8}, {"mode": "mxfp4"}], ("mxfp4", 4)),
        ([{"mode": "mxfp4"}, {"bits": 6}], ("affine", 6)),
        ([{"mode": "nvfp4"}, {"mode": "affine"}], ("affine", 3)),
    ],
)
def test_the_last_rule_wins_for_the_mode_and_for_the_width(releases, tmp_path, rules, expected):
    (build,) = plan(releases(), 3, write_policy(tmp_path, *({"role": "routed"} | rule for rule in rules)))["builds"]
    assert {(role["mode"], role["bits"]) for role in build["roles"] if "routed" in role["role"]} == {expected}


def test_a_latent_projection_is_copied_where_its_groups_keep_their_direction(source, out):
    torch.manual_seed(0)
    stored, values = mxfp4()
    stored = {field: torch.cat([value, value])[:64] for field, value in stored.items()}
    values = torch.cat([values, values])[:64]
    name = "model.layers.0.self_attn"
    heads = {"model_type": "deepseek_v3", "num_attention_heads": 1, "qk_nope_head_dim": 32, "v_head_dim": 32}
    release = source({f"{name}.kv_b_proj.{field}": value for field, value in stored.items()}, SETTINGS, **heads)
    convert(release, out, policy="uniform", rounding="nearest")
    assert_rounded_as_mlx(mlx_tensors(out), f"{name}.embed_q", values[None, :32].mT, 4, 32)
    assert config_of(out)["quantization"][f"{name}.unembed_out"] == {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    verify(out, release)


@pytest.mark.parametrize(("mode", "group_size", "bits"), [("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)])
@pytest.mark.parametrize("size", [1.0, 0.02])
def test_a_rule_can_ask_for_a_float_mode(source, tmp_path, out, mode, group_size, bits, size):
    torch.manual_seed(0)
    values = (torch.randn(3, ROWS, COLUMNS) * size * torch.logspace(-1, 0, ROWS)[:, None]).bfloat16()
    values[1, 5] = 0
    release = source({f"{EXPERT.format(number)}.weight": expert for number, expert in enumerate(values)})
    convert(release, out, policy=write_policy(tmp_path, {"role": "routed", "mode": mode}))
    found, form = values_in(out)
    packed = mx.quantize(to_mlx(values, mx.float32), group_size, bits, mode=mode)
    theirs = np.array(mx.dequantize(*packed, group_size=group_size, bits=bits, mode=mode, dtype=mx.float32))
    assert form == (group_size, bits, mode)
    # Where an NVFP4 scale underflows, MLX drops the group, and we take the smallest scale that there is.
    is_kept = np.array(packed[1]).repeat(group_size, -1) > 0
    assert np.array_equal(found[is_kept], theirs[is_kept])
    assert np.linalg.norm(found - values.float().numpy()) <= np.linalg.norm(theirs - values.float().numpy())
    verify(out, release)


@pytest.mark.parametrize("rule", [{"bits": 8}, {"group_size": 64}, {"offset": 0}, {"keep_float": True}])
def test_a_float_mode_takes_no_other_width(releases, tmp_path, rule):
    with pytest.raises(OrcaError, match=r"rule 1: .*(always has 4 bits in groups of 32|exclude each other)"):
        plan(releases(), policy=write_policy(tmp_path, {"role": "routed", "mode": "mxfp4"} | rule))


def test_a_copy_doesnt_depend_on_slabs_or_on_the_other_widths(experts, tmp_path, for_vlm, monkeypatch):
    release, _ = experts(lambda: nvfp4(True))
    convert(release, tmp_path / "together", "4,2", family=for_vlm)
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 1 << 21)
    convert(release, tmp_path / "alone", 4, family=for_vlm)
    assert contents(tmp_path / "alone") == contents(tmp_path / "together/4bit")


def test_a_matrix_under_two_global_scales_is_rounded(experts, out, for_vlm):
    def in_two_halves():
        stored, values = nvfp4(False)
        factors = torch.tensor([1.0, 4.0])
        stored["weight_scale_2"] = stored["weight_scale_2"] * factors
        return stored, values * factors.repeat_interleave(ROWS // 2)[:, None]

    release, values = experts(in_two_halves)
    (build,) = convert(release, out, rounding="nearest", family=for_vlm)["builds"]
    assert any("two global scales" in remark["reason"] for remark in build["remarks"])
    assert_rounded_as_mlx(mlx_tensors(out), SWITCH, values, 4, 64)


def test_a_global_scale_is_written_once_for_a_matrix_of_two_slabs(experts, out, for_vlm, monkeypatch):
    """With three slabs, a scale that each of them wrote would pass for one that was written once."""
    release, values = experts(lambda: nvfp4(False))
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 32 * COLUMNS // 2)
    convert(release, out, family=for_vlm)
    np.testing.assert_allclose(values_in(out)[0], values, rtol=3e-7)
