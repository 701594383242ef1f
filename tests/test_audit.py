import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from helpers import contents, convert, mlx_logits, plan, write_policy

from firefly_bridge import audit, evaluate
from firefly_bridge.auditing import ledger
from firefly_bridge.auditing.page import render_page
from firefly_bridge.auditing.report import read_report
from firefly_bridge.running.turns import Turn
from orcasaq import OrcaError
from orcasaq.artifact.manifest import read_manifest

QUICK = {"max_tokens": 640, "progress": False, "device": "cpu"}
STORED = Path(__file__).with_name("stored") / "measured"
TRAINED = STORED / "source"  # Unlike the random models, it predicts better than chance.
CHANCE = "The source itself predicts no better than chance"


class Interrupted(Exception):
    pass


@pytest.fixture
def stop_at_the_fit(monkeypatch):
    """An audit gets no further than its first read of the source."""

    def interrupt(*_):
        raise Interrupted

    monkeypatch.setattr("firefly_bridge.auditing.auditor.plan_contenders", interrupt)


def kl_of_build(build, source, report):
    """By `eval`, on the very windows that the audit held out."""
    tokens = report["held_out"]["tokens"]
    (result,) = evaluate(build, source, max_tokens=tokens, window=128, progress=False, device="cpu")
    return result["kl_mean"]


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
    assert kl_of_build(tmp_path / "build", source, report) == pytest.approx(points["fitted"]["kl"], rel=1e-3)


def test_a_fit_that_doesnt_clearly_win_keeps_the_prior(out, monkeypatch):
    monkeypatch.setattr("firefly_bridge.auditing.fitting.judge", lambda _: "inconclusive")
    report = audit(TRAINED, out, 5, **QUICK)
    assert report["chosen"] == "prior" and "keeps the prior" in report["conclusion"]
    assert plan(TRAINED, policy=out / "policy.yaml")["builds"] == plan(TRAINED, 5)["builds"]
    assert "no shared expert" in verdict(report, "shared", "down")["reason"]


def test_the_command_fits_a_target_size_that_the_runtime_loads(releases, tmp_path, out, cli_here):
    source = tmp_path / "<i>glm"
    source.symlink_to(shutil.copytree(releases("glm5_next"), tmp_path / "<b>glm"))
    result = cli_here("audit", source, "-o", out, "--target-size", "900kB", "--max-tokens", 640)
    assert result.stdout.startswith(f"Warning: {CHANCE}")
    assert result.stderr.index("Cost: up to") < result.stderr.index("Units") < result.stderr.index(CHANCE)
    convert(source, tmp_path / "build", policy=out / "policy.yaml")
    assert sum(map(len, contents(tmp_path / "build").values())) <= 900_000
    assert mlx_logits(tmp_path / "build").shape == (1, 24, 320)
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;glm" in page and "<b>glm" not in page and "http" not in page.partition("base64")[0]
    assert page.index(CHANCE) < page.index("<h1>")
    assert read_report(out).warnings[0].startswith(CHANCE)
    assert page.index("Verdicts") < page.index("Layer by role") < page.index("data:image/png")


@pytest.mark.parametrize("layers_run", [1, 2, 3])
def test_an_audit_resumes_after_its_last_layer_and_refuses_other_settings(
    releases, tmp_path, out, monkeypatch, layers_run
):
    """The model has two layers, and the audit reads them twice."""
    numbers = []
    take = Turn.take

    def counted(turn, *rest):
        numbers.append(turn.number)
        if len(numbers) == layers_run + 1:
            raise KeyboardInterrupt
        return take(turn, *rest)

    options = QUICK | {"max_tokens": 128}
    whole = audit(releases(), tmp_path / "whole", **options)
    monkeypatch.setattr("firefly_bridge.running.bookmark.SAVE_SECONDS", 0)
    monkeypatch.setattr(Turn, "take", counted)
    with pytest.raises(KeyboardInterrupt):
        audit(releases(), out, **options)
    with pytest.raises(OrcaError, match="different rounding"):
        audit(releases(), out, rounding="nearest", **options)
    assert audit(releases(), out, **options) == whole
    assert len(numbers) == 4 + 1 and contents(out) == contents(tmp_path / "whole")


