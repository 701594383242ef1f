"""Measure how much of a conversion more cores can't shorten.

python -m tools.benchmark_serial SOURCE OUT [--rounding nearest] [--bits 4]

It converts on one thread, and times the calls that let other threads run. Three things are left: the time before the
first chunk, Python's own time after that, and writes to one file, which the file's lock puts in a row. The last two
overlap, so the longer one counts.
"""

import argparse
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

CORES = 16
IN_FLIGHT_BYTES = CORES * (32 << 20)  # Of the source.


class Stopwatch:
    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.start_up = 0.0
        self.cpu_at_start = 0.0
        self.parallel = 0.0
        self.bytes_read = 0
        self.writes: dict[int, Counter[int]] = defaultdict(
            Counter
        )  # Microseconds by file, of chunks that run together.

    def watch(self, module: Any, name: str, note: Callable[..., None] | None = None) -> None:
        function = getattr(module, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            before = time.thread_time()
            result = function(*arguments, **options)
            seconds = time.thread_time() - before
            self.parallel += seconds
            if note:
                note(seconds, *arguments)
            return result

        setattr(module, name, timed)

    def note_read(self, _seconds: float, _descriptor: int, nbytes: int, _offset: int) -> None:
        self.bytes_read += nbytes

    def note_write(self, seconds: float, descriptor: int, *_: Any) -> None:
        self.writes[self.bytes_read // IN_FLIGHT_BYTES][os.fstat(descriptor).st_ino] += round(seconds * 1e6)

    def note_kernel(self, *_: Any) -> None:
        """Start-up ends with its first call, which loads it."""
        if not self.start_up:
            self.start_up = time.perf_counter() - self.began
            self.cpu_at_start = time.process_time()
            self.parallel = 0


def main() -> None:
    watch = Stopwatch()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rounding", default="nearest")
    parser.add_argument("--bits", default="4")
    given = parser.parse_args()
    if given.out.exists():
        parser.error(f"{given.out} exists, and would be deleted")

    import orcasaq
    from orcasaq.runtimes.process import start_probe

    start_probe()
    from orcasaq.converting import committing
    from orcasaq.formats import quant
    from orcasaq.rounding.kernels import loops, matrices

    committing.COMMIT_SECONDS *= CORES  # As many commits as the shorter run would make.
    watch.watch(loops, "quantize_matrix", watch.note_kernel)
    watch.watch(os, "pread", watch.note_read)
    watch.watch(os, "pwrite", watch.note_write)
    watch.watch(zlib_ng, "crc32")
    watch.watch(matrices, "as_16_bits")  # These two are passes of numpy over the scales.
    watch.watch(quant, "narrow")
    for name in {"fsync", "posix_fadvise", "open", "close"}.intersection(dir(os)):
        watch.watch(os, name)
    summary = orcasaq.convert(given.source, given.out, given.bits, rounding=given.rounding, threads=1, progress=False)
    python = time.process_time() - watch.cpu_at_start - watch.parallel
    shutil.rmtree(given.out)
    locked = sum(max(by_file.values()) for by_file in watch.writes.values()) / 1e6
    serial = watch.start_up + max(python, locked)
    print(f"Start-up {watch.start_up:.2f} s, Python {python:.2f} s, one file's lock {locked:.2f} s")
    print(f"Serial {serial:.2f} s, for a ceiling of {summary['source_bytes'] / serial / 1e9:.1f} GB/s")
    print(f"Calls that run in parallel: {watch.parallel:.1f} s")


if __name__ == "__main__":
    main()
