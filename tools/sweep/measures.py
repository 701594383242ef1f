"""How far one model is from another."""

import numpy as np

from .runtimes import Arrays


def logit_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The median over tokens, since a near-tie in the router can move a single token far."""
    unpadded = found[..., : expected.shape[-1]]
    errors = np.linalg.norm(unpadded - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.median(errors)) if np.isfinite(errors).all() else np.inf


def tensor_errors(found: Arrays, expected: Arrays) -> dict[str, float]:
    return {name: _tensor_error(found.get(name), value) for name, value in expected.items()}


def one_line(error: Exception) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:300]}"


def _tensor_error(found: np.ndarray | None, expected: np.ndarray) -> float:
    """That of the worst matrix in a stack, so that one bad expert isn't averaged away."""
    if found is None or found.shape != expected.shape:
        return np.inf
    matrices = len(expected) if expected.ndim == 3 and expected.shape[-1] >= 32 else 1
    exact = expected.reshape(matrices, -1).astype(np.float64)
    difference = found.reshape(matrices, -1) - exact
    errors = np.linalg.norm(difference, axis=1) / np.maximum(np.linalg.norm(exact, axis=1), 1e-6)
    return float(errors.max()) if np.isfinite(errors).all() else np.inf
