"""The layer stream at any size: what it reads, sends and calls, and that its budget changes no result."""

import gc
import shutil
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
from helpers import IDS, contents, convert, mlx_logits, mlx_tensors
from mlx.utils import tree_flatten
from test_packed_sources import ENCODINGS, SETTINGS
from torch.overrides import TorchFunctionMode

import orcasaq
from firefly_bridge import audit, evaluate
from firefly_bridge.evaluation import built_candidate
from firefly_bridge.running import runner as runner_module
from firefly_bridge.running.branches import Trial
from firefly_bridge.running.budget import Budget
from firefly_bridge.running.decoding import KernelDecoder, Piece, TorchDecoder
from firefly_bridge.running.loading import Loader
from firefly_bridge.running.measure import measure
from firefly_bridge.running.runner import Runner
from firefly_bridge.running.tables import Shard
from firefly_bridge.running.variants import planned_candidate
from firefly_bridge.running.whole import whole_model
from firefly_bridge.texts import Window, make_batches
from orcasaq import OrcaError
from orcasaq.artifact.reader import BuildReader
from orcasaq.formats.encoded import Encoded
from orcasaq.formats.quant import BITS, Affine, Packed, Quant
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.source.checkpoint import open_checkpoint
from orcasaq.source.encodings.registry import read_weights
from orcasaq.source.encodings.weight import Hints
from orcasaq.source.folder import Folder
from orcasaq.source.slabs import Slab
from tools.sweep.measures import logit_error
from tools.sweep.replicas import architecture_replica, line_replica
from tools.synthetic import write_release

