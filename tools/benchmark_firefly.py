"""Time `orcasaq firefly` against firefly-ml as whole processes, and compare their answers.

python -m tools.benchmark_firefly
"""

import json
import sys
import tempfile
from pathlib import Path

import typer

from .benchmark import run

MODEL = "HuggingFaceTB/SmolLM-135M"
INPUTS = {"texts": ["the quick brown fox jumps over the lazy dog"], "max_length": 9}  # Nine tokens: no padding.
TOOLS: dict[str, list[object]] = {
    "firefly-ml": [Path(sys.executable).with_name("firefly")],
    "orcasaq": [Path(sys.executable).with_name("orcasaq"), "firefly"],
}


def main() -> None:
    greedy = ["quant-recipe", "--strategy", "greedy"]
    searches = {
        "isolated, 30 layers": ["quant-sensitivity"],
        "isolated, 210 linears": ["quant-sensitivity", "--granularity", "linear"],
        "greedy, 30 layers, to k=8": greedy,
        "greedy, 210 linears, to k=2": [*greedy, "--granularity", "linear", "--k-values", "1,2"],
    }
    print(
        "| Search | firefly-ml, s | orcasaq, s | Times faster | Largest difference in a score |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        inputs, report = Path(folder, "inputs.json"), Path(folder, "report.json")
        inputs.write_text(json.dumps(INPUTS))
        for label, search in searches.items():
            seconds, scores = [], []
            for tool in TOOLS.values():
                seconds.append(
                    run(*tool, *search, "-m", MODEL, "-i", inputs, "-d", "cpu", "--report-json", report).seconds
                )
                found = json.loads(report.read_text())
                scores.append(
                    {row["unit"]: row["sensitivity"] for row in found.get("units", ())}
                    | {row["k"]: row["output_divergence"] for row in found.get("curve", ())}
                )
            gap = max(abs(scores[1][key] / value - 1) for key, value in scores[0].items())
            print(
                f"| {label} | {seconds[0]:.1f} | {seconds[1]:.1f} | {seconds[0] / seconds[1]:.1f} | {gap:.3%} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
