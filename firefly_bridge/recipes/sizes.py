"""What a recipe costs, counted in two ways."""

from collections.abc import Collection

from orcasaq.planning.entries import Entry

from ..running.sites import Site
from ..schemes import Mlx
from .experiment import Experiment
from .policies import plan_build


def memory_bytes(experiment: Experiment, quantized: Collection[Site]) -> int:
    """Firefly's count: the units' weights alone, those kept at the dtype of the run."""
    is_quantized = set(quantized)
    total = 0
    for site in experiment.sites:
        if site in is_quantized:
            total += experiment.scheme.nominal_bytes(site)
        else:
            total += site.tensor.size * site.dtype.itemsize
    return total


def exact_bytes(experiment: Experiment, quantized: Collection[Site]) -> int:
    """Every tensor of the model, scales included. For an MLX scheme it is the build's size."""
    layout = experiment.runner.layout
    if isinstance(experiment.scheme, Mlx):
        return plan_build(layout, experiment.scheme, quantized).tensor_bytes
    total = 0
    replaced = set()
    for site in quantized:
        total += experiment.scheme.exact_bytes(site)
        replaced.update(site.tensors)
    for tensor in layout.tensors:
        if tensor not in replaced:
            total += Entry.copied(layout, tensor).nbytes
    return total
