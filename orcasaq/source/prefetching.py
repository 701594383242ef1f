"""Reading neighbouring spans in one go."""

from bisect import bisect_right
from collections.abc import Iterable

from ..formats.safetensors import Read, Span


def read_together(read: Read, spans: Iterable[Span], widest_gap: int) -> Read:
    """Reads them all now, and returns a reader that serves them from memory."""
    runs = _merge(spans, widest_gap)
    starts = [(run.file, run.start) for run in runs]
    bodies = [memoryview(read(run)) for run in runs]

    def serve(span: Span) -> memoryview:
        index = bisect_right(starts, (span.file, span.start)) - 1
        offset = span.start - runs[index].start
        return bodies[index][offset : offset + span.nbytes]

    return serve


def _merge(spans: Iterable[Span], widest_gap: int) -> list[Span]:
    runs: list[Span] = []
    for span in sorted(spans):
        last = runs[-1] if runs else None
        if last and last.file == span.file and span.start - last.stop <= widest_gap:
            runs[-1] = Span(last.file, last.start, max(last.stop, span.stop))
        else:
            runs.append(span)
    return runs
