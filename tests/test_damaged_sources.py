"""Sources whose headers are sound and whose contents aren't, and sound ones that look a little like them."""

import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from helpers import contents, convert, mlx_tensors, plan

from orcasaq import OrcaError, verify
from orcasaq.source.checkpoint import open_checkpoint

UP = "model.layers.1.mlp.experts.7.up_proj.weight"
UNFINISHED = r"model\S*\.safetensors: \S+ .*(unfinished download|scale of zero)"


def zero_out(path, start, stop=None):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


def edit(folder, change):
    """`change` alters the tensors in place."""
    tiny.edit_tensors(folder, lambda tensors: change(tensors) is None and None)


def assert_refused(release, out, message, **options):
    with pytest.raises(OrcaError, match=message):
        convert(release, out, **options)
    assert not list(out.rglob("config.json"))
    shutil.rmtree(out, ignore_errors=True)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "qwen3_next"])
@pytest.mark.parametrize("fp8", [True, False])
def test_a_shard_that_ends_in_zeros_is_refused(releases, tmp_path, out, family, fp8):
    for number, lost in enumerate((0.3, 0.05, 0.002)):
        release = shutil.copytree(releases(family, fp8), tmp_path / str(number))
        shard = release / "model.safetensors"
        zero_out(shard, int(shard.stat().st_size * (1 - lost)))
        assert_refused(release, out, UNFINISHED)


def test_a_hole_anywhere_in_the_matrices_is_refused(release, out):
    shard = release / "model.safetensors"
    sound = shard.read_bytes()
    first = min(stored.start for stored in open_checkpoint(release).tensors.values() if stored.dtype == "F8_E4M3")
    choose = random.Random(0)
    for _ in range(20):
        start = choose.randrange(first, len(sound) - 4096)
        shard.write_bytes(sound)
        zero_out(shard, start, start + 4096)
        assert_refused(release, out, UNFINISHED)


WIDE = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("length", [4096, 16_384, 25_000])
def test_a_hole_that_leaves_no_wide_row_empty_is_refused(source, out, length):
    shard = source({WIDE: torch.randn(64, 7168).bfloat16()}) / "model.safetensors"
    sound = shard.read_bytes()
    for start in random.Random(0).sample(range(200, len(sound) - length, 2), 10):
        shard.write_bytes(sound)
        zero_out(shard, start, start + length)
        assert_refused(shard.parent, out, UNFINISHED)


@pytest.mark.parametrize("zeros", [np.s_[:, 1000:6000], np.s_[16:32, 1000:6000], np.s_[5], np.s_[:, 3000:]], ids=str)
def test_pruned_parts_of_wide_rows_convert(source, out, zeros):
    weight = torch.randn(64, 7168).bfloat16()
    weight[zeros] = 0
    weight[40] = 0  # What an outlier leaves of its row in a few bits.
    weight[40, 3000] = 100
    convert(source({WIDE: weight}), out)
    assert (out / "config.json").exists()


