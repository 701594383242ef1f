"""A build computes what its source computes, in 16 bits, and holds nothing else."""

import json
import shutil

import mlx.core as mx
import pytest
import tiny
import torch
import transformers
from helpers import (
    IDS,
    config_of,
    contents,
    convert,
    mlx_logits,
    mlx_tensors,
    plan,
    torch_logits,
    typical_error,
    write_policy,
)
from mlx_lm.utils import load_model

import orcasaq
from orcasaq import OrcaError
from orcasaq.artifact.manifest import read_manifest
from orcasaq.source.folder import Folder
from tools.synthetic import write_release

EMBEDDING = "model.embed_tokens.weight"


def copy_of(releases, tmp_path, family, fp8=True):
    return shutil.copytree(releases(family, fp8), tmp_path / "source")


def cast(folder, dtype, wanted=lambda name: True):
    def change(tensors):
        return {k: v.to(dtype) if v.dtype == torch.bfloat16 and wanted(k) else v for k, v in tensors.items()}

    tiny.edit_tensors(folder, change)


def computes_in(build):
    return load_model(build)[0](mx.array(IDS)).dtype


def test_a_stored_head_that_differs_is_kept_although_the_config_says_tied(releases, tmp_path, out):
    source = copy_of(releases, tmp_path, "qwen3_moe", fp8=False)
    tiny.edit_config(source, tie_word_embeddings=True)
    expected = torch_logits(transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    assert any("lm_head differs" in note for note in convert(source, out, 8)["notes"])
    assert typical_error(mlx_logits(out), expected) < 0.025
    orcasaq.verify(out, source)


def test_a_stored_head_that_equals_the_embedding_is_dropped(releases, tmp_path, out):
    source = copy_of(releases, tmp_path, "qwen3")
    tiny.edit_tensors(source, lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert convert(source, out)["dropped"][0]["tensors"] == ["lm_head.weight"]
    assert config_of(out)["tie_word_embeddings"] is True


def test_a_stored_head_that_differs_between_the_samples_is_kept_if_it_is_on_disk(releases, tmp_path, out, monkeypatch):
    monkeypatch.setattr("orcasaq.planning.tied_head._SAMPLE_BYTES", 256)
    source = copy_of(releases, tmp_path, "qwen3")
    tiny.edit_tensors(
        source, lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING].index_fill(0, torch.tensor(3), 1)}
    )
    with monkeypatch.context() as patch, pytest.raises(OrcaError, match=r"lm_head\.weight differs from .* Download"):
        patch.setattr(Folder, "local_path", lambda *_: None)  # As if it were streamed.
        convert(source, out)
    assert not (out / "config.json").exists()
    assert any("lm_head differs" in note for note in convert(source, out, force=True)["notes"])
    orcasaq.verify(out, source)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_moe", "qwen3_next", "mixtral", "mimo_v2_flash", "qwen2_moe"])
@pytest.mark.parametrize("fp8", [True, False])
def test_a_source_in_float32_computes_in_16_bits(releases, tmp_path, out, family, fp8):
    source = copy_of(releases, tmp_path, family, fp8)
    cast(source, torch.float32)
    convert(source, out)
    assert computes_in(out) == mx.bfloat16
    orcasaq.verify(out, source)


@pytest.mark.parametrize(
    ("dtype", "wanted", "expected"),
    [
        (torch.float16, lambda name: True, mx.float16),
        (torch.float16, lambda name: "embed" in name, mx.bfloat16),
        (torch.float16, lambda name: "mlp.gate" in name, mx.bfloat16),
        (torch.float32, lambda name: name.endswith("0.input_layernorm.weight"), mx.bfloat16),
    ],
)
def test_a_build_has_one_16_bit_type(release, releases, tmp_path, out, dtype, wanted, expected):
    cast(release, dtype, wanted)
    convert(release, out, 8)
    assert {value.dtype for value in mlx_tensors(out).values() if value.dtype.size == 2} == {expected}
    assert computes_in(out) == expected
    assert typical_error(mlx_logits(out), torch_logits(tiny.make_model("deepseek_v3"))) < 0.1
    orcasaq.verify(out, release)


def test_routers_and_their_like_stay_exact(releases, tmp_path, out):
    def add_precision(tensors):
        return {k: v.float() * 1.0001 if v.dtype == torch.bfloat16 else v for k, v in tensors.items()}

    source = copy_of(releases, tmp_path, "glm5_next")
    tiny.edit_tensors(source, add_precision)
    convert(source, out)
    built = mlx_tensors(out)
    exact = ("mlp.gate.", ".indexer.", ".hc_", "A_log", "dt_bias")
    for name, value in tiny.load_file(source / "model.safetensors").items():
        if value.dtype == torch.float32 and name in built:
            is_exact = any(part in name for part in exact)
            assert built[name].dtype == (mx.float32 if is_exact else mx.bfloat16), name
            assert built[name].tolist() == (value if is_exact else value.bfloat16()).tolist(), name


