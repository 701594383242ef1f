import json

import numpy as np
import pytest
import tiny
import torch
from helpers import convert, mlx_logits, torch_logits

from firefly_bridge import evaluate, texts
from orcasaq import OrcaError
from orcasaq.artifact.evaluation import read_evaluation

TEXT = "Nothing is lost when a long conversion stops halfway, because the same command carries on from there."


def figures(source, build, ids):
    expected, found = (torch.from_numpy(logits[0]).log_softmax(-1) for logits in (source, build))
    return {
        "kl_mean": (expected.exp() * (expected - found)).sum(-1).mean().item(),
        "perplexity": torch.nn.functional.nll_loss(found[:-1], torch.from_numpy(ids[0, 1:])).exp().item(),
        "top1": (expected.argmax(-1) == found.argmax(-1)).float().mean().item(),
    }


@pytest.mark.parametrize("maker", ["orcasaq", "mlx-lm"])
def test_eval_agrees_with_running_the_build_in_mlx(releases, tmp_path, out, cli, maker):
    import mlx_lm
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = releases("granitemoe", fp8=False)
    if maker == "orcasaq":
        convert(source, out, 3)
    else:  # It also quantizes the embedding and the router.
        mlx_lm.convert(str(source), str(out), quantize=True)
    (tmp_path / "text.txt").write_text(TEXT)
    (result,) = json.loads(cli("eval", out, "--source", source, "--text", tmp_path / "text.txt", "--json").stdout)[
        "builds"
    ]
    ids = np.array([AutoTokenizer.from_pretrained(source)(TEXT).input_ids])
    expected = figures(
        torch_logits(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), ids), mlx_logits(out, ids), ids
    )
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=2e-3)
    assert getattr(read_evaluation(out), "kl_mean", None) == (result["kl_mean"] if maker == "orcasaq" else None)


def test_several_builds_in_one_table_with_intervals(release, out, cli):
    convert(release, out, "8,4,2")
    assert "Top-1 agreement" in cli("eval", out, "--source", release, "--max-tokens", 2000).stdout
    results = [read_evaluation(out / f"{bits}bit").model_dump() for bits in (8, 4, 2)]
    assert (
        results[0]["kl_mean_interval"][1]
        < results[1]["kl_mean_interval"][0]
        < results[1]["kl_mean"]
        < results[2]["kl_mean"]
    )
    assert all(result["kl_p99"] > result["kl_mean"] and result["text"]["tokens"] == 2000 for result in results)


def test_another_source_is_refused(release, out):
    convert(release, out)
    tuned = "model.layers.1.self_attn.o_proj.weight_scale_inv"
    tiny.edit_tensors(release, lambda tensors: tensors | {tuned: tensors[tuned] * 1.01})
    with pytest.raises(OrcaError, match="not made from this source"):
        evaluate(out, release)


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
        "\n".join(texts.read_corpus(path).samples) for path in (texts.CALIBRATION, texts.EVALUATION)
    )
    assert not any(evaluation[n : n + 80] in calibration for n in range(0, len(evaluation) - 80, 40))


def test_windows_come_from_all_over_a_file(releases):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(releases())
    corpus = texts.Corpus("file", "", [f"{n:03}" + "." * 20 for n in range(19)])
    starts = [int(tokenizer.decode(window.ids[:3])) for window in texts.cut_windows(corpus, tokenizer, 8, 80)]
    assert starts == [0, 1, 3, 5, 7, 9, 11, 13, 15, 17]
