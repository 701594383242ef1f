"""The `firefly` verbs, with the firefly-ml package as the oracle on a dense model."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tiny
import torch
from firefly.cli import app as firefly
from helpers import convert
from typer.testing import CliRunner

from firefly_bridge import evaluate
from firefly_bridge.recipes.pareto import pareto
from firefly_bridge.recipes.search import measurement_count
from orcasaq import OrcaError
from orcasaq.cli.recipes.app import app as ours
from orcasaq.errors import OverBudget
from orcasaq.formats.quant import Quant
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request

TEXTS = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen jugs"]
RUN = ("--device", "cpu")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = tiny.make_model("llama", num_hidden_layers=4)
    with torch.no_grad():  # An outlier channel, for the diagnosis to find.
        model.model.layers[1].post_attention_layernorm.weight[3] = 80
        model.model.layers[2].mlp.down_proj.weight[5] *= 300
    return tiny.save(model, tmp_path_factory.mktemp("dense"), torch.float32)


@pytest.fixture
def files(tmp_path):
    paths = {name: tmp_path / f"{name}.json" for name in ("unpadded", "padded", "eval", "recipe", "report")}
    paths["unpadded"].write_text(json.dumps({"texts": TEXTS, "max_length": 32}))
    paths["padded"].write_text(json.dumps({"texts": TEXTS, "max_length": 48}))
    paths["eval"].write_text(json.dumps([text[::-1] for text in TEXTS]))
    return SimpleNamespace(**paths, reference=tmp_path / "reference", policy=tmp_path / "policy.yaml")


@pytest.fixture
def run(files):
    def invoke(app, verb, *arguments):
        reporting = () if verb == "capture" else ("--report-json", files.report)
        result = CliRunner().invoke(app, list(map(str, (verb, *arguments, *reporting))), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(files.report.read_text()) if reporting else None

    return invoke


def write_recipe(files, model, **changes):
    """Unless changed, it quantizes nothing."""
    recipe = {
        "model_id": str(model),
        "scheme": "mlx4",
        "group_size": 64,
        "granularity": "linear",
        "quantize_fqns": [],
        "kept_fp_fqns": [],
        "recipe_version": 1,
    }
    files.recipe.write_text(json.dumps(recipe | changes))


def step_arguments(files, text=None):
    stored = ("-r", files.reference, "-i", files.unpadded)
    return ("quant-step", "--policy", files.recipe, *stored, "--eval", text or files.eval)


def assert_covers(found, wanted, path=""):
    """Everything in Firefly's report is in ours, with numbers within 2%."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_covers(found[key], value, f"{path}.{key}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), path
        for pair in zip(found, wanted):
            assert_covers(*pair, path)
    else:
        assert found == (pytest.approx(wanted, rel=0.02, abs=1e-6) if isinstance(wanted, float) else wanted), path


@pytest.mark.parametrize(
    "arguments",
    [
        "quant-sensitivity",
        "quant-sensitivity --scheme int8wo --strategy marginal",
        "quant-sensitivity --scheme int8wo --granularity linear",
        "quant-recipe --scheme int8wo --k-values 1,2,3,9",
        "quant-recipe --scheme int8wo --strategy greedy --k-values 1,3",
        "quant-recipe --scheme int8wo --smoothquant --k-values 1",
        "quant-recipe --scheme int8wo --accuracy-bar abs:0 --eval EVAL",
        "quant-salience",
    ],
)
def test_reports_agree_with_firefly(dense, files, run, arguments):
    arguments = (*arguments.replace("EVAL", str(files.eval)).split(), "-m", dense, "-i", files.unpadded, *RUN)
    assert_covers(run(ours, *arguments), run(firefly, *arguments))


def test_a_bar_against_a_source_that_only_guesses_gets_a_warning(dense, files):
    arguments = ["quant-recipe", "-m", dense, "-i", files.unpadded, "--scheme", "mlx4", "--eval", files.eval, *RUN]
    result = CliRunner().invoke(ours, [*map(str, arguments), "--accuracy-bar", "rel:1"], catch_exceptions=False)
    assert "Warning: The source itself predicts no better than chance" in result.output


