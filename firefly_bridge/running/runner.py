"""Carrying many candidates through each decoder layer while it is loaded.

Nothing here knows an architecture. To run one layer, the model's own forward pass is called with the layers
before it answering from a saved state, and is stopped once that layer has run.
"""

from collections import Counter, defaultdict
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
from orcasaq.source.checkpoint import open_checkpoint

from ..texts import BATCH_TOKENS, Batch
from .modules import Linear
from .sites import Loaded, Site, bind_sites
from .skeleton import hollow_model, largest_layer, load_tokenizer, pick_device, pick_dtype
from .variants import SOURCE, Candidate, Variant

State = Any  # Whatever a decoder layer returns: a tensor, or a tuple that starts with one.
SPARE_BYTES = 1 << 30  # Variants that are needed again are kept, not recomputed, if a layer is under this.
RESIDENT_BYTES = 4 << 30


class Seen(NamedTuple):
    """Rows that went into a matrix, and how much each counts: 0 for padding, else the router's weight or 1."""

    rows: torch.Tensor
    shares: torch.Tensor


class _Stop(Exception):
    pass


class Runner:
    def __init__(self, layout: Layout, device: str = "auto", dtype: str = "auto") -> None:
        transformers.logging.set_verbosity_error()
        self.layout, self.device, self.dtype = layout, pick_device(device), pick_dtype(dtype, layout)
        self.model = hollow_model(layout.source, self.dtype, self.device)
        self.sites = bind_sites(self.model, layout, self.dtype, self.device)
        self.layers = list(self.model.get_decoder().layers)
        self.layer_sites = [[site for site in self.sites if site.tensor.layer == n] for n in range(len(self.layers))]
        self.outer_sites = [site for site in self.sites if site.tensor.layer is None]
        self._forwards = [layer.forward for layer in self.layers]
        self._held: dict[Site, Variant] = {}
        self._outer: dict[Site, dict[Variant, list[Loaded]]] = {}
        self._in_place_of_layers: Callable[..., Any]
        for number, layer in enumerate(self.layers):
            layer.forward = partial(self._layer, number)

    @classmethod
    def open(
        cls, source: str | Path, device: str = "auto", dtype: str = "auto", revision: str | None = None
    ) -> "Runner":
        checkpoint = open_checkpoint(source, revision)
        return cls(Layout(checkpoint, find_family(checkpoint.config["model_type"])), device, dtype)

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
        """Each candidate's state after the last layer, for each batch. Candidates share work until they differ."""
        states: list[list[State]] = [[None] * len(batches)] * len(candidates)
        for number, sites in enumerate(self.layer_sites):
            sites = sites if number else sites + self.outer_sites
            groups: dict[tuple[Variant, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
            for index, candidate in enumerate(candidates):
                groups[tuple(candidate.get(site, SOURCE) for site in sites)][id(states[index])].append(index)
            for sharers in self._holding_each(sites, groups):
                # A shared prefix runs alone, so that its last bits don't depend on what else is being measured.
                shared = [[indices] for indices in sharers.values() if len(indices) > 1]
                for together in (*shared, [indices for indices in sharers.values() if len(indices) == 1]):
                    advanced = self._advance(number, [states[indices[0]] for indices in together], batches)
                    for indices, state in zip(together, advanced):
                        for index in indices:
                            states[index] = state
            self._release(self.layer_sites[number])
            tick()
        return states

    @torch.no_grad()
    def finish(self, candidate: Candidate, state: State, batch: Batch, logits: bool) -> tuple[torch.Tensor, Any]:
        """The final norm's output and, if asked for, the logits."""
        for site in self.outer_sites:  # The source's head is kept, with one other, as they take turns.
            variant, kept = candidate.get(site, SOURCE), self._outer.setdefault(site, {})
            if variant not in kept and variant != SOURCE:
                self._outer[site] = kept = {SOURCE: kept[SOURCE]} if SOURCE in kept else {}
            if values := self._swap(site, variant, kept.get(variant)):
                kept[variant] = values
        self._in_place_of_layers = lambda *_, **__: state
        hidden = []

        def at_head(_: Any, inputs: tuple[torch.Tensor]) -> None:
            hidden.append(inputs[0])
            if not logits:
                raise _Stop

        with self.model.get_output_embeddings().register_forward_pre_hook(at_head):
            output = self._forward(batch, 1)
        return hidden[0], output.logits if logits else None

    @torch.no_grad()
    def activations(
        self, batches: Sequence[Batch], watched: Callable[[Site], bool]
    ) -> Iterator[tuple[list[Site], dict[Linear, list[Seen]]]]:
        """For each layer of the source in turn, while it is loaded: its watched sites, and what their matrices saw."""
        states: list[State] = [None] * len(batches)
        self._hold(self.outer_sites, {})
        for number, all_sites in enumerate(self.layer_sites):
            sites = list(filter(watched, all_sites))
            seen: dict[Linear, list[Seen]] = {linear: [] for site in sites for linear in site.linears}
            self._hold(all_sites, {})
            for index, batch in enumerate(batches):
                for linear in seen:
                    linear.observer = partial(_observe, seen, batch.mask.flatten().to(self.device))
                states[index] = self._run_layer(number, states[index], batch, 1)
            for linear in seen:
                linear.observer = None
            yield sites, seen
            seen.clear()
            self._release(all_sites)

    @contextmanager
    def whole(self, candidate: Candidate) -> Iterator[Any]:
        """The candidate as an ordinary model to call. A large one loads each layer as it is reached."""
        resident = sum(tensor.size for tensor in self.layout.tensors) * self.dtype.itemsize <= RESIDENT_BYTES

        def streamed(number: int, *args: Any, **kwargs: Any) -> State:
            self._hold(self.layer_sites[number], candidate)
            output = self._forwards[number](*args, **kwargs)
            self._release([] if resident else self.layer_sites[number])
            return output

        with torch.no_grad():
            self._hold(self.outer_sites, candidate)
            self._in_place_of_layers = streamed
            yield self.model

    def _layer(self, number: int, *args: Any, **kwargs: Any) -> State:
        return self._in_place_of_layers(number, *args, **kwargs)

    def _advance(self, number: int, states: list[list[State]], batches: Sequence[Batch]) -> list[list[State]]:
        advanced: list[list[State]] = [[] for _ in states]
        for index, batch in enumerate(batches):
            step, rows = max(1, BATCH_TOKENS // batch.ids.numel()), len(batch.ids)
            for start in range(0, len(states), step):  # Small batches of several candidates run as one.
                parts = [state[index] for state in states[start : start + step]]
                joined = tree_map(lambda *xs: xs[0] if xs[0] is None or len(xs) == 1 else torch.cat(xs), *parts)
                output = self._run_layer(number, joined, batch, len(parts))
                for n in range(len(parts)):
                    advanced[start + n].append(rows_of(output, slice(n * rows, (n + 1) * rows)))
        return advanced

    def _run_layer(self, wanted: int, state: State, batch: Batch, copies: int) -> State:
        outputs = []

        def only_wanted(number: int, *args: Any, **kwargs: Any) -> State:
            if number < wanted:
                return state
            outputs.append(self._forwards[number](*args, **kwargs))
            raise _Stop

        self._in_place_of_layers = only_wanted
        self._forward(batch, copies)
        return outputs.pop()

    def _forward(self, batch: Batch, copies: int) -> Any:
        try:
            return self.model(**batch.inputs(self.device, copies))
        except _Stop:
            return None
        except torch.OutOfMemoryError as error:
            raise OrcaError(f"a layer doesn't fit in the memory of {self.device}; try --device cpu") from error
        except (RuntimeError, LookupError) as error:
            kind = self.model.config.model_type
            raise OrcaError(f"transformers' {kind} fails when run a layer at a time: {error!r}") from error

    def _holding_each(self, sites: list[Site], groups: dict[tuple[Variant, ...], Any]) -> Iterator[Any]:
        roomy = largest_layer(self.layout) * self.dtype.itemsize <= SPARE_BYTES
        uses = Counter(pair for choice in groups for pair in zip(sites, choice))
        spare: dict[tuple[Site, Variant], list[Loaded]] = {}
        for choice, group in groups.items():
            for pair in zip(sites, choice):
                uses[pair] -= 1
                values = self._swap(*pair, spare.pop(pair, None))
                if roomy and uses[pair] and values:
                    spare[pair] = values
            yield group

    def _hold(self, sites: list[Site], candidate: Candidate) -> None:
        for site in sites:
            self._swap(site, candidate.get(site, SOURCE), None)

    def _swap(self, site: Site, variant: Variant, values: list[Loaded] | None) -> list[Loaded] | None:
        if self._held.get(site) != variant:
            self._release([site])  # First, so that the old and new weights are never both in memory.
            values = values or variant.load(site, self.layout)
            site.install(values)
            self._held[site] = variant
        return values

    def _release(self, sites: list[Site]) -> None:
        for site in sites:
            if self._held.pop(site, None):
                site.install(None)


def rows_of(state: State, rows: slice) -> State:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[rows], state)


def _observe(
    seen: dict[Linear, list[Seen]], mask: torch.Tensor, linear: Linear, inputs: torch.Tensor, tokens: Any, shares: Any
) -> None:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if tokens is not None:
        shares = shares.float() * mask[tokens]
    else:  # A matrix that runs once a head sees several rows a token.
        shares = (
            mask.float().repeat_interleave(len(rows) // len(mask))
            if len(rows) % len(mask) == 0
            else torch.ones(len(rows), device=rows.device)
        )
    seen[linear].append(Seen(rows, shares))
