"""Carrying many candidates through each decoder layer while it is loaded.

Nothing here knows an architecture. To run one layer, the model's own forward pass is called with the layers
before it answering from a saved state, and is stopped once that layer has run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._pytree import tree_map, tree_map_only

from orcasaq.errors import OrcaError
from orcasaq.planning.families.family import find_family
from orcasaq.planning.layout import Layout
from orcasaq.planning.tracing.tracer import find_layout
from orcasaq.source.checkpoint import open_checkpoint

from ..texts import BATCH_TOKENS, Batch
from .binding import bind_sites
from .branches import Branch, State, joint_runs, split, states_by_candidate
from .holdings import Holdings, Spares
from .modules import Linear, limit_onednn_caches
from .sites import Site
from .skeleton import hollow_model, largest_layer, load_tokenizer, pick_device, pick_dtype
from .variants import Candidate

SPARE_BYTES = 1 << 30  # Variants that are needed again are kept, not recomputed, if a layer is under this.
RESIDENT_BYTES = 4 << 30  # A model under this stays loaded between calls of `whole`.


class Seen(NamedTuple):
    """Rows that went into a matrix, and how much each counts: 0 for padding, else the router's weight or 1."""

    rows: torch.Tensor
    shares: torch.Tensor


class _Stop(Exception):
    """Ends a forward pass that has given what was wanted."""


