"""`--rounding calibrated`: rounding each layer against the inputs that it sees on real text."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from orcasaq import kernels
from orcasaq.build.job import Job
from orcasaq.build.run import default_threads, progress_bar
from orcasaq.build.units import Route, Writer
from orcasaq.formats import Packed
from orcasaq.planning.layout import Tensor
from orcasaq.planning.plan import Plan
from orcasaq.rounding import importance, round_slab

from . import texts
from .feedback import curvature, hessian, round_with_feedback
from .running.modules import Linear
from .running.runner import Runner, Seen
from .running.sites import Site

WINDOW = 512
MAX_TOKENS = 32768
STACK_VALUES = 1 << 25  # Experts are rounded together up to this many Hessian or weight values.


class Calibrator:
    def __init__(self, plan: Plan, calib: str | Path | None, device: str) -> None:
        corpus = texts.read_corpus(calib or texts.CALIBRATION)
        self.runner = Runner(plan.layout, device)
        self.batches = texts.make_batches(texts.cut_windows(corpus, self.runner.tokenizer, WINDOW, MAX_TOKENS))
        self.description = {"name": corpus.name, "sha256": corpus.sha256, "tokens": texts.count_tokens(self.batches)}
        quantized = {entry.tensor for entry in plan.builds[0].entries if entry.width}
        # The rest, such as MTP layers and the halves of kv_b_proj, get the data-free search.
        self.tensors = {site.tensor for site in self.runner.sites if site.linears and not site.conversion} & quantized

    def run(self, job: Job, routes: dict[Tensor, Route], progress: bool) -> None:
        layers = self.runner.activations(self.batches, lambda site: site.tensor in self.tensors)
        with progress_bar("Calibrating", len(self.runner.layers), progress, "layer") as bar:
            for number, (sites, seen) in enumerate(layers):
                if f"layer {number}" not in job.journal.done:  # Later layers still need this one's output.
                    with Writer() as writer:
                        for siblings in _sharing_inputs(sites, seen):
                            self._round(siblings, seen, routes, writer)
                    job.finished(f"layer {number}", writer.checksums)
                    job.commit()
                bar.update()

    def _round(
        self, siblings: list[Site], seen: dict[Linear, list[Seen]], routes: dict[Tensor, Route], writer: Writer
    ) -> None:
        store, device, first = self.runner.layout.source.store, self.runner.device, siblings[0]
        rows, columns = first.tensor.shape[-2:]
        prior = torch.tensor(importance(store, routes[first.tensor].gain, columns), device=device)
        step = max(1, STACK_VALUES // (columns * max(rows, columns)))
        for start in range(0, len(first.linears), step):
            stack = slice(start, start + step)
            shape = curvature(torch.stack([hessian(seen[linear], prior) for linear in first.linears[stack]]))
            weighting = shape.importance.cpu().numpy()
            for site in siblings:
                outputs = routes[site.tensor].outputs
                widths = [output.width for output in outputs if output.width]
                with ThreadPoolExecutor(default_threads()) as pool:
                    jobs = [
                        pool.submit(round_slab, part, store.read, widths, its)
                        for part, its in zip(site.tensor.parts[stack], weighting)
                    ]
                weights = torch.stack([linear.weight for linear in site.linears[stack]]).float()
                for output, width, fits in zip(outputs, widths, zip(*(each.result() for each in jobs))):
                    scales, biases = np.stack([fit.scales for fit in fits]), np.stack([fit.biases for fit in fits])
                    steps, offsets = (torch.from_numpy(values).to(device) for values in (scales, biases))
                    codes = round_with_feedback(weights, steps, offsets, width.bits, shape).flatten(0, 1).cpu().numpy()
                    packed = Packed(
                        kernels.pack(codes, width.bits), scales.reshape(len(codes), -1), biases.reshape(len(codes), -1)
                    )
                    writer.write_packed(output, start * weights.shape[1], packed)


def _sharing_inputs(sites: list[Site], seen: dict[Linear, list[Seen]]) -> list[list[Site]]:
    """Such as gate and up, which then need one Hessian and one factorisation."""
    groups = defaultdict(list)
    for site in sites:
        inputs = tuple((each.rows.data_ptr(), each.rows.shape) for linear in site.linears for each in seen[linear])
        groups[inputs or site].append(site)
    return list(groups.values())
