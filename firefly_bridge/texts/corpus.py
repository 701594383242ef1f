"""A body of text: a file, a folder of files, or a file in a dataset on the Hub."""

import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, hf_hub_download

from orcasaq.documents import digest
from orcasaq.errors import OrcaError
from orcasaq.source.hub.failures import FAILURES, describe_failure, keep_secrets_out_of_retry_warnings
from orcasaq.source.hub.retrying import FIRST_CONTACT, limit_etag_timeout, persistently

from .files import MAX_FILE_BYTES, SUFFIXES, Contents, read_file, refuse_too_large
from .samples import Sample, plain

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
EVALUATION = Path(__file__).with_name("evaluation.jsonl")
BUILT_IN = "built-in"  # The name of either.
_SHORT_SENTENCE = 30  # Characters. Unrelated texts share such ones by accident.
_IN_A_DATASET = re.compile(
    r"hf://?datasets/(?P<repo>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?/(?P<file>.+)"
)
_BESIDE_A_DATASET = ("readme.md", "dataset_info.json", "dataset_infos.json", "metadata.json", "state.json")


class Corpus(NamedTuple):
    """Samples, before any tokenizer has seen them."""

    name: str  # It is published, so it is never a path on this machine.
    sha256: str  # Of the text, however it was saved.
    samples: list[Sample]
    max_length: int | None = None  # From Firefly's .json.


def read_corpus(where: str | Path) -> Corpus:
    """Blank samples are left out."""
    if str(where).startswith("hf:/"):
        path = _download(str(where))
        name = re.sub("^hf:/+", "hf://", str(where))
    else:
        path = Path(where).expanduser()
        name = BUILT_IN if path in (CALIBRATION, EVALUATION) else path.absolute().name
    if not str(where) or not path.exists():
        raise OrcaError(f"{where!s} is not a file or a folder. One on the Hub is written hf://datasets/OWNER/NAME/FILE")
    samples, max_length = _read_folder(path) if path.is_dir() else read_file(path)
    samples = [sample for sample in samples if plain(sample).strip()]
    if not samples:
        raise OrcaError(f"{where} holds no text")
    contents = [plain(sample).strip() for sample in samples]
    return Corpus(name, digest([max_length, contents]), samples, max_length)


def overlap(first: Corpus, second: Corpus) -> bool:
    """Whether over a tenth of the second's sentences are in the first. Boilerplate alone stays under that."""
    if first.sha256 == second.sha256:
        return True
    sentences = _sentences(second)
    shared = sentences & _sentences(first)
    return len(shared) > len(sentences) / 10


def _sentences(corpus: Corpus) -> set[str]:
    sentences = set()
    for sample in corpus.samples:
        for sentence in re.split(r"[.\n]", plain(sample)):
            if len(sentence) > _SHORT_SENTENCE:
                sentences.add(sentence.strip())
    return sentences


def _read_folder(folder: Path) -> Contents:
    """Its files of text, at any depth and in order of name, until there is more than any run can use."""
    paths = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_about_the_data = path.name.lower() in _BESIDE_A_DATASET
        if path.suffix.lower() in SUFFIXES and path.is_file() and not (is_hidden or is_about_the_data):
            paths.append(path)
    if not paths:
        raise OrcaError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}")
    samples: list[Sample] = []
    characters = 0
    for path in paths:
        its_samples = read_file(path).samples
        samples += its_samples
        characters += sum(len(plain(sample)) for sample in its_samples)
        if characters > MAX_FILE_BYTES:
            break
    return Contents(samples)


def _download(address: str) -> Path:
    """Into the Hub's cache."""
    match = _IN_A_DATASET.fullmatch(address)
    if not match:
        raise OrcaError(f"{address} is not a file of a dataset, such as hf://datasets/OWNER/NAME/train.jsonl")
    fetch = partial(hf_hub_download, match["repo"], match["file"], revision=match["revision"], repo_type="dataset")
    keep_secrets_out_of_retry_warnings()
    limit_etag_timeout()
    try:
        if not constants.HF_HUB_OFFLINE:
            listed: Any = persistently(partial(fetch, dry_run=True), FIRST_CONTACT)
            refuse_too_large(address, Path(match["file"]).suffix, listed.file_size)
        return Path(str(persistently(fetch)))
    except FAILURES as error:
        raise OrcaError(f"can't fetch {address}: {describe_failure(error)}") from None