def test_padding_is_masked_unless_included(dense, files, run):
    arguments = ("quant-sensitivity", "-m", dense, "--scheme", "int8wo", *RUN, "-i")
    included = run(ours, *arguments, files.padded, "--include-padding")
    assert_covers(included, run(firefly, *arguments, files.padded))
    masked = run(ours, *arguments, files.padded)
    files.padded.write_text(json.dumps({"texts": TEXTS, "max_length": 200}))
    assert masked["units"] == run(ours, *arguments, files.padded)["units"] != included["units"]


@pytest.mark.parametrize("writer", [ours, firefly], ids=["ours", "firefly"])
def test_each_tool_reads_the_others_recipes_and_references(dense, files, run, writer):
    model = ("-m", dense, "-i", files.unpadded, *RUN)
    run(writer, "capture", *model, "-o", files.reference)
    search = ("--scheme", "int8wo", "--smoothquant", "--k-values", "1")
    run(writer, "quant-recipe", *model, *search, "--export", files.recipe)
    step = (*step_arguments(files), *RUN)
    assert_covers(run(ours, *step), run(firefly, *step))

    def evidence(app):
        findings = run(app, "quant-diagnose", "-r", files.reference)["findings"]
        return {finding["location"]: finding["evidence"] for finding in findings}

    found = evidence(ours)
    wanted = evidence(firefly)
    assert found.keys() == wanted.keys() and "layer.2.mlp" in found
    assert_covers(found, wanted)


def test_greedy_counts_its_measurements_and_refuses_before_any_work(dense, files, run, cli_here, monkeypatch):
    assert measurement_count(210, "greedy", [1, 2, 4, 8]) == 1653
    model = ("-m", dense, "-i", files.unpadded)
    search = ("quant-recipe", *model, "--strategy", "greedy", "--k-values", "2", "--max-measurements")
    assert run(ours, *search, 8)["measurements"] == 8
    assert "takes 8 measurements" in cli_here("firefly", *search, 7, code=2).stderr
    monkeypatch.setattr("firefly_bridge.running.loading.Loader.load", None)
    with pytest.raises(OverBudget):
        run(ours, *search, 7)


def test_the_frontier_drops_dominated_points_and_finds_the_knee():
    assert pareto([(40, 0.9), (10, 10), (20, 2), (25, 3), (30, 1), (30, 1)]) == ([1, 2, 4, 5, 0], 2)
    assert pareto([(2, 1), (1, 2)]) == ([1, 0], 0)


def test_a_users_metric_drives_the_bar(dense, files, run, tmp_path, monkeypatch):
    (tmp_path / "closeness.py").write_text(
        "seen = []\n"
        "def score(model, tokenizer):\n"
        "    seen.append(model(**tokenizer('some text', return_tensors='pt')).logits)\n"
        "    return -(seen[-1] - seen[0]).abs().max()\n"
    )
    monkeypatch.chdir(tmp_path)
    model = ("-m", dense, "-i", files.unpadded)
    search = ("quant-recipe", *model, "--scheme", "mlx3", "--metric", "closeness:score", "--accuracy-bar")
    verdicts = {point["k"]: point["passes"] for point in run(ours, *search, "abs:0")["evaluated"]}
    assert verdicts == {0: False, 2: False, 3: False, 4: True}
    assert run(ours, *search, "abs:1000")["chosen_k"] == 0


@pytest.mark.parametrize("granularity", ["linear", "role"])
def test_an_mlx_recipe_builds_at_exactly_its_size_and_quality(releases, files, run, out, granularity, tmp_path):
    source = releases("glm5_next")
    model = ("-m", source, "-i", files.unpadded, *RUN)
    search = ("--scheme", "mlx3", "--granularity", granularity, "--k-values", "3")
    exports = ("--export", files.recipe, "--export-policy", files.policy, "--plot", tmp_path / "plot.png")
    curve = run(ours, "quant-recipe", *model, *search, *exports)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "text.txt").write_text(TEXTS[0])
    run(ours, "capture", *model, "-o", files.reference)
    step = run(ours, *step_arguments(files, tmp_path / "text.txt"))
    build = convert(source, out, policy=files.policy, runtime_check=True)["builds"][0]
    assert build["tensor_bytes"] == curve["curve"][0]["exact_bytes"] == step["cost"]["exact_bytes"]
    assert evaluate(out, source, tmp_path / "text.txt")[0]["perplexity"] == pytest.approx(
        step["metric"]["value"], rel=1e-5
    )