@pytest.mark.parametrize("first", ["model.layers.1.self_attn.q_a_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_zeros_that_fill_whole_tensors_are_refused(release, out, first):
    edit(release, lambda tensors: tensors[first].view(torch.uint8).zero_())
    assert_refused(release, out, f"{first} is zero in 100%")


def test_a_shard_that_ends_in_many_whole_experts_of_zeros_is_refused(release, out):
    files = tiny.reshard(release, 1)
    tensors = tiny.load_file(release / files[UP])
    last = [name for name in tensors if any(f"experts.{n}." in name for n in (7, 8, 9))]
    for name in last:
        value = tensors.pop(name)
        files[name] = "last.safetensors"
        tensors[name] = value if "scale" in name else torch.zeros_like(value)
    for file in set(files.values()):
        tiny.save_file({name: tensors[name].clone() for name in files if files[name] == file}, release / file)
    (release / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_refused(release, out, r"last.safetensors: .* so is every matrix after it")


def test_a_family_file_can_allow_zeros(release, out, tmp_path):
    edit(release, lambda tensors: tensors["model.layers.1.self_attn.q_a_proj.weight"].view(torch.uint8).zero_())
    (tmp_path / "family.yaml").write_text("allow_zeros: q_a_proj")
    convert(release, out, family=tmp_path / "family.yaml")
    verify(out, release)


def test_a_build_that_shares_its_sources_damage_fails_verify(release, out, monkeypatch):
    shard = release / "model.safetensors"
    zero_out(shard, int(shard.stat().st_size * 0.7))
    with monkeypatch.context() as patch:
        patch.setattr("orcasaq.verifying.survey.count_zero_rows", lambda *_: 0)
        convert(release, out, "4,3")
    with pytest.raises(OrcaError, match=UNFINISHED):
        verify(out, release)


@pytest.mark.parametrize("dead_scale", [0.0, 1.0, 1e12])
def test_sound_zeros_convert(releases, tmp_path, out, dead_scale):
    def make_odd(tensors):
        for name, value in tensors.items():
            codes = value.view(torch.uint8) if value.ndim else value
            if ".experts.9." in name or ".experts.3." in name:
                value.fill_(dead_scale) if "scale" in name else codes.zero_()
            elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
                codes[257:] = 0
            elif name.endswith("bias") or name.endswith("1.self_attn.o_proj.weight"):
                codes.zero_()
            elif name.endswith("0.mlp.up_proj.weight"):  # Padded both ways, with some neurons pruned.
                codes[160:] = codes[:, 96:] = codes[10:14] = 0
            elif name.endswith("0.mlp.down_proj.weight"):  # Block-sparse.
                codes[:32, 128:] = codes[64:96, :64] = 0

    release = shutil.copytree(releases("glm4_moe"), tmp_path / "release")
    edit(release, make_odd)
    convert(release, out)
    verify(out, release)
    assert not mlx_tensors(out)["model.layers.1.mlp.switch_mlp.up_proj.biases"][9].any()


@pytest.mark.parametrize("rounding", ["nearest", "search"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(torch.zeros_like, "a scale of zero"), (torch.neg, "a negative scale"), (torch.reciprocal, ".*true inverses")],
)
def test_impossible_scales_are_refused(release, out, rounding, spoil, message):
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    edit(release, lambda tensors: tensors[name][1].copy_(spoil(tensors[name][1])))
    assert_refused(release, out, f"model.safetensors: {name} holds {message}", rounding=rounding)


def test_exponent_scales_that_were_zeroed_are_refused(release, out):
    tiny.edit_tensors(release, lambda tensors: tensors | {f"{UP}_scale_inv": torch.zeros(1, 1, dtype=torch.uint8)})
    assert_refused(release, out, f"{UP}_scale_inv holds a scale of zero")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.embed_tokens.weight", "model.layers.1.mlp.gate.e_score_correction_bias"]
)
def test_a_copied_tensor_that_isnt_finite_is_refused(release, out, name, dtype, value):
    def spoil(tensors):
        tensors[name] = tensors[name].to(dtype)
        tensors[name].view(-1)[-1] = value

    edit(release, spoil)
    assert_refused(release, out, f"model.safetensors: {name} holds NaN or infinite")


def test_bounds_and_masks_may_be_infinite(release, out):
    bounds = {"audio_tower.proj.input_max": torch.tensor(float("inf")), "attention_mask": torch.full((4,), -torch.inf)}
    tiny.edit_tensors(release, lambda tensors: tensors | bounds)
    convert(release, out)
    assert {name: mlx_tensors(out)[name].tolist() for name in bounds} == {k: v.tolist() for k, v in bounds.items()}


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "is a Git LFS"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 1, ', "is cut short"),
        ("tokenizer.json", b"<html>Too many requests</html>", "is cut short, or is not UTF-8 JSON"),
        ("tokenizer.model", b"\n\x0e" + bytes(4096), "holds a run of zeros"),
        ("chat_template.jinja", b"", "is empty"),
    ],
)
def test_a_side_file_from_a_failed_download_is_refused(release, file, data, message):
    (release / file).write_bytes(data)
    with pytest.raises(OrcaError, match=f"{file} {message}"):
        plan(release)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer.json", "config.json", "model.safetensors"])
def test_a_dangling_link_is_refused(release, file):
    (release / file).unlink(missing_ok=True)
    (release / file).symlink_to("../../blobs/0123")
    with pytest.raises(OrcaError, match=f"{file} is a link to ../../blobs/0123, which doesn't exist"):
        plan(release)


def test_a_dangling_link_that_no_build_needs_is_ignored(release, tmp_path, out):
    convert(release, tmp_path / "clean")
    for file in ("notes.txt", "README.md"):
        (release / file).symlink_to("gone")
    convert(release, out)
    assert contents(out) == contents(tmp_path / "clean")


def test_a_source_without_a_tokenizer_converts_with_a_warning_at_the_end(release, out, cli):
    (release / "tokenizer.json").unlink()
    assert "Warning: The source has no tokenizer" in cli("convert", release, "-o", out).stderr.splitlines()[-1]
    verify(out, release)


def test_zero_rows_add_up_over_the_slabs_of_a_tensor(release, out, monkeypatch):
    monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", 2048)
    name = "model.layers.1.self_attn.q_a_proj.weight"
    edit(release, lambda tensors: tensors[name].view(torch.uint8).zero_())
    assert_refused(release, out, f"{name} is zero in 100%")
