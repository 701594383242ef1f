"""Builds for Macs and sizes, and the KV cache beside them."""

import json
import shutil
from importlib import import_module

import glm_flash
import mlx.core as mx
import pytest
import tiny
from helpers import contents, convert, mlx_logits, plan, torch_logits, typical_error, write_policy

from orcasaq import OrcaError, publish, verify
from orcasaq.planning import cache, macs
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.planning.sizing import overhead
from orcasaq.source.folder import Folder

GIB = 1 << 30
# recommendedMaxWorkingSetSize in MB, as llama.cpp logs it on macOS 26.
LOGGED_LIMITS = {
    24: 19069.67,
    64: 55662.79,
    96: 83494.17,
    128: 115448.73,
    192: 173173.08,
    256: 239143.78,
    512: 498216.21,
}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    glm_flash.write(folder)
    return folder


@pytest.fixture(scope="module")
def glm_for_macs(glm):
    return plan(glm, mac="128,192,256,512")


def widths_of(build, role):
    return {row["bits"] for row in build["roles"] if row["role"].startswith(role) and row["bits"]}


def test_limits_are_those_that_metal_reports():
    limits = {mac.memory_gb: mac.limit / 1e6 for mac in macs.MACS if mac.memory_gb in LOGGED_LIMITS}
    assert limits == pytest.approx(LOGGED_LIMITS, abs=0.05)


def test_balanced_glm_is_smaller_and_reads_less_than_the_published_build(glm):
    summary = plan(glm)
    (published,) = summary["builds"]
    (balanced,) = summary["alternatives"]
    assert (published["policy"], balanced["policy"]) == ("orcasaq", "balanced")
    assert balanced["tensor_bytes"] < 188e9 and balanced["bytes_per_token"] < 13.8e9
    assert round(published["bytes_per_token"] / 1e9, 1) == 18.2
    assert balanced["speed_bound"] == {"chip": "M3 Ultra", "tokens_per_second": pytest.approx(60.4, abs=0.2)}
    assert not widths_of(balanced, "vision") and not widths_of(balanced, "router")


def test_each_mac_gets_a_glm_that_fills_it(glm_for_macs):
    builds = glm_for_macs["builds"]
    assert [build["name"] for build in builds] == ["mac128", "mac192", "mac256", "mac512"]
    assert [build["fits_mac_memory_gb"][0] for build in builds] == [128, 192, 256, 512]
    for build, memory in zip(builds, (128, 192, 256)):
        used = build["loaded_bytes"] + build["cache_bytes"] + 2 * GIB
        assert LOGGED_LIMITS[memory] * 1e6 - 0.1e9 < used <= LOGGED_LIMITS[memory] * 1e6 + 1e5
        assert build["tensor_bytes"] - build["loaded_bytes"] > 2e9  # The MTP layer, at 2 bits or more.
        assert min(widths_of(build, "attention")) > min(widths_of(build, "routed"))
    assert widths_of(builds[3], "") == {8}
    assert [build["likely_poor"] for build in builds] == [True, False, False, False]


def test_raising_the_limit_is_suggested_with_a_size_that_then_fits(glm, glm_for_macs):
    notes = [note for note in glm_for_macs["notes"] if "would hold a better build" in note]
    assert "iogpu.wired_limit_mb=122880`, the 128 GB Mac" in notes[0]
    assert not any("512 GB" in note for note in notes)
    (build,) = plan(glm, target_size=notes[0].split()[-1].rstrip("."))["builds"]
    assert 119 * GIB < build["loaded_bytes"] + build["cache_bytes"] + 2 * GIB <= 120 * GIB


def test_a_longer_context_takes_room_from_the_weights(glm, glm_for_macs):
    usual = glm_for_macs["builds"][0]
    (longer,) = plan(glm, mac=128, context="1M", mtp=False)["builds"]
    assert longer["context"] == 1 << 20 and longer["tensor_bytes"] == longer["loaded_bytes"]
    taken = longer["cache_bytes"] - usual["cache_bytes"]
    assert taken > 10e9 and usual["loaded_bytes"] - longer["loaded_bytes"] == pytest.approx(taken, rel=0.01)


