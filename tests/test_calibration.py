from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import tiny
import torch
from helpers import contents, convert, mlx_logits, mlx_tensors, write_policy

import orcasaq
from firefly_bridge import evaluate
from firefly_bridge.calibrate import calibrator, feedback, hessians, layers
from firefly_bridge.calibrate.openings import opening_batches
from firefly_bridge.calibrate.products import Products
from firefly_bridge.running.budget import Budget
from firefly_bridge.running.modules import Groups
from firefly_bridge.running.runner import Runner
from firefly_bridge.running.watching import Seen
from firefly_bridge.texts import Window, make_batches
from orcasaq.artifact.manifest import read_manifest
from orcasaq.formats.quant import BITS, GROUP_SIZES, Quant
from orcasaq.rounding.methods import Quantize, Rounding
from tools.encode_fp8 import decode_fp8

TRAINED = Path(__file__).parent / "stored/measured/source"  # It predicts better than chance.


@pytest.fixture(autouse=True)
def short_text(monkeypatch):
    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 3000)


@pytest.mark.parametrize("family", ["glm5_next", "qwen3_vl_moe"])
def test_calibrated_beats_search_beats_nearest_and_loads(releases, tmp_path, family):
    builds = [tmp_path / rounding for rounding in ("calibrated", "search", "nearest")]
    for build in builds:
        convert(releases(family), build, 3, rounding=build.name)
    errors = [result["kl_mean"] for result in evaluate(builds, releases(family), max_tokens=2000, progress=False)]
    assert errors[0] < errors[1] < errors[2]
    assert mlx_logits(builds[0]).shape == (1, 24, 320)
    orcasaq.verify(builds[0], releases(family))


def correlated(matrices, rows, columns):
    torch.manual_seed(0)
    inputs = torch.randn(matrices, 900, columns) @ torch.randn(matrices, columns, columns)
    inputs *= torch.rand(matrices, 1, columns) + 0.2
    return torch.randn(matrices, rows, columns), inputs.mT @ inputs / 900


def fed_back(weights, moments, quant, dtype="BF16"):
    """As MLX decodes them."""
    packed = feedback.round_with_feedback(
        weights, feedback.curvature_of(moments), Quantize(quant, Rounding.CALIBRATED, dtype)
    )
    kind = torch.bfloat16 if dtype == "BF16" else torch.float16
    assert all(np.array_equal(torch.tensor(grid).to(kind).float(), grid) for grid in packed[1:])
    values = mx.dequantize(*map(mx.array, packed), quant.group_size, quant.bits)
    return torch.tensor(np.array(values)).view(weights.shape), packed


