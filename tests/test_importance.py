"""The search weights each column by the gain of the norm that feeds it."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny
import torch
from helpers import convert, mlx_tensors

from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.rounding.importance import find_gain, importance

MLP_NORM = "post_attention_layernorm"


def norms_by_module(source, layer):
    layout = make_plan(Request(source)).layout
    found = {}
    for whole in layout.tensors:
        for tensor in layout.split(whole):
            if tensor.layer == layer and tensor.is_matrix and (norm := find_gain(layout, tensor)):
                found[tensor.path.split(".", 3)[3]] = norm.name.split(".", 3)[3].removesuffix(".weight")
    return found


def test_each_matrix_finds_the_norm_that_feeds_it(releases):
    assert norms_by_module(releases(), 1) == {
        "self_attn.q_a_proj": "input_layernorm",
        "self_attn.kv_a_proj_with_mqa": "input_layernorm",
        "self_attn.q_b_proj": "self_attn.q_a_layernorm",
        "self_attn.unembed_out": "self_attn.kv_a_layernorm",
        "mlp.switch_mlp.gate_proj": MLP_NORM,
        "mlp.switch_mlp.up_proj": MLP_NORM,
        "mlp.shared_experts.gate_proj": MLP_NORM,
        "mlp.shared_experts.up_proj": MLP_NORM,
    }
    twins = norms_by_module(releases("longcat_flash"), 0)
    assert (twins["mlps.1.up_proj"], twins["mlp.switch_mlp.up_proj"]) == (f"{MLP_NORM}.1", f"{MLP_NORM}.0")


@pytest.mark.parametrize(
    ("family", "norm"), [("qwen3_moe", "model.norm.weight"), ("glm5_next", "model.language_model.norm.weight")]
)
def test_the_head_is_fed_by_the_final_norm(releases, family, norm):
    layout = make_plan(Request(releases(family))).layout
    assert find_gain(layout, layout.head).name == norm


@pytest.mark.parametrize(("family", "stored_minus"), [("qwen3_moe", 0), ("qwen3_next", 1)])
def test_importance_is_the_cube_of_the_gain(releases, family, stored_minus):
    layout = make_plan(Request(releases(family))).layout
    tensor = next(each for each in layout.tensors if each.path == "model.layers.1.mlp.switch_mlp.up_proj")
    stored = tiny.load_file(releases(family) / "model.safetensors")[f"model.layers.1.{MLP_NORM}.weight"]
    cubes = (stored.float() + stored_minus).abs() ** 3
    np.testing.assert_allclose(importance(layout, tensor), cubes / cubes.mean() + 1e-3, rtol=1e-5)


@pytest.mark.parametrize("rounding", ["search", "calibrated"])
def test_loud_columns_are_rounded_more_finely(releases, tmp_path, out, monkeypatch, rounding):
    def make_loud(tensors):
        tensors[f"model.layers.1.{MLP_NORM}.weight"][::16] *= 20
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100  # Calibration never sees this expert.

    monkeypatch.setattr("firefly_bridge.calibrate.calibrator.CALIBRATION_TOKENS", 300)
    source = shutil.copytree(releases(fp8=False), tmp_path / "source")
    tiny.edit_tensors(source, make_loud)
    convert(source, out, rounding=rounding)
    packed = [
        mlx_tensors(out)[f"model.layers.1.mlp.switch_mlp.up_proj.{field}"][5]
        for field in ("weight", "scales", "biases")
    ]
    rounded = torch.tensor(mx.dequantize(*packed, 64, 4).tolist())
    exact = tiny.load_file(source / "model.safetensors")["model.layers.1.mlp.experts.5.up_proj.weight"]
    errors = (rounded - exact).square().mean(0)
    assert errors[::16].mean() < 0.5 * errors.median()