def test_one_audit_fits_every_width_or_size_from_the_policy_that_convert_would_use(releases, tmp_path, out, cli_here):
    source = releases("glm5_next")
    report = audit(source, out, "4,3", **QUICK | {"max_tokens": 256})
    assert report["prior"] == "orcasaq" and [row["file"] for row in report["builds"]] == [
        "policy-4bit.yaml",
        "policy-3bit.yaml",
    ]
    assert {(unit["role"], tuple(unit["layers"])) for unit in report["units"]} >= {
        ("head", ()),
        ("embedding", ()),
        ("attention", (0,)),  # The release leaves some of this float.
    }
    for row in report["builds"]:
        points = {point["policy"]: point for point in report["frontier"] if point["build"] == row["name"]}
        (build,) = convert(source, tmp_path / row["name"], policy=out / row["file"])["builds"]
        assert build["tensor_bytes"] == points[row["chosen"]]["tensor_bytes"] <= points["prior"]["tensor_bytes"]
        assert kl_of_build(tmp_path / row["name"], source, report) == pytest.approx(points[row["chosen"]]["kl"], 1e-3)

    # The same folder serves other targets.
    printed = cli_here("audit", source, "-o", out, "--mac", 16, "--target-size", "700kB", "--max-tokens", 256).stdout
    assert read_report(out).prior == "balanced"
    for line, name in zip(printed.splitlines()[-2:], ("mac16", "700KB")):
        arguments = line.replace("OUT", str(tmp_path)).split()[1:]
        cli_here(*arguments, "--no-runtime-check")
        assert read_manifest(tmp_path / name).name == name
    assert sum(map(len, contents(tmp_path / "700KB").values())) <= 700_000


def test_max_measurements_merges_layers_or_refuses(releases, out):
    with pytest.raises(OrcaError, match="at least 14 measurements"):
        audit(releases("llama"), out, max_measurements=13, **QUICK)
    assert not out.exists()
    assert [unit["layers"] for unit in audit(releases("llama"), out, max_measurements=14, **QUICK)["units"]] == [
        [0, 1]
    ] * 3 + [[], []]


@pytest.mark.parametrize("scheme", ["w8a8", "int8wo", "int4wo"])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_torchao_schemes_reach_routed_experts(releases, out, scheme, device):
    report = audit(releases("glm5_next"), out, scheme=scheme, max_tokens=64, progress=False, device=device)
    assert {"routed.down", "routed.gate_up", "shared.down", "attention"} <= {unit["role"] for unit in report["units"]}
    assert all(unit["divergence"] > 1e-4 for unit in report["units"] if unit["role"] != "other")


def test_a_scheme_saves_all_of_its_kl_for_the_bytes_of_16_bit_weights(out):
    report = audit(TRAINED, out, scheme="int8wo", **QUICK | {"max_tokens": 64})
    down = next(row for row in report["roles"] if row["role"] == "down")
    # Three matrices of 32 rows. Each row gains a byte a weight, and loses a few bytes of scale and zero point.
    assert 3 * 32 * (32 - 8) <= down["bytes_spent"] < 3 * 32 * 32
    assert down["kl_saved_per_gb"] == pytest.approx(down["kl"] * 1e9 / down["bytes_spent"])
    assert report["frontier"] == [] and report["measured_at"] == "int8wo"


