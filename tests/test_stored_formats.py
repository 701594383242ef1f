"""Files in format 1. Every later release must open them, so they are never regenerated."""

from pathlib import Path

import pytest
from safetensors import deserialize

import orcasaq
from firefly_bridge.recipes.files import read_recipe
from firefly_bridge.schemes import Mlx
from orcasaq.artifact.manifest import read_manifest
from orcasaq.planning.families.family import Family, find_family
from orcasaq.planning.policy import Policy, load_policy
from orcasaq.publishing.builds import read_local_build
from orcasaq.publishing.card import write_card
from orcasaq.publishing.targets import Target
from orcasaq.rounding.methods import Rounding

STORED = Path(__file__).with_name("stored")
MEASURED = STORED / "measured"


def tensors_of(build):
    return dict(deserialize((build / "model.safetensors").read_bytes()))


def test_a_build_without_a_tokenizer_verifies_and_has_a_card_but_is_not_published():
    folder = STORED / "build"
    assert orcasaq.verify(folder)[0].notes == []
    target = Target("me/x-3bit", (read_local_build(folder, read_manifest(folder)),), in_folders=False)
    card = write_card(target, dict.fromkeys(target.builds, target), None, None).text
    assert "| 3-bit | [me/x-3bit](https://huggingface.co/me/x-3bit) |" in card
    assert "orcasaq convert ./tiny --out 3bit --bits 3 --policy policy.yaml --rounding search" in card
    with pytest.raises(orcasaq.OrcaError, match="was made without a tokenizer"):
        orcasaq.publish(folder, "me/x", dry_run=True)


def test_a_measured_build_verifies_against_its_source():
    assert orcasaq.verify(MEASURED / "build", MEASURED / "source")[0].notes == []


def test_a_measured_build_shows_its_figures():
    (repo,) = orcasaq.publish(MEASURED / "build", "me/x", dry_run=True)["repos"]
    assert repo["repo"] == "me/x-4bit"
    assert {"orcasaq-eval.json", "orcasaq-eval.png", "tokenizer.json"} < set(repo["files"])
    assert (
        "| 4-bit | built-in, 2,048 tokens | 18.721 | 18.895 | +0.93% (+0.14% to +1.93%) | 0.0065 (0.00564 to 0.00733) "
        "| 0.049 (0.029 to 0.0692) | 93.0% (92.1% to 93.8%) |"
    ) in repo["card"]
    assert "mlx_lm.generate --model me/x-4bit" in repo["card"]


def test_a_family_file_opens_and_gives_the_stored_tensors(out):
    file = MEASURED / "family.yaml"
    recorded = read_manifest(MEASURED / "build").family
    assert find_family("llama", file) == Family(**recorded, trace="never")  # Its rules still decide the layout.
    orcasaq.convert(MEASURED / "source", out, 4, policy="orcasaq", family=file, runtime_check=False, progress=False)
    assert tensors_of(out) == tensors_of(MEASURED / "build")


def test_a_policy_opens_from_its_file_and_from_a_manifest():
    policy = load_policy(STORED / "policy.yaml")
    assert policy == Policy(**read_manifest(STORED / "build").policy)
    assert [(rule.bits_at(3), rule.keep_float) for rule in policy.rules] == [(5, False), (3, True), (8, False)]
    assert policy.default(3).group_size == 32


def test_a_recipe_opens():
    recipe = read_recipe(STORED / "recipe.json")
    assert recipe.parsed_scheme() == Mlx(3, 32, Rounding.NEAREST)
    assert [treatment.name for treatment in recipe.treatments()] == ["smoothquant", "awq"]
