"""Layouts that come from the runtime's own loader."""

import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
from helpers import contents, convert, mlx_logits, mlx_tensors, plan, write_policy
from mlx_lm.utils import load_model
from safetensors import safe_open

import orcasaq
from orcasaq import OrcaError
from orcasaq.artifact.manifest import read_manifest
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.planning.tracing import tracer
from orcasaq.planning.tracing.arranging import arrange
from orcasaq.rounding.importance import find_gain, importance
from orcasaq.runtimes.probe.forward import run_forward
from orcasaq.runtimes.probe.misreading import first_misread
from tools.sweep import architecture_replica, line_replica


@pytest.fixture
def by_rules(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text("trace: never")
    return path


def format_tag(build):
    return safe_open(build / "model.safetensors", "np").metadata()["format"]


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe", "granitemoe", "mixtral"]
)
def test_a_trace_and_the_rules_give_the_same_model(releases, tmp_path, out, by_rules, family):
    convert(releases(family), out, 8)
    convert(releases(family), tmp_path / "rules", 8, family=by_rules)
    assert (format_tag(out), format_tag(tmp_path / "rules")) == ("mlx", "pt")
    assert np.allclose(mlx_logits(out), mlx_logits(tmp_path / "rules"), atol=1e-5)


def test_mistral_small_4_loads_in_both_runtimes_without_a_trace(releases, out, by_rules):
    orcasaq.convert(releases("mistral3"), out, family=by_rules, progress=False)
    assert [record.loads for record in read_manifest(out).checked] == [True, True]


def test_a_vision_model_has_the_names_of_mlx_vlm_and_is_checked_in_both_runtimes(releases, out):
    orcasaq.convert(releases("qwen3_vl_moe"), out, progress=False)
    assert {name.split(".")[0] for name in mlx_tensors(out)} == {"language_model", "vision_tower"}
    checked = read_manifest(out).checked
    assert {record.name for record in checked if record.loads and record.version} == {"mlx-lm", "mlx-vlm"}


def test_a_vision_tower_is_not_lost_for_want_of_mlx_vlm(releases, out, tmp_path, monkeypatch):
    traced = tracer._traced_layout

    def without_mlx_vlm(inventory, runtime, *rest):
        if runtime == "mlx-vlm":
            raise tracer._Unknown("No module named 'mlx_vlm'")
        return traced(inventory, runtime, *rest)

    monkeypatch.setattr(tracer, "_traced_layout", without_mlx_vlm)
    monkeypatch.setattr("orcasaq.planning.planner.find_spec", lambda _: None)
    monkeypatch.setattr("orcasaq.planning.families.family.Family.has_rules", False)
    with pytest.raises(orcasaq.OrcaError, match=r"vision tower.*`vlm` extra"):
        convert(releases("qwen3_vl_moe"), out)
    (tmp_path / "text.yaml").write_text("model_types: [qwen3_vl_moe]\nruntimes: [mlx-lm]")
    convert(releases("qwen3_vl_moe"), out, family=tmp_path / "text.yaml")
    assert not any("vision" in name for name in mlx_tensors(out))


def test_a_trace_of_the_first_experts_holds_for_all(release, tmp_path, out, monkeypatch):
    convert(release, tmp_path / "all")
    monkeypatch.setattr(tracer, "TRACED_EXPERTS", 4)
    convert(release, out)
    assert b'"experts":4' in contents(out)["orcasaq-layout.json"]
    assert contents(out)["model.safetensors"] == contents(tmp_path / "all")["model.safetensors"]
    orcasaq.verify(out, release)


def test_a_traced_build_is_verified_without_a_runtime(releases, out, monkeypatch):
    convert(releases("qwen3_5_moe"), out)
    monkeypatch.setattr(tracer, "_ask", None)
    (result,) = orcasaq.verify(out, releases("qwen3_5_moe"))
    assert result.ok and not any("Not compared" in note for note in result.notes)


def test_a_weight_whose_type_the_runtime_borrows_stays_float(replicas):
    source = architecture_replica("ergo", replicas).source
    (build,) = plan(source)["builds"]
    (remark,) = [remark for remark in build["remarks"] if "take its packed weight" in remark["reason"]]
    assert {name.split(".")[-2] for name in remark["tensors"]} == {"wo", "output"}