def test_a_mac_that_is_too_small_is_named_with_what_would_help(glm):
    with pytest.raises(OrcaError, match=r"fits the 96 GB Mac: the smallest loads 89\..*wired_limit_mb=92160"):
        plan(glm, mac="96,128", context=2048)
    with pytest.raises(OrcaError, match=r"a cache of 6\.43 GB for 32,768 tokens$"):  # Then nothing would.
        plan(glm, mac=96)


def test_a_tiny_glm_for_each_mac_loads_and_agrees(glm_for_macs, releases, out, monkeypatch):
    source = releases("glm5_next")
    (build,) = make_plan(Request(source, policy="balanced")).builds
    float_bytes = sum(entry.nbytes for entry in build.entries if not entry.quant)
    weights = sum(entry.tensor.size for entry in build.entries if entry.quant)
    rooms = {}
    for full_size in glm_for_macs["builds"]:
        rooms[full_size["name"]] = float_bytes + int(weights * full_size["quantized_bits_per_weight"] / 8)
    monkeypatch.setattr(macs.Mac, "room", lambda mac, *_, **__: rooms.get(f"mac{mac.memory_gb}", 0))
    builds = convert(source, out, mac=[128, 192, 256, 512], runtime_check=True)["builds"]
    verify(out, source)
    for built in builds:
        assert 0.97 * rooms[built["name"]] < built["tensor_bytes"] <= rooms[built["name"]]
        twin = tiny.twin_of_build(out / built["name"], source, "glm5_next")
        assert typical_error(mlx_logits(out / built["name"]), torch_logits(twin)) < 0.01


def test_several_sizes_come_from_one_read_and_are_what_each_gives_alone(releases, tmp_path, out, monkeypatch):
    source = releases()
    read_bytes = []
    read = Folder.read
    monkeypatch.setattr(Folder, "read", lambda store, span: read_bytes.append(span.nbytes) or read(store, span))
    summary = convert(source, out, target_size="450kB, 0.6 MB,800000B", mac=16)
    assert sum(read_bytes) < 1.3 * summary["source_bytes"]
    assert [build["name"] for build in summary["builds"]] == ["mac16", "450KB", "0.6MB", "800000bytes"]
    convert(source, tmp_path / "alone", target_size="0.6MB")
    assert contents(tmp_path / "alone") == contents(out / "0.6MB")
    assert sum(map(len, contents(out / "450KB").values())) <= 450_000
    assert len(verify(out, source)) == 4


def test_a_sized_build_is_rebuilt_by_its_own_policy(releases, tmp_path, out):
    convert(releases(), out, target_size="500kB")
    convert(releases(), tmp_path / "again", policy=out)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (out / name).read_bytes()


def test_what_a_user_fixes_stays_fixed_in_a_sized_build(releases, tmp_path):
    rules = [{"role": "shared", "bits": 2}, {"role": "head", "keep_float": True}]
    policy = write_policy(tmp_path, *rules, extends="balanced")
    (build,) = plan(releases(), policy=policy, target_size="600kB", group_size=32)["builds"]
    assert widths_of(build, "shared") == {2} and not widths_of(build, "head")
    assert {row["group_size"] for row in build["roles"] if row["bits"]} == {32}


def test_a_policys_own_group_size_holds_in_a_sized_build(releases, tmp_path):
    policy = write_policy(tmp_path, extends="balanced", group_size=32)
    (build,) = plan(releases(), policy=policy, target_size="500kB")["builds"]
    assert {row["group_size"] for row in build["roles"] if row["bits"]} == {32}


def test_what_the_runtime_needs_beyond_the_cache_is_on_the_card_too(releases, out):
    notes = convert(releases("glm5_next"), out, mac="16 GB")["notes"]
    card = publish(out, "me/x", dry_run=True)["repos"][0]["card"]
    assert all("for every 1,000 tokens" in text for text in (" ".join(notes), card))


def test_a_policy_that_isnt_flexible_keeps_its_offsets(releases):
    sizes = [build["tensor_bytes"] for build in plan(releases(), "3,4", "always-on")["builds"]]
    planned = make_plan(Request(releases()))
    size = (3 * sizes[0] + sizes[1]) // 4 + overhead(planned.builds[0], planned.side_files)
    (build,) = plan(releases(), policy="always-on", target_size=size)["builds"]
    assert widths_of(build, "routed") <= {3, 4} and sizes[0] < build["tensor_bytes"] < sizes[1]
    assert widths_of(build, "attention") <= {5, 6} and not widths_of(build, "head")


