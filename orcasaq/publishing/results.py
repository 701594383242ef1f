"""What `publish` reports. The Python function and `--json` give it as plain data, by `model_dump`."""

from ..documents import Record


class PublishedRepo(Record):
    """What was done to one repo, or in a dry run what would be."""

    repo: str
    url: str
    public: bool
    files: dict[str, int]  # Bytes, by path in the repo.
    deleted: list[str]
    commit: str | None  # None in a dry run.
    card: str


class Publication(Record):
    """Every repo of one command, and why the cards leave out what they do."""

    repos: list[PublishedRepo]
    notes: list[str]
