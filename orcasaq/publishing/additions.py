"""Keeping what a person added to a card, wherever they put it.

A card ends with a comment that holds a short hash of each part that OrcaSAQ wrote. All else in it is theirs.
"""

import re
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import yaml

from ..documents import digest
from ..errors import OrcaError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(?P<yaml>.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_RECORD = re.compile(r"^<!-- Written by OrcaSAQ, which keeps what you add:(?P<hashes>[0-9a-f ]*)-->$", re.MULTILINE)
# A code block, a table, or else one line.
_PART = re.compile(
    r"^(?P<fence>`{3,}+)[^`\n]*\n(?:.*\n)*?(?:(?P=fence)`*[ \t]*$|.*\Z)|^\|.*(?:\n\|.*)*|^[ \t]*\S.*", re.MULTILINE
)
_HEADING = re.compile(r"#{1,2} ")
# What version 0.1.0 wrote, which left no hashes.
_FIRST_VERSION_PARTS = (
    r"An MLX conversion of .*, quantized with OrcaSAQ\.",
    r"## (Widths|Quality|Run it|How the \d-bit build was made)",
    r"\| (Width \| Where|Width \| Text|Role \| Bits \| Group) \|(?s:.*)",
    r"Mac memory is an estimate: .* and a short context\.",
    r"Measured against the source by `orcasaq eval`, with 95% intervals in brackets\.",
    r"Not measured: \d-bit(, \d-bit)*\.",
    r"!\[Size against KL divergence\]\(\S+\)",
    r"Policy .*, \w+ rounding, OrcaSAQ \S+\.",
    r"The source was a local folder named .*\.",
    r"Calibration text: .*, SHA-256 \w+\.",
    r"Save this as `policy\.yaml`:",
    r"Save this as `family\.yaml`:",
    r"To rebuild it:",
    r"`{3,}sh\norcasaq convert .* --out \dbit .*\n`{3,}",
    r"`{3,}sh\npip install mlx-v?lm(\nhf download .*)?\n\S+ --model \S+ --prompt Hello\n`{3,}",
    r"`{3,}yaml\nformat: 1\nname: (?s:.*)",
    r"`{3,}yaml\nmodel_types:(?s:.*)",
)
_FIRST_VERSION_KEYS = ("base_model", "base_model_relation", "library_name")
_OUR_TAGS = re.compile(r"mlx|orcasaq|\d-bit")


class _Loader(yaml.SafeLoader):
    """As the Hub reads it, `no` is Norwegian, and only true and false are booleans."""


def _boolean_or_word(_: yaml.SafeLoader, node: yaml.ScalarNode) -> bool | str:
    word: str = node.value
    return word.lower() == "true" if word.lower() in ("true", "false") else word


_Loader.add_constructor("tag:yaml.org,2002:bool", _boolean_or_word)


class _Note(NamedTuple):
    text: str
    follows: list[str]  # Our parts before it, nearest first, back to and including its section's heading.


def with_additions(metadata: dict[str, Any], body: str, earlier_card: str | None) -> str:
    """The whole text of a card that has this metadata and body, and all that a person added to the earlier one."""
    parts = [match[0] for match in _PART.finditer(body)]
    hashes = [*map(_hash, parts), *map(_hash, _settings(metadata))]
    if earlier_card:
        their_metadata, their_body, recorded = _take_apart(earlier_card)
        metadata = _merged(metadata, their_metadata, recorded)
        parts = _placed(parts, _find_notes(their_body, recorded, parts))
    front_matter = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    record = f"<!-- Written by OrcaSAQ, which keeps what you add: {' '.join(hashes)} -->"
    return "\n\n".join([f"---\n{front_matter}---", *parts, record]) + "\n"


def _hash(part: object) -> str:
    """Editors change the spaces at the ends of lines."""
    return digest(str(part).split())[:8]


def _settings(metadata: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each key with its value, but each tag on its own."""
    settings = [(key, value) for key, value in metadata.items() if key != "tags"]
    return settings + [("tags", tag) for tag in _tags(metadata)]


def _tags(metadata: dict[str, Any]) -> list[Any]:
    tags = metadata.get("tags") or []
    return tags if isinstance(tags, list) else [tags]


def _take_apart(card: str) -> tuple[dict[str, Any], str, list[str] | None]:
    """Its metadata, its body, and its hashes if it has any."""
    body = card.replace("\r\n", "\n")
    metadata: Any = {}
    if front_matter := _FRONT_MATTER.match(body):
        body = body[front_matter.end() :]
        try:
            metadata = yaml.load(front_matter["yaml"], _Loader) or {}
        except yaml.YAMLError:
            metadata = None
    if not isinstance(metadata, dict):
        raise OrcaError("the metadata of its README.md isn't valid YAML, so it can't be kept. Mend it on the Hub first")
    record = _RECORD.search(body)
    return metadata, _RECORD.sub("", body), record["hashes"].split() if record else None


def _merged(ours: dict[str, Any], earlier: dict[str, Any], recorded: list[str] | None) -> dict[str, Any]:
    """A value that a person set stays, except that the base model is the one that this command names."""
    merged = ours | {"tags": list(_tags(ours))}
    for key, value in _settings(earlier):
        if recorded is not None:
            was_ours = _hash((key, value)) in recorded
        else:
            was_ours = key in _FIRST_VERSION_KEYS or (key == "tags" and bool(_OUR_TAGS.fullmatch(str(value))))
        if was_ours or (key == "base_model" and key in ours):
            continue
        if key != "tags":
            merged[key] = value
        elif value not in merged["tags"]:
            merged["tags"].append(value)
    return merged


def _recorded_among(parts: list[str], recorded: list[str]) -> set[int]:
    """Which parts are ours. Each hash stands for one, so that a person's copy of a command is theirs."""
    hashes = list(map(_hash, parts))
    ours: set[int] = set()
    for _, start, length in SequenceMatcher(None, recorded, hashes, autojunk=False).get_matching_blocks():
        ours.update(range(start, start + length))
    moved = Counter(recorded) - Counter(hashes[number] for number in ours)
    for number, its_hash in enumerate(hashes):
        if number not in ours and moved[its_hash] > 0:
            moved[its_hash] -= 1
            ours.add(number)
    return ours


def _first_version_among(parts: list[str]) -> set[int]:
    """The title, and in each of our sections the first part that has each of our forms."""
    ours = {0} if parts and re.fullmatch(r"# \S+", parts[0]) else set()
    unused = list(_FIRST_VERSION_PARTS)
    for number, part in enumerate(parts):
        if number in ours:
            continue
        is_heading = bool(_HEADING.match(part))
        forms = [form for form in (_FIRST_VERSION_PARTS if is_heading else unused) if re.fullmatch(form, part.rstrip())]
        if is_heading:
            unused = list(_FIRST_VERSION_PARTS) if forms else []
        if forms:
            ours.add(number)
            unused.remove(forms[0])
    return ours


def _find_notes(body: str, recorded: list[str] | None, new_parts: list[str]) -> list[_Note]:
    """Each stretch of text between our parts, exactly as it was written."""
    matches = list(_PART.finditer(body))
    parts = [match[0] for match in matches]
    if recorded is None:  # It is from version 0.1.0, or a person has deleted the hashes.
        ours = _first_version_among(parts) | _recorded_among(parts, list(map(_hash, new_parts)))
    else:
        ours = _recorded_among(parts, recorded)
    notes = []
    section: list[str] = []
    start = 0
    for match in (matches[number] for number in sorted(ours)):
        notes.append(_Note(body[start : match.start()].strip("\n"), section))
        section = [match[0]] if _HEADING.match(match[0]) else [match[0], *section]
        start = match.end()
    notes.append(_Note(body[start:].strip("\n"), section))
    return [note for note in notes if note.text.strip()]


def _placed(parts: list[str], notes: list[_Note]) -> list[str]:
    """Our new parts, with each note as near as can be to where it was."""
    notes_after = defaultdict(list)
    hashes = list(map(_hash, parts))
    for note in notes:
        notes_after[_place_of(note, parts, hashes)].append(note.text)
    placed = notes_after[-1]
    for number, part in enumerate(parts):
        placed += [part, *notes_after[number]]
    return placed


def _place_of(note: _Note, parts: list[str], hashes: list[str]) -> int:
    """The number of the part to put it after: the one that it followed, or else the last of that section."""
    if not note.follows:
        return -1
    heading = _hash(note.follows[-1])
    if heading not in hashes:
        return len(parts) - 1
    start = hashes.index(heading)
    stop = start + 1
    while stop < len(parts) and not _HEADING.match(parts[stop]):
        stop += 1
    nearest = _hash(note.follows[0])
    return hashes.index(nearest, start) if nearest in hashes[start:stop] else stop - 1
