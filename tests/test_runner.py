import gc
import shutil
import weakref

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import IDS, convert, peak_megabytes, torch_logits
from safetensors.torch import load_file

from firefly_bridge.evaluation import built_candidate
from firefly_bridge.running.branches import Trial
from firefly_bridge.running.measure import measure
from firefly_bridge.running.runner import Runner
from firefly_bridge.running.variants import Rounded, planned_candidate
from firefly_bridge.schemes import parse_scheme
from firefly_bridge.texts import Window, make_batches
from orcasaq import OrcaError
from orcasaq.artifact.reader import BuildReader
from orcasaq.formats.quant import Quant
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.rounding.methods import Quantize, Rounding
from tools.encode_fp8 import BLOCK, encode_release, expand
from tools.synthetic import write_release

BATCHES = make_batches([Window(IDS[0].tolist())])


def nearest(bits, group_size):
    return Rounded((Quantize(Quant(bits, group_size), Rounding.NEAREST, "BF16"),))


def logits_of(runner, candidates):
    found = []
    for candidate, (state,) in zip(candidates, runner.sweep([Trial(candidates, BATCHES)])[0]):
        _, logits = runner.finish(candidate, state, BATCHES[0], True)
        found.append(logits.float().cpu().numpy())
    return found


def transformers_logits(folder):
    return torch_logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("family", tiny.SETTINGS)
def test_logits_equal_a_plain_forward_pass_and_planned_weights_equal_built_ones(family, releases, tmp_path, out):
    release = shutil.copytree(releases(family), tmp_path / "release")
    convert(release, out, 3)
    plan = make_plan(Request(release, 3))
    runner = Runner(plan.layout, "cpu")
    assert {site.tensor.fine_role for site in runner.sites} >= {
        entry.tensor.fine_role for entry in plan.builds[0].entries if entry.quant
    }
    planned = planned_candidate(plan.builds[0], runner.sites)
    source, rounded, built = logits_of(runner, [{}, planned, built_candidate(runner, BuildReader(out))])
    np.testing.assert_allclose(source, torch_logits(tiny.decoded_twin(release, family)), atol=1e-4)
    assert np.abs(rounded - source).max() > 0.05
    if family != "qwen3_next":  # Its build holds norms plus one, rounded to BF16.
        np.testing.assert_allclose(rounded, built, atol=1e-4)


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa"])
def test_candidates_measure_the_same_together_as_alone(releases, family):
    runner = Runner.open(releases(family), "cpu")
    sites = [site for site in runner.sites if site.matrices and site.tensor.path.endswith(("o_proj", "up_proj"))]
    candidates = [{site: nearest(3, 32)} for site in sites]
    for together, candidate in zip(logits_of(runner, candidates), candidates):
        np.testing.assert_allclose(together, logits_of(runner, [candidate])[0], atol=1e-4)


def test_the_unchanged_prefix_runs_once(releases):
    runner = Runner.open(releases("llama"), "cpu")
    rows = []
    runner.layers[0].mlp.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    logits_of(runner, [{site: nearest(2, 32)} for site in runner.places.layers[1].resident if site.matrices])
    assert rows == [1]


def test_padding_changes_nothing(releases):
    plan = make_plan(Request(releases("qwen3_next"), 3))
    runner = Runner(plan.layout, "cpu")
    candidate = planned_candidate(plan.builds[0], runner.sites)
    windows = [Window(IDS[0].tolist()), Window(IDS[0, :9].tolist())]
    (padded,) = measure(runner, [candidate], make_batches(windows))
    (alone,) = measure(runner, [candidate], [batch for window in windows for batch in make_batches([window])])
    np.testing.assert_allclose(np.concatenate(padded.kl), np.concatenate(alone.kl), atol=1e-4)
    assert (padded.divergence, padded.perplexity) == pytest.approx((alone.divergence, alone.perplexity), rel=1e-4)


def test_bf16_runs_every_kind_of_layer(releases):
    (in_bf16,) = logits_of(Runner.open(releases("glm5_next"), "cpu", "bfloat16"), [{}])
    (in_float32,) = logits_of(Runner.open(releases("glm5_next"), "cpu"), [{}])
    assert np.corrcoef(in_bf16.flatten(), in_float32.flatten())[0, 1] > 0.97