@pytest.mark.parametrize(
    ("flags", "message"), [(("--scheme", "mlx4", "--awq"), "can't hold awq"), ((), "can't hold w8a8")]
)
def test_what_mlx_cant_hold_is_refused_on_export(dense, files, run, flags, message):
    with pytest.raises(OrcaError, match=message):
        run(ours, "quant-recipe", "-m", dense, "-i", files.unpadded, *flags, "--export-policy", files.policy)
    assert not files.policy.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantizer": {"name": "os:system"}}, "not registered"),
        ({"pre_transforms": [{"name": "smoothquant", "params": {"code": "x"}}]}, "code: unknown key"),
        ({"quantize_fqns": ["nope"]}, "no such matrix"),
        ({"recipe_version": 2}, "recipe_version"),
    ],
)
def test_a_recipe_names_registered_things_only(dense, files, run, change, message):
    run(ours, "capture", "-m", dense, "-i", files.unpadded, "-o", files.reference)
    write_recipe(files, dense, **change)
    with pytest.raises(OrcaError, match=message):
        run(ours, *step_arguments(files))


@pytest.mark.parametrize(("scheme", "treatment"), [("w8a8", "--smoothquant"), ("int4wo", "--awq"), ("mlx4", "--awq")])
def test_treatments_help_where_a_channel_stands_out(tmp_path, files, run, scheme, treatment):
    model = tiny.make_model("llama")
    with torch.no_grad():
        for layer in model.model.layers:  # Loud channels that meet small weights: the same function, harder to round.
            layer.post_attention_layernorm.weight[::16] *= 40
            layer.mlp.gate_proj.weight[:, ::16] /= 40
            layer.mlp.up_proj.weight[:, ::16] /= 40
    source = tiny.save(model, tmp_path / "model")
    search = ("quant-recipe", "-m", source, "-i", files.unpadded, "--scheme", scheme, "--k-values", "1", *RUN)
    assert run(ours, *search, treatment)["full_quant_divergence"] < 0.9 * run(ours, *search)["full_quant_divergence"]


def test_a_unit_that_a_scheme_cant_quantize_is_reported_not_scored(dense, files, run):
    search = ("--scheme", "int4wo", "--group-size", 128, "--granularity", "linear")
    report = run(ours, "quant-sensitivity", "-m", dense, "-i", files.unpadded, *search, *RUN)
    assert list(report["skipped"]) == [f"model.layers.{n}.mlp.down_proj" for n in range(4)]
    assert len(report["units"]) == 24 and all(unit["sensitivity"] > 0 for unit in report["units"])


@pytest.mark.parametrize(("perplexities", "kept"), [([10, 12, 11], ["smoothquant"]), ([10, 12, 13], [])])
def test_auto_exports_a_treatment_only_if_it_helped(dense, files, run, monkeypatch, perplexities, kept):
    monkeypatch.setattr(
        "firefly_bridge.recipes.metrics.measure",
        lambda *_, **__: [SimpleNamespace(perplexity=value) for value in perplexities],
    )
    report = run(ours, "quant-auto", "-m", dense, "-i", files.unpadded, "--export", files.recipe)
    assert (report["routing"], report["accepted"]) == (["apply smoothquant"], bool(kept))
    assert [step["name"] for step in json.loads(files.recipe.read_text())["pre_transforms"]] == kept


def test_the_verbs_reach_routed_experts(releases, files, run):
    model = ("-m", releases("granitemoe"), "-i", files.padded)
    experts = "model.layers.0.block_sparse_moe.experts.down_proj"
    units = run(ours, "quant-sensitivity", *model, "--granularity", "role")["units"]
    assert {unit["unit"] for unit in units if unit["sensitivity"] > 0} == {"attention", "routed.gate_up", "routed.down"}
    assert experts in [row["fqn"] for row in run(ours, "quant-salience", *model)["saliences"]]
    run(ours, "capture", *model, "-o", files.reference)
    drift = run(ours, "quant-diff", "-r", files.reference, "-i", files.padded, "--scheme", "mlx4")
    assert drift["first_divergent_tap"] == "layer.0.self_attn" and drift["taps"][1]["tap"] == "layer.0.mlp"
    with pytest.raises(OrcaError, match="other inputs"):
        run(ours, "quant-diff", "-r", files.reference, "-i", files.unpadded)
    assert run(ours, "quant-diagnose", "-r", files.reference)["measured"] == ["activation_outliers"]
    report = run(ours, "quant-auto", *model, "--eval", files.eval, "--with-sensitivity", "--export", files.recipe)
    assert len(report["measured"]) == 3 and experts in json.loads(files.recipe.read_text())["quantize_fqns"]