@pytest.mark.parametrize("size", GROUP_SIZES)
def test_feedback_equals_the_textbook_recursion_on_the_grids_that_it_chose(size):
    weights, moments = correlated(2, 21, 256)
    rounded, packed = fed_back(weights, moments, Quant(4, size))
    scales, biases = (torch.tensor(grid).view(2, 21, -1)[1].double() for grid in packed[1:])
    damping = feedback.DAMPING * moments[1].diagonal().median()
    inverse = torch.linalg.inv((moments[1] + damping * torch.eye(256)).double())
    remaining = weights[1].double()
    same = []
    for column in feedback.curvature_of(moments).order[1]:
        scale, bias = scales[:, column // size], biases[:, column // size]
        nearest = ((remaining[:, column] - bias) / scale).round().clamp(0, 15) * scale + bias
        same.append(torch.isclose(nearest.float(), rounded[1, :, column], atol=1e-5))
        remaining -= torch.outer(
            remaining[:, column] - rounded[1, :, column], inverse[column] / inverse[column, column]
        )
        inverse -= torch.outer(inverse[column], inverse[column]) / inverse[column, column]
    assert torch.stack(same).float().mean() > 0.999  # float32 may break a near tie the other way.


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize("bits", BITS)
def test_feedback_has_far_less_output_error_than_mlx_at_every_width(bits, dtype):
    weights, moments = correlated(1, 32, 192)
    weights[0, :3] = torch.tensor([0, 0.5, -3])[:, None]
    nearest = mx.dequantize(*mx.quantize(mx.array(weights.numpy()), 64, bits), 64, bits)
    errors = [
        each - weights
        for each in (fed_back(weights, moments, Quant(bits, 64), dtype)[0], torch.tensor(np.array(nearest)))
    ]
    ours, theirs = ((error @ moments * error).sum() for error in errors)
    assert ours < 0.5 * theirs
    assert errors[0][0, :3].abs().max() < 1e-4


def test_two_bits_keep_the_size_of_the_weights():
    weights, _ = correlated(1, 64, 512)
    rounded, _ = fed_back(weights, torch.eye(512)[None], Quant(2, 64))
    assert (rounded * weights).sum() / weights.square().sum() == pytest.approx(1, abs=0.005)


def test_an_expert_that_no_token_reaches_is_rounded_by_what_its_layer_saw(release, out, monkeypatch):
    tiny.edit_tensors(
        release, lambda tensors: tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5].fill_(-100) is None
    )
    pooled = []
    monkeypatch.setattr(
        layers, "pooled_moment", lambda *given: pooled.append(hessians.pooled_moment(*given)) or pooled[0]
    )
    convert(release, out / "calibrated", rounding="calibrated")
    convert(release, out / "search")
    exact = decode_fp8(tiny.load_file(release / "model.safetensors"))["model.layers.1.mlp.experts.5.up_proj.weight"]

    def loss(build):
        error = dequantized(build, "model.layers.1.mlp.switch_mlp.up_proj", 4)[5] - exact
        return (error @ pooled[0] * error).sum()

    assert loss(out / "calibrated") < 0.8 * loss(out / "search")
    (coverage,) = read_manifest(out / "calibrated").coverage
    assert (coverage.layer, coverage.fewest_tokens_per_column) == (1, 0)
    assert coverage.unreached_experts >= 1 and coverage.tokens_per_column > 1
    assert read_manifest(out / "search").coverage == []


def dequantized(build, module, bits):
    packed = [mlx_tensors(build)[f"{module}.{field}"] for field in ("weight", "scales", "biases")]
    return torch.tensor(mx.dequantize(*packed, 64, bits).tolist())


def test_a_text_that_is_too_short_is_said_to_be_with_how_much_would_do(release, tmp_path, capsys):
    for tokens in (100, 3000):
        convert(release, tmp_path / str(tokens), rounding="calibrated", max_tokens=tokens, progress=True)
        said = capsys.readouterr().err
        assert ("text is short for this model" in said and "--max-tokens 10000" in said) == (tokens == 100)


def test_down_makes_up_for_its_own_two_bit_gate_and_up(releases, tmp_path, monkeypatch):
    rules = [{"role": "routed", "projection": ["gate", "up"], "bits": 2}]
    policy = write_policy(tmp_path, *rules)
    convert(releases(), tmp_path / "corrected", 8, policy, "calibrated")
    monkeypatch.setattr(layers, "BITS_WORTH_CORRECTING", 0)
    convert(releases(), tmp_path / "plain", 8, policy, "calibrated")
    corrected, plain = evaluate(
        [tmp_path / "corrected", tmp_path / "plain"], releases(), max_tokens=2000, progress=False
    )
    assert corrected["kl_mean"] < 0.9 * plain["kl_mean"]
    orcasaq.verify(tmp_path / "corrected", releases())


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_is_calibrated(releases, tmp_path, monkeypatch, is_tied):
    source = TRAINED if is_tied else releases("qwen3_moe")
    policy = write_policy(tmp_path, {"role": "head", "bits": 3, "include_float": True})
    monkeypatch.setattr(Budget, "of", lambda device, of=Budget.of: of(device)._replace(stack_bytes=20_000))
    builds = [tmp_path / rounding for rounding in ("calibrated", "search")]
    for build in builds:
        convert(source, build, 8, policy, build.name)
    calibrated, search = evaluate(builds, source, max_tokens=2000, progress=False)
    assert calibrated["kl_mean"] < 0.9 * search["kl_mean"]
    orcasaq.verify(builds[0], source)


