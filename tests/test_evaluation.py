import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from helpers import convert, mlx_logits, torch_logits

from firefly_bridge import evaluate, texts
from firefly_bridge.evaluation import built_candidate
from firefly_bridge.recipes.workload import Workload
from firefly_bridge.running.measure import measure
from firefly_bridge.running.runner import Runner
from orcasaq import OrcaError
from orcasaq.artifact.evaluation import read_evaluation
from orcasaq.artifact.reader import BuildReader

TEXT = "Nothing is lost when a long conversion stops halfway, because the same command carries on from there."
STORED = Path(__file__).with_name("stored") / "measured"
CHANCE = "The source itself predicts no better than chance"
INTERVALS = ("perplexity_change_interval", "kl_mean_interval", "kl_p99_interval", "top1_interval")
QUICK = {"max_tokens": 1280, "progress": False, "device": "cpu"}


@pytest.fixture
def stored(tmp_path):
    """A build of format 1, whose manifest has no checksum, and its source, which predicts better than chance."""
    return shutil.copytree(STORED, tmp_path / "stored")


def figures(source, build, ids):
    expected, found = (torch.from_numpy(logits[0]).log_softmax(-1) for logits in (source, build))
    return {
        "kl_mean": (expected.exp() * (expected - found)).sum(-1).mean().item(),
        "perplexity": torch.nn.functional.nll_loss(found[:-1], torch.from_numpy(ids[0, 1:])).exp().item(),
        "top1": (expected.argmax(-1) == found.argmax(-1)).float().mean().item(),
    }


@pytest.mark.parametrize("maker", ["orcasaq", "mlx-lm"])
def test_eval_agrees_with_running_the_build_in_mlx(releases, tmp_path, out, cli_here, maker):
    import mlx_lm
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = releases("granitemoe", fp8=False)
    if maker == "orcasaq":
        convert(source, out, 3)
    else:  # It also quantizes the embedding and the router.
        mlx_lm.convert(str(source), str(out), quantize=True)
    (tmp_path / "text.txt").write_text(TEXT)
    run = cli_here("eval", out, "--source", source, "--text", tmp_path / "text.txt", "--json")
    printed = json.loads(run.stdout)
    (result,) = printed["builds"]
    assert f"Warning: {CHANCE}" in run.stderr
    assert next(iter(printed)) == "warnings" and printed["warnings"][0].startswith(CHANCE)
    ids = np.array([AutoTokenizer.from_pretrained(source)(TEXT).input_ids])
    expected = figures(
        torch_logits(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), ids), mlx_logits(out, ids), ids
    )
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=2e-3)
    assert getattr(read_evaluation(out), "kl_mean", None) == (result["kl_mean"] if maker == "orcasaq" else None)


def test_several_builds_in_one_table_with_intervals(release, out, cli_here):
    convert(release, out, "8,4,2")
    printed = cli_here("eval", out, "--source", release, "--max-tokens", 2000).stdout
    assert printed.startswith(f"Warning: {CHANCE}")
    assert "Top-1 agreement" in printed and printed.endswith("Intervals are 95%.\n")
    results = [read_evaluation(out / f"{bits}bit").model_dump() for bits in (8, 4, 2)]
    assert (
        results[0]["kl_mean_interval"][1]
        < results[1]["kl_mean_interval"][0]
        < results[1]["kl_mean"]
        < results[2]["kl_mean"]
    )
    assert all(result["kl_p99"] > result["kl_mean"] and result["text"]["tokens"] == 2000 for result in results)


def test_a_tensor_that_the_model_runs_without_is_told_by_every_verb_that_runs_it(release, out, capsys):
    extra = "model.layers.1.self_attn.extra_gain"
    tiny.edit_tensors(release, lambda tensors: tensors | {extra: torch.ones(4, dtype=torch.bfloat16)})
    (out.parent / "rules.yaml").write_text("model_types: [deepseek_v3]\ntrace: never")
    convert(release, out, family=out.parent / "rules.yaml", rounding="calibrated", max_tokens=256, progress=True)
    assert f"runs without {extra}" in capsys.readouterr().err
    (result,) = evaluate(out, release, max_tokens=256, progress=False, device="cpu")
    assert any(f"runs without {extra}" in warning for warning in result["warnings"])
    Workload(str(release), out.parent / "unread.txt", "cpu").open_runner()
    assert f"runs without {extra}" in capsys.readouterr().err


@pytest.mark.parametrize("check", [{"max_tokens": 64}, {"dtype": "float16"}])
def test_a_quick_check_doesnt_replace_sounder_figures(release, out, check):
    convert(release, out)
    evaluate(out, release, **QUICK | check)
    (sound,) = evaluate(out, release, **QUICK)
    (other,) = evaluate(out, release, **QUICK | check)
    assert read_evaluation(out).kl_mean == sound["kl_mean"] != other["kl_mean"]


def test_another_source_is_refused(release, out):
    convert(release, out)
    copy = shutil.copytree(release, release.with_name("renamed"))
    tiny.fine_tune(release)
    with pytest.raises(OrcaError, match="not made from this source"):
        evaluate(out, release, **QUICK)
    assert read_evaluation(out) is None
    (result,) = evaluate(out, copy, **QUICK)
    assert read_evaluation(out).kl_mean == result["kl_mean"]


def test_a_build_of_format_1_gets_its_stored_figures_again(stored):
    before = read_evaluation(stored / "build").model_dump()
    (result,) = evaluate(stored / "build", stored / "source", **QUICK | {"max_tokens": before["text"]["tokens"]})
    assert (result["text"], result["dtype"]) == (before["text"] | {"window": 256}, before["dtype"])
    for key in before.keys() - {"format", "text", "dtype"}:
        assert result[key] == pytest.approx(before[key], rel=5e-3), key
    assert result == {"build": str(stored / "build"), "warnings": []} | read_evaluation(stored / "build").model_dump()


