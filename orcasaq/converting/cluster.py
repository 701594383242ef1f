"""Chunks on dask.distributed. The scheduler carries offsets out and checksums back, never weights."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, wait
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, get_worker

from ..artifact.naming import JOURNAL
from ..errors import OrcaError
from ..stopping import stopping_when

CONNECT_SECONDS = 10
WORKER_WAIT_SECONDS = 120
_POLL_SECONDS = 1  # Ctrl-C can take as long: see `result_of`.
_QUEUED_PER_THREAD = 4


class Cluster:
    """`Workers` on other machines, which share the output folder."""

    are_remote = True

    def __init__(self, address: str, out: Path) -> None:
        self._address = address
        self._out = out.resolve()
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OrcaError(f"can't reach a dask scheduler at {address}: {error}") from error

    def close(self) -> None:
        self._client.close()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
        executor = self._client.get_executor(pure=False)
        our_version = version("orcasaq")
        queued: deque[Future[Result]] = deque()
        try:
            for item in items:
                queued.append(executor.submit(_Call(function, item, self._out, our_version)))
                while len(queued) > _QUEUED_PER_THREAD * self._wait_for_threads():
                    yield self._result(queued.popleft())
            while queued:
                yield self._result(queued.popleft())
        except (KilledWorker, CancelledError) as error:
            raise OrcaError(f"the cluster lost some work ({error!r}). Run the same command to carry on") from error
        finally:
            executor.shutdown(wait=False)

    def _result[Result](self, future: Future[Result]) -> Result:
        while not wait([future], _POLL_SECONDS).done:
            self._wait_for_threads()
        return future.result()

    def _wait_for_threads(self) -> int:
        try:
            self._client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            return max(1, sum(self._client.nthreads().values()))
        except TimeoutError:
            raise OrcaError(f"{self._address} has had no worker for {WORKER_WAIT_SECONDS} s; see their logs") from None
        except OSError as error:
            raise OrcaError(f"lost the scheduler at {self._address}. Run the same command to carry on") from error


class _Call:
    """A function with its argument. Being an object keeps dask from searching that for futures."""

    def __init__(self, function: Callable[[Any], Any], item: Any, out: Path, wanted_version: str) -> None:
        self._function = function
        self._item = item
        self._out = out
        self._wanted_version = wanted_version

    def __call__(self) -> Any:
        if version("orcasaq") != self._wanted_version:
            raise OrcaError(f"a worker has OrcaSAQ {version('orcasaq')}, and this job needs {self._wanted_version}")
        if not (self._out / JOURNAL).exists():
            raise OrcaError(
                f"a worker can't see {self._out}: it must be on shared storage, at the same path on every machine"
            )
        # dask lets a cancelled task run on, and this one may be a whole shard, in a folder that is no longer locked.
        worker = get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        with stopping_when(lambda: task.state == "cancelled"):
            return self._function(self._item)