BATCHES = make_batches([Window(IDS[0].tolist())])
CPU = torch.device("cpu")
QUICK = {"progress": False, "device": "cpu"}
WAITS = {"item", "tolist", "cpu", "numpy", "__bool__", "bincount"}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Weights are decoded by torch. Returns the sizes of the arrays that are sent."""
    sent = []
    to_device = TorchDecoder.to_device
    monkeypatch.setattr(runner_module, "decoder_for", TorchDecoder)
    monkeypatch.setattr(
        TorchDecoder, "to_device", lambda self, array: sent.append(array.nbytes) or to_device(self, array)
    )
    return sent


@pytest.fixture
def budget(monkeypatch):
    def change(**changes):
        usual = Budget.of(CPU)
        monkeypatch.setattr(Budget, "of", lambda _: usual._replace(**changes))

    return change


@pytest.fixture
def reads(monkeypatch):
    """Bytes by folder."""
    counts = Counter()
    read = Folder.read

    def counted(store, span):
        if span.file.endswith(".safetensors"):
            counts[store.path] += span.nbytes
        return read(store, span)

    monkeypatch.setattr(Folder, "read", counted)
    return counts


def logits_of(runner, candidates):
    (states,) = runner.sweep([Trial(candidates, BATCHES)])
    return [runner.finish(each, state, BATCHES[0], True)[1].numpy() for each, (state,) in zip(candidates, states)]


def synthetic(folder, experts):
    write_release(folder, 2, experts, hidden=256, inner=256)
    tiny.save_tokenizer(folder)
    tiny.edit_config(folder, tie_word_embeddings=False)
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "gpt_oss-mxfp4",  # Biases, and gate and up interleaved.
        "llama4-bf16",  # Transposed, and scaled on the way in.
        "gemma4-bf16",  # Keys and values that later layers share.
        "nemotron_h-nvfp4",  # No gate.
        "minimax_m3_vl-mxfp8",  # The shared expert is stacked with the rest.
        "qwen4_exp-bf16",  # Lookup tables, and 64-bit integers.
        "kimi_k25-int4",
        "inkling2-nvfp4",  # A norm inside the embedding.
    ],
)
def test_each_form_of_experts_agrees_with_transformers_and_with_its_build(replicas, out, as_on_a_gpu, budget, line):
    replica = line_replica(line, replicas)
    budget(stack_bytes=500_000)
    convert(replica.source, out, 3)
    plan = make_plan(Request(replica.source, 3))
    runner = Runner(plan.layout, "cpu")
    assert max(len(layer.stacks) for layer in runner.places.layers) > 1
    candidates = [{}, planned_candidate(plan.builds[0], runner.sites), built_candidate(runner, BuildReader(out))]
    source, planned, built = logits_of(runner, candidates)
    assert logit_error(source, replica.logits) < (5e-3 if "nemotron" in line else 1e-4)  # Its FP8 is rounded to BF16.
    assert logit_error(planned, source) > 0.02
    np.testing.assert_allclose(planned, built, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_torch_decodes_each_encoding_to_its_values(source, encoding, transposed):
    stored, values = ENCODINGS[encoding][0]()
    checkpoint = open_checkpoint(source({f"a.{field}": value for field, value in stored.items()}, SETTINGS))
    slab = Slab.whole(read_weights(checkpoint, Hints(False, False)).weights["a.weight"])
    piece = Piece(slab.encoded(checkpoint.store.read), "a", transposed=transposed)
    expected = torch.cat([values.T if transposed else values] * 2).float()
    for decoder in (TorchDecoder(CPU, torch.float32, 1 << 20), KernelDecoder(torch.float32)):
        assert torch.equal(decoder.send([piece, piece])(), expected)


@pytest.mark.parametrize("bits", BITS)
def test_torch_unpacks_each_width_as_mlx_does(bits):
    packed = mx.quantize(mx.random.normal((5, 192), key=mx.random.key(bits)), 64, bits)
    piece = Piece(Affine(Packed(*map(np.array, packed)), Quant(bits, 64)), "a")
    found = TorchDecoder(CPU, torch.float32, 1).send([piece, piece])()
    np.testing.assert_allclose(found[5:], np.array(mx.dequantize(*packed, 64, bits)), atol=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [("F8_E4M3", torch.float8_e4m3fn), ("F8_E5M2", torch.float8_e5m2)])
def test_torch_decodes_every_fp8_code_and_refuses_nan(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    is_finite = codes.view(dtype).float().isfinite()
    decoder = TorchDecoder(CPU, torch.float32, 1 << 20)
    finite = (codes * is_finite).numpy()
    assert torch.equal(
        decoder.send([Piece(Encoded.unscaled(finite, name), "a")])(), torch.tensor(finite).view(dtype).float()
    )
    with pytest.raises(OrcaError, match=r"a, or .* holds NaN"):
        decoder.send([Piece(Encoded.unscaled(codes.numpy(), name), "a")])()


def test_eval_reads_each_byte_once_and_sends_it_encoded(tmp_path, out, as_on_a_gpu, reads):
    source = synthetic(tmp_path / "source", 8)
    summary = convert(source, out, "4,3", "balanced")
    reads.clear()
    evaluate(out, source, max_tokens=3000, **QUICK)
    built_bytes = sum(build["tensor_bytes"] for build in summary["builds"])
    assert 1 <= reads[source] / summary["source_bytes"] < 1.05
    assert reads[out / "4bit"] + reads[out / "3bit"] < 1.05 * built_bytes
    assert 0.95 < sum(as_on_a_gpu) / (summary["source_bytes"] + built_bytes) < 1.15


def test_an_audit_for_several_widths_reads_the_source_twice(tmp_path, out, reads, budget):
    source = synthetic(tmp_path / "source", 8)
    budget(stack_bytes=2_000_000, state_bytes=1_000_000)
    audit(source, out, "4,3", max_tokens=128, **QUICK)
    assert 2 <= reads[source] / open_checkpoint(source).nbytes < 2.1


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.counts[getattr(function, "__name__", "")] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("verb", ["eval", "calibrate"])
def test_calls_into_torch_and_waits_grow_with_stacks_not_experts_or_slabs(
    tmp_path, as_on_a_gpu, budget, monkeypatch, verb
):
    def count(experts, in_a_stack, slab_bytes):
        source = synthetic(tmp_path / f"{experts}-{in_a_stack}", experts)
        out = tmp_path / f"{source.name}-out"
        budget(stack_bytes=in_a_stack * 3 * 256 * 256 * 4)
        monkeypatch.setattr("orcasaq.source.slabs.SLAB_BYTES", slab_bytes)
        if verb == "eval":
            convert(source, out)
        as_on_a_gpu.clear()
        with Calls() as calls:
            if verb == "eval":
                evaluate(out, source, max_tokens=256, **QUICK)
            else:
                convert(source, out, rounding="calibrated", max_tokens=256, device="cpu")
        return np.array([calls.counts.total(), sum(calls.counts[name] for name in WAITS), len(as_on_a_gpu)])

    few = count(8, 8, 1 << 21)
    assert (count(32, 32, 1 << 12) == few).all()
    assert (count(32, 8, 1 << 21) > few).all()


def test_the_next_layer_is_read_while_this_one_runs(releases, monkeypatch):
    asked = []
    parcels = Runner._parcels

    def noted(*arguments):
        for parcel in parcels(*arguments):
            asked.append(next(iter(parcel.variants)).tensor.layer)
            yield parcel

    monkeypatch.setattr(Runner, "_parcels", noted)
    runner = Runner.open(releases("qwen3_moe"), "cpu")
    seen_in_layer_0 = []
    runner.layers[0].self_attn.register_forward_pre_hook(lambda *_: seen_in_layer_0.append(list(asked)))
    logits_of(runner, [{}])
    assert seen_in_layer_0[0].count(1) == 2


@pytest.mark.parametrize("family", ["glm5_next", "longcat_flash"])
def test_a_small_budget_changes_no_measurement(releases, budget, family):
    plan = make_plan(Request(releases(family), "3,6", "balanced"))
    batches = make_batches([Window(IDS[0].tolist()), Window(IDS[0, :9].tolist())] * 3, tokens=50)

    def measured():
        runner = Runner(plan.layout, "cpu")
        results = measure(runner, [planned_candidate(build, runner.sites) for build in plan.builds], batches)
        return [np.concatenate([*each.kl, *each.nll, [each.divergence]]) for each in results]

    roomy = measured()
    budget(stack_bytes=1, ahead_bytes=0, state_bytes=0, head_bytes=0, logit_values=320 * 5)
    np.testing.assert_allclose(measured(), roomy, atol=1e-4)


@pytest.mark.parametrize("line", ["kimi_k25-int4", "qwen4_exp-bf16"])
def test_a_sweep_leaves_nothing_in_the_workspace(replicas, line):
    runner = Runner.open(line_replica(line, replicas).source, "cpu")
    measure(runner, [{}], BATCHES)
    runner.stepper.in_place_of_layers = None
    gc.collect()
    assert runner.workspace.held_bytes == 0


def test_calibration_takes_any_amount_of_text_within_its_budget(releases, tmp_path, out, budget, monkeypatch):
    held = []
    load = Loader.load
    runners = []
    start = Runner.__init__
    monkeypatch.setattr(Runner, "__init__", lambda self, *rest: runners.append(self) or start(self, *rest))
    monkeypatch.setattr(Loader, "load", lambda *each: held.append(runners[-1].workspace.held_bytes) or load(*each))
    options = {"rounding": "calibrated", "max_tokens": 60_000, "window": 100, "device": "cpu"}
    convert(releases("qwen3_moe"), tmp_path / "roomy", **options)
    assert max(held) > 20_000_000
    held.clear()
    budget(state_bytes=2_000_000)
    convert(releases("qwen3_moe"), out, **options)
    assert max(held) <= 2_000_000
    assert contents(out) == contents(tmp_path / "roomy")
    assert BuildReader(out).manifest.calibration.tokens == 60_000


def test_a_build_that_mlx_vlm_saved_is_measured_as_mlx_vlm_runs_it(releases, out):
    from mlx_vlm.utils import load_model

    source = releases("glm5_next", fp8=False)
    model = load_model(source)
    nn.quantize(model.language_model, 32, 4)
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    mx.save_safetensors(str(out / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"})
    tiny.edit_config(out, quantization={"group_size": 32, "bits": 4, "mode": "affine"})
    assert any(name.endswith("qkv_proj.scales") for name in mlx_tensors(out))
    runner = Runner.open(source, "cpu")
    (found,) = logits_of(runner, [built_candidate(runner, BuildReader(out))])
    assert logit_error(found, mlx_logits(out)) < 1e-3
    assert evaluate(out, source, max_tokens=256, **QUICK)[0]["kl_mean"] > 0


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_each_mode_of_an_mlx_lm_build_is_measured_as_mlx_lm_runs_it(releases, out, mode):
    source = releases("granitemoe", fp8=False)
    mlx_lm.convert(str(source), str(out), quantize=True, q_mode=mode)
    runner = Runner.open(source, "cpu")
    (found,) = logits_of(runner, [built_candidate(runner, BuildReader(out))])
    assert logit_error(found, mlx_logits(out)) < 1e-3


def test_a_model_that_doesnt_fit_is_streamed_for_each_call_of_a_metric(releases, budget):
    budget(stack_bytes=300_000, state_bytes=0)
    runner = Runner.open(releases(), "cpu")
    (expected,) = logits_of(runner, [{}])
    with whole_model(runner, {}) as model:
        for _ in range(2):
            np.testing.assert_allclose(model(torch.from_numpy(IDS)).logits, expected, atol=1e-4)
        assert not runner.layers[0].self_attn.o_proj.weight.any()


def test_a_model_that_loops_over_its_layers_is_run_and_calibrated(replicas, out, budget):
    replica = architecture_replica("inkling2_loop", replicas)
    budget(state_bytes=50_000)
    convert(replica.source, out, 8, rounding="calibrated", max_tokens=256, device="cpu")
    runner = Runner.open(replica.source, "cpu")
    assert len(runner.places.turns) > len(runner.layers)
    assert logit_error(logits_of(runner, [{}])[0], replica.logits) < 1e-4
    assert [each.layer for each in BuildReader(out).manifest.coverage] == sorted(runner.places.experts)
    orcasaq.verify(out, replica.source)


def test_a_model_that_is_not_known_to_loop_is_refused(replicas, monkeypatch):
    monkeypatch.setattr("firefly_bridge.running.stepping.is_looped", lambda _: False)
    with pytest.raises(OrcaError, match="repeats layers, or keeps their outputs"):
        logits_of(Runner.open(architecture_replica("inkling2_loop", replicas).source, "cpu"), [{}])


def test_a_lookup_table_is_decoded_a_shard_at_a_time(replicas, monkeypatch):
    replica = line_replica("qwen4_exp-fp8", replicas)
    runner = Runner.open(replica.source, "cpu")
    (layer,) = [layer for layer in runner.places.layers if layer.shards]
    rows = []
    rows_among = Shard.rows_among
    monkeypatch.setattr(Shard, "rows_among", lambda *each: rows.append(len(each[2])) or rows_among(*each))
    (streamed,) = logits_of(runner, [{}])
    assert len(rows) > 1 and sum(rows) == layer.table.module.num_embeddings
    assert not layer.table.module.weight.numel()
    assert logit_error(streamed, replica.logits) < 5e-3
    with whole_model(runner, {}) as model:
        np.testing.assert_allclose(model(torch.from_numpy(IDS)).logits, streamed, atol=1e-4)


def test_a_layer_that_cant_fit_is_refused_before_it_is_read(releases, budget):
    budget(memory=100_000)
    with pytest.raises(OrcaError, match=r"layer 0 needs .* for what can't be streamed.* has 100\.00 kB"):
        Runner.open(releases(), "cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_metric_that_knows_only_the_cpu_runs_on_cuda(releases):
    with whole_model(Runner.open(releases(), "cuda"), {}) as model:
        assert model(torch.from_numpy(IDS)).logits.device == CPU
