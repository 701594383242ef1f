import json
import subprocess
import sys

import glm_flash
import pytest
import tiny
from helpers import config_of, convert, mlx_logits, mlx_tensors, plan, write_policy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orcasaq import OrcaError
from orcasaq.formats.quant import BITS, GROUP_SIZES
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy, load_policy
from orcasaq.planning.request import Request


def test_glm_flash_at_full_size_equals_the_published_builds(tmp_path):
    glm_flash.write(tmp_path)
    summary = plan(tmp_path, "6,4,3,2")
    builds = summary["builds"] + plan(tmp_path, policy="2bit-lite")["builds"]
    assert summary["source_bytes"] == 328_326_771_576
    assert [build["tensor_bytes"] for build in builds] == [
        295_580_056_440,
        203_976_457_080,
        184_259_033_976,
        144_959_454_072,
        102_412_696_440,
    ]
    assert {build["quantized_source_tensors"] for build in builds} == {37_338}
    expected = {f"model.layers.{n}.mlp.down_proj": 5 for n in range(3)}
    for n in range(3, 46):  # The published config lacks gate_up_proj, and layer 45.
        expected[f"model.layers.{n}.mlp.switch_mlp.down_proj"] = 5
        expected |= {
            f"model.layers.{n}.mlp.shared_experts.{name}_proj": 6 for name in ("gate", "up", "down", "gate_up")
        }
    overrides = {path: {"group_size": 64, "bits": bits} for path, bits in expected.items()}
    assert builds[1]["quantization"] == {"group_size": 64, "bits": 4} | overrides
    assert builds[1]["fits_mac_memory_gb"] == [256, 512]


def test_the_plan_is_what_gets_written(release, out, cli):
    planned = json.loads(cli("plan", release, "--bits", "3", "--json").stdout)["builds"][0]
    assert "B/s" in cli("convert", release, "-o", out, "--bits", "3").stderr
    assert planned["tensor_bytes"] == sum(tensor.nbytes for tensor in mlx_tensors(out).values())
    assert planned["quantization"] == config_of(out)["quantization"] == config_of(out)["quantization_config"]


def widths(build):
    return {
        row["role"]: (row["bits"], row["group_size"])
        for row in build["roles"]
        if row["bits"] and row["role"] != "attention"
    }


@pytest.mark.parametrize(
    ("base", "down", "shared", "group"),
    [(2, 3, 4, 32), (3, 4, 5, 32), (4, 5, 6, 64), (5, 6, 8, 64), (6, 8, 8, 64), (8, 8, 8, 64)],
)
def test_the_orcasaq_method(releases, base, down, shared, group):
    assert widths(plan(releases(), base)["builds"][0]) == {
        **dict.fromkeys(("dense.gate_up", "routed.gate_up"), (base, group)),
        **dict.fromkeys(("dense.down", "routed.down"), (down, group)),
        **dict.fromkeys(("shared.gate_up", "shared.down"), (shared, 64)),
    }


def test_always_on_leaves_only_routed_experts_at_base(releases):
    build = plan(releases(), 4, "always-on")["builds"][0]
    assert {row["role"] for row in build["roles"] if row["bits"] == 4} == {"routed.gate_up", "routed.down"}
    routed = sum(row["bytes"] for row in build["roles"] if row["role"].startswith("routed"))
    assert build["bytes_per_token"] == build["tensor_bytes"] - routed * 9 / 12 - 320 * 128 * 2


