"""Each family goes from a tiny FP8 release to logits in the real runtime."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny
import torch
from helpers import config_of, convert, mlx_logits, mlx_tensors, plan, torch_logits, typical_error
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes
from safetensors.torch import load_file, save_file

import orcasaq
from orcasaq.planning.planner import make_plan, with_loading_checked
from orcasaq.planning.request import Request
from orcasaq.runtimes import process
from tools.encode_fp8 import decode_fp8, encode_release


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_logits_match_transformers(family, releases, tmp_path):
    release = shutil.copytree(releases(family), tmp_path / "release")
    expected = torch_logits(tiny.decoded_twin(release, family))
    summary = orcasaq.convert(release, tmp_path / "out", "8,4", progress=False)
    assert "Names and shapes match" in summary["notes"][-1]
    assert any("was traced" in note for note in summary["notes"]) == (family != "glm5_next")
    assert typical_error(mlx_logits(tmp_path / "out/8bit"), expected) < 0.025
    # Random models magnify rounding, so the 4-bit build is held against transformers on its own rounded weights.
    rounded = torch_logits(tiny.twin_of_build(tmp_path / "out/4bit", release, family))
    assert typical_error(rounded, expected) > 0.05
    assert typical_error(mlx_logits(tmp_path / "out/4bit"), rounded) < 0.01
    orcasaq.verify(tmp_path / "out", release)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_vision_language_builds_also_load_in_mlx_vlm(family, releases, out):
    convert(releases(family), out)
    assert typical_error(mlx_logits(out, runtime="mlx-vlm"), mlx_logits(out)) < 0.01


def test_kimi_k2_is_deepseek_v3_by_another_name(release, releases, out):
    tiny.edit_config(release, model_type="kimi_k2")
    convert(release, out, 8)
    assert "model.layers.0.self_attn.embed_q.scales" in mlx_tensors(out)
    assert typical_error(mlx_logits(out), torch_logits(tiny.make_model("deepseek_v3"))) < 0.1


RUNTIME_ONLY = {
    "step3p5": {
        "num_attention_groups": 2,
        "head_dim": 64,
        "moe_num_experts": 12,
        "moe_top_k": 3,
        "moe_intermediate_size": 64,
        "share_expert_dim": 64,
        "moe_layers_enum": "1",
    },
    "bailing_moe": tiny.MOE
    | {
        "num_experts": 12,
        "num_shared_experts": 1,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "first_k_dense_replace": 1,
        "topk_group": 1,
        "use_qk_norm": True,
    },
}
RELEASE_NAMES = {
    "step3p5": {
        ".mlp.switch_mlp.": ".moe.",
        ".mlp.gate.gate.": ".moe.gate.",
        ".mlp.gate.router": ".moe.router",
        ".mlp.share_": ".share_",
    },
    "bailing_moe": {".gate.gate_proj.": ".gate."},
}


@pytest.mark.parametrize("family", RUNTIME_ONLY)
def test_logits_match_the_runtimes_float_load_where_transformers_lacks_the_family(family, tmp_path, out):
    config = tiny.BASE | RUNTIME_ONLY[family] | {"model_type": family}
    model, arguments = _get_classes(config)
    tensors = {}
    torch.manual_seed(0)
    for name, value in tree_flatten(model(arguments.from_dict(config)).parameters()):
        for old, new in RELEASE_NAMES[family].items():
            name = name.replace(old, new)
        spread = 0.25 if value.ndim == 1 else 0.7 * value.shape[-1] ** -0.5
        random = (torch.randn(value.shape) * spread + ("norm" in name and family != "step3p5")).bfloat16()
        if "switch_mlp" in name:
            tensors |= {name.replace("switch_mlp", f"experts.{n}"): expert.clone() for n, expert in enumerate(random)}
        else:
            tensors[name] = random
    floats = tmp_path / "floats"
    floats.mkdir()
    (floats / "config.json").write_text(json.dumps(config))
    save_file(tensors, floats / "model.safetensors")
    encode_release(str(floats), tmp_path / "release")
    save_file(decode_fp8(load_file(tmp_path / "release/model.safetensors")), floats / "model.safetensors")
    orcasaq.convert(tmp_path / "release", out, "8,4", progress=False)
    assert typical_error(mlx_logits(out / "8bit"), mlx_logits(floats)) < 0.025
    assert config_of(out / "4bit")["quantization"]["model.layers.1.mlp.switch_mlp.down_proj"]["bits"] == 5
    orcasaq.verify(out, tmp_path / "release")


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe"])
def test_mtp_tensors_are_dropped_and_dont_disturb_the_norm_shift(family, releases, tmp_path, out):
    release = shutil.copytree(releases(family), tmp_path / "release")
    tiny.edit_tensors(release, lambda tensors: tensors | {"mtp.norm.weight": torch.ones(128)})
    assert convert(release, out, 8)["dropped"][0]["tensors"] == ["mtp.norm.weight"]
    assert typical_error(mlx_logits(out), torch_logits(tiny.make_model(family))) < 0.12


def test_override_keys_are_the_runtimes_module_paths(releases):
    keys = plan(releases("qwen3_5_moe"))["builds"][0]["quantization"]
    assert keys["language_model.model.layers.0.mlp.switch_mlp.down_proj"] == {"group_size": 64, "bits": 5}
    assert not any("shared_expert_gate" in key or key.startswith("model.") for key in keys)


def test_an_architecture_the_runtime_lacks_converts_and_says_so(release, out):
    tiny.edit_config(release, model_type="brand_new_moe")
    assert "Loading is unchecked" in orcasaq.convert(release, out, progress=False)["notes"][-1]
    assert mlx_tensors(out)["model.layers.1.mlp.switch_mlp.up_proj.weight"].shape == (12, 64, 16)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import a_missing_library", "exit code 1, after ModuleNotFoundError: No module named 'a_missing_library'"),
        ("import os; os.kill(os.getpid(), 9)", "Killed"),
    ],
)
def test_a_runtime_that_crashes_is_reported_with_its_cause(release, monkeypatch, code, cause):
    planned = make_plan(Request(release))
    monkeypatch.setattr(process, "_START", code)
    monkeypatch.setattr(process, "_probe", process._Probe())
    assert cause in with_loading_checked(planned, runtime_check=True).warnings[-1]


def test_a_mismatch_stops_before_any_output_and_a_family_file_mends_it(release, releases, tmp_path, out):
    tiny.edit_tensors(release, lambda tensors: {k.replace(".experts.", ".routed."): v for k, v in tensors.items()})
    with pytest.raises(orcasaq.OrcaError, match=r"mlx-lm would not load.*routed"):
        orcasaq.convert(release, out)
    assert not out.exists()
    (tmp_path / "family.yaml").write_text("rename: {'\\.routed\\.': .experts.}\nsplit_latent: true\n")
    orcasaq.convert(release, out, family=tmp_path / "family.yaml", rounding="nearest", progress=False)
    convert(releases(), tmp_path / "clean", rounding="nearest")
    assert np.array_equal(mlx_logits(out), mlx_logits(tmp_path / "clean"))
    orcasaq.verify(out, release)


def test_a_norm_shift_that_generic_rules_would_miss_is_caught(releases, tmp_path):
    (tmp_path / "family.yaml").write_text("add_one: nothing\n")
    with pytest.raises(orcasaq.OrcaError, match=r"shifts .* tensors.*add_one"):
        orcasaq.plan(releases("qwen3_next"), family=tmp_path / "family.yaml")


def test_code_in_a_checkpoint_is_never_run(release, tmp_path, out):
    (release / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_config(release, model_file="custom.py", auto_map={"AutoConfig": "custom.Config"})
    assert "unchecked" in orcasaq.convert(release, out, progress=False)["notes"][-1]
    assert not (tmp_path / "ran").exists()


def test_scales_are_bf16_so_the_runtime_stays_in_bf16(releases, out):
    from mlx_lm import load

    convert(releases("granitemoe"), out)
    model, tokenizer = load(str(out))
    assert model(mx.array([tokenizer.encode("hello")])).dtype == mx.bfloat16


def test_the_runtime_that_loads_a_build_is_the_one_recorded(tmp_path, out):
    model = tiny.make_model("glm_moe_dsa", indexer_types=["full", "shared"])  # As in GLM-5.2.
    note = orcasaq.convert(tiny.save(model, tmp_path / "release"), out, progress=False)["notes"][-1]
    assert "match what mlx-vlm expects" in note and "mlx-lm would not load" in note
    assert json.loads((out / "orcasaq.json").read_text())["runtime"] == "mlx-vlm"


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({"hidden_size": "wide"}, "can't set up"),
        ({"kv_lora_rank": 64}, "would not load"),
        ({"num_hidden_layers": 2, "first_k_dense_replace": 2}, "would not load"),
    ],
)
def test_a_config_that_the_runtime_cant_read_is_told_from_weights_that_it_rejects(release, change, outcome):
    tiny.edit_config(release, **change)
    try:
        said = orcasaq.plan(release)["notes"][-1]
    except orcasaq.OrcaError as error:
        said = str(error)
    assert f"mlx-lm {outcome}" in said


@pytest.mark.parametrize(("own_template", "opening"), [(None, "Assistant"), ("Mine", "Mine")])
def test_deepseek_v32_is_prompted_through_a_chat_template(releases, tmp_path, out, own_template, opening):
    from mlx_lm.utils import load_tokenizer

    release = shutil.copytree(releases("deepseek_v32"), tmp_path / "release")
    if own_template:
        (release / "chat_template.jinja").write_text(own_template)
    convert(release, out)
    chat = [{"role": "user", "content": "Hi"}]
    assert opening in load_tokenizer(out).apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