class Runner:
    """transformers' model for a release, with the weights of one decoder layer in memory at a time.

    There are three ways to run it. `sweep` and then `finish` measure many candidates at once, `activations` shows
    what each matrix of the source sees, and `whole` gives one candidate as an ordinary model.
    """

    def __init__(self, layout: Layout, device: str = "auto", dtype: str = "auto") -> None:
        limit_onednn_caches()
        transformers.logging.set_verbosity_error()
        self.layout = layout
        self.device = pick_device(device)
        self.dtype = pick_dtype(dtype, layout)
        self.model = hollow_model(layout.source, self.dtype, self.device)
        self.layers = list(self.model.get_decoder().layers)
        self.sites = bind_sites(self.model, layout, self.dtype, self.device)
        self.layer_sites = [self._sites_in(number) for number in range(len(self.layers))]
        self.outer_sites = self._sites_in(None)  # The embedding, the final norm and the head.
        self._holdings = Holdings(layout)

        # Whenever the model calls a layer, it gets `_in_place_of_layers`, which each way of running sets.
        self._real_forwards = [layer.forward for layer in self.layers]
        self._in_place_of_layers: Callable[..., State]
        for number, layer in enumerate(self.layers):
            layer.forward = partial(self._intercept, number)

    @classmethod
    def open(
        cls, source: str | Path, device: str = "auto", dtype: str = "auto", revision: str | None = None
    ) -> "Runner":
        checkpoint = open_checkpoint(source, revision)
        family = find_family(checkpoint.config["model_type"])
        return cls(find_layout(checkpoint, family), device, dtype)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.layout.source)

    @torch.no_grad()
    def sweep(
        self, candidates: Sequence[Candidate], batches: Sequence[Batch], tick: Callable[[], Any] = lambda: None
    ) -> list[list[State]]:
        """Each candidate's state after the last layer, for each batch. `tick` is called after each layer."""
        has_room_for_spares = largest_layer(self.layout) * self.dtype.itemsize <= SPARE_BYTES
        branches = [Branch(list(range(len(candidates))), (None,) * len(batches))]
        for number, layer_sites in enumerate(self.layer_sites):
            # The embedding runs with the first layer.
            sites = layer_sites + self.outer_sites if number == 0 else layer_sites
            branches_by_choice = split(branches, candidates, sites)
            spares = Spares(sites, branches_by_choice if has_room_for_spares else ())
            branches = []
            for choice, its_branches in branches_by_choice.items():
                self._holdings.install_choice(sites, choice, spares)
                for together in joint_runs(its_branches):
                    self._advance(together, number, batches)
                branches += its_branches
            self._holdings.release(layer_sites)
            tick()
        return states_by_candidate(branches)

    @torch.no_grad()
    def finish(self, candidate: Candidate, state: State, batch: Batch, logits: bool) -> tuple[torch.Tensor, Any]:
        """From a state that `sweep` gave: the final norm's output and, if asked for, the logits."""
        head_inputs = []

        def skip_layer(*_: Any, **__: Any) -> State:
            return state

        def before_head(_: Any, inputs: tuple[torch.Tensor]) -> None:
            head_inputs.append(inputs[0])
            if not logits:
                raise _Stop

        self._holdings.install_in_turn(self.outer_sites, candidate)
        self._in_place_of_layers = skip_layer
        with self.model.get_output_embeddings().register_forward_pre_hook(before_head):
            output = self._forward(batch, copies=1)
        if not logits:
            return head_inputs[0], None
        return head_inputs[0], output.logits

    @torch.no_grad()
    def activations(
        self, batches: Sequence[Batch], watched: Callable[[Site], bool]
    ) -> Iterator[tuple[list[Site], dict[Linear, list[Seen]]]]:
        """For each layer of the source in turn, while it is loaded: its watched sites, and what their matrices saw."""
        states: list[State] = [None] * len(batches)
        self._holdings.install(self.outer_sites, {})
        for number, layer_sites in enumerate(self.layer_sites):
            watched_sites = list(filter(watched, layer_sites))
            seen: dict[Linear, list[Seen]] = {}
            for site in watched_sites:
                for linear in site.linears:
                    seen[linear] = []
            self._holdings.install(layer_sites, {})
            for index, batch in enumerate(batches):
                with _observing(seen, batch.mask.flatten().to(self.device)):
                    states[index] = self._run_layer(number, states[index], batch, copies=1)
            yield watched_sites, seen
            seen.clear()  # The caller's loop variable would keep it through the next layer.
            self._holdings.release(layer_sites)

    @contextmanager
    def whole(self, candidate: Candidate) -> Iterator[Any]:
        """The candidate as an ordinary model to call. A large one loads each layer as it is reached."""
        weights = sum(tensor.size for tensor in self.layout.tensors)
        stays_loaded = weights * self.dtype.itemsize <= RESIDENT_BYTES

        def load_and_run(number: int, *args: Any, **kwargs: Any) -> State:
            self._holdings.install(self.layer_sites[number], candidate)
            output = self._real_forwards[number](*args, **kwargs)
            if not stays_loaded:
                self._holdings.release(self.layer_sites[number])
            return output

        with torch.no_grad():
            self._holdings.install(self.outer_sites, candidate)
            self._in_place_of_layers = load_and_run
            yield self.model

    def _sites_in(self, layer: int | None) -> list[Site]:
        return [site for site in self.sites if site.tensor.layer == layer]

    def _intercept(self, number: int, *args: Any, **kwargs: Any) -> State:
        return self._in_place_of_layers(number, *args, **kwargs)

    def _advance(self, branches: list[Branch], number: int, batches: Sequence[Batch]) -> None:
        """Take the branches through a layer, with the weights that it holds now."""
        outputs_by_batch = []
        for index, batch in enumerate(batches):
            states = [branch.state[index] for branch in branches]
            outputs_by_batch.append(self._run_stacked(number, states, batch))
        for position, branch in enumerate(branches):
            branch.state = tuple(outputs[position] for outputs in outputs_by_batch)

    def _run_stacked(self, number: int, states: list[State], batch: Batch) -> list[State]:
        """A layer's output for each of several states of one batch. Small ones run as one, which is faster."""
        per_run = max(1, BATCH_TOKENS // batch.ids.numel())
        rows = len(batch.ids)
        outputs = []
        for start in range(0, len(states), per_run):
            stack = states[start : start + per_run]
            joined = tree_map(_concatenate, *stack)
            output = self._run_layer(number, joined, batch, copies=len(stack))
            for first_row in range(0, len(stack) * rows, rows):
                outputs.append(rows_of(output, slice(first_row, first_row + rows)))
        return outputs

    def _run_layer(self, wanted: int, state: State, batch: Batch, copies: int) -> State:
        outputs = []

        def run_only_wanted(number: int, *args: Any, **kwargs: Any) -> State:
            if number < wanted:
                return state
            outputs.append(self._real_forwards[number](*args, **kwargs))
            raise _Stop

        self._in_place_of_layers = run_only_wanted
        self._forward(batch, copies)
        return outputs.pop()

    def _forward(self, batch: Batch, copies: int) -> Any:
        """The model's output, or None if it was stopped."""
        try:
            return self.model(**batch.inputs(self.device, copies))
        except _Stop:
            return None
        except torch.OutOfMemoryError as error:
            raise OrcaError(f"a layer doesn't fit in the memory of {self.device}; try --device cpu") from error
        except (RuntimeError, LookupError) as error:
            model_type = self.model.config.model_type
            raise OrcaError(f"transformers' {model_type} fails when run a layer at a time: {error!r}") from error


def rows_of(state: State, rows: slice) -> State:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[rows], state)


def _concatenate(*tensors: Any) -> torch.Tensor | None:
    """The same part of several states, which may be None in all of them."""
    if tensors[0] is None or len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors)


@contextmanager
def _observing(seen: dict[Linear, list[Seen]], mask: torch.Tensor) -> Iterator[None]:
    """Adds to `seen` what each of its matrices is given. `mask` says which tokens count."""

    def observe(linear: Linear, inputs: torch.Tensor, tokens: torch.Tensor | None, shares: torch.Tensor | None) -> None:
        rows = inputs.reshape(-1, inputs.shape[-1])
        if tokens is not None and shares is not None:
            counts = shares.float() * mask[tokens]
        elif len(rows) % len(mask) == 0:  # A matrix that runs once a head sees several rows a token.
            counts = mask.float().repeat_interleave(len(rows) // len(mask))
        else:  # Its rows can't be matched to tokens.
            counts = torch.ones(len(rows), device=rows.device)
        seen[linear].append(Seen(rows, counts))

    for linear in seen:
        linear.observer = observe
    try:
        yield
    finally:
        for linear in seen:
            linear.observer = None
