"""Regenerate the tables and plot of KL against size in docs/, for one model.

python -m tools.quality MODEL WORK_FOLDER docs/quality-NAME --text MORE.txt --kinds FOLDER

FOLDER, for a MoE, has a file for each kind of text. Builds and results are kept in WORK_FOLDER, so an interrupted
run carries on.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx_lm
import torch
import typer
from safetensors.torch import load_file, save_file

import orcasaq
from firefly_bridge import evaluate, texts
from firefly_bridge.running.experts import Observer
from firefly_bridge.running.watching import StackWatch
from orcasaq.documents import json_bytes, without_keys, write_atomically
from orcasaq.planning.planner import make_plan
from orcasaq.planning.policy import Policy
from orcasaq.planning.request import Request
from orcasaq.planning.sizing import overhead
from orcasaq.source.checkpoint import open_checkpoint

from .encode_fp8 import decode_fp8, encode_release
from .quality_pages import BASELINE, BEST, BY_KIND, CASES, RIVALS, SIZED, Results, write_docs

TOKENS = 16384
TOKENS_OF_A_KIND = 3328
PASSAGE_CHARACTERS = 2000
# For each column, with GLM-5.3-Flash on 25,000 tokens: what an expert sees, and about what its whole layer does.
STARVED_EXPERT_TOKENS = 0.17
STARVED_LAYER_TOKENS = 8

Maker = Callable[[Path], object]  # Writes one method's builds into a folder, each in a folder of its own.
Recipes = dict[str, dict[str, Any]]  # Arguments of mlx_lm.convert, by the build's name.


class Method(NamedTuple):
    policy: str
    rounding: str
    bits: str


OURS = {
    BASELINE: Method("orcasaq", "nearest", "8,6,5,4,3,2"),
    "orcasaq, search": Method("orcasaq", "search", "4,3,2"),
}
CALIBRATED = Method("orcasaq", "calibrated", "4,2")


def make_ours(release: Path, method: Method, out: Path) -> None:
    if "," not in method.bits:  # `convert` makes a folder for each width only if there are several.
        out = out / f"{method.bits}bit"
    orcasaq.convert(release, out, method.bits, method.policy, method.rounding)


def sizes_for(release: Path, label: str, results: Results) -> dict[str, int]:
    """Target sizes that leave each of the method's builds no more tensor bytes than its rival has."""
    plan = make_plan(Request(release, 2, "balanced"))
    beside_tensors = overhead(plan.builds[0], plan.side_files)
    sizes = {}
    for name, (rival_label, rival) in RIVALS[label].items():
        sizes[name] = results[rival_label][rival]["tensor_bytes"] + beside_tensors
    return sizes


def make_sized(release: Path, results: Results, out: Path) -> None:
    for name, size in sizes_for(release, SIZED, results).items():
        orcasaq.convert(release, out / name, target_size=size)


def make_best(release: Path, results: Results, out: Path) -> None:
    sizes = sizes_for(release, BEST, results)
    made = orcasaq.convert(release, out.with_name("best-builds"), target_size=sizes.values(), best=True)
    out.mkdir(exist_ok=True)
    for name, build in zip(sizes, made["builds"], strict=True):
        shutil.copytree(build["path"], out / name, dirs_exist_ok=True)


def case_policy(label: str) -> Policy:
    case = CASES[label]
    rules = [{"role": "attention", "bits": case.attention_bits}]
    return Policy.model_validate({"name": "case", "base_bits": case.expert_bits, "group_size": 64, "rules": rules})


def make_case(release: Path, label: str, out: Path) -> None:
    convert = partial(orcasaq.convert, release, policy=case_policy(label))
    for rounding in CASES[label].roundings:
        if rounding == "starved":
            with starved_experts(release) as tokens:
                convert(out / rounding, rounding="calibrated", max_tokens=tokens)
        else:
            convert(out / rounding, rounding=rounding)


@contextmanager
def starved_experts(release: Path) -> Iterator[int]:
    """Experts are shown only some of their tokens. Gives the number of tokens to calibrate on."""
    source = open_checkpoint(release)
    assert source.expert_count and source.active_experts
    share = STARVED_EXPERT_TOKENS / STARVED_LAYER_TOKENS * source.expert_count / source.active_experts
    observer = StackWatch.observer

    def thinned(watch: StackWatch[Any], mask: torch.Tensor) -> Observer:
        is_shown = torch.rand(len(mask), generator=torch.Generator().manual_seed(0)) < share
        return observer(watch, mask * is_shown.to(mask.device))

    with patch.object(StackWatch, "observer", thinned):
        yield STARVED_LAYER_TOKENS * source.text_config["hidden_size"]


