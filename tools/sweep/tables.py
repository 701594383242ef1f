"""The generated part of docs/families.md."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .judging import Outcome, Verdict
from .recipes import Oracle, Recipe
from .replicas import Replica

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_START = "<!-- sweep -->"
_END = "<!-- /sweep -->"


@dataclass(frozen=True)
class Result:
    replica: Replica
    verdicts: dict[int, Verdict]  # By width.

    @property
    def is_correct(self) -> bool:
        return all(verdict.is_correct for verdict in self.verdicts.values())


def has_markers(page: str) -> bool:
    return _END in page.partition(_START)[2]


def with_tables(page: str, lines: list[Result], architectures: list[Result]) -> str:
    before, _, rest = page.partition(_START)
    after = rest.partition(_END)[2]
    return "\n\n".join([before + _START, _lines_table(lines), _architectures_table(architectures), _END + after])


def _lines_table(results: list[Result]) -> str:
    """Forms of a line share a row if they fared alike."""
    forms = defaultdict(list)
    for result in results:
        recipe = result.replica.recipe
        model_type = recipe.config.top.get("model_type", recipe.model_type)
        forms[recipe.title, f"`{model_type}`", _runtimes(result), _oracle(recipe), _outcome(result)].append(recipe.form)
    rows = [[title, kind, ", ".join(names), *rest] for (title, kind, *rest), names in forms.items()]
    return _table(["Release", "`model_type`", "Encodings", "Runtimes", "Oracle", "Verdict"], rows)


def _architectures_table(results: list[Result]) -> str:
    types = defaultdict(list)
    for result in results:
        types[_outcome(result), _runtimes(result)].append(f"`{result.replica.recipe.model_type}`")
    rows = [[*key, str(len(names)), ", ".join(names)] for key, names in sorted(types.items())]
    return _table(["Verdict", "Runtimes", "Count", "Architectures"], rows)


def _outcome(result: Result) -> str:
    outcomes: dict[int, Outcome] = {bits: verdict.outcome for bits, verdict in result.verdicts.items()}
    if len(set(outcomes.values())) == 1:
        return next(iter(outcomes.values()))
    return ", ".join(f"{outcome} at {bits} bits" for bits, outcome in outcomes.items())


def _runtimes(result: Result) -> str:
    at_every_width = set.intersection(*(set(verdict.runtimes) for verdict in result.verdicts.values()))
    return ", ".join(sorted(at_every_width)) or "none"


def _oracle(recipe: Recipe) -> str:
    descriptions = {
        Oracle.TRANSFORMERS: "transformers",
        Oracle.RUNTIME: f"{recipe.runtime}'s float load",
        Oracle.TENSORS: "loaded tensors only; running needs Metal",
    }
    return descriptions[recipe.oracle]


def _table(headings: list[str], rows: list[list[str]]) -> str:
    heading, *body = ["| " + " | ".join(row) + " |" for row in [headings, *rows]]
    return "\n".join([heading, "|" + "---|" * len(headings), *body])
