"""Finding runs in data, which is how holes are told from scattered zeros."""

import numpy as np


def runs_of(mask: np.ndarray) -> np.ndarray:
    """The start and stop of each run of true elements, in row-major order: [runs, 2]."""
    changes = np.diff(mask.ravel(), prepend=False, append=False)
    return np.flatnonzero(changes).reshape(-1, 2)