def make_with_mlx_lm(release: Path, recipes: Recipes, out: Path) -> None:
    decoded = out.parent / "decoded"
    write_decoded(release, decoded)
    shutil.rmtree(out, ignore_errors=True)
    for name, settings in recipes.items():
        mlx_lm.convert(str(decoded), str(out / name), quantize=True, q_group_size=64, **settings)


def make_with_optiq(release: Path, recipes: Recipes, out: Path) -> None:
    from optiq.core.lowbit import use_search_encoder

    with use_search_encoder(enabled=True, max_bits=4):
        make_with_mlx_lm(release, recipes, out)


def write_decoded(release: Path, out: Path) -> None:
    """mlx-lm can't read these FP8 releases, so it starts from torch's decoding of the same weights."""
    shutil.copytree(release, out, dirs_exist_ok=True)
    for shard in release.glob("*.safetensors"):
        save_file(decode_fp8(load_file(shard)), out / shard.name, {"format": "pt"})
    config = json.loads((release / "config.json").read_bytes())
    (out / "config.json").write_bytes(json_bytes(without_keys(config, "quantization_config")))


def makers(release: Path, results: Results) -> dict[str, Maker]:
    found: dict[str, Maker] = {}
    for label, method in OURS.items():
        found[label] = partial(make_ours, release, method)
    uniform = {"4bit": {"q_bits": 4}, "3bit": {"q_bits": 3}}
    mixed = {name: {"quant_predicate": name} for name in ("mixed_4_6", "mixed_3_6", "mixed_3_4", "mixed_2_6")}
    found["mlx-lm -q"] = partial(make_with_mlx_lm, release, uniform | {"5bit": {"q_bits": 5}, "6bit": {"q_bits": 6}})
    found["mlx-lm mixed"] = partial(make_with_mlx_lm, release, mixed)
    found[SIZED] = partial(make_sized, release, results)
    if open_checkpoint(release).expert_count:
        found[BEST] = partial(make_best, release, results)
        for label in CASES:
            found[label] = partial(make_case, release, label)
    else:  # A dense model only has to show that calibration does it no harm.
        found["orcasaq, calibrated"] = partial(make_ours, release, CALIBRATED)
    if find_spec("optiq"):  # pip install --no-deps mlx-optiq: it pins an older transformers.
        found["mlx-optiq range search"] = partial(make_with_optiq, release, uniform)
    return found


def read_samples(path: Path) -> list[str]:
    return [texts.plain(sample) for sample in texts.read_corpus(path).samples]


def write_text(path: Path, more: Path | None) -> None:
    """The built-in evaluation text, and as many characters again from `more`, in passages spread over it."""
    samples = read_samples(texts.EVALUATION)
    if more:
        extra = "\n".join(read_samples(more))
        characters = sum(len(sample) for sample in samples)
        passages = characters // PASSAGE_CHARACTERS + 1
        for number in range(passages):
            start = number * len(extra) // passages
            samples.append(extra[start : start + PASSAGE_CHARACTERS])
    lines = [json.dumps(sample) for sample in samples]
    write_atomically(path, "\n".join(lines).encode())


def folder_of(work: Path, label: str) -> Path:
    return work / label.replace(", ", "-").replace(" ", "-")


def measure_methods(release: Path, work: Path, text: Path) -> Results:
    saved = work / "results.json"
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    for label, make in makers(release, results).items():
        if label in results:
            continue
        make(folder_of(work, label))
        builds = sorted(path for path in folder_of(work, label).iterdir() if path.is_dir())
        measured = evaluate(builds, release, text, max_tokens=TOKENS)
        results[label] = {build.name: result for build, result in zip(builds, measured)}
        write_atomically(saved, json_bytes(results))
    return results


def measure_kinds(release: Path, work: Path, kinds: Path) -> Results:
    """By the kind of text, and then by method."""
    saved = work / "kinds.json"
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    builds = [folder_of(work, label) / name for label, name in BY_KIND.items()]
    for text in sorted(kinds.iterdir()):
        if text.stem not in results:
            results[text.stem] = dict(zip(BY_KIND, evaluate(builds, release, text, max_tokens=TOKENS_OF_A_KIND)))
            write_atomically(saved, json_bytes(results))
    return results


def main(model: str, work: Path, stem: Path, text: Path | None = None, kinds: Path | None = None) -> None:
    release = work / "release"
    if not (release / "config.json").exists():
        encode_release(model, release)
    write_text(work / "text.jsonl", text)
    results = measure_methods(release, work, work / "text.jsonl")
    write_docs(stem, model, results, measure_kinds(release, work, kinds) if kinds else {})


if __name__ == "__main__":
    typer.run(main)
