"""orcasaq-eval.json: how far a build is from its source."""

from pathlib import Path

from ..documents import Record, json_bytes, parse_json, validate, write_atomically
from .manifest import Manifest, read_manifest, refuse_newer_format

EVALUATION = "orcasaq-eval.json"
EVALUATION_PLOT = "orcasaq-eval.png"
FORMAT = 2
COLLAPSED_KL = 1.0  # There perplexity has more than doubled, and about half of the likeliest tokens are others.

Interval = list[float] | None  # The two ends at 95%, or None if the text was too short to tell.


class TextRecord(Record):
    name: str
    tokens: int
    window: int | None = None  # Format 1 has none.


class Evaluation(Record):
    """What `orcasaq eval` measured for one build."""

    format: int = FORMAT
    dtype: str
    text: TextRecord
    tensor_bytes: int
    source_perplexity: float
    perplexity: float
    perplexity_change: float
    perplexity_change_interval: Interval
    kl_mean: float
    kl_mean_interval: Interval
    kl_p99: float
    kl_p99_interval: Interval
    top1: float
    top1_interval: Interval

    @property
    def has_collapsed(self) -> bool:
        return not self.kl_mean <= COLLAPSED_KL  # Written so that NaN counts.

    def soundness(self, vocabulary_size: int) -> tuple[bool, ...]:
        """To rank two evaluations of one build by."""
        is_meaningful = not is_chance(self.source_perplexity, vocabulary_size)
        return is_meaningful, self.kl_mean_interval is not None, self.dtype == "float32"


def is_chance(perplexity: float, vocabulary_size: int) -> bool:
    """Guessing evenly gives the vocabulary's size. Figures against a source that is near it, or worse, mean nothing."""
    return not perplexity < vocabulary_size / 2


def write_evaluation(folder: Path, manifest: Manifest, evaluation: Evaluation) -> None:
    write_atomically(folder / EVALUATION, json_bytes(evaluation.model_dump() | {"manifest_crc32": manifest.crc32}))


def read_evaluation(folder: Path) -> Evaluation | None:
    """None if there is none, or if it was measured on another build."""
    path = folder / EVALUATION
    manifest = read_manifest(folder)
    if not path.exists() or not manifest:
        return None
    document = parse_json(path.read_bytes(), path)
    if document.get("manifest_crc32") != manifest.crc32:
        return None
    refuse_newer_format(document, FORMAT, path)
    evaluation = validate(document, Evaluation, str(path))
    return _without_false_intervals(evaluation) if evaluation.format == 1 else evaluation


def _without_false_intervals(evaluation: Evaluation) -> Evaluation:
    """Format 1 gave intervals however few its windows of 256 tokens were. Five are needed."""
    if evaluation.text.tokens > 4 * 256:
        return evaluation
    intervals = [key for key in Evaluation.model_fields if key.endswith("_interval")]
    return evaluation.model_copy(update=dict.fromkeys(intervals))
