"""Work on threads. The kernels, checksums and reads all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future

from .source.store import Store
from .stopping import Pool, result_of

HUB_THREADS = 8  # Each holds one chunk of the download in memory.


def default_threads() -> int:
    """One for each core that this process may use."""
    return os.process_cpu_count() or 1


def threads_to_read(store: Store) -> int:
    return default_threads() if store.folder else HUB_THREADS


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, queued_per_thread: int = 32
) -> Generator[Result]:
    """Like `Executor.map` with a `buffersize`, but Ctrl-C ends its waits. Closing it waits for the threads to stop."""
    queued: deque[Future[Result]] = deque()
    with Pool(threads) as pool:
        for item in items:
            queued.append(pool.submit(function, item))
            if len(queued) > threads * queued_per_thread:
                yield result_of(queued.popleft())
        while queued:
            yield result_of(queued.popleft())