def test_left_padding_lines_up_with_fireflys(dense, files, run, tmp_path):
    model = shutil.copytree(dense, tmp_path / "left")
    path = model / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding_side": "left"}))
    arguments = ("quant-sensitivity", "-m", model, "--scheme", "int8wo", *RUN, "-i", files.padded)
    assert_covers(run(ours, *arguments, "--include-padding"), run(firefly, *arguments))


def test_a_step_runs_in_the_dtype_of_its_reference(releases, files, run):
    source = releases("llama")
    run(ours, "capture", "-m", source, "-i", files.unpadded, "-o", files.reference, "--dtype", "bf16")
    write_recipe(files, source, quantize_fqns=["model.layers.1.mlp.down_proj"])
    assert run(ours, *step_arguments(files))["attribution"]["first_divergent_tap"] == "layer.1.mlp"


def test_a_reference_refuses_a_fine_tune_that_differs_inside_one_expert(release, files, run, tmp_path):
    run(ours, "capture", "-m", release, "-i", files.unpadded, "-o", files.reference)
    stored = ("-r", files.reference, "-i", files.unpadded, "--scheme", "mlx4")
    run(ours, "quant-diff", *stored)
    run(ours, "quant-diagnose", *stored)
    copy = shutil.copytree(release, tmp_path / "copy")
    tiny.reshard(copy)
    write_recipe(files, copy)
    assert run(ours, *step_arguments(files))["passed"]

    tiny.fine_tune(release)
    write_recipe(files, release)
    for arguments in (step_arguments(files), ("quant-diff", *stored), ("quant-diagnose", *stored)):
        with pytest.raises(OrcaError, match="other weights"):
            run(ours, *arguments)
    run(ours, "quant-diff", *stored, "--candidate", release)
    run(ours, "quant-diagnose", "-r", files.reference)


def test_a_reference_without_a_record_opens_and_is_checked_by_samples(releases, files, run):
    source = releases("llama")
    run(ours, "capture", "-m", source, "-i", files.unpadded, "-o", files.reference)
    path = files.reference / "manifest.json"
    manifest = json.loads(path.read_text())
    assert all(isinstance(value, str) for value in manifest["env"].values())

    manifest["env"]["orcasaq_source"] = '{"name": "x"}'
    path.write_text(json.dumps(manifest))
    with pytest.raises(OrcaError, match="env orcasaq_source: revision"):
        run(ours, "quant-diagnose", "-r", files.reference)

    del manifest["env"]["orcasaq_source"]
    path.write_text(json.dumps(manifest))
    write_recipe(files, source)
    assert run(ours, *step_arguments(files))["passed"]
    write_recipe(files, releases("llama", fp8=False))
    with pytest.raises(OrcaError, match="other weights"):
        run(ours, *step_arguments(files))


def test_torchao_warnings_are_not_printed(dense, files, cli):
    result = cli("firefly", "quant-sensitivity", "-m", dense, "-i", files.unpadded, *RUN)
    assert "torchao" not in result.stderr
    assert "_pytree" not in result.stderr


def test_an_exported_policy_quantizes_the_mtp_layer(releases, files, run, tmp_path):
    source = shutil.copytree(releases("glm5_next"), tmp_path / "glm")
    tiny.edit_tensors(source, tiny.add_mtp_layer)
    search = ("--scheme", "mlx3", "--k-values", "1", "--export-policy", files.policy)
    size = run(ours, "quant-recipe", "-m", source, "-i", files.unpadded, *search)["curve"][0]["exact_bytes"]
    (build,) = make_plan(Request(source, policy=files.policy)).builds
    assert build.tensor_bytes == size
    drafts = [entry for entry in build.entries if entry.tensor.layer == 2 and entry.tensor.projection]
    assert {entry.quant for entry in drafts} == {Quant(3, 64)}
