"""Files that would otherwise end in a traceback, or not end."""

import json
from fnmatch import fnmatchcase

import pytest
import tiny
from helpers import plan
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orcasaq import OrcaError
from orcasaq.formats.safetensors import Shard, TensorSpec
from orcasaq.planning import matching
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy, Rule, layer_range, load_policy
from orcasaq.planning.request import Request

DOUBLING = {f"(?#{n})^(.*)$": r"\1\1" for n in range(40)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runtimes: []", "runtimes: list mlx-lm"),
        ("runtime_model_type: null", "runtime_model_type: give a model type"),
        ("runtime_model_type:", "runtime_model_type: give a model type"),
        ("drop: 'a{99999999999999999999}'", "drop: .* not a usable regular expression"),
        (f"drop: '{'(' * 900}{')' * 900}'", "drop: .* not a usable regular expression"),
        (r"rename: {a: '\9'}", "rename: .* not a usable regular expression"),
        (r"drop: '^(\w+\.?)+X$'", "drop: .* takes too long"),
        (r"fuses: {'switch_mlp(.*)*(.*)*(.*)*X': a}", "fuses: .* takes too long"),
        (json.dumps({"rename": DOUBLING}), "rename: .* over 1,000 characters"),
        (json.dumps({"module_paths": DOUBLING}), "module_paths: .* over 1,000 characters"),
    ],
    ids=range(10),
)
def test_an_unusable_family_file_is_refused(releases, tmp_path, monkeypatch, text, message):
    (tmp_path / "family.yaml").write_text(text)
    with pytest.raises(OrcaError, match=message):
        plan(releases(), family=tmp_path / "family.yaml")


def test_null_in_a_family_file_unsets_a_pattern(releases, tmp_path):
    (tmp_path / "family.yaml").write_text("drop: ~\nnote: null\nallow_zeros:\n")
    assert plan(releases(), family=tmp_path / "family.yaml") == plan(releases())


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("depth", [900, 100_000])
def test_a_deeply_nested_config_is_refused(release, file, depth):
    text = (release / file).read_text().rstrip().removesuffix("}")
    (release / file).write_text(text + ', "a": {' * 1 + '"a": {' * depth + "}" * (depth + 2))
    with pytest.raises(OrcaError, match=f"{file} is nested more than 64 levels"):
        plan(release)


def test_a_very_long_tensor_name_is_refused(release):
    tiny.edit_tensors(release, lambda tensors: tensors | {"a" * 1001: tensors["model.norm.weight"]})
    with pytest.raises(OrcaError, match="over 1,000 characters"):
        plan(release)


@pytest.mark.parametrize(
    "text",
    [
        "rules: [&a {role: dense, bits: 8}" + ", *a" * 20_000 + "]",
        "rules: [{bits: 8, pattern: &a [" + "x, " * 5000 + "]}" + ", {bits: 8, pattern: *a}" * 200 + "]",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    ],
    ids=range(3),
)
def test_a_policy_that_aliases_blow_up_is_refused(tmp_path, text):
    (tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(OrcaError, match="over the limit of 1,000 aliases"):
        load_policy(tmp_path / "policy.yaml")


def test_a_policy_may_use_some_aliases(tmp_path):
    (tmp_path / "policy.yaml").write_text("rules: [{role: &a [dense, shared], bits: 8}, {role: *a, group_size: 32}]")
    assert load_policy(tmp_path / "policy.yaml").rules[1].role == ("dense", "shared")


MODULES = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]


@pytest.mark.parametrize("form", ["model.layers.{}.{}", "*.layers.{}.{}", "layers.{}.{}*"])
def test_a_long_policy_looks_at_each_tensor_a_few_times(tmp_path, monkeypatch, form):
    layers = 200
    places = [(layer, module) for layer in range(layers) for module in MODULES]
    specs = [TensorSpec(f"model.layers.{layer}.{module}.weight", "BF16", (32, 32)) for layer, module in places]
    Shard.lay_out("model.safetensors", specs).create(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
    wanted = {place: (3, 5, 8)[number % 3] for number, place in enumerate(places)}
    policy = Policy(rules=[Rule(pattern=form.format(*place), bits=bits) for place, bits in wanted.items()])
    looks, names = [], matching._names
    monkeypatch.setattr(matching, "_names", lambda tensor: looks.append(1) or names(tensor))
    (build,) = make_plan(Request(tmp_path, 4, policy)).builds
    assert {entry.tensor.path: entry.quant.bits for entry in build.entries} == {
        "model.layers.{}.{}".format(*place): bits for place, bits in wanted.items()
    }
    assert len(looks) < 4 * len(places)


PARTS = st.sampled_from(
    ["*", "?", "mlp", ".", "_proj", "layers.1", "[qk]", "[!q]", "[]a]", "self_attn.", "up", "[", "experts.*"]
)
RULES = st.fixed_dictionaries(
    {"bits": st.just(8)},
    optional={
        "role": st.sampled_from(["attention", "routed", "dense"]),
        "projection": st.sampled_from(["gate", "down"]),
        "layers": st.sampled_from(["0", "1-5", "0,7"]),
        "pattern": st.lists(PARTS, min_size=1, max_size=4).map("".join).filter(lambda glob: "s.[" not in glob),
    },
)


@pytest.fixture(scope="module")
def layout(releases):
    return make_plan(Request(releases())).layout


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(RULES)
def test_the_index_finds_what_trying_every_tensor_finds(layout, fields):
    tensors = layout.tensors
    rule = Rule(**fields)

    def is_selected(tensor):
        tests = [
            [tensor.role == role for role in rule.role],
            [tensor.projection == projection for projection in rule.projection],
            [tensor.layer is not None and tensor.layer in layer_range(text, layout.depth) for text in rule.layers],
            [fnmatchcase(ending, glob) for glob in rule.pattern for ending in matching._endings(tensor)],
        ]
        return all(any(test) for test in tests if test)

    assert matching.TensorIndex(tensors, layout).matching(rule) == set(filter(is_selected, tensors))
