"""`convert --best`: the audit, the calibrated conversion and the evaluation as one command."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import contents, convert, mlx_logits

import orcasaq
from firefly_bridge import evaluate, evaluation, texts
from firefly_bridge.auditing import ledger
from firefly_bridge.calibrate import calibrator, layers
from firefly_bridge.running import bookmark, turns
from orcasaq import OrcaError, defaults
from orcasaq.artifact.evaluation import read_evaluation
from orcasaq.artifact.manifest import read_manifest

TRAINED = Path(__file__).parent / "stored/measured/source"  # It predicts better than chance.
PAGE = "orcasaq-audit.html"


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 1500)
    monkeypatch.setattr(defaults, "EVALUATION_TOKENS", 1500)


def best(source, out, bits=None, **options):
    return convert(source, out, bits, best=True, device="cpu", **options)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_one_command_states_its_cost_and_leaves_all_that_publish_needs(out, cli_here):
    result = cli_here("convert", TRAINED, "-o", out, "--bits", 3, "--best", "--max-tokens", 2000, "--device", "cpu")
    steps = ["Cost: an audit of up to", "at least 1 min", "Units and roles", "Calibrating", "Evaluating"]
    assert sorted(steps, key=result.stderr.index) == steps
    assert f"KL {read_evaluation(out).kl_mean:.4f}" in result.stdout
    assert read_manifest(out).rounding == "calibrated"
    orcasaq.verify(out, TRAINED)
    assert mlx_logits(out).shape == (1, 24, 257)
    (repo,) = orcasaq.publish(out, "me/x", dry_run=True)["repos"]
    assert {PAGE, "orcasaq-eval.json"} < set(repo["files"])
    assert not any(name.startswith("orcasaq-audit/") for name in repo["files"])
    assert f"[An audit]({PAGE})" in repo["card"] and "Not measured" not in repo["card"]
    assert str(TRAINED.parent) not in (out / PAGE).read_text()


def test_it_beats_the_default_in_no_more_bytes_and_a_width_is_the_same_among_others(release, tmp_path):
    (plain,) = convert(release, tmp_path / "plain", 4)["builds"]
    both = best(release, tmp_path / "both", "4,2")["builds"]
    (alone,) = best(release, tmp_path / "alone", 4)["builds"]
    assert weights(tmp_path / "alone") == weights(tmp_path / "both/4bit")
    assert alone["tensor_bytes"] <= plain["tensor_bytes"]
    (figures,) = evaluate(tmp_path / "plain", release, max_tokens=1500, progress=False)
    assert alone["evaluation"]["kl_mean"] < figures["kl_mean"]
    assert both[0]["evaluation"]["kl_mean"] < both[1]["evaluation"]["kl_mean"]
    orcasaq.verify(tmp_path / "both", release)
    (repo,) = orcasaq.publish(tmp_path / "both", "me/x", dry_run=True, layout="folders", allow_collapsed=True)["repos"]
    assert f"(2bit/{PAGE})" in repo["card"] and f"2bit/{PAGE}" in repo["files"]


def test_it_resumes_in_every_step_and_then_has_nothing_left_to_do(tmp_path, out, monkeypatch):
    options = {"target_size": "70KB"}
    expected = best(TRAINED, tmp_path / "whole", **options)["builds"][0]
    monkeypatch.setattr(bookmark, "SAVE_SECONDS", 0)
    take = turns.Turn.take
    taken = []
    stops = []

    def stopping_once_in_each_pass(turn, *rest):
        taken.append(turn.number)
        if taken[-2:] == [1, 2] and stops[-1:] != ["calibration"]:
            stops.append("calibration" if turn.watch.sites else "measuring")
            raise KeyboardInterrupt
        if turn.number == 2 and turn.watch.sites:
            stops.append("calibrated")
        return take(turn, *rest)

    monkeypatch.setattr(turns.Turn, "take", stopping_once_in_each_pass)
    for _ in range(4):  # Units, policies, calibration and the evaluation.
        with pytest.raises(KeyboardInterrupt):
            best(TRAINED, out, **options)
    assert stops == ["measuring", "measuring", "calibration", "calibrated", "measuring"]
    taken.clear()
    found = best(TRAINED, out, **options)["builds"][0]
    assert taken == [2]
    assert weights(out) == weights(tmp_path / "whole")
    assert found["evaluation"] == expected["evaluation"]

    before = contents(out)
    for module, name in ((ledger, "measure_trials"), (evaluation, "measure_trials"), (layers, "curvature_of")):
        monkeypatch.setattr(module, name, None)
    assert best(TRAINED, out, **options)["builds"][0] == found
    assert contents(out) == before


def test_an_unfit_folder_is_refused_before_the_audit_and_force_replaces_only_ours(release, out):
    convert(TRAINED, out, 4)
    before = contents(out)
    with pytest.raises(OrcaError, match="holds a build with a different"):
        best(TRAINED, out, 4)
    assert contents(out) == before
    best(TRAINED, out, 4, force=True)
    before = contents(out)
    with pytest.raises(OrcaError, match="holds a build with a different width"):
        best(TRAINED, out, 3)
    with pytest.raises(OrcaError, match=r"holds an audit with a different .* --force"):
        best(release, out, 4)
    assert contents(out) == before
    (out / "orcasaq-audit/policy-mine.yaml").write_text("rules: []")
    before = contents(out)
    with pytest.raises(OrcaError, match=r"holds policy-mine\.yaml, which OrcaSAQ didn't write"):
        best(release, out, 4, force=True)
    assert contents(out) == before
    (out / "orcasaq-audit/policy-mine.yaml").unlink()
    best(release, out, 4, force=True)
    assert json.loads((out / "orcasaq-audit/report.json").read_text())["source"] == "release"
    convert(release, out, 4, force=True)
    assert not (out / PAGE).exists()


def test_it_doesnt_audit_only_to_refuse_a_build_that_was_calibrated_without_it(out):
    convert(TRAINED, out, rounding="calibrated")
    with pytest.raises(OrcaError, match="holds a build that was not fitted"):
        best(TRAINED, out)
    assert not (out / "orcasaq-audit").exists()


def test_a_second_process_another_job_and_a_users_own_figures(out, monkeypatch):
    def interrupt(*_):
        with pytest.raises(OrcaError, match="another process"):
            best(TRAINED, out, 4)
        raise KeyboardInterrupt

    for owner, name in ((ledger.Ledger, "scores"), (layers.LayerRounder, "round")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupt)
            best(TRAINED, out, 4)
    before = contents(out)
    with pytest.raises(OrcaError, match="another unfinished job"):
        best(TRAINED, out, 3)
    assert contents(out) == before
    best(TRAINED, out, 4)
    evaluate(out, TRAINED, max_tokens=1400, progress=False)  # Enough for intervals, or it wouldn't be saved.
    assert best(TRAINED, out, 4)["builds"][0]["evaluation"]["text"]["tokens"] == 1400


def test_a_group_size_holds_in_the_fit(release, out, monkeypatch):
    monkeypatch.setattr("firefly_bridge.auditing.fitting.Fit.wins", True)
    (build,) = best(release, out, 3, group_size=32)["builds"]
    assert build["policy"] == "fitted"
    assert {role["group_size"] for role in build["roles"]} == {32, None}


def test_a_users_texts_are_used_and_must_differ(tmp_path, out):
    for name, built_in in (("a.jsonl", texts.CALIBRATION), ("b.jsonl", texts.EVALUATION)):
        shutil.copy(built_in, tmp_path / name)
    with pytest.raises(OrcaError, match="texts overlap"):
        best(TRAINED, out, calib=tmp_path / "a.jsonl", text=tmp_path / "a.jsonl")
    (build,) = best(TRAINED, out, calib=tmp_path / "a.jsonl", text=tmp_path / "b.jsonl")["builds"]
    assert (read_manifest(out).calibration.name, build["evaluation"]["text"]["name"]) == ("a.jsonl", "b.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best": True, "rounding": "search"}, "always calibrated"),
        ({"best": True, "mode": "mxfp4"}, "leave out --mode"),
        ({"best": True, "scheduler": "tcp://127.0.0.1:1"}, "can't use a cluster"),
        ({"text": "a.txt"}, "only by --best"),
    ],
)
def test_options_that_cant_go_with_it_are_refused(out, options, message):
    with pytest.raises(OrcaError, match=message):
        convert(TRAINED, out, **options)
    assert not out.exists()