def test_rules_select_by_role_layer_and_pattern_and_the_build_loads(releases, tmp_path, out):
    policy = write_policy(
        tmp_path,
        {"layers": "1-9", "role": "routed", "bits": 3, "group_size": 32},
        {"pattern": "*.0.self_attn.[qk]_proj", "offset": 3},
        {"pattern": "experts.*.up_proj", "layers": 0, "keep_float": True},
        {"role": ["embedding", "head", "router"], "include_float": True, "bits": 8},
    )
    found = convert(releases("qwen3_moe"), out, policy=policy)["builds"][0]["quantization"]
    eights = [
        "model.embed_tokens",
        "lm_head",
        *(f"model.layers.{n}.mlp.gate" for n in (0, 1)),
        *(f"model.layers.0.self_attn.{x}_proj" for x in "qk"),
    ]
    expected = {path: {"group_size": 64, "bits": 8} for path in eights}
    expected |= {
        f"model.layers.1.mlp.switch_mlp.{x}_proj": {"group_size": 32, "bits": 3} for x in ("gate", "up", "down")
    }
    assert found == {"group_size": 64, "bits": 4} | expected
    assert "model.layers.0.mlp.switch_mlp.up_proj.scales" not in mlx_tensors(out)
    assert mlx_logits(out).shape == (1, 24, 320)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"pattern": "dwon_proj", "bits": 8}, "rule 2 .*'dwon_proj' matches no"),
        ({"pattern": ["down_proj", "nope"], "bits": 8}, "'nope' matches no"),
        ({"layers": "7-9", "bits": 8}, "rule 2 .*matches no"),
        ({"layers": [0, "40-47"], "bits": 8}, "in layers 40-47"),
        ({"pattern": "*.experts.0.*", "bits": 8}, "stacks a layer's experts"),
        ({"layers": "3-1", "bits": 8}, "rule 2 layers: '3-1'"),
        ({"role": "router", "bits": 8}, "rule 2 .*bare array"),
        ({"role": "router", "bits": 8, "include_float": True}, "bare array"),
        ({"role": "head", "bits": 8}, "add include_float"),
        ({"role": "sharde", "bits": 8}, "rule 2 role.*'shared'"),
        ({"role": "shared", "bits": 7}, "rule 2 bits.*2, 3, 4, 5, 6 or 8"),
        ({"role": "shared", "bit": 8}, "rule 2 bit: unknown key"),
        ({"role": "shared", "bits": 8, "offset": 1}, "rule 2: .*exclude each other"),
        ({"role": "shared"}, "rule 2: it sets nothing"),
        ({"role": "shared", "projection": "gate", "bits": 3}, "fuses these into .*gate_up_proj"),
    ],
)
def test_a_bad_rule_is_named(releases, tmp_path, rule, message):
    with pytest.raises(OrcaError, match=message):
        plan(releases("glm5_next"), policy=write_policy(tmp_path, {"projection": "down", "offset": 1}, rule))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [", "line 1"),
        ("name: a\nname: b", "'name' is given twice"),
        ("", "must hold keys"),
        ("#" * 1_000_001, "over the limit"),
        ("rules: [{layers: 1:10, bits: 8}]", "'1:10' is not a layer"),
    ],
    ids=range(5),
)
def test_a_bad_policy_file(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(OrcaError, match=message):
        load_policy(tmp_path / "p.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_saved_on_windows_reads_the_same(tmp_path, encoding):
    policy = load_policy("orcasaq")
    (tmp_path / "p.yaml").write_text(policy.to_yaml().replace("offset: 1", "offset: '+1'"), encoding, newline="\r\n")
    assert load_policy(tmp_path / "p.yaml") == policy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 7}, "bits must be"),
        ({"bits": 4, "policy": "2bit-lite"}, "fixes its base"),
        ({"policy": "nope"}, "always-on"),
        ({"target_size": "big"}, "not a size"),
        ({"target_size": "1kB"}, "smallest needs"),
    ],
)
def test_bad_arguments(releases, arguments, message):
    with pytest.raises(OrcaError, match=message):
        plan(releases(), **arguments)


def test_a_target_size_bounds_the_whole_folder_and_is_well_used(releases, tmp_path):
    sizes = []
    for limit in (880_000, 930_000, 1_000_000):
        build = convert(releases("glm5_next"), tmp_path / str(limit), target_size=f"{limit // 1000} kB")["builds"][0]
        assert 0.8 * limit < sum(path.stat().st_size for path in (tmp_path / str(limit)).iterdir()) <= limit
        sizes.append(build["tensor_bytes"])
    assert sizes[0] < sizes[1] < sizes[2]


def test_stop_tokens_that_disagree_are_pointed_out(release):
    assert not any("Stop tokens" in note for note in plan(release)["notes"])
    tiny.edit_config(release, eos_token_id=[0, 7])
    assert (
        "config.json has 0, 7; generation_config.json has 0; tokenizer_config.json has 0." in plan(release)["notes"][0]
    )


RULES = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["attention", "routed", "shared", "dense"]),
        "group_size": st.sampled_from(GROUP_SIZES),
        "offset": st.integers(-3, 4),
    }
)


@settings(derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.lists(RULES, max_size=4), st.sampled_from(BITS), st.integers(1000, 400_000))
def test_any_plan_tiles_its_shards_and_describes_its_shapes(releases, monkeypatch, rules, bits, shard_bytes):
    monkeypatch.setattr("orcasaq.planning.plan.SHARD_BYTES", shard_bytes)
    (build,) = make_plan(Request(releases(), bits, Policy(rules=rules))).builds
    assert sum(shard.size - len(shard.header) for shard in build.shards) == build.tensor_bytes
    for shard in build.shards:
        assert [tensor.start for tensor in shard.tensors] == [
            len(shard.header),
            *(tensor.span.stop for tensor in shard.tensors[:-1]),
        ]
    for entry in build.entries:
        if entry.quant:
            used, (weight, scales, _) = (
                build.quantization.get(entry.tensor.path, build.quantization),
                build.stored(entry),
            )
            assert (
                weight.shape[-1] * 32 / used["bits"] == scales.shape[-1] * used["group_size"] == entry.tensor.shape[-1]
            )


def test_help_and_convert_import_nothing_heavy(release, out):
    code = f"""
import sys, orcasaq.cli.app
assert not {{'numpy', 'pydantic', 'numba'}} & set(sys.modules)
orcasaq.convert({str(release)!r}, {str(out)!r})
assert not {{'torch', 'transformers', 'firefly_bridge'}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