def test_a_value_that_the_16_bit_type_cant_hold_is_refused(release, out):
    cast(release, torch.float16)
    tiny.edit_tensors(release, lambda tensors: tensors | {"model.norm.weight": torch.full((128,), 1e5)})
    with pytest.raises(OrcaError, match=r"model\.norm\.weight holds values too large for F16"):
        convert(release, out)


def test_experts_that_get_no_role_are_refused_unless_the_policy_keeps_them(releases, tmp_path):
    source = copy_of(releases, tmp_path, "granitemoe", fp8=False)
    tiny.edit_config(source, model_type="brand_new_moe")
    with pytest.raises(OrcaError, match=r"would stay float, such as .*input_linear.* \(experts under a name"):
        plan(source)
    assert plan(source, policy=write_policy(tmp_path, {"pattern": "*put_linear", "keep_float": True}))


def test_a_plan_that_leaves_most_parameters_float_is_refused_unless_told_to(releases, tmp_path):
    def unencode_the_mlps(tensors):
        kept = {name: value for name, value in tensors.items() if ".mlp." not in name}
        return tiny.load_file(releases(fp8=False) / "model.safetensors") | kept

    source = copy_of(releases, tmp_path, "deepseek_v3")
    tiny.edit_tensors(source, unencode_the_mlps)
    with pytest.raises(OrcaError, match=r"\d\d% of the parameters would stay float.*switch_mlp.*not quantized"):
        plan(source, policy="orcasaq")
    for setting in ("keep_float", "include_float"):
        assert plan(source, policy=write_policy(tmp_path, {"role": "routed", setting: True}))


def test_a_large_vocabulary_is_no_reason_to_refuse(tmp_path):
    write_release(tmp_path / "source", 1, 2, hidden=128, inner=128, vocab=50_000)
    assert plan(tmp_path / "source", policy="orcasaq")["builds"][0]["bits_per_weight"] > 12


def test_unchecked_loading_is_said_last_and_is_in_the_manifest(release, out, cli):
    tiny.edit_config(release, model_type="brand_new_moe")
    assert cli("convert", release, "-o", out).stderr.splitlines()[-1].startswith("Warning: Loading is unchecked")
    assert read_manifest(out).runtime is None
    assert "Loading is unchecked" in orcasaq.verify(out)[0].notes[0]


@pytest.mark.parametrize("file", ["LICENSE", "chat_template.jinja", "additional_chat_templates/a.jinja", "README.md"])
def test_a_side_file_that_links_out_of_the_folder_is_refused(release, tmp_path, out, file):
    (tmp_path / "id_rsa").write_text("secret")
    (tmp_path / "LICENSE").symlink_to(tmp_path / "id_rsa")
    (release / file).parent.mkdir(exist_ok=True)
    (release / file).symlink_to(tmp_path / "LICENSE")
    with pytest.raises(OrcaError, match=f"{file} links out of the source folder"):
        convert(release, out)
    assert not out.exists()


def test_links_within_the_folder_into_the_hub_cache_or_to_the_same_name_are_followed(release, tmp_path, out):
    targets = {
        "LICENSE": tmp_path / "models--a--b/blobs/12ab",
        "NOTICE": tmp_path / "x/NOTICE",
        "USE_POLICY.md": release / "terms",
    }
    for name, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(name)
        (release / name).symlink_to(target)
    convert(release, out)
    assert all((out / name).read_text() == name for name in targets)


def test_local_paths_are_taken_out_of_configs(release, out):
    home = "/home/someone/models"
    tiny.edit_config(
        release, name_or_path="runs/someone", towers=[{"name_or_path": home, "tower": f"{home}/clip"}], stop="/s"
    )
    tokenizer = json.loads((release / "tokenizer_config.json").read_text())
    tokenizer |= {"extra_special_tokens": ["/a/b"], "chat_template": "/x/{{ y }}"}
    private = {"name_or_path": r"C:\Users\someone\m", "tokenizer_file": "~/someone/tokenizer.json"}
    (release / "tokenizer_config.json").write_text(json.dumps(tokenizer | private))
    (release / "chat_template.json").write_text(json.dumps({"chat_template": "x"} | private))
    (release / "README.md").write_text(f"---\nlicense_link: {home}/LICENSE\n---")
    tiny.edit_config(release, base_model_name_or_path="/someone", command=f"train --data {home}/a --on /home/someone/b")
    convert(release, out)
    assert not any(b"someone" in data for data in contents(out).values())
    assert (config_of(out)["towers"], config_of(out)["stop"]) == ([{"tower": "clip"}], "/s")
    assert json.loads((out / "tokenizer_config.json").read_text()) == tokenizer
