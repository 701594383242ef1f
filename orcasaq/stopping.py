"""Threads that stop soon after Ctrl-C or an error, even while they wait for the network.

Only the main thread hears Ctrl-C. Leaving a `Pool` passes it on: every wait below then raises on that pool's threads,
and on any that they have started.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

POLL_SECONDS = 0.1
_of_this_thread = threading.local()


class Stopped(BaseException):
    """Nobody wants this thread's result any more."""


class Pool(ThreadPoolExecutor):
    """Leaving it drops the work that hasn't begun, and waits for the rest to stop."""

    def __init__(self, threads: int) -> None:
        self._stop = threading.Event()
        super().__init__(threads, initializer=_obey, initargs=([*_stops(), self._stop.is_set],))

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self.shutdown(cancel_futures=True)


@contextmanager
def stopping_when(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """For a thread that belongs to no `Pool`."""
    before = _stops()
    _obey([*before, is_unwanted])
    try:
        yield
    finally:
        _obey(before)


def raise_if_stopped() -> None:
    for is_unwanted in _stops():
        if is_unwanted():
            raise Stopped


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, POLL_SECONDS))


def result_of[Result](future: Future[Result]) -> Result:
    """Use it for `Future.result`. Python notices a Ctrl-C that comes just as a wait begins only when that wait ends."""
    while not future.done():
        raise_if_stopped()
        wait([future], POLL_SECONDS)
    return future.result()


def abandonably[Result](call: Callable[[], Result], daemon: bool = True) -> Result:
    """For a call that can't be interrupted, such as a read from a silent socket. A stop leaves it to end by itself."""
    future: Future[Result] = Future()
    unwanted = threading.Event()

    def run() -> None:
        _obey([unwanted.is_set])
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=daemon).start()
        return result_of(future)
    finally:
        unwanted.set()


def _stops() -> list[Callable[[], bool]]:
    return getattr(_of_this_thread, "stops", [])


def _obey(stops: list[Callable[[], bool]]) -> None:
    _of_this_thread.stops = stops
