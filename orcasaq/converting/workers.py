"""Where chunks run."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from ..threads import map_in_order


class Workers(Protocol):
    are_remote: bool

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
        """Results come in order, and items are taken only as they are needed. Closing it stops the work."""


class Threads:
    """`Workers` in this process."""

    are_remote = False

    def __init__(self, count: int) -> None:
        self._count = count

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
        # Enough to keep threads busy while the journal waits for the disk. With more, Ctrl-C would wait for it too.
        return map_in_order(function, items, self._count, queued_per_thread=4)
