"""The layer stream: many candidates go through each decoder layer while it is loaded, once for all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from orcasaq.errors import OrcaError
from orcasaq.planning.families.family import find_family
from orcasaq.planning.layout import Layout
from orcasaq.planning.tracing.tracer import find_layout
from orcasaq.source.checkpoint import open_checkpoint

from ..environment import prepare_torch
from ..texts import Batch
from .binding import bind_sites, warning_of_unused
from .bookmark import Bookmark
from .branches import Branch, Run, State, Trial, first_branches, runs_of, split, states_by_candidate
from .budget import Budget, Workspace
from .decoding import decoder_for
from .holdings import Holdings
from .loading import Loader, Parcel
from .places import Layer, Places
from .sites import Site
from .skeleton import hollow_model, language_model_of, layers_of, load_tokenizer, pick_device, pick_dtype
from .stepping import Stepper
from .turns import Turn
from .variants import SOURCE, Candidate
from .watching import Watch, Watched, Watcher, seen_by_one

_NO_WATCH: Watch[Any] = Watch((), lambda *_: None)


class Runner:
    """transformers' model for a release, with the weights of part of one layer in memory at a time.

    `sweep` and then `finish` measure many candidates at once, and `watch` shows what each matrix of the source sees.
    """

    def __init__(self, layout: Layout, device: str = "auto", dtype: str = "auto") -> None:
        prepare_torch()
        transformers.logging.set_verbosity_error()
        self.layout = layout
        self.device = pick_device(device)
        self.dtype = pick_dtype(dtype)
        self.budget = Budget.of(self.device)
        whole = hollow_model(layout.source, self.dtype, self.device)
        self.model = language_model_of(whole)
        self.layers = layers_of(self.model)
        self.sites = bind_sites(whole, layout, self.dtype, self.device)
        self.warning = warning_of_unused(self.sites, layout)
        stack_weights = self.budget.stack_bytes // torch.float32.itemsize
        self.places = Places(self.model, self.sites, stack_weights)
        self.places.refuse_layers_over(self.budget.memory, self.dtype)
        self.loader = Loader(layout, decoder_for(self.device, self.dtype, stack_weights), self.budget.ahead_bytes)
        self.workspace = Workspace(self.device, self.budget.state_bytes)
        self.stepper = Stepper(self.model, self.places, self.workspace)
        self._holdings = Holdings()

    @classmethod
    def open(cls, source: str | Path, device: str = "auto", dtype: str = "auto", revision: str | None = None) -> Runner:
        checkpoint = open_checkpoint(source, revision)
        family = find_family(checkpoint.config["model_type"])
        return cls(find_layout(checkpoint, family), device, dtype)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.layout.source)

    @property
    def heads_at_once(self) -> int:
        """How many variants of the head `finish` keeps decoded beside the source's."""
        return max(1, self.budget.head_bytes // (self.places.head.tensor.size * self.dtype.itemsize))

    def sweep(
        self,
        trials: Sequence[Trial],
        logits: bool = True,
        tick: Callable[[], Any] = lambda: None,
        bookmark: Bookmark | None = None,
    ) -> list[list[list[State]]]:
        """The state after the last layer, by trial, candidate and batch. `tick` is called after each layer."""
        branches = first_branches(trials)
        for _ in self._stream(trials, branches, _NO_WATCH, logits, tick, bookmark):
            pass
        return [states_by_candidate(branches, number) for number in range(len(trials))]

    def watch[W: Watcher](
        self, batches: Sequence[Batch], watch: Watch[W], tick: Callable[[], Any] = lambda: None
    ) -> Iterator[Watched[W]]:
        """Run the source, and yield each watched matrix while it is loaded. They come layer by layer."""
        trials = [Trial([{}], batches)]
        branches = first_branches(trials)
        head = self.places.head
        yield from self._stream(trials, branches, watch, head in watch.sites, tick, None)
        if head in watch.sites:
            watcher = watch.make_watcher(head, range(1))
            for state, batch in zip(branches[0].states, batches):
                inputs, _ = self.finish({}, state, batch, logits=False)
                watcher.add(seen_by_one(inputs, batch.mask.flatten().to(self.device)))
            yield Watched(range(1), watcher, {head: self._holdings.source_weight(head)[None]})
        self.release()

    @torch.no_grad()
    def finish(self, candidate: Candidate, state: State, batch: Batch, logits: bool) -> tuple[Tensor, Any]:
        """From a state that the last `sweep` gave: the final norm's output and, if asked for, the logits."""
        with self.explaining_memory():
            self._holdings.install(self.places.always, candidate)
            if logits:
                self._holdings.install_in_turn(self.places.head, candidate, self.heads_at_once)
            return self.stepper.finish(state, batch, logits)

    def release(self) -> None:
        """Free every weight."""
        self._holdings.release(self.sites)
        for site in self.sites:
            site.clear()

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise OrcaError(f"{self.device} ran out of memory; try a shorter --window, or --device cpu") from error

    @torch.no_grad()
    def _stream[W: Watcher](
        self,
        trials: Sequence[Trial],
        branches: list[Branch],
        watch: Watch[W],
        with_head: bool,
        tick: Callable[[], Any],
        bookmark: Bookmark | None,
    ) -> Iterator[Watched[W]]:
        """The one loop over layers. It leaves the last layer's branches in `branches`."""
        first_turn = 0
        if bookmark and (saved := bookmark.load()):
            first_turn, branches[:] = saved
        places = self.places
        self.release()
        parcels = self._parcels(trials, places.turns[first_turn:], with_head)
        parcels_in_a_layer = 1 + max(len(layer.stacks) for layer in places.layers)
        with closing(self.loader.stream(parcels, parcels_in_a_layer)) as deliveries, self.explaining_memory():
            self._holdings.receive(next(deliveries))
            if first_turn == 0:
                self._embed(trials, branches)
            free = self._holdings.put_aside if places.is_tied else self._holdings.release
            free([places.embedding])
            for number, layer in enumerate(places.turns):
                if number >= first_turn:
                    yield from self._turn(number, watch).take(self._runs(layer, trials, branches), deliveries)
                    if number == 0:
                        self.stepper.refuse_unless_chained(branches[0].states[0], trials[branches[0].trial].batches[0])
                    if bookmark:
                        bookmark.save_if_due(number + 1, branches)
                tick()
            for delivery in deliveries:
                self._holdings.receive(delivery)

    def _parcels(self, trials: Sequence[Trial], layers: Sequence[Layer], with_head: bool) -> Iterator[Parcel]:
        """In the order in which they are needed."""
        candidates = [candidate for trial in trials for candidate in trial.candidates]

        def parcel(sites: Sequence[Site], stack: range | None = None) -> Parcel:
            variants = {site: list(dict.fromkeys(each.get(site, SOURCE) for each in candidates)) for site in sites}
            return Parcel(variants, stack)

        yield parcel([self.places.embedding, *self.places.always])
        for layer in layers:
            yield parcel(layer.resident)
            for shard in layer.shards:
                yield parcel([shard])
            for stack in layer.stacks:
                yield parcel(layer.routed, stack)
        if with_head and not self.places.is_tied:
            yield parcel([self.places.head])

    def _embed(self, trials: Sequence[Trial], branches: list[Branch]) -> None:
        """Each state keeps the embedding's output, so the table itself can go."""
        sites = [self.places.embedding, *self.places.always]  # Inkling's embedding holds a norm.
        groups = split(branches, trials, sites)
        branches[:] = [branch for alike in groups for branch in alike]
        for branch in branches:
            candidates, batches = trials[branch.trial]
            self._holdings.install(sites, candidates[branch.candidates[0]])
            outputs = (self.model.get_input_embeddings()(batch.ids.to(self.device)) for batch in batches)
            branch.states = [State(embedded=self.workspace.park(output)) for output in outputs]

    def _runs(self, layer: Layer, trials: Sequence[Trial], branches: list[Branch]) -> list[Run]:
        """It parts the branches whose candidates differ in this layer."""
        groups = split(branches, trials, [*layer.resident, *self.places.always, *layer.shards, *layer.routed])
        branches[:] = [branch for alike in groups for branch in alike]
        return [run for alike in groups for run in runs_of(alike, trials, self.budget.run_tokens)]

    def _turn[W: Watcher](self, number: int, watch: Watch[W]) -> Turn[W]:
        """A layer that runs several times is watched the last time."""
        layer = self.places.turns[number]
        runs_again = any(later is layer for later in self.places.turns[number + 1 :])
        return Turn(
            number=number,
            layer=layer,
            always=self.places.always,
            stepper=self.stepper,
            holdings=self._holdings,
            workspace=self.workspace,
            watch=_NO_WATCH if runs_again else watch,
        )