def test_every_planned_unit_has_a_score_or_a_reason(release, out):
    def starve_an_expert_and_add_a_stray(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100
        for suffix in ("", "_scale_inv"):
            tensors[f"model.layers.0.extra.weight{suffix}"] = tensors[f"model.layers.0.mlp.up_proj.weight{suffix}"]

    tiny.edit_tensors(release, starve_an_expert_and_add_a_stray)
    report = audit(release, out, **QUICK | {"max_tokens": 64})
    assert len(report["units"]) == 10 and all(unit["kl"] > 0 for unit in report["units"])
    assert [row["module"] for row in report["skipped"]] == ["model.layers.0.extra"]


def test_evaluation_text_that_the_fit_saw_is_refused(release, tmp_path, out):
    (tmp_path / "a.txt").write_text(text := "One sentence that is long enough to be told apart. And more.")
    (tmp_path / "b.txt").write_text(f"{text} Extra.")
    with pytest.raises(OrcaError, match="overlap"):
        audit(release, out, calib=tmp_path / "a.txt", text=tmp_path / "b.txt")


def test_an_audit_gives_the_figures_that_were_stored(out):
    calib = STORED / "calibration.jsonl"  # As much of the built-in text as that audit saw.
    report = audit(TRAINED, out, policy="orcasaq", calib=calib, max_tokens=1536, progress=False, device="cpu")
    stored = read_report(STORED / "audit").model_dump()
    stored["frontier"] = [row for row in stored["frontier"] if row["bits"] == 4]
    for table in ("roles", "units", "frontier"):
        assert len(report[table]) == len(stored[table]) + (table == "units")  # It now measures the head too.
        for row, stored_row in zip(report[table], stored[table]):
            assert (row.get("role"), row.get("policy")) == (stored_row.get("role"), stored_row.get("policy"))
            if row.get("policy") == "fitted":
                assert row["kl"] < stored_row["kl"]
                continue
            for key in stored_row.keys() - {"role", "policy", "rounding", "build"}:
                assert row[key] == pytest.approx(stored_row[key], rel=5e-3), (table, key)
    assert report["warnings"] == [] and report["source_perplexity"] < 257 / 2
    assert "Warning" not in (out / "report.html").read_text()
    assert report == json.loads((out / "report.json").read_text()) == read_report(out).model_dump()


def test_a_report_of_format_1_opens_whole():
    report = read_report(STORED / "audit")
    assert report.model_dump(exclude_unset=True) == json.loads((STORED / "audit" / "report.json").read_text())
    page = render_page(report)
    assert "The fitted policy wins" in page and '-290 <span class="aside">[-650, 98.1]' in page


def test_an_old_report_loses_its_false_intervals_and_a_newer_one_is_refused(tmp_path):
    document = json.loads((STORED / "audit" / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(document | {"held_out": {"name": "a.txt", "tokens": 512}}))
    report = read_report(tmp_path)
    assert report.verdicts[1].interval is report.roles[0].kl_saved_per_gb_interval is None
    assert report.frontier[0].kl_interval is None
    assert report.units[0].kl_interval == document["units"][0]["kl_interval"]
    assert '<span class="aside">[' not in render_page(report)
    (tmp_path / "report.json").write_text(json.dumps(document | {"format": 3}))
    with pytest.raises(OrcaError, match="upgrade"):
        read_report(tmp_path)


def test_a_source_at_chance_is_named_before_the_second_read(releases, out, capsys, stop_at_the_fit):
    with pytest.raises(Interrupted):
        audit(releases(), out, **QUICK | {"progress": True})
    assert f"Warning: {CHANCE}" in capsys.readouterr().err


def swap_two_tokens(folder):
    document = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (folder / "tokenizer.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tiny.fine_tune, "different source: release had other weights"),
        (lambda folder: tiny.edit_config(folder, rms_norm_eps=0.1), "release had another config.json"),
        (swap_two_tokens, "different tokenizer"),
    ],
)
def test_another_model_cant_take_over_an_audit(release, out, stop_at_the_fit, change, message):
    with pytest.raises(Interrupted):
        audit(release, out, **QUICK)
    before = contents(out)
    change(release)
    with pytest.raises(OrcaError, match=message):
        audit(release, out, **QUICK)
    assert contents(out) == before


def test_a_copied_renamed_and_touched_source_keeps_its_measurements(tmp_path, out, monkeypatch):
    first = audit(TRAINED, out, **QUICK)
    copy = shutil.copytree(TRAINED, tmp_path / "renamed")
    (copy / "model.safetensors").touch()
    monkeypatch.setattr(ledger, "measure_trials", None)
    assert audit(copy, out, **QUICK) == first | {"source": "renamed"}
    assert "Audit of renamed" in (out / "report.html").read_text()


@pytest.mark.parametrize(("name", "message"), [("measurements.json", "earlier OrcaSAQ"), ("notes.txt", "not empty")])
def test_a_folder_of_unknown_origin_is_refused(out, name, message):
    out.mkdir()
    (out / name).write_text('{"settings": {"source": ["a fingerprint", "a digest"]}, "measured": {}}')
    with pytest.raises(OrcaError, match=message):
        audit(TRAINED, out, **QUICK)


def test_a_short_evaluation_text_is_refused_with_a_length_that_would_do(tmp_path, out, stop_at_the_fit):
    text = tmp_path / "short.txt"
    text.write_text("é" * 256)  # Two tokens each.
    with pytest.raises(OrcaError, match=r"512 tokens make 4 of the 5 windows.* 640 tokens or more, about 320 char"):
        audit(TRAINED, out, text=text, **QUICK)
    assert not out.exists()
    text.write_text("é" * 320)
    with pytest.raises(Interrupted):
        audit(TRAINED, out, text=text, **QUICK)


def test_few_tokens_cost_the_units_their_intervals_but_not_the_verdicts(out):
    report = audit(TRAINED, out, **QUICK | {"max_tokens": 64})
    assert report["calibration"]["tokens"] == 64 and report["held_out"]["tokens"] == 640
    assert [unit["kl_interval"] for unit in report["units"]] == [None] * 10
    for row in report["roles"] + report["frontier"]:
        low, high = row["kl_interval"]
        assert low < row["kl"] < high


def test_a_base_2_audit_measures_what_the_build_does(tmp_path, out, cli):
    result = cli(
        "audit", TRAINED, "-o", out, "--bits", 2, "--policy", "orcasaq", "--max-tokens", 640, "--device", "cpu"
    )
    assert "Warning" not in result.stdout + result.stderr
    report = read_report(out).model_dump()
    assert report["rounding"] == "search" and "search rounding" in (out / "report.html").read_text()
    assert {(row["bits"], row["rounding"]) for row in report["frontier"]} == {(2, "search")}

    built = {}
    for bits in (2, 3):
        others_float = {"role": "dense", "keep_float": True}
        policy = write_policy(tmp_path, {"role": "attention", "bits": bits}, others_float, group_size=32)
        folder = tmp_path / f"attention-{bits}"
        nbytes = convert(TRAINED, folder, 2, policy)["builds"][0]["tensor_bytes"]
        built[bits] = {"kl": kl_of_build(folder, TRAINED, report), "bytes": nbytes}
    attention = next(row for row in report["roles"] if row["role"] == "attention")
    assert attention["kl"] == pytest.approx(built[2]["kl"], rel=1e-4)
    assert attention["bytes_spent"] == built[3]["bytes"] - built[2]["bytes"]
    saved = attention["kl_saved_per_gb"] * attention["bytes_spent"] / 1e9
    assert saved == pytest.approx(built[2]["kl"] - built[3]["kl"], rel=1e-4)


def test_what_the_prior_keeps_float_on_purpose_stays_float(tmp_path, out):
    policy = write_policy(tmp_path, {"role": "head", "keep_float": True})
    report = audit(TRAINED, out, policy=policy, **QUICK)
    assert "head" not in {unit["role"] for unit in report["units"]}
    roles = plan(TRAINED, policy=out / "policy.yaml")["builds"][0]["roles"]
    assert not any(row["bits"] for row in roles if row["role"] in ("head", "embedding"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": [4, 3], "scheme": "w8a8"}, "list of bits"),
        ({"window": 1}, "a window holds 2 to"),
        ({"scheme": "mlx4"}, "MLX widths are set by --bits"),
        ({"scheme": "w8a8", "target_size": "1GB"}, "takes no target size"),
    ],
)
def test_bad_arguments_leave_no_folder(out, arguments, message):
    with pytest.raises(OrcaError, match=re.escape(message)):
        audit(TRAINED, out, **arguments, **QUICK)
    assert not out.exists()
