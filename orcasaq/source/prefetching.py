"""Reading neighbouring spans in one go."""

from bisect import bisect_right
from collections.abc import Iterable

from ..formats.safetensors import Read, Span
from .store import Store

LARGEST_READ = 256 << 20  # A system call can't return 2 GB.


def read_at_once(store: Store, spans: Iterable[Span]) -> Read:
    """For bytes that are used more than once. A folder's own `prefetch` would read the large spans for each use."""
    if not store.folder:
        return store.prefetch(spans)
    return serve_from({run: read_run(store.read, run) for run in merge(spans, 0)})


def serve_from(bodies: dict[Span, memoryview]) -> Read:
    """A reader for any part of these runs, which don't overlap."""
    runs = sorted(bodies)
    starts = [(run.file, run.start) for run in runs]

    def serve(span: Span) -> memoryview:
        run = runs[bisect_right(starts, (span.file, span.start)) - 1]
        return bodies[run][span.start - run.start : span.stop - run.start]

    return serve


def read_run(read: Read, run: Span) -> memoryview:
    if run.nbytes <= LARGEST_READ:
        return memoryview(read(run))
    body = memoryview(bytearray(run.nbytes))
    for part in run.cut(LARGEST_READ):
        body[part.start - run.start : part.stop - run.start] = read(part)
    return body


def merge(spans: Iterable[Span], widest_gap: int) -> list[Span]:
    runs: list[Span] = []
    for span in sorted(spans):
        last = runs[-1] if runs else None
        if last and last.file == span.file and span.start - last.stop <= widest_gap:
            runs[-1] = Span(last.file, last.start, max(last.stop, span.stop))
        else:
            runs.append(span)
    return runs
