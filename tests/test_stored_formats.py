"""Files in format 1. Every later release must open them, so they are never regenerated."""

from pathlib import Path

import orcasaq
from firefly_bridge.recipes.files import read_recipe
from firefly_bridge.schemes import Mlx
from orcasaq.artifact.manifest import read_manifest
from orcasaq.planning.policy import Policy, load_policy
from orcasaq.rounding.methods import Rounding

STORED = Path(__file__).with_name("stored")


def test_a_build_verifies_and_can_be_published(cli):
    assert orcasaq.verify(STORED / "build")[0].notes == []
    assert "me/x-3bit" in cli("publish", STORED / "build", "--repo", "me/x", "--dry-run").stdout


def test_a_policy_opens_from_its_file_and_from_a_manifest():
    policy = load_policy(STORED / "policy.yaml")
    assert policy == Policy(**read_manifest(STORED / "build").policy)
    assert [(rule.bits_at(3), rule.keep_float) for rule in policy.rules] == [(5, False), (3, True), (8, False)]
    assert policy.default(3).group_size == 32


def test_a_recipe_opens():
    recipe = read_recipe(STORED / "recipe.json")
    assert recipe.parsed_scheme() == Mlx(3, 32, Rounding.NEAREST)
    assert [treatment.name for treatment in recipe.treatments()] == ["smoothquant", "awq"]
