"""Regenerate the table and plot of KL against size in docs/, for one model.

python -m tools.quality MODEL WORK_FOLDER docs/quality-NAME --text MORE.txt

Builds and results are kept in WORK_FOLDER, so an interrupted run carries on.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import mlx_lm
import typer
from safetensors.torch import load_file, save_file

import orcasaq
from firefly_bridge import audit, evaluate, texts
from orcasaq.documents import json_bytes, without_keys, write_atomically
from orcasaq.planning.planner import make_plan
from orcasaq.planning.request import Request
from orcasaq.planning.sizing import overhead
from orcasaq.plots import frontier_plot

from .encode_fp8 import decode_fp8, encode_release

TOKENS = 16384
PASSAGE_CHARACTERS = 2000
BASELINE = "orcasaq, nearest"
SIZED = "balanced, sized"

Maker = Callable[[Path], object]  # Writes one method's builds into a folder, each in a folder of its own.
Recipes = dict[str, dict[str, Any]]  # Arguments of mlx_lm.convert, by the build's name.
Results = dict[str, dict[str, Any]]  # Evaluations, by the method's label and then the build's name.


class Method(NamedTuple):
    policy: str  # The fitted one comes from an audit.
    rounding: str
    bits: str


OURS = {
    BASELINE: Method("orcasaq", "nearest", "8,6,5,4,3,2"),
    "orcasaq, search": Method("orcasaq", "search", "8,6,5,4,3,2"),
    "always-on, search": Method("always-on", "search", "4,3"),
    "balanced, search": Method("balanced", "search", "4"),
    "orcasaq, calibrated": Method("orcasaq", "calibrated", "4,3"),
    "fitted, nearest": Method("fitted", "nearest", "4"),
    "fitted, calibrated": Method("fitted", "calibrated", "4"),
}


# Each of these builds gets a sized one of no more bytes to be compared with.
RIVALS = {
    "as orcasaq 4bit": (BASELINE, "4bit"),
    **{f"as mlx-lm {name}": ("mlx-lm -q", name) for name in ("6bit", "5bit", "4bit", "3bit")},
    **{f"as {name}": ("mlx-lm mixed", name) for name in ("mixed_4_6", "mixed_3_6", "mixed_3_4")},
}


def make_sized(release: Path, results: Results, out: Path) -> None:
    plan = make_plan(Request(release, 2, "balanced"))
    beside_tensors = overhead(plan.builds[0], plan.side_files)
    for name, (label, rival) in RIVALS.items():
        orcasaq.convert(release, out / name, target_size=results[label][rival]["tensor_bytes"] + beside_tensors)


def make_ours(release: Path, method: Method, out: Path) -> None:
    policy = method.policy
    if policy == "fitted":
        fitted = out.parent / "audit" / "policy.yaml"
        if not fitted.exists():
            audit(release, fitted.parent, rounding="nearest")
        policy = str(fitted)
    if "," not in method.bits:  # `convert` makes a folder for each width only if there are several.
        out = out / f"{method.bits}bit"
    orcasaq.convert(release, out, method.bits, policy, method.rounding)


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


def table_row(results: Results, label: str, name: str) -> str:
    result = results[label][name]
    kl = result["kl_mean"]
    low, high = result["kl_mean_interval"]
    gain = ""
    if label == SIZED or label in OURS:  # Other tools' builds have no counterpart in the baseline.
        rival_label, rival = RIVALS[name] if label == SIZED else (BASELINE, name)
        gain = f"{results[rival_label][rival]['kl_mean'] / kl:.2f}"
    cells = [
        label,
        name,
        f"{result['tensor_bytes'] / 1e6:.1f}",
        f"{kl:.4f} [{low:.4f}, {high:.4f}]",
        gain,
        f"{result['perplexity_change']:+.1%}",
        f"{result['top1']:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def write_docs(stem: Path, model: str, results: Results) -> None:
    first = results[BASELINE]["4bit"]
    lines = [
        f"# KL against size: {model}\n",
        f"Written by `tools/quality.py`; [quality.md](quality.md) has the method. {first['text']['tokens']:,} tokens, "
        f"source perplexity {first['source_perplexity']:.2f}.\n",
        "A sized build's KL is so many times lower than that of the build that it is named for, and the others' than "
        f"that of `{BASELINE}` at the same base width.\n",
        f"![KL against size]({stem.name}.png)\n",
        "| Method | Build | MB | Mean KL [95%] | Times lower | Perplexity | Top-1 |",
        "|---|---|---|---|---|---|---|",
    ]
    series = defaultdict(list)
    for label, builds in results.items():
        for name in sorted(builds, key=lambda name: builds[name]["tensor_bytes"], reverse=True):
            lines.append(table_row(results, label, name))
            series[label].append((builds[name]["tensor_bytes"], builds[name]["kl_mean"], ""))
    page = "\n".join(lines) + "\n"
    write_atomically(stem.with_suffix(".md"), page.encode())
    write_atomically(stem.with_suffix(".png"), frontier_plot(series))


def main(model: str, work: Path, stem: Path, text: Path | None = None) -> None:
    release = work / "release"
    if not (release / "config.json").exists():
        encode_release(model, release)
    evaluation_text = work / "text.jsonl"
    write_text(evaluation_text, text)
    saved = work / "results.json"
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    for label, make in makers(release, results).items():
        if label in results:
            continue
        folder = work / label.replace(", ", "-").replace(" ", "-")
        make(folder)
        builds = sorted(path for path in folder.iterdir() if path.is_dir())
        measured = evaluate(builds, release, evaluation_text, max_tokens=TOKENS)
        results[label] = {build.name: result for build, result in zip(builds, measured)}
        write_atomically(saved, json_bytes(results))
    write_docs(stem, model, results)


if __name__ == "__main__":
    typer.run(main)
