"""Reading text, and cutting it into batches of tokens."""

from .batches import BATCH_TOKENS, Batch, count_tokens, make_batches
from .corpus import CALIBRATION, EVALUATION, Corpus, overlap, read_corpus
from .files import MAX_FILE_BYTES
from .samples import Chat, plain
from .windows import Window, cut_windows, opening_of

__all__ = [
    "BATCH_TOKENS",
    "CALIBRATION",
    "EVALUATION",
    "MAX_FILE_BYTES",
    "Batch",
    "Chat",
    "Corpus",
    "Window",
    "count_tokens",
    "cut_windows",
    "make_batches",
    "opening_of",
    "overlap",
    "plain",
    "read_corpus",
]
