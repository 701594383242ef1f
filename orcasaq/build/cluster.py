"""Units on dask.distributed. The scheduler carries offsets out and checksums back, never weights."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from distributed import Client, KilledWorker

from ..errors import OrcaError
from ..source.store import Store
from .journal import JOURNAL
from .run import Workers
from .units import Checksums, Task, flush, run_unit

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 120


@contextmanager
def cluster_workers(address: str, store: Store, search: bool, out: Path) -> Iterator[Workers]:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OrcaError(f"can't reach a dask scheduler at {address}: {error}") from error
    with client:

        def in_flight() -> int:
            try:
                client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            except TimeoutError:
                raise OrcaError(f"{address} has had no worker for {WORKER_WAIT_SECONDS} s; see their logs") from None
            return 4 * max(1, sum(client.nthreads().values()))

        in_flight()
        executor, ours = client.get_executor(pure=False), version("orcasaq")
        try:
            yield Workers(
                lambda unit: executor.submit(_on_worker, store, search, _Opaque(unit), out.resolve(), ours),
                in_flight,
            )
        except (KilledWorker, CancelledError) as error:
            raise OrcaError(f"the cluster lost a unit of work ({error!r}). Run the same command to carry on") from error
        finally:
            executor.shutdown(wait=False)


class _Opaque:
    """Keeps dask from searching the tasks for futures, and rebuilding their tuples."""

    def __init__(self, unit: list[Task]) -> None:
        self.unit = unit


def _on_worker(store: Store, search: bool, held: _Opaque, out: Path, wanted: str) -> Checksums:
    if version("orcasaq") != wanted:
        raise OrcaError(f"a worker has OrcaSAQ {version('orcasaq')}, and this job needs {wanted}")
    if not (out / JOURNAL).exists():
        raise OrcaError(f"a worker can't see {out}: it must be on shared storage, at the same path on every machine")
    checksums = run_unit(store, search, held.unit)
    for path in {output.folder / output.stored[0].file for task in held.unit for output in task.route.outputs}:
        flush(path)  # Only this machine can flush its own cache.
    return dict(checksums)
