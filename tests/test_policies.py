"""`balanced`, the default policy, policies that extend others or come from a build, and options that change one."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
import tiny
from helpers import config_of, convert, mlx_logits, mlx_tensors, plan, torch_logits, typical_error, write_policy

import orcasaq
from orcasaq import OrcaError, verify
from orcasaq.planning.policy import load_policy
from tools.sweep.replicas import line_replica


def formats(build):
    found = {}
    for row in build["roles"]:
        if row["bits"]:
            found.setdefault(row["role"], set()).add(row["bits"] if row["mode"] == "affine" else row["mode"])
    return found


def shapes(folder):
    return {name: tensor.shape for name, tensor in mlx_tensors(folder).items()}


def test_only_widths_of_an_fp8_moe_default_to_the_published_method(releases, replicas):
    def default_for(source, **options):
        summary = plan(source, **options)
        return summary["builds"][0]["policy"], [build["policy"] for build in summary["alternatives"]]

    assert default_for(releases(), bits=3) == ("orcasaq", ["balanced"])
    assert default_for(releases(), policy="orcasaq") == ("orcasaq", [])
    assert default_for(releases(), target_size="500kB") == ("balanced-sized", [])
    for source in (releases(fp8=False), releases("llama"), line_replica("kimi_k25-int4", replicas).source):
        assert default_for(source) == ("balanced", [])


def test_balanced_lets_the_bulk_carry_the_saving(releases):
    assert formats(plan(releases(), 3, "balanced")["builds"][0]) == {
        **{f"routed.{part}": {3} for part in ("gate_up", "down")},
        **{f"{role}.{part}": {6} for role in ("shared", "dense") for part in ("gate_up", "down")},
        **{"attention": {6}, "embedding": {5}, "head": {5}},
    }
    dense = formats(plan(releases("llama"))["builds"][0])
    assert dense == {"dense.gate_up": {4}, "dense.down": {5}, "attention": {5}, "embedding": {5}, "head": {5}}


def test_a_head_rule_reaches_a_tied_embedding(releases, tmp_path, out):
    source = releases("qwen3")
    convert(source, out, 8, write_policy(tmp_path, {"role": "head", "include_float": True, "bits": 6}))
    assert config_of(out)["quantization"]["model.embed_tokens"] == {"group_size": 64, "bits": 6}
    assert typical_error(mlx_logits(out), torch_logits(tiny.decoded_twin(source, "qwen3"))) < 0.1


@pytest.mark.parametrize(("layers", "expected"), [(-1, {1}), ("-2--1", {0, 1}), ("1--1", {1}), ([0, -1], {0, 1})])
def test_negative_layers_count_back_from_the_last_that_runs(releases, tmp_path, layers, expected):
    source = shutil.copytree(releases(), tmp_path / "source")
    tiny.edit_tensors(source, tiny.add_mtp_layer)
    policy = write_policy(tmp_path, {"layers": layers, "pattern": "o_proj", "bits": 8})
    overrides = plan(source, policy=policy)["builds"][0]["quantization"].keys() - {"bits", "group_size"}
    assert overrides == {f"model.layers.{layer}.self_attn.o_proj" for layer in expected}


def test_a_policy_extends_a_file_beside_it_and_a_build_keeps_all_of_it(releases, tmp_path, out):
    folder = tmp_path / "policies"
    folder.mkdir()
    (folder / "team.yaml").write_text("extends: orcasaq\ngroup_size: {4: 32}\nrules: [{role: attention, bits: 8}]")
    (folder / "mine.yaml").write_text("extends: team.yaml\nrules: [{role: shared, bits: 3}]")
    (build,) = convert(releases(), out, policy=folder / "mine.yaml")["builds"]
    found = formats(build)
    assert (found["routed.down"], found["attention"], found["shared.down"]) == ({5}, {8}, {3})
    recorded = json.loads((out / "orcasaq.json").read_text())["policy"]
    assert "extends" not in recorded and len(recorded["rules"]) == 4
    assert recorded["group_size"] == {"2": 32, "3": 32, "4": 32}


@pytest.mark.parametrize(
    ("parent", "message"), [("policy.yaml", "extends itself"), ("gone.yaml", "gone.yaml is neither")]
)
def test_a_bad_parent(tmp_path, parent, message):
    with pytest.raises(OrcaError, match=message):
        load_policy(write_policy(tmp_path, extends=parent))


@pytest.mark.parametrize("options", [{"q_bits": 3}, {"quant_predicate": "mixed_3_6"}, {"q_mode": "mxfp4"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_recipe_of_an_mlx_lm_build_is_copied(releases, tmp_path, out, family, options):
    source = releases(family, fp8=False)
    theirs = tmp_path / "theirs"
    mlx_lm.convert(str(source), str(theirs), quantize=True, **options)
    convert(source, out, policy=theirs / "config.json", runtime_check=True)
    assert shapes(out) == shapes(theirs)
    alone = shutil.copy(theirs / "config.json", tmp_path / "downloaded.json")
    assert plan(source, policy=alone)["builds"][0]["quantization"] == config_of(out)["quantization"]


@pytest.mark.parametrize("policy", ["orcasaq", "balanced"])
def test_our_own_recipe_is_copied_from_a_build_or_its_config_alone(releases, tmp_path, out, policy):
    source = releases("glm5_next")
    (built,) = convert(source, out, 3, policy)["builds"]
    alone = shutil.copy(out / "config.json", tmp_path / "config.json")
    for given in (out, str(out / "config.json"), alone):
        (planned,) = plan(source, policy=given)["builds"]
        assert (planned["bits"], planned["quantization"]) == (3, built["quantization"])
    assert plan(source, 5, out)["builds"] == plan(source, 5, policy)["builds"]


def test_a_recipe_for_another_model_or_of_no_build_is_refused(releases, tmp_path, out):
    convert(releases(), out)
    (out / "orcasaq.json").unlink()
    with pytest.raises(OrcaError, match=r"a build of another model: it has .*which the source lacks"):
        plan(releases("llama"), policy=out)
    with pytest.raises(OrcaError, match="is not an MLX build"):
        plan(releases(), policy=releases())
    with pytest.raises(OrcaError, match=r"has no config\.json"):
        plan(releases(), policy=tmp_path)


def test_a_group_size_overrides_the_policys(releases):
    (build,) = plan(releases(), 4, group_size=32)["builds"]
    assert {row["group_size"] for row in build["roles"] if row["bits"]} == {32}
    assert formats(build) == formats(plan(releases(), 4)["builds"][0])


def test_a_mode_is_for_the_matrices_of_its_width(releases, out):
    (build,) = convert(releases(), out, policy="balanced", mode="mxfp4", runtime_check=True)["builds"]
    assert (formats(build)["routed.down"], formats(build)["attention"]) == ({"mxfp4"}, {8})
    twin = tiny.twin_of_build(out, releases(), "deepseek_v3")
    assert typical_error(mlx_logits(out), torch_logits(twin)) < 0.01
    verify(out, releases())


@pytest.mark.parametrize("family", ["deepseek_v3", "glm5_next", "qwen3_next"])
def test_a_float16_build_holds_no_bfloat16_and_agrees(releases, out, family):
    source = releases(family)
    summary = convert(source, out, 8, "balanced", dtype="float16", runtime_check=True)
    assert not any("compute in float32" in note for note in summary["notes"])
    assert {tensor.dtype for tensor in mlx_tensors(out).values()} <= {mx.float16, mx.float32, mx.uint32}
    assert "bfloat16" not in (out / "config.json").read_text()
    assert typical_error(mlx_logits(out), torch_logits(tiny.decoded_twin(source, family))) < 0.05
    verify(out, source)


def test_a_float16_build_still_copies_int4_weights(replicas, out):
    source = line_replica("kimi_k25-int4", replicas).source
    (build,) = convert(source, out, dtype="float16")["builds"]
    assert all(row["copied"] for row in build["roles"] if row["role"].startswith("routed"))
    assert mx.bfloat16 not in {tensor.dtype for tensor in mlx_tensors(out).values()}
    verify(out, source)


def test_a_value_too_large_for_float16_is_refused(release, out):
    tiny.edit_tensors(release, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1e6})
    with pytest.raises(OrcaError, match=r"model\.norm\.weight.*too large for F16"):
        convert(release, out, dtype="float16")


def test_mtp_layers_have_a_row_and_can_be_left_out(releases, tmp_path, out):
    def add_mtp_layer(tensors):
        return tensors | {name.replace("layers.1.", "layers.9."): value.clone() for name, value in tensors.items()}

    source = shutil.copytree(releases("glm5_next"), tmp_path / "source")
    tiny.edit_tensors(source, add_mtp_layer)
    (kept,) = plan(source)["builds"]
    mtp_bytes = sum(row["bytes"] for row in kept["roles"] if row["role"] == "mtp")
    (without,) = convert(source, out, mtp=False, dtype="float16")["builds"]
    assert without["tensor_bytes"] == kept["loaded_bytes"] == kept["tensor_bytes"] - mtp_bytes < kept["tensor_bytes"]
    verify(out, source)
    card = orcasaq.publish(out, "me/x", dry_run=True)["repos"][0]["card"]
    assert "--policy orcasaq --dtype float16 --no-mtp" in card


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_size": 48}, "one of 32, 64, 128"),
        ({"mode": "fp4"}, "mode must be one of"),
        ({"mode": "mxfp4", "bits": 3}, "always has 4 bits"),
        ({"mode": "nvfp4", "group_size": 64}, "groups of 16"),
        ({"mode": "mxfp4", "policy": "2bit-lite"}, "leave out --mode"),
        ({"dtype": "float32"}, "float16 or bfloat16"),
    ],
)
def test_bad_options(releases, arguments, message):
    with pytest.raises(OrcaError, match=message):
        plan(releases(), **arguments)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_manuals_policy_suits_dense_and_sparse_models(releases, tmp_path, family):
    page = (Path(__file__).parents[1] / "docs/policies.md").read_text()
    (tmp_path / "mine.yaml").write_text(page.partition("```yaml")[2].partition("```")[0])
    (build,) = plan(releases(family), policy=tmp_path / "mine.yaml")["builds"]
    assert {row["bits"] for row in build["roles"] if row["role"] == "attention"} == {6, None}