def test_a_model_with_no_bos_token_is_shown_many_first_tokens(releases, monkeypatch):
    runner = Runner.open(releases(), "cpu")
    text = make_batches([Window([7] * 512)] * 8)
    ids = torch.cat([batch.ids for batch in opening_batches(text, runner)])
    assert ids.shape == (64, 1) and len(ids.unique()) > 20
    monkeypatch.setattr("firefly_bridge.calibrate.openings.opening_of", lambda _: [0])
    assert opening_batches(text, runner) == []


def test_several_widths_resume_to_the_same_bytes(release, tmp_path, out, monkeypatch):
    for bits in (4, 2):
        convert(release, tmp_path / "alone" / f"{bits}bit", bits, rounding="calibrated")
    rounded, real = [], layers.LayerRounder.round

    def interrupted(rounder, watched):
        rounded.append(next(iter(watched.weights)).tensor.layer)
        if rounded.count(1) == 1 and rounded[-1] == 1:
            raise KeyboardInterrupt
        return real(rounder, watched)

    monkeypatch.setattr(layers.LayerRounder, "round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(release, out, "4,2", rounding="calibrated")
    before = len(rounded)
    convert(release, out, "4,2", rounding="calibrated")
    assert set(rounded[before:]) == {1}
    assert contents(out) == contents(tmp_path / "alone")
    orcasaq.verify(out, release)


def test_the_hessian_equals_a_sum_over_tokens():
    torch.manual_seed(0)
    rows = torch.randn(90, 32) * torch.logspace(0, 2, 90)[:, None]
    shares = torch.rand(90) * (torch.arange(90) % 9 > 0)  # Every ninth token is padding.
    prior = torch.linspace(0.5, 1.5, 32)
    moment = np.zeros((32, 32))
    for row, share in zip(rows.double().numpy(), shares.tolist()):
        moment += share * np.outer(row, row) / np.linalg.norm(row)
    tokens = (shares.sum() ** 2 / shares.square().sum()).item()
    trust = tokens / (tokens + 1.5 * 32)
    expected = trust * moment * 32 / np.trace(moment) + (1 - trust) * np.diag(prior.numpy())
    expected *= np.where(np.eye(32), 1, 0.7 + 0.2 * trust)
    moments = Products(2, prior.device)  # The first of the two sees nothing.
    for part in (slice(5), slice(5, 80), slice(80, 90)):
        counts = [0, len(rows[part])]
        moments.add(Seen(rows[part], shares[part], Groups(counts, torch.tensor(counts, dtype=torch.int32))))
    unreached, found = hessians.take_hessians(moments, prior.diag())
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert torch.equal(unreached, prior.diag())


def test_a_resumed_calibration_redoes_a_layer_that_was_damaged_or_rests_on_other_weights(
    release, tmp_path, monkeypatch
):
    def stop_at_the_end(out):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("orcasaq.converting.job.Job.finish", lambda *_: 1 / 0)
            convert(release, out, rounding="calibrated")

    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 600)
    stop_at_the_end(tmp_path / "other-weights")
    tiny.edit_tensors(release, lambda tensors: tensors["model.embed_tokens.weight"].neg_() is None)
    stop_at_the_end(tmp_path / "damaged")
    with (tmp_path / "damaged/model.safetensors").open("r+b") as shard:
        shard.seek(30_000)
        shard.write(bytes(200_000))
    for name in ("clean", "other-weights", "damaged"):
        convert(release, tmp_path / name, rounding="calibrated")
        assert contents(tmp_path / name) == contents(tmp_path / "clean")
