"""Whether one runtime loads a build, and can run it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .forward import run_forward
from .loading import NOT_INSTALLED, Loader, describe
from .misreading import first_misread


def check(
    runtime: str, folder: str, release: dict[str, list[int]] | None = None, shifted: Sequence[str] = ()
) -> dict[str, Any]:
    """The `outcome` is loads, rejects or unknown. `release` has the source's shapes, if rules gave the layout."""
    loader = Loader(runtime, from_files=True)
    if not loader.is_installed:
        return {"outcome": "unknown", "detail": NOT_INSTALLED}
    answer = {"version": loader.version}
    try:
        loader.load(folder)
    except Exception as error:
        return answer | {"outcome": "unknown" if loader.model is None else "rejects", "detail": describe(error, folder)}
    if release and (names := _shifted_only_in_release(loader.model, release, shifted)):
        detail = f"it shifts {len(names)} tensors such as {names[0]} only in a release (see add_one)"
        return answer | {"outcome": "rejects", "detail": detail}
    return answer | _judge_forward_pass(loader)


def _judge_forward_pass(loader: Loader) -> dict[str, Any]:
    """A fault is the build's only if the same model doesn't have it in float."""
    if misread := first_misread(loader.model):
        return {"outcome": "rejects", "detail": f"it takes the packed weight of {misread} for a float one"}
    built = run_forward(loader.model)
    if not built.error and not built.is_widened:
        return {"outcome": "loads", "ran_forward": True}
    twin = loader.make_again()
    twin.set_dtype(mx.bfloat16)
    twin.eval()
    control = run_forward(twin)
    if not built.error:
        return {"outcome": "loads", "ran_forward": True, "widens": not control.is_widened}
    if control.error:
        return {"outcome": "loads"}
    return {"outcome": "rejects", "detail": f"its forward pass fails with {built.error}"}


def _shifted_only_in_release(model: Any, release: dict[str, list[int]], shifted: Sequence[str]) -> list[str]:
    """Vectors that the runtime shifts when it sees the release's names, and wouldn't in this build."""
    try:
        from_release = model.sanitize({name: mx.zeros(shape) for name, shape in release.items()})
    except Exception:  # It can't read the release's layout, so there is nothing to compare with.
        return []
    differing = []
    for name, from_build in tree_flatten(model.parameters()):
        if from_build.ndim != 1 or not from_build.size or name not in from_release:
            continue
        our_shift = 1 if name.removesuffix(".weight") in shifted else 0
        if from_release[name].flatten()[0].item() != from_build[0].item() + our_shift:
            differing.append(name)
    return differing
