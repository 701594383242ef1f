"""Time `orcasaq firefly` against firefly-ml as whole processes, and compare their answers.

python -m tools.benchmark_firefly
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import typer

from .benchmark import run

MODEL = "HuggingFaceTB/SmolLM-135M"
INPUTS = {"texts": ["the quick brown fox jumps over the lazy dog"], "max_length": 9}  # Nine tokens: no padding.
FIREFLY = [str(Path(sys.executable).with_name("firefly"))]
ORCASAQ = [str(Path(sys.executable).with_name("orcasaq")), "firefly"]
SEARCHES = {
    "isolated, 30 layers": "quant-sensitivity",
    "isolated, 210 linears": "quant-sensitivity --granularity linear",
    "greedy, 30 layers, to k=8": "quant-recipe --strategy greedy",
    "greedy, 210 linears, to k=2": "quant-recipe --strategy greedy --granularity linear --k-values 1,2",
}


class Outcome(NamedTuple):
    seconds: float
    scores: dict[str | int, float]  # By unit for a ranking, and by k for a curve.


def run_search(tool: list[str], search: str, folder: Path) -> Outcome:
    inputs = folder / "inputs.json"
    inputs.write_text(json.dumps(INPUTS))
    report_path = folder / "report.json"
    timing = run(*tool, *search.split(), "-m", MODEL, "-i", inputs, "-d", "cpu", "--report-json", report_path)
    report = json.loads(report_path.read_text())
    scores = {}
    for unit in report.get("units", ()):
        scores[unit["unit"]] = unit["sensitivity"]
    for point in report.get("curve", ()):
        scores[point["k"]] = point["output_divergence"]
    return Outcome(timing.seconds, scores)


def main() -> None:
    print("| Search | firefly-ml, s | orcasaq, s | Times faster | Largest difference in a score |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for label, search in SEARCHES.items():
            theirs = run_search(FIREFLY, search, Path(folder))
            ours = run_search(ORCASAQ, search, Path(folder))
            speedup = theirs.seconds / ours.seconds
            gap = max(abs(ours.scores[key] / score - 1) for key, score in theirs.scores.items())
            print(f"| {label} | {theirs.seconds:.1f} | {ours.seconds:.1f} | {speedup:.1f} | {gap:.3%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
