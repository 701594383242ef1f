"""Running a job's units, on threads or on a cluster."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numba
from tqdm import tqdm

from ..planning.layout import Tensor
from ..source.store import Store
from .job import Job
from .units import Checksums, Route, Task, make_units, run_unit

HUB_THREADS = 8  # Each holds one unit of the download in memory.


class Workers(NamedTuple):
    submit: Callable[[list[Task]], "Future[Checksums]"]
    in_flight: Callable[[], int]


def progress_bar(label: str, total: int, shown: bool, unit: str = "B") -> tqdm:
    # A log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", disable=not shown, mininterval=interval)


def default_threads() -> int:
    return numba.config.NUMBA_DEFAULT_NUM_THREADS


@contextmanager
def local_workers(store: Store, search: bool, threads: int | None) -> Iterator[Workers]:
    count = threads or (default_threads() if store.folder else HUB_THREADS)
    pool = ThreadPoolExecutor(count)
    try:
        # The queue is deep so that threads stay busy while the journal waits for the disk.
        yield Workers(lambda unit: pool.submit(run_unit, store, search, unit), lambda: 32 * count)
    finally:
        pool.shutdown(cancel_futures=True)


def run_units(
    job: Job, routes: dict[Tensor, Route], workers: Workers, progress: bool, skip: Collection[Tensor] = ()
) -> None:
    running: deque[tuple[str, int, Future[Checksums]]] = deque()
    total = sum(part.nbytes for tensor in routes if tensor not in skip for part in tensor.parts)

    def collect(leave: int) -> None:
        while len(running) > leave:
            name, size, future = running.popleft()
            while not wait([future], timeout=5).done:
                workers.in_flight()  # Raises once a cluster has had no worker for long.
            job.finished(name, future.result())
            bar.update(size)

    with progress_bar("Converting", total, progress) as bar:
        for number, unit in enumerate(make_units(routes, skip)):
            size = sum(task.slab.nbytes for task in unit)
            if str(number) in job.journal.done:
                bar.n = bar.initial = bar.last_print_n = bar.n + size  # Earlier work doesn't count toward the rate.
            else:
                running.append((str(number), size, workers.submit(unit)))
                collect(workers.in_flight())
        collect(0)
