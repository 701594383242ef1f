"""Settings that torch and its libraries read once, when they are first used."""

import os


def prepare_torch() -> None:
    """Call this before torch makes its first tensor. A user's own settings stay."""
    # Large temporaries take longer to fault in than to compute, unless they are on huge pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps a workspace for each of its last 1,024 shapes, and that can be gigabytes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
