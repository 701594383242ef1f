import numpy as np
import pytest
import tiny
import torch
from helpers import contents, convert, mlx_logits, mlx_tensors

import orcasaq
from firefly_bridge import evaluate
from firefly_bridge.calibrate import calibrator, feedback, hessians
from firefly_bridge.running.modules import Groups
from firefly_bridge.running.watching import Seen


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


def test_feedback_equals_the_textbook_recursion():
    torch.manual_seed(0)
    inputs, weights = torch.randn(500, 96) @ torch.randn(96, 96), torch.randn(8, 96)
    moment, scales, biases = inputs.T @ inputs / 500, torch.full((8, 3), 0.4), torch.full((8, 3), -3.0)
    shape = feedback.curvature(moment[None])
    codes = feedback.round_with_feedback(weights[None], scales[None], biases[None], 4, shape)[0]
    diagonal = moment.diagonal()
    inverse = torch.linalg.inv((moment + feedback.DAMPING * (diagonal + diagonal.median()).diag()).double())
    remaining = weights.double()
    for column in diagonal.argsort(descending=True):
        code = ((remaining[:, column] + 3) / 0.4).round().clamp(0, 15)
        assert torch.equal(code.float(), codes[:, column])
        remaining -= torch.outer(remaining[:, column] - (code * 0.4 - 3), inverse[column] / inverse[column, column])
        inverse -= torch.outer(inverse[column], inverse[column]) / inverse[column, column]


def test_an_expert_that_no_token_reaches_gets_the_data_free_fit(release, tmp_path):
    tiny.edit_tensors(
        release, lambda tensors: tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5].fill_(-100) is None
    )
    for rounding in ("calibrated", "search"):
        convert(release, tmp_path / rounding, rounding=rounding)
    for projection in ("up", "down"):
        calibrated, search = (
            mlx_tensors(tmp_path / rounding)[f"model.layers.1.mlp.switch_mlp.{projection}_proj.weight"]
            for rounding in ("calibrated", "search")
        )
        assert [n for n in range(12) if (calibrated[n] == search[n]).all()] == [5]


def test_several_widths_resume_to_the_same_bytes(release, tmp_path, out, monkeypatch):
    for bits in (4, 2):
        convert(release, tmp_path / "alone" / f"{bits}bit", bits, rounding="calibrated")
    layers, real = [], calibrator.round_siblings

    def interrupted(watched, *rest):
        layers.append(next(iter(watched.weights)).tensor.layer)
        if layers.count(1) == 1 and layers[-1] == 1:
            raise KeyboardInterrupt
        return real(watched, *rest)

    monkeypatch.setattr(calibrator, "round_siblings", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(release, out, "4,2", rounding="calibrated")
    before = len(layers)
    convert(release, out, "4,2", rounding="calibrated")
    assert set(layers[before:]) == {1}
    assert contents(out) == contents(tmp_path / "alone")
    orcasaq.verify(out, release)


def test_the_hessian_equals_a_sum_over_tokens():
    torch.manual_seed(0)
    rows = torch.randn(90, 8) * torch.logspace(0, 2, 90)[:, None]
    shares = torch.rand(90) * (torch.arange(90) % 9 > 0)  # Every ninth token is padding.
    prior = torch.linspace(0.5, 1.5, 8)
    moment = np.zeros((8, 8))
    for row, share in zip(rows.double().numpy(), shares.tolist()):
        moment += share * np.outer(row, row) / np.linalg.norm(row)
    tokens = (shares.square().sum() ** 2 / shares.pow(4).sum()).item()
    trust = tokens / (tokens + 1.5 * 8)
    expected = trust * moment * 8 / np.trace(moment) + (1 - trust) * np.diag(prior.numpy())
    moments = hessians.Moments(2, prior)  # The first of the two sees nothing.
    for part in (slice(50), slice(50, 90)):
        counts = [0, len(rows[part])]
        moments.add(Seen(rows[part], shares[part], Groups(counts, torch.tensor(counts, dtype=torch.int32))))
    unreached, found = moments.take_hessians()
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
