"""The quick part of `python -m tools.sweep`, and its replicas in every other verb."""

import shutil

import mlx.core as mx
import pytest
import tiny
from helpers import convert, count_writes

import orcasaq
from firefly_bridge import audit, evaluate
from firefly_bridge.calibrate import calibrator
from tools.sweep import Outcome, check_architecture, check_line, judge_build, line_replica

LINES = [
    "deepseek_v4-mxfp4",
    "gemma4-bf16",
    "gpt_oss-mxfp4",
    "hy_v4-mxfp8",
    "inkling2-nvfp4",
    "inkling_mm_model-bf16",
    "kimi_k25-int4",
    "kimi_k3-mxfp4",
    "mimo_v2-fp8",
    "mistral3-nvfp4",
    "muse_spark-bf16",
    "nemotron_h-nvfp4",
    "qwen4_exp-fp8",
]
COPIED = ["deepseek_v4-mxfp4", "inkling2-nvfp4", "laguna-int4"]


@pytest.mark.parametrize("name", LINES)
def test_a_release_line_converts_and_verifies(replicas, name):
    verdict = check_line(name, replicas, 4)
    assert verdict.is_correct, verdict.detail


@pytest.mark.parametrize("model_type", ["dbrx", "ergo", "llama4", "step3p7"])
def test_an_architecture_converts_from_fp8(replicas, model_type):
    verdict = check_architecture(model_type, replicas, 4, fp8=True)
    assert verdict.is_correct, verdict.detail


def test_the_sweep_sees_swapped_experts(replicas, out):
    replica = line_replica("gpt_oss-mxfp4", replicas)
    orcasaq.convert(replica.source, out, progress=False)
    tensors = mx.load(str(out / "model.safetensors"))
    name = next(name for name in tensors if name.endswith("experts.up_proj.weight"))
    tensors[name] = tensors[name][::-1]
    mx.eval(tensors)
    mx.save_safetensors(str(out / "model.safetensors"), tensors)
    assert judge_build(replica, out, 4).outcome is Outcome.WRONG


@pytest.fixture
def measurable(replicas, tmp_path, name):
    source = shutil.copytree(line_replica(name, replicas).source, tmp_path / "source")
    tiny.save_tokenizer(source)
    return source


@pytest.mark.parametrize("name", COPIED)
@pytest.mark.parametrize("rounding", ["search", "calibrated"])
def test_a_4_bit_source_is_measured_where_it_is_copied_and_where_it_is_rounded(
    measurable, out, monkeypatch, name, rounding
):
    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 600)
    convert(measurable, out, "8,3", "uniform", rounding)
    orcasaq.verify(out, measurable)
    copied, rounded = evaluate(out, measurable, max_tokens=640, progress=False, device="cpu")
    assert copied["kl_mean"] < 1e-6
    assert rounded["kl_mean"] > 1e-4


@pytest.mark.parametrize("name", COPIED[::2])
def test_a_4_bit_source_is_audited_and_built_from_the_fitted_policy(measurable, tmp_path, out, name):
    audit(measurable, tmp_path / "audit", bits=3, max_tokens=128, window=32, progress=False, device="cpu")
    (build,) = convert(measurable, out, policy=tmp_path / "audit/policy.yaml")["builds"]
    orcasaq.verify(out, measurable)
    assert all(role["bits"] <= 3 or role["copied"] for role in build["roles"] if role["role"] == "routed")


@pytest.mark.parametrize("name", ["laguna-int4"])
def test_resuming_keeps_work_that_only_one_of_its_widths_needs(measurable, out, monkeypatch, small_chunks, name):
    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 600)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("orcasaq.converting.job.Job.finish", lambda *_: 1 / 0)
        convert(measurable, out, "4,3", "uniform", "calibrated")
    writes = count_writes(monkeypatch)
    convert(measurable, out, "4,3", "uniform", "calibrated")
    assert not writes
    orcasaq.verify(out, measurable)