@pytest.mark.parametrize("family", ["llama", "deepseek_v32", "qwen3_next", "mimo_v2_flash", "longcat_flash"])
def test_the_cache_is_what_the_runtime_holds_after_a_prompt(releases, out, monkeypatch, family):
    """Full, latent with an indexer, linear, sliding, and two blocks a layer."""
    monkeypatch.setattr(cache, "PROMPT_STEP", 64)
    (build,) = convert(releases(family), out, context=512)["builds"]
    model, _ = import_module("mlx_lm.utils").load_model(out, lazy=True)
    caches = import_module("mlx_lm.models.cache").make_prompt_cache(model)
    for _ in range(512 // 64):
        model(mx.ones((1, 64), mx.int32), cache=caches)
    assert build["cache_bytes"] == pytest.approx(sum(each.nbytes for each in caches), rel=0.005)


def test_glms_cache_includes_what_mlx_vlm_keeps_of_a_prompt(releases, out, tmp_path):
    (build,) = convert(releases("glm5_next"), out, context=512)["builds"]
    language = import_module("mlx_vlm.utils").load_model(out, lazy=True).language_model
    caches = language.make_cache()
    for _ in range(2):
        language(mx.ones((1, 256), mx.int32), cache=caches)
    assert build["cache_bytes"] == pytest.approx(sum(each.nbytes for each in caches), rel=0.03)

    (tmp_path / "family.yaml").write_text("prompt_tokens: 0")
    (without,) = plan(releases("glm5_next"), context=512, family=tmp_path / "family.yaml")["builds"]
    assert without["cache_bytes"] < 0.7 * build["cache_bytes"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_key_value_heads": 8}, 2 * 100_000 * 8 * 256 * 2),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 2 * 100_000 * 576 * 2),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 128}, 2 * (128 + 2048) * 64 * 256 * 2),
        ({"layer_types": ["linear_attention"] * 2}, 2 * 64 * 128 * 128 * 4),
    ],
)
def test_without_a_runtime_the_config_gives_the_cache(releases, tmp_path, settings, expected):
    source = shutil.copytree(releases("llama"), tmp_path / "source")
    tiny.edit_config(source, **{"model_type": "new", "num_attention_heads": 64, "head_dim": 128} | settings)
    if "num_key_value_heads" not in settings:
        tiny.edit_config(source, num_key_value_heads=64)
    summary = plan(source, context=100_000)
    assert summary["builds"][0]["cache_bytes"] == expected
    assert any("estimated from config.json" in note for note in summary["notes"])


def test_plan_opens_with_one_table_and_gives_roles_on_request(releases, cli):
    flags = ("plan", releases(), "--no-runtime-check", "--bits", "4,2")
    lines = cli(*flags).stdout.splitlines()
    assert lines[2].split()[:3] == ["Build", "Policy", "Size"]
    assert [line.split()[:2] for line in lines[4:8]] == [
        [width, policy] for width in ("4-bit", "2-bit") for policy in ("orcasaq", "balanced")
    ]
    assert "Speed is a bound" in lines[9] and not any("routed.down" in line for line in lines)
    assert cli(*flags, "--roles").stdout.count("routed.down") == 2


def test_a_poor_build_is_announced_before_it_is_converted(releases, out, cli):
    result = cli("convert", releases(), "-o", out, "--bits", "4,2", "--no-runtime-check", "--json")
    assert result.stderr.index("Likely to be poor, with so few bits and no data: 2-bit.") < result.stderr.index("B/s")
    assert [build["likely_poor"] for build in json.loads(result.stdout)["builds"]] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mac": 100}, "a Mac has 8, 16.* not 100"),
        ({"mac": ""}, "a Mac has"),
        ({"mac": 128, "bits": 4}, "not both"),
        ({"target_size": "1,500GB"}, "give each its unit"),
        ({"context": "0"}, "the context must be"),
        ({"context": "lots"}, "the context must be"),
        ({"mac": 8, "context": "90M"}, "A shorter --context"),
        ({"mac": 8, "mode": "mxfp4"}, "no Mac or target size"),
    ],
)
def test_bad_targets(releases, arguments, message):
    with pytest.raises(OrcaError, match=message):
        plan(releases(), **arguments)
