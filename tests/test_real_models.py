"""`make test-real`: these download HuggingFaceTB/SmolLM-135M."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolLM-135M"
PROMPT = "the quick brown fox jumps over the lazy dog"


@pytest.fixture
def search(tmp_path, cli):
    def run(tool, verb, max_length, *flags):
        (tmp_path / "in.json").write_text(json.dumps({"texts": [PROMPT], "max_length": max_length}))
        arguments = (
            verb,
            "-m",
            MODEL,
            "-i",
            tmp_path / "in.json",
            "-d",
            "cpu",
            "--report-json",
            tmp_path / "out.json",
            *flags,
        )
        if tool == "firefly":
            subprocess.run([Path(sys.executable).with_name("firefly"), *arguments], check=True)
        else:
            cli("firefly", *arguments)
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_a_model_streams_from_the_hub_and_generates(cli, out, tmp_path):
    import mlx_lm

    cli("convert", MODEL, "-o", out, "--bits", 8, env={"HF_HUB_CACHE": str(tmp_path / "cache")})
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    model, tokenizer = mlx_lm.load(str(out))
    assert tokenizer.decode(model(mx.array([tokenizer.encode(PROMPT[:-4])]))[0, -1].argmax().item()) == " dog"


def test_scores_agree_with_firefly_on_unpadded_input(search):
    wanted, found = (search(tool, "quant-sensitivity", 9) for tool in ("firefly", "orcasaq"))
    scores = [{unit["unit"]: unit["sensitivity"] for unit in report["units"]} for report in (found, wanted)]
    assert scores[0] == pytest.approx(scores[1], rel=0.02)
    assert found["full_quant_divergence"] == pytest.approx(wanted["full_quant_divergence"], rel=0.02)


def test_fireflys_headline_figures_come_back_with_padding(search):
    report = search("orcasaq", "quant-recipe", 16, "--include-padding")
    assert report["full_quant_divergence"] == pytest.approx(0.7354, rel=0.02)
    assert [point["recovery"] for point in report["curve"]] == pytest.approx([0.465, 0.582, 0.779, 0.831], rel=0.02)
    assert report["curve"][2]["kept_units"] == ["layer.28", "layer.29", "layer.11", "layer.27"]
    smoothed = search("orcasaq", "quant-recipe", 16, "--include-padding", "--smoothquant", "--k-values", "1")
    assert smoothed["full_quant_divergence"] == pytest.approx(0.0909, rel=0.02)
    assert search("orcasaq", "quant-sensitivity", 16)["full_quant_divergence"] == pytest.approx(0.258, rel=0.02)