def test_a_build_of_format_1_refuses_a_fine_tune_of_a_middle_layer(stored):
    tiny.fine_tune(stored / "source", "model.layers.1.mlp.up_proj.weight")
    with pytest.raises(OrcaError, match="not made from this source"):
        evaluate(stored / "build", stored / "source", **QUICK)


def test_a_damaged_source_is_refused_for_another_tools_build(release, out):
    convert(release, out)
    (out / "orcasaq.json").unlink()
    shard = release / "model.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[: len(data) * 7 // 10].ljust(len(data), b"\0"))
    with pytest.raises(OrcaError, match="zero"):
        evaluate(out, release, **QUICK)


def test_no_builds_and_the_calibration_text_are_refused(stored, tmp_path, out):
    with pytest.raises(OrcaError, match="at least one build"):
        evaluate([], stored / "source")
    (tmp_path / "text.txt").write_text(TEXT)
    convert(stored / "source", out, rounding="calibrated", calib=tmp_path / "text.txt", device="cpu")
    with pytest.raises(OrcaError, match="calibrated on this same text"):
        evaluate(out, stored / "source", tmp_path / "text.txt", **QUICK)


@pytest.mark.parametrize(("windows", "has_intervals"), [(4, False), (5, True)])
def test_intervals_need_five_windows(stored, windows, has_intervals):
    (result,) = evaluate(stored / "build", stored / "source", **QUICK | {"max_tokens": 256 * windows})
    assert [result[key] is not None for key in INTERVALS] == [has_intervals] * 4


def test_the_table_says_when_the_text_was_too_short(stored, cli_here):
    run = cli_here("eval", stored / "build", "--source", stored / "source", "--max-tokens", 256)
    assert "The text was too short for intervals" in run.stdout
    assert "[" not in run.stdout and "Warning" not in run.stdout + run.stderr


def test_padding_changes_no_measurement(stored):
    runner = Runner.open(stored / "source", "cpu")
    build = built_candidate(runner, BuildReader(stored / "build"))
    windows = [texts.Window(list(range(60, 90))), texts.Window(list(range(100, 110)), first_scored=4)]
    (padded,) = measure(runner, [build], texts.make_batches(windows, width=40))
    (bare,) = measure(runner, [build], [texts.make_batches([window])[0] for window in windows])
    assert [len(nll) for nll in padded.nll] == [29, 6]
    assert [len(kl) for kl in padded.kl] == [len(agrees) for agrees in padded.agrees] == [30, 10]
    assert padded.divergence == pytest.approx(bare.divergence, rel=1e-4)
    assert padded.perplexity == pytest.approx(bare.perplexity, rel=1e-4)


def test_importing_the_bridge_loads_no_torch_and_leaves_logging_alone():
    code = """
import logging, sys
from firefly_bridge import audit, evaluate
assert not {"torch", "transformers"} & set(sys.modules)
assert not logging.getLogger("torchao").filters and not logging.getLogger().handlers
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '"one\u2028x"\r\n\r\n{"text": "twö"}'),
        ("a.JSON", '\ufeff["one\u2028x", "", "twö"]'),
        ("a.json", '{"texts": ["one\u2028x", "twö"], "max_length": 16}'),
    ],
)
def test_text_files_in_each_form(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert texts.read_corpus(tmp_path / name).samples == ["one\u2028x", "twö"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"ok"\n{"body": "x"}', "line 2 must be"),
        ("a.jsonl", b"{", "line 1 is not valid JSON"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "café".encode("cp1252"), "save it as UTF-8"),
        ("a.json", b"{}", '"texts"'),
    ],
)
def test_bad_text_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OrcaError, match=message):
        texts.read_corpus(tmp_path / name)


def test_the_built_in_texts_share_nothing():
    calibration, evaluation = (
        "\n".join(map(texts.plain, texts.read_corpus(path).samples)) for path in (texts.CALIBRATION, texts.EVALUATION)
    )
    assert not any(evaluation[n : n + 80] in calibration for n in range(0, len(evaluation) - 80, 40))


def test_every_window_opens_with_bos_if_the_tokenizer_adds_one():
    class Digits:
        bos_token_id = 0

        def __call__(self, text, add_special_tokens=True):
            opening = [0] if add_special_tokens else []
            return SimpleNamespace(input_ids=opening + list(map(int, text)))

    windows = texts.cut_windows(texts.Corpus("file", "", ["12345678"]), Digits(), length=4, max_tokens=10)
    assert [window.ids for window in windows] == [[0, 1, 2, 3], [0, 4, 5, 6], [0, 7]]


def test_windows_come_from_all_over_a_file(releases):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(releases())
    corpus = texts.Corpus("file", "", [f"{n:03}" + "." * 20 for n in range(19)])
    starts = [int(tokenizer.decode(window.ids[:3])) for window in texts.cut_windows(corpus, tokenizer, 8, 80)]
    assert starts == [0, 1, 3, 5, 7, 9, 11, 13, 15, 17]


@pytest.mark.parametrize(
    ("left", "ids", "scored"),
    [(False, [7, 8, 9, 1, 1], [0, 0, 1, 0, 0]), (True, [1, 1, 7, 8, 9], [0, 0, 0, 0, 1])],
)
def test_padding_on_either_side(left, ids, scored):
    (batch,) = texts.make_batches([texts.Window([7, 8, 9], first_scored=2)], pad=1, width=5, left=left)
    assert batch.ids.tolist() == [ids] and batch.scored.tolist() == [scored]
    assert batch.attended.tolist() == batch.mask.tolist() == [[token != 1 for token in ids]]
