"""Roundings, policies, encodings, families and widths together, in a seeded draw that uses each value."""

import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from helpers import convert, mlx_logits, mlx_tensors, write_policy

import orcasaq
from firefly_bridge.calibrate import calibrator
from orcasaq.artifact.manifest import read_manifest
from tools.encode_fp8 import encode, encode_release, is_encoded

OUTER = {"role": ["head", "embedding"], "include_float": True, "bits": 8}
POLICIES = {
    "outer": [OUTER],
    "mixed": [OUTER | {"bits": 2}, {"role": "attention", "offset": 2}, {"layers": 0, "group_size": 32}],
    "some-float": [{"projection": "down", "keep_float": True}, {"role": "attention", "include_float": True}],
    "orcasaq": None,
    "always-on": None,
}
CHOICES = {
    "rounding": ["calibrated", "search", "calibrated", "nearest"],
    "policy": list(POLICIES),
    "encoding": ["block", "small-blocks", "channel", "bf16", "f16", "f32"],
    "family": ["deepseek_v3", "glm5_next", "granitemoe", "qwen3_next", "qwen3_vl_moe", "mimo_v2_flash", "llama"],
    "bits": ["4", "2", "3,2", "8,5", "6,4,2"],
}


def draw(count):
    choose = random.Random(0)
    columns = [choose.sample((values * count)[:count], count) for values in CHOICES.values()]
    return [("calibrated", "outer", "block", "deepseek_v3", "4"), *zip(*columns)]


def per_channel(tensors):
    for name in [name for name, value in tensors.items() if is_encoded(name, value)]:
        tensors[name], tensors[f"{name}_scale"] = encode(tensors[name], (1, tensors[name].shape[-1]))


def make_source(releases, family, encoding, folder):
    floats = releases(family, fp8=False)
    if encoding in ("block", "small-blocks"):
        encode_release(str(floats), folder, (128, 128) if encoding == "block" else (32, 32))
        return folder
    shutil.copytree(floats, folder)
    if encoding == "channel":
        tiny.edit_tensors(folder, per_channel)
    elif encoding != "bf16":
        dtype = torch.float16 if encoding == "f16" else torch.float32
        tiny.edit_tensors(folder, lambda tensors: {name: value.to(dtype) for name, value in tensors.items()})
    return folder


@pytest.mark.parametrize(tuple(CHOICES), draw(28))
def test_every_build_verifies_against_its_source_and_runs(
    releases, tmp_path, out, monkeypatch, rounding, policy, encoding, family, bits
):
    monkeypatch.setattr(calibrator, "CALIBRATION_TOKENS", 600)
    source = make_source(releases, family, encoding, tmp_path / "source")
    rules = POLICIES[policy]
    summary = convert(source, out, bits, write_policy(tmp_path, *rules) if rules else policy, rounding)
    results = orcasaq.verify(out, source)
    assert len(results) == len(summary["builds"])
    for result in results:
        assert read_manifest(result.build).rounding == rounding
        assert all(value.any() for name, value in mlx_tensors(result.build).items() if name.endswith(".scales"))
    logits = mlx_logits(result.build)
    assert np.isfinite(logits).all() and logits.std() > 0.1
