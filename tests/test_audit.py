import json
import shutil

import pytest
import tiny
import torch
from helpers import contents, convert, mlx_logits, plan

from firefly_bridge import audit, evaluate
from firefly_bridge.auditing import ledger
from orcasaq import OrcaError

QUICK = {"max_tokens": 640, "progress": False, "device": "cpu"}


def verdict(report, higher, lower):
    return next(row for row in report["verdicts"] if (row["higher"], row["lower"]) == (higher, lower))


def planted(folder, fragile):
    """Outliers that meet only zeros, so they change nothing but the rounding of the weights around them."""
    model = tiny.make_model("deepseek_v3", first_k_dense_replace=0, n_routed_experts=2, num_experts_per_tok=2)
    with torch.no_grad():
        for layer in model.model.layers:
            experts, shared = layer.mlp.experts, layer.mlp.shared_experts
            layer.post_attention_layernorm.weight[::32] = 0
            experts.gate_up_proj[:, 64::32] = shared.up_proj.weight[::32] = 0
            {"down": experts.down_proj, "gate_up": experts.gate_up_proj, "shared": shared.down_proj.weight}[fragile][
                ..., ::32
            ] = 1.5
    return tiny.save(model, folder)


@pytest.mark.parametrize(
    ("fragile", "claim", "expected"),
    [
        ("down", ("down", "gate_up"), "supported"),
        ("gate_up", ("down", "gate_up"), "contradicted"),
        ("shared", ("shared", "down"), "supported"),
        ("down", ("shared", "down"), "contradicted"),
    ],
)
def test_a_planted_fragile_role_decides_the_verdict(tmp_path, out, fragile, claim, expected):
    report = audit(planted(tmp_path / "model", fragile), out, rounding="nearest", **QUICK)
    assert verdict(report, *claim)["verdict"] == expected
    assert report["roles"][0]["role"] == fragile


def test_the_fitted_policy_builds_at_the_reported_size_and_kl(tmp_path, out):
    source = planted(tmp_path / "model", "gate_up")
    report = audit(source, out, rounding="nearest", **QUICK)
    points = {row["policy"]: row for row in report["frontier"] if row["bits"] == 4}
    assert report["chosen"] == "fitted" and points["fitted"]["kl"] < points["prior"]["kl"]
    build = convert(source, tmp_path / "build", policy=out / "policy.yaml", rounding="nearest")["builds"][0]
    assert build["tensor_bytes"] == points["fitted"]["tensor_bytes"] <= points["prior"]["tensor_bytes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("firefly_bridge.evaluation.WINDOW", 128)
        (result,) = evaluate(
            tmp_path / "build", source, max_tokens=report["held_out"]["tokens"], progress=False, device="cpu"
        )
    assert result["kl_mean"] == pytest.approx(points["fitted"]["kl"], rel=1e-3)


def test_a_fit_that_doesnt_clearly_win_keeps_the_prior(releases, out):
    report = audit(releases("granitemoe"), out, **QUICK | {"max_tokens": 64})
    assert report["chosen"] == "prior" and "keeps the prior" in report["conclusion"]
    assert plan(releases("granitemoe"), policy=out / "policy.yaml")["builds"] == plan(releases("granitemoe"))["builds"]
    assert "no shared expert" in verdict(report, "shared", "down")["reason"]


def test_the_command_fits_a_target_size_that_the_runtime_loads(releases, tmp_path, out, cli):
    source = tmp_path / "<i>glm"
    source.symlink_to(shutil.copytree(releases("glm5_next"), tmp_path / "<b>glm"))
    result = cli("audit", source, "-o", out, "--target-size", "900kB", "--max-tokens", 640)
    assert result.stderr.startswith("Cost: up to")
    convert(source, tmp_path / "build", policy=out / "policy.yaml")
    assert sum(map(len, contents(tmp_path / "build").values())) <= 900_000
    assert mlx_logits(tmp_path / "build").shape == (1, 24, 320)
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;glm" in page and "<b>glm" not in page and "http" not in page.partition("base64")[0]
    assert page.index("Verdicts") < page.index("Layer by role") < page.index("data:image/png")


def test_an_audit_resumes_and_refuses_other_settings(releases, tmp_path, out, monkeypatch):
    counts, measure = [], ledger.measure

    def counted(runner, candidates, *rest, **named):
        counts.append(len(candidates))
        if len(counts) == 3:
            raise KeyboardInterrupt
        return measure(runner, candidates, *rest, **named)

    monkeypatch.setattr(ledger, "WAVE", 4)
    options = QUICK | {"max_tokens": 128}
    whole = audit(releases(), tmp_path / "whole", **options)
    monkeypatch.setattr(ledger, "measure", counted)
    with pytest.raises(KeyboardInterrupt):
        audit(releases(), out, **options)
    with pytest.raises(OrcaError, match="different rounding"):
        audit(releases(), out, rounding="nearest", **options)
    assert audit(releases(), out, **options) == whole
    saved = json.loads((out / "measurements.json").read_text())["measured"]
    assert sum(counts) - counts[2] == sum(map(len, saved.values()))


def test_max_measurements_merges_layers_or_refuses(releases, out):
    with pytest.raises(OrcaError, match="at least 18 measurements"):
        audit(releases("llama"), out, max_measurements=17, **QUICK)
    assert not out.exists()
    assert [unit["layers"] for unit in audit(releases("llama"), out, max_measurements=18, **QUICK)["units"]] == [
        [0, 1]
    ] * 3


@pytest.mark.parametrize("scheme", ["w8a8", "int8wo", "int4wo"])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_torchao_schemes_reach_routed_experts(releases, out, scheme, device):
    report = audit(releases("glm5_next"), out, scheme=scheme, max_tokens=64, progress=False, device=device)
    assert {"routed.down", "routed.gate_up", "shared.down", "attention"} <= {unit["role"] for unit in report["units"]}
    assert all(unit["divergence"] > 1e-4 for unit in report["units"] if unit["role"] != "other")


def test_every_planned_unit_has_a_score_or_a_reason(release, out):
    def starve_an_expert_and_add_a_stray(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100
        for suffix in ("", "_scale_inv"):
            tensors[f"model.layers.0.extra.weight{suffix}"] = tensors[f"model.layers.0.mlp.up_proj.weight{suffix}"]

    tiny.edit_tensors(release, starve_an_expert_and_add_a_stray)
    report = audit(release, out, **QUICK | {"max_tokens": 64})
    assert len(report["units"]) == 8 and all(unit["kl"] > 0 for unit in report["units"])
    assert [row["module"] for row in report["skipped"]] == ["model.layers.0.extra"]


def test_evaluation_text_that_the_fit_saw_is_refused(release, tmp_path, out):
    (tmp_path / "a.txt").write_text(text := "One sentence that is long enough to be told apart. And more.")
    (tmp_path / "b.txt").write_text(f"{text} Extra.")
    with pytest.raises(OrcaError, match="overlap"):
        audit(release, out, calib=tmp_path / "a.txt", text=tmp_path / "b.txt")
