import json
import re
import shutil

import pytest
import tiny
import torch
from helpers import contents, convert, plan
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from orcasaq import OrcaError
from orcasaq.source.folder import Folder
from orcasaq.source.headers import read_header
from tools.encode_fp8 import fp8_settings

EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("rounding", ["nearest", "search"])
def test_a_nan_code_names_file_and_tensor(release, out, rounding):
    tiny.edit_tensors(release, lambda tensors: tensors[EXPERT.format(7)].view(torch.uint8)[63].fill_(0xFF) is None)
    with pytest.raises(OrcaError, match=f"model.safetensors: {EXPERT.format(7)} holds NaN"):
        convert(release, out, rounding=rounding)
    assert not (out / "config.json").exists()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_scale_that_isnt_finite_names_file_and_tensor(release, out, value):
    name = f"{EXPERT.format(2)}_scale_inv"
    tiny.edit_tensors(release, lambda tensors: tensors | {name: torch.full((1, 1), value)})
    with pytest.raises(OrcaError, match=f"model.safetensors: {name}"):
        convert(release, out)
    assert not (out / "config.json").exists()


@pytest.mark.parametrize("expert", [0, 5, 11])
def test_a_missing_expert(release, expert):
    tiny.edit_tensors(release, lambda tensors: {k: v for k, v in tensors.items() if EXPERT.format(expert) not in k})
    with pytest.raises(OrcaError, match=f"expert {expert} is missing.*{EXPERT.format(expert)}"):
        plan(release)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard(release, indexed):
    tiny.reshard(release)
    (release / "model-00003-of-00003.safetensors").unlink()
    if not indexed:
        (release / INDEX).unlink()
    with pytest.raises(OrcaError, match="model-00003-of-00003"):
        plan(release)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], r"model\.\S+ is cut short"),
        (lambda data: data[:100], "truncated inside its header"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: (1 << 40).to_bytes(8, "little") + data[8:], "over 100,000,000 bytes"),
    ],
)
def test_a_damaged_shard_gets_one_line_from_the_command(release, out, cli, damage, message):
    shard = release / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    error = cli("convert", release, "-o", out, code=1).stderr
    assert error.startswith("Error: model.safetensors") and error.count("\n") == 1
    with pytest.raises(OrcaError, match=message):
        plan(release)
    assert not out.exists()


@pytest.mark.parametrize("target", ["../other.safetensors", "/other.safetensors", "sub/../../other.safetensors"])
def test_an_index_that_points_outside_is_refused(release, target):
    (release / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": target}}))
    with pytest.raises(OrcaError, match="outside the folder"):
        plan(release)


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not valid JSON"), ("[]", "not the expected form"), ("{}", "no model_type")]
)
def test_a_bad_config(release, text, message):
    (release / "config.json").write_text(text)
    with pytest.raises(OrcaError, match=message):
        plan(release)


def test_a_folder_as_people_really_have_it_converts_the_same(release, tmp_path):
    convert(release, tmp_path / "clean")
    tiny.reshard(release)
    messy = tmp_path / "my models [v2] é" / "release"
    (messy / "original").mkdir(parents=True)
    for path in release.iterdir():
        (messy / path.name).symlink_to(path)
    for junk in (
        ".DS_Store",
        "._model-00001-of-00003.safetensors",
        "._tokenizer.json",
        "consolidated.safetensors",
        "token.txt",
        "wandb_config.json",
        "license_key.txt",
        "notes.model",
        "notes.py",
        "original/model.safetensors",
    ):
        (messy / junk).write_text("junk")
    (release / "config.json").write_bytes(
        b"\xef\xbb\xbf" + (release / "config.json").read_bytes().replace(b"\n", b"\r\n")
    )
    for number in range(2):
        convert(f"{messy}/", tmp_path / str(number))
        found, clean = contents(tmp_path / str(number)), contents(tmp_path / "clean")
        assert found | {"orcasaq.json": b""} == clean | {"orcasaq.json": b""}
        (messy / INDEX).unlink(missing_ok=True)


