"""The parts of the `firefly` verbs that the comparison with firefly-ml doesn't reach."""

import json
import math

import pytest
import torch

from firefly_bridge.recipes.diagnosis import dominant_unit, saliences
from firefly_bridge.recipes.experiment import Experiment
from firefly_bridge.recipes.metrics import make_metric
from firefly_bridge.recipes.sizes import exact_bytes
from firefly_bridge.recipes.workload import Workload
from firefly_bridge.running.runner import Runner
from firefly_bridge.running.whole import whole_model
from firefly_bridge.schemes import parse_scheme
from firefly_bridge.texts import Window, make_batches


def test_only_the_reply_of_a_chat_is_scored(releases, tmp_path):
    runner = Runner.open(releases("llama"), "cpu")
    runner.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    chats = tmp_path / "chats.json"
    chats.write_text(json.dumps({"chat": [{"user": "Who goes there?", "assistant": "Me."}]}))
    (found,) = make_metric(runner, "perplexity", chats, 64).values([{}])

    ids = runner.tokenizer("Who goes there?Me.", return_tensors="pt").input_ids
    with whole_model(runner, {}) as model:
        logits = model(ids).logits
    reply = len("Me.")  # Each character is a token.
    loss = torch.nn.functional.cross_entropy(logits[0, -reply - 1 : -1], ids[0, -reply:])
    assert found == pytest.approx(math.exp(loss), rel=1e-4)


def test_padding_doesnt_count_toward_an_experts_salience(releases):
    runner = Runner.open(releases("granitemoe"), "cpu")
    windows = [Window([5, 9, 70, 33, 120, 8])]

    def concentrations(batches):
        return {each["fqn"]: each["salience_concentration"] for each in saliences(runner, batches)}

    padded = concentrations(make_batches(windows, width=40))
    assert padded == pytest.approx(concentrations(make_batches(windows)), rel=1e-3)


@pytest.mark.parametrize(
    ("sensitivities", "found"), [([5.0, 1.0, 0.5], ["0"]), ([4.9, 1.0, 0.5], []), ([5.0, 0.0, 0.0], [])]
)
def test_a_unit_dominates_from_five_times_the_median(sensitivities, found):
    ranked = [{"unit": str(number), "sensitivity": value} for number, value in enumerate(sensitivities)]
    assert [finding["location"] for finding in dominant_unit(ranked)] == found


def test_exact_bytes_count_a_torchao_matrix_once_with_its_scales(releases, tmp_path):
    inputs = tmp_path / "inputs.txt"
    inputs.write_text("Some text.")
    workload = Workload(str(releases("llama", fp8=False)), inputs, "cpu")
    experiment = Experiment(workload, parse_scheme("int8wo"))
    in_float = exact_bytes(experiment, [])
    assert in_float == experiment.runner.layout.source.nbytes

    site = experiment.sites[0]
    rows, columns = site.tensor.shape
    scale_bytes = exact_bytes(experiment, [site]) - (in_float - rows * columns)  # Each weight saves one byte.
    assert 4 * rows <= scale_bytes <= 8 * rows
