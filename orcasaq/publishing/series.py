"""The names of the repos that hold one model's widths."""

import re
from typing import NamedTuple

# A build's name as people write it, as a word of a repo's name. A model's own size, such as 70B, is not one.
_WIDTH = r"\d(?:\.\d+)?[-_]?bits?|(?:mx|nv)fp[48]|mac[-_]?\d+(?:GB)?|\d+(?:\.\d+)?(?:[KMGT]i?B|bytes)"
_WIDTH_IN_NAME = re.compile(rf"(?<![^-_./])(?<!\d\.)(?:{_WIDTH})(?![^-_.])", re.IGNORECASE)


class Series(NamedTuple):
    """Repos whose names differ only in one word, the width."""

    before: str
    after: str
    words: dict[str, str]  # By build name: the word as the user wrote it, for the build that it stands for.

    @classmethod
    def of(cls, repo: str, build_names: list[str]) -> Series:
        """A word of another kind than the builds' names, such as 128GB beside 4bit, is part of the model's name."""
        kinds = {_is_in_bits(name) for name in build_names}
        found = _WIDTH_IN_NAME.finditer(repo, repo.index("/") + 1)
        words = [word for word in found if _is_in_bits(word[0]) in kinds]
        if not words:
            return cls(f"{repo}-", "", {})
        word = words[-1]
        meant = [name for name in build_names if name.lower() == word[0].lower()]
        meant += [name for name in build_names if _plain(name) == _plain(word[0])]
        return cls(repo[: word.start()], repo[word.end() :], dict.fromkeys(meant[:1], word[0]))

    def repo_of(self, build_name: str) -> str:
        return f"{self.before}{self.words.get(build_name, build_name)}{self.after}"

    def holds(self, repo: str) -> bool:
        pattern = f"{re.escape(self.before)}(?:{_WIDTH}){re.escape(self.after)}"
        return bool(re.fullmatch(pattern, repo, re.IGNORECASE))


def _is_in_bits(word: str) -> bool:
    return _plain(word).endswith("bit")


def _plain(word: str) -> str:
    """The same for 4bit, 4-Bits, 4.5bit and mxfp4, and for mac128 and 128GB."""
    word = re.sub(r"[-_]", "", word.lower()).replace("bits", "bit")
    word = re.sub(r"\.\d+bit", "bit", word)
    word = re.sub(r"..fp(\d)", r"\1bit", word)
    return re.sub(r"mac(\d+)(gb)?", r"\1gb", word)