def test_names_from_a_checkpoint_stay_text(release, cli):
    tiny.edit_tensors(release, lambda tensors: tensors | {"mtp.[red]\x1b[2J": torch.ones(1)})
    assert r"mtp.[red]\x1b[2J" in cli("plan", release).stdout


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 20) | st.integers() | st.floats() | st.sampled_from(["F32", "U8", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
)


@settings(derandomize=True, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["dtype", "shape", "data_offsets", "entry", "byte"]),
    JSON,
    st.integers(0, 120),
    st.integers(0, 255),
)
def test_fuzzed_headers_are_refused_or_read_as_safetensors_reads_them(tmp_path, field, value, position, byte):
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = {"a": value if field == "entry" else entry | {field: value} if field in entry else entry}
    text = json.dumps(header | {"b": {"dtype": "U8", "shape": [4], "data_offsets": [16, 20]}}).encode()
    data = bytearray(len(text).to_bytes(8, "little") + text + bytes(20))
    if field == "byte":
        data[position] = byte
    shutil.rmtree(tmp_path / "fuzz", ignore_errors=True)
    (tmp_path / "fuzz").mkdir()
    (tmp_path / "fuzz/x").write_bytes(data)
    try:
        found = read_header(Folder(tmp_path / "fuzz"), "x")
    except OrcaError:
        return
    with safe_open(tmp_path / "fuzz/x", "np") as reference:
        assert {tensor.name: list(tensor.shape) for tensor in found} == {
            name: reference.get_slice(name).get_shape() for name in reference.offset_keys()
        }


def test_a_missing_layer(release):
    tiny.edit_tensors(release, lambda tensors: {k: v for k, v in tensors.items() if "layers.1." not in k})
    with pytest.raises(OrcaError, match="layer 1 of 2 is missing"):
        plan(release)


def test_only_the_language_models_extra_layers_are_dropped(release):
    extra = ("speech_encoder.layers.5.norm.weight", "model.altup.correct_output_scale", "model.layers.2.enorm.weight")
    tiny.edit_tensors(release, lambda tensors: tensors | {name: torch.ones(4) for name in extra})
    assert [dropped["tensors"] for dropped in plan(release)["dropped"]] == [["model.layers.2.enorm.weight"]]


def test_shards_numbered_without_padding_need_no_index(release):
    expected = plan(release)["builds"]
    for file in set(tiny.reshard(release, 12).values()):
        (release / file).rename(release / re.sub("-0+", "-", file))
    (release / INDEX).unlink()
    assert plan(release)["builds"] == expected


def index_of_other_shards(release):
    files = tiny.reshard(release)
    stale = {name: file.replace("of-00003", "of-00009") for name, file in files.items()}
    (release / INDEX).write_text(json.dumps({"weight_map": stale}))


def shards_of_an_earlier_save(release):
    tiny.reshard(release)
    (release / "model-00001-of-00002.safetensors").write_text("junk")


LEFTOVERS = {
    "an index of other shards": index_of_other_shards,
    "an index from before merging": lambda release: (release / INDEX).write_text('{"weight_map": {"a": "b"}}'),
    "shards of an earlier save": shards_of_an_earlier_save,
    "null sections": lambda release: tiny.edit_config(release, text_config=None, vision_config=None, auto_map=None),
    "a null quantization_config": lambda release: tiny.edit_config(release, quantization_config=None),
    "a null quantization": lambda release: tiny.edit_config(release, quantization=None),
    "the FP8 original's settings": lambda release: tiny.edit_config(
        release, quantization_config=fp8_settings((128, 128))
    ),
    "the NVFP4 original's settings": lambda release: (release / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "NVFP4"}}'
    ),
}


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_a_leftover_or_a_null_changes_nothing(releases, tmp_path, out, leftover):
    release = shutil.copytree(releases(fp8=False), tmp_path / "release")
    convert(release, tmp_path / "clean")
    LEFTOVERS[leftover](release)
    convert(release, out)
    assert contents(out)["model.safetensors"] == contents(tmp_path / "clean")["model.safetensors"]


def test_an_index_that_may_be_stale_is_named(release):
    files = tiny.reshard(release)
    (release / INDEX).write_text(json.dumps({"weight_map": files | {"gone": files["lm_head.weight"]}}))
    with pytest.raises(OrcaError, match=f"lacks gone, which {INDEX} lists.*remove the index"):
        plan(release)


def test_two_sets_of_weights_are_named(release, releases):
    tiny.reshard(release)
    shutil.copy(releases() / "model.safetensors", release)
    with pytest.raises(OrcaError, match=f"two sets of weights: model.safetensors, and the shards in {INDEX}"):
        plan(release)