class Borrower(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use
        self.first = nn.QuantizedLinear(64, 64)
        self.second = nn.QuantizedLinear(64, 64)

    def __call__(self, tokens):
        return self.use(self, mx.zeros((*tokens.shape, 64)))


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda model, x: model.second(model.first(x)), None),
        (lambda model, x: x.astype(model.second.weight.dtype).astype(mx.float32), "second"),
        (lambda model, x: x if model.first.weight.dtype == mx.uint32 else x.astype(model.first.weight.dtype), None),
        (lambda model, x: x.astype(model.first.scales.dtype) * model.first.weight.shape[0], None),
        (lambda model, x: mx.issubdtype(model.first.weight.dtype, mx.floating) or x, None),
        (
            lambda model, x: (
                mx.issubdtype(model.first.weight.dtype, mx.floating) or x.astype(model.second.weight.dtype)
            ),
            "second",
        ),
    ],
)
def test_only_a_cast_to_a_packed_weights_type_is_a_misreading(use, expected):
    assert first_misread(Borrower(use)) == expected
    assert run_forward(Borrower(use)).error is None


def test_the_forward_pass_refuses_a_plan_that_packs_such_a_weight(replicas, monkeypatch):
    def arrange_blindly(trace, *rest):
        tensors = [tensor.model_copy(update={"misread_when_packed": False}) for tensor in trace.tensors]
        return arrange(trace.model_copy(update={"tensors": tensors}), *rest)

    monkeypatch.setattr("orcasaq.planning.layout.arrange", arrange_blindly)
    with pytest.raises(OrcaError, match=r"would not load this build.*(o_proj|lm_head)"):
        orcasaq.plan(architecture_replica("ergo", replicas).source)


def test_a_float32_router_is_narrowed_where_the_runtime_would_spread_its_type(replicas, tmp_path, out):
    source = shutil.copytree(line_replica("kimi_k3-mxfp4", replicas).source, tmp_path / "source")
    tiny.edit_tensors(
        source, lambda found: {k: v.float() if k.endswith(".gate.weight") else v for k, v in found.items()}
    )
    convert(source, out)
    model, _ = load_model(out)
    assert model(mx.array([[1, 2, 3]])).dtype == mx.bfloat16


def test_norms_of_zeros_convert_where_the_runtime_adds_1_as_it_runs(replicas, tmp_path, out):
    source = shutil.copytree(line_replica("qwen4_exp-fp8", replicas).source, tmp_path / "source")
    tiny.edit_tensors(source, lambda found: {k: v * 0 if "hc_norm" in k else v for k, v in found.items()})
    convert(source, out)
    assert not any(value.any() for name, value in mlx_tensors(out).items() if "hc_norm" in name)


def test_joined_siblings_need_one_width_and_get_one_override(replicas, tmp_path):
    source = architecture_replica("inkling_mm_model", replicas).source
    (build,) = plan(source, 4, write_policy(tmp_path, {"role": "attention", "bits": 8}))["builds"]
    assert any(".qkv" in path for path in build["quantization"])
    with pytest.raises(OrcaError, match="need one width"):
        plan(source, 4, write_policy(tmp_path, {"pattern": "*.wq_du", "bits": 8}))


def test_a_trace_that_fails_is_reported_and_the_rules_take_over(release, monkeypatch):
    monkeypatch.setattr(tracer, "_ask", lambda _: {"outcome": "unfit", "detail": "no reason"})
    assert any("family's rules" in note and "mlx-lm: no reason" in note for note in plan(release)["notes"])


def test_norms_that_may_hold_gain_minus_1_dont_steer_search_in_a_traced_only_type(releases, tmp_path):
    release = shutil.copytree(releases("llama"), tmp_path / "release")
    tiny.edit_tensors(release, lambda found: {k: v - 1 if "norm" in k else v for k, v in found.items()})
    family = tmp_path / "family.yaml"
    family.write_text("trace: always")
    layout = make_plan(Request(release, family=family)).layout
    query = next(tensor for tensor in layout.tensors if tensor.leaf == "q_proj")
    assert find_gain(layout, query)
    assert (importance(layout, query) == 1).all()
