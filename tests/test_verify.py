import os
import random

import mlx.core as mx
import pytest
import tiny
from helpers import config_of, convert, mlx_tensors

from orcasaq import OrcaError, verify
from orcasaq.formats.checksums import Checksums
from orcasaq.formats.safetensors import Stored

DOWN = "model.layers.1.mlp.switch_mlp.down_proj"


@pytest.fixture
def build(release, out):
    convert(release, out)
    return out


def make_foreign(build, change=lambda tensors: None):
    """Rewritten by another tool: no manifest, so only structure and the source can tell."""
    tensors = mlx_tensors(build)
    mx.eval(tensors)
    change(tensors)
    for name in ("orcasaq.json", "model.safetensors.index.json"):
        (build / name).unlink()
    mx.save_safetensors(str(build / "model.safetensors"), tensors)


def test_one_flipped_bit_anywhere_is_caught(build, cli):
    assert "OK" in cli("verify", build).stdout
    choose = random.Random(0)
    for path in sorted(build.iterdir()):
        sound = path.read_bytes()
        for _ in range(8):
            data = bytearray(sound)
            data[choose.randrange(len(data))] ^= 1 << choose.randrange(8)
            path.write_bytes(data)
            with pytest.raises(OrcaError):
                verify(build)
        path.write_bytes(sound)
    shard = build / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x55")
    assert "model.safetensors fails its checksum, in model.layers.1" in cli("verify", build, code=1).stderr


@pytest.mark.parametrize("bits", [2, 4])
def test_two_swapped_experts_are_caught(release, out, bits):
    def swap(tensors):
        for field in ("weight", "scales", "biases"):
            name = f"model.layers.1.mlp.switch_mlp.up_proj.{field}"
            tensors[name] = tensors[name][mx.array([0, 1, 10, *range(3, 10), 2, 11])]

    convert(release, out, bits)
    make_foreign(out, swap)
    assert verify(out)[0].notes
    with pytest.raises(OrcaError, match=r"up_proj.weight differs from .*experts\.2\."):
        verify(out, release)


def test_changed_passthrough_is_caught(build, release):
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    make_foreign(
        build,
        lambda tensors: tensors.update(
            {bias: tensors[bias].astype(mx.bfloat16), "model.norm.weight": tensors["model.norm.weight"] + 1}
        ),
    )
    with pytest.raises(OrcaError, match=r"(?s)model.norm.weight.*bytes changed.*BF16 in the build, but F32"):
        verify(build, release)


@pytest.mark.parametrize(
    ("family", "key"),
    [("deepseek_v3", DOWN), ("glm5_next", "model.layers.1.mlp.shared_experts.gate_up_proj")],
)
def test_a_missing_override_is_caught(releases, out, family, key):
    convert(releases(family), out)
    make_foreign(out)
    tiny.edit_config(
        out,
        quantization={path: value for path, value in config_of(out)["quantization"].items() if path != key},
    )
    with pytest.raises(OrcaError, match=f"{key} has no override"):
        verify(out)


def test_a_stray_shard_is_caught(build):
    (build / "model-old.safetensors").write_bytes(b"")
    with pytest.raises(OrcaError, match="model-old"):
        verify(build)


def test_a_build_by_mlx_lm_passes(releases, out):
    import mlx_lm

    mlx_lm.convert(str(releases("granitemoe", fp8=False)), str(out), quantize=True, quant_predicate="mixed_3_6")
    assert verify(out, releases("granitemoe", fp8=False))[0].notes == [
        "There is no OrcaSAQ manifest, so there are no checksums to check."
    ]


def test_a_build_with_unstacked_experts_passes(build, release):
    def unstack(tensors):
        for name in [name for name in tensors if "switch_mlp" in name]:
            tensors.update(
                {name.replace("switch_mlp", f"experts.{n}"): expert for n, expert in enumerate(tensors.pop(name))}
            )

    make_foreign(build, unstack)
    assert len(verify(build, release)[0].notes) == 1


def test_another_tools_build_without_a_layer_fails(build, release):
    make_foreign(build, lambda tensors: [tensors.pop(name) for name in list(tensors) if "layers.1." in name])
    with pytest.raises(OrcaError, match=r"lacks model\.layers\.1"):
        verify(build, release)


def test_a_shard_that_is_checked_in_parts_has_one_checksum(build, monkeypatch):
    monkeypatch.setattr("orcasaq.artifact.checksums._BYTES_PER_THREAD", 10_001)
    assert verify(build)[0].ok


@pytest.mark.parametrize("times", [1, 2, 3])
def test_a_tensor_is_covered_only_if_each_byte_is_counted_once(times):
    tensor = Stored("name", "U8", (8,), "file", 0)
    checksums = Checksums()
    for offset in [0] + [4] * times:
        checksums.add(tensor, offset, 4, 0)
    assert checksums.covers(tensor) == (times == 1)


def test_the_source_is_read_once_to_compare_and_to_identify(build, release, monkeypatch):
    inode = (release / "model.safetensors").stat().st_ino
    read, pread = [], os.pread

    def counted(descriptor, size, offset):
        read.append(size * (os.fstat(descriptor).st_ino == inode))
        return pread(descriptor, size, offset)

    monkeypatch.setattr("orcasaq.source.folder._WORTH_A_CALL", 0)
    monkeypatch.setattr(os, "pread", counted)
    verify(build, release)
    assert 1 <= sum(read) / (release / "model.safetensors").stat().st_size < 1.3


def test_among_several_widths_only_the_wrong_one_is_blamed(release, out, small_chunks):
    def swap_experts(tensors):
        for field in ("weight", "scales", "biases"):
            tensors[f"{DOWN}.{field}"] = tensors[f"{DOWN}.{field}"][::-1]

    convert(release, out, "6,4,3")
    shards = list((out / "4bit").glob("*.safetensors"))
    make_foreign(out / "4bit", swap_experts)
    for shard in shards:
        shard.unlink()
    with pytest.raises(OrcaError) as raised:
        verify(out, release)
    _, problem = str(raised.value).splitlines()
    assert f"{out / '4bit'}: {DOWN}.weight differs" in problem
