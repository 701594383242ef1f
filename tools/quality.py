"""Regenerate the table and plot of KL against size in docs/, for one model.

python -m tools.quality MODEL WORK_FOLDER docs/quality-NAME --text MORE.txt

Builds and results are kept in WORK_FOLDER, so an interrupted run carries on.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx_lm
import typer
from safetensors.torch import load_file, save_file

import orcasaq
from firefly_bridge import audit, evaluate, texts
from orcasaq.documents import json_bytes, without_keys, write_atomically
from orcasaq.plots import frontier_plot

from .encode_fp8 import decode_fp8, encode_release

TOKENS = 16384
BASELINE = "orcasaq, nearest"
# Label: policy, rounding and base widths. The fitted policy comes from an audit.
OURS = {
    BASELINE: ("orcasaq", "nearest", "8,6,5,4,3,2"),
    "orcasaq, search": ("orcasaq", "search", "8,6,5,4,3,2"),
    "always-on, search": ("always-on", "search", "4,3"),
    "orcasaq, calibrated": ("orcasaq", "calibrated", "4,3"),
    "fitted, nearest": ("fitted", "nearest", "4"),
    "fitted, calibrated": ("fitted", "calibrated", "4"),
}
Maker = Callable[[Path], object]


def make_ours(release: Path, policy: str, rounding: str, bits: str, out: Path) -> None:
    if policy == "fitted":
        audited = out.parent / "audit"
        if not (audited / "policy.yaml").exists():
            audit(release, audited, rounding="nearest")
        policy = str(audited / "policy.yaml")
    orcasaq.convert(release, out if "," in bits else out / f"{bits}bit", bits, policy, rounding)


def make_peers(release: Path, recipes: dict[str, dict[str, Any]], range_search: bool, out: Path) -> None:
    """mlx-lm can't read these FP8 releases, so it starts from torch's decoding of the same weights."""
    decoded = out.parent / "decoded"
    shutil.copytree(release, decoded, dirs_exist_ok=True)
    for shard in release.glob("*.safetensors"):
        save_file(decode_fp8(load_file(shard)), decoded / shard.name, {"format": "pt"})
    config = json.loads((release / "config.json").read_bytes())
    (decoded / "config.json").write_bytes(json_bytes(without_keys(config, "quantization_config")))
    shutil.rmtree(out, ignore_errors=True)
    if range_search:
        from optiq.core.lowbit import use_search_encoder
    with use_search_encoder(enabled=True, max_bits=4) if range_search else nullcontext():
        for name, settings in recipes.items():
            mlx_lm.convert(str(decoded), str(out / name), quantize=True, q_group_size=64, **settings)


def makers(release: Path) -> dict[str, Maker]:
    uniform = {f"{bits}bit": {"q_bits": bits} for bits in (4, 3)}
    mixed = {name: {"quant_predicate": name} for name in ("mixed_4_6", "mixed_3_6", "mixed_3_4", "mixed_2_6")}
    found: dict[str, Maker] = {label: partial(make_ours, release, *settings) for label, settings in OURS.items()}
    found["mlx-lm -q"] = partial(make_peers, release, uniform | {"5bit": {"q_bits": 5}}, False)
    found["mlx-lm mixed"] = partial(make_peers, release, mixed, False)
    if find_spec("optiq"):  # pip install --no-deps mlx-optiq: it pins an older transformers.
        found["mlx-optiq range search"] = partial(make_peers, release, uniform, True)
    return found


def write_text(path: Path, more: Path | None) -> None:
    """The built-in evaluation text, and as many characters again from `more`, in passages spread over it."""
    samples = list(map(texts.plain, texts.read_corpus(texts.EVALUATION).samples))
    if more:
        extra, length = "\n".join(map(texts.plain, texts.read_corpus(more).samples)), 2000
        count = sum(map(len, samples)) // length + 1
        samples += [extra[n * len(extra) // count :][:length] for n in range(count)]
    write_atomically(path, "\n".join(map(json.dumps, samples)).encode())


def write_docs(stem: Path, model: str, results: dict[str, dict[str, Any]]) -> None:
    first = results[BASELINE]["4bit"]
    lines = [
        f"# KL against size: {model}\n",
        f"Written by `tools/quality.py`; [quality.md](quality.md) has the method. {first['text']['tokens']:,} tokens, "
        f"source perplexity {first['source_perplexity']:.2f}.\n",
        f"![KL against size]({stem.name}.png)\n",
        "| Method | Build | MB | Mean KL [95%] | Times lower than the baseline | Perplexity | Top-1 |",
        "|---|---|---|---|---|---|---|",
    ]
    series = defaultdict(list)
    for label, builds in results.items():
        for name, row in sorted(builds.items(), reverse=True):
            kl, (low, high), size = row["kl_mean"], row["kl_mean_interval"], row["tensor_bytes"]
            gain = f"{results[BASELINE][name]['kl_mean'] / kl:.2f}" if label in OURS else ""
            figures = f"{size / 1e6:.1f} | {kl:.4f} [{low:.4f}, {high:.4f}] | {gain}"
            lines.append(f"| {label} | {name} | {figures} | {row['perplexity_change']:+.1%} | {row['top1']:.1%} |")
            series[label].append((size, kl, ""))
    write_atomically(stem.with_suffix(".md"), "\n".join([*lines, ""]).encode())
    write_atomically(stem.with_suffix(".png"), frontier_plot(series))


def main(model: str, work: Path, stem: Path, text: Path | None = None) -> None:
    release, saved = work / "release", work / "results.json"
    if not (release / "config.json").exists():
        encode_release(model, release)
    write_text(work / "text.jsonl", text)
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    for label, make in makers(release).items():
        if label not in results:
            make(folder := work / label.replace(", ", "-").replace(" ", "-"))
            builds = sorted(path for path in folder.iterdir() if path.is_dir())
            measured = evaluate(builds, release, work / "text.jsonl", max_tokens=TOKENS)
            results[label] = {build.name: result for build, result in zip(builds, measured)}
            write_atomically(saved, json_bytes(results))
    write_docs(stem, model, results)


if __name__ == "__main__":
    typer.run(main)
