"""Work on threads. The kernels, checksums and reads all release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numba

from .source.store import Store

Item = TypeVar("Item")
Result = TypeVar("Result")

HUB_THREADS = 8  # Each holds one chunk of the download in memory.


def default_threads() -> int:
    """One for each core that this process may use."""
    return numba.config.NUMBA_DEFAULT_NUM_THREADS


def threads_to_read(store: Store) -> int:
    return default_threads() if store.folder else HUB_THREADS


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, queued_per_thread: int = 32
) -> Generator[Result, None, None]:
    """Unlike `Executor.map`, it takes items only as they are needed. Closing it waits for the threads to stop."""
    pool = ThreadPoolExecutor(threads)
    queued: deque[Future[Result]] = deque()
    try:
        for item in items:
            queued.append(pool.submit(function, item))
            if len(queued) > threads * queued_per_thread:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