def test_a_stored_head_is_used_although_the_config_says_tied(releases, tmp_path):
    source = shutil.copytree(releases("qwen3_moe", fp8=False), tmp_path / "source")
    untied = transformers_logits(source)
    tiny.edit_config(source, tie_word_embeddings=True)
    (found,) = logits_of(Runner.open(source, "cpu"), [{}])
    np.testing.assert_allclose(found, transformers_logits(source), atol=1e-4)
    np.testing.assert_allclose(found, untied, atol=1e-4)


def test_fp8_weights_of_an_f16_source_are_decoded_to_f16(tmp_path):
    floats = tiny.save(tiny.make_model("qwen3_moe"), tmp_path / "floats", torch.float16)
    release = tmp_path / "release"
    encode_release(str(floats), release)
    encoded = load_file(release / "model.safetensors")

    def decode(tensors):
        for name in tensors:
            if f"{name}_scale_inv" in encoded:
                scales = expand(encoded[f"{name}_scale_inv"], BLOCK, tensors[name].shape)
                tensors[name] = (encoded[name].float() * scales).half()

    tiny.edit_tensors(floats, decode)
    (found,) = logits_of(Runner.open(release, "cpu"), [{}])
    np.testing.assert_allclose(found, transformers_logits(floats), atol=1e-4)


def test_what_cant_be_measured_is_refused(release):
    tiny.edit_config(release, model_type="kimi_k2")
    assert len(Runner.open(release).layers) == 2
    with pytest.raises(OrcaError, match="device tpu"):
        Runner.open(release, "tpu")
    tiny.edit_tensors(release, lambda tensors: {k: v for k, v in tensors.items() if k != "model.norm.weight"})
    with pytest.raises(OrcaError, match=r"lacks norm\.weight"):
        Runner.open(release)
    tiny.edit_config(release, architectures=["New"])
    with pytest.raises(OrcaError, match="has no kimi_k2"):
        Runner.open(release)


def test_memory_doesnt_grow_with_depth(tmp_path):
    (tmp_path / "text.txt").write_text("A short text is enough. " * 10)
    steps = []
    for layers in (2, 14):
        folder = tmp_path / str(layers)
        write_release(folder, layers, 8, hidden=512, inner=512)
        tiny.save_tokenizer(folder)
        steps.append(f"""
import orcasaq, firefly_bridge
orcasaq.convert('{folder}', '{folder}-out', rounding='calibrated', calib='{tmp_path}/text.txt',
                runtime_check=False, device='cpu')
firefly_bridge.evaluate('{folder}-out', '{folder}', max_tokens=64, device='cpu')
""")
    shallow, deep = peak_megabytes(*steps)
    assert deep < shallow + 100  # The extra layers come to 125 MB as they are stored.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(releases):
    cuda, cpu = (logits_of(Runner.open(releases("glm5_next"), device), [{}])[0] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(cuda, cpu, atol=2e-3)


def test_a_quantized_head_is_rounded_once_not_for_each_window(releases, monkeypatch):
    runner = Runner.open(releases("llama"), "cpu")
    loads = []
    load = Rounded.load
    runner.budget = runner.budget._replace(logit_values=320 * 7, head_bytes=0)
    monkeypatch.setattr(Rounded, "load", lambda *arguments: loads.append(1) or load(*arguments))
    head = next(site for site in runner.sites if site.name == "lm_head")
    candidates = [{head: nearest(bits, 64)} for bits in (2, 8)]
    coarse, fine = measure(runner, candidates, make_batches([Window(IDS[0].tolist())] * 10))
    assert len(loads) == 2 and coarse.kl[9].mean() > 100 * fine.kl[9].mean() > 0
    assert runner.model.device.type == "cpu"


@pytest.mark.parametrize("scheme", ["w8a8", "int8wo", "int4wo"])
def test_torchao_weights_are_freed_without_waiting_for_the_collector(scheme):
    quantize = parse_scheme(scheme).quantize
    quantize(torch.ones(64, 64))
    gc.disable()
    try:
        held = weakref.ref(quantize(torch.ones(64, 64)))
        assert held() is None
    finally:
        gc.enable()
