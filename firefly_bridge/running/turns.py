"""One layer's turn in the stream: every run goes up to the experts, each stack of those serves all, and they go on."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .branches import Run, State
from .budget import Workspace
from .holdings import Holdings
from .loading import Delivery
from .places import Layer
from .sites import Site
from .stepping import Pause, Stepper
from .tables import Rows
from .variants import SOURCE, Variant
from .watching import LinearWatch, StackWatch, Traffic, Watch, Watched, Watcher


@dataclass(kw_only=True)
class Turn[W: Watcher]:
    number: int  # The layer's, unless the model loops over some.
    layer: Layer
    always: Sequence[Site]
    stepper: Stepper
    holdings: Holdings
    workspace: Workspace
    watch: Watch[W]
    _rows: dict[tuple[Site, Variant], Rows] = field(default_factory=dict)
    _paused: list[tuple[Run, Pause]] = field(default_factory=list)

    def take(self, runs: Sequence[Run], deliveries: Iterator[Delivery]) -> Iterator[Watched[W]]:
        """Runs with the same weights come together. Each one's branches are left with the layer's output."""
        self.holdings.receive(next(deliveries))
        if self.layer.shards:
            self._gather_rows(runs, deliveries)
        linears = LinearWatch(self.watch, self.layer.resident)
        for run in runs:
            self._install(run)
            with self._observing(linears, run, is_resumed=False):
                self._begin(run)
        for stack in self.layer.stacks:
            self.holdings.receive(next(deliveries))
            yield from self._run_stack(stack)
            self.holdings.release(self.layer.routed)
        while self._paused:
            run, pause = self._paused.pop()  # The last first, as its weights are in place.
            self._install(run)
            with self._observing(linears, run, is_resumed=True):
                self._resume(run, pause)
        self._rows.clear()
        yield from linears.results(self.holdings.source_weight)
        self.holdings.release(self.layer.resident)

    def _gather_rows(self, runs: Sequence[Run], deliveries: Iterator[Delivery]) -> None:
        """Of the layer's table, only what the text looks up is kept."""
        looked_up = []
        for run in runs:
            self._install(run)
            looked_up.append(self.stepper.ids_for(self.layer.table, self.number, run).unique())
        wanted = torch.cat(looked_up).unique()
        for _ in self.layer.shards:
            for (site, variant), weights in next(deliveries).items():
                assert site.shard
                rows = site.shard.rows_among(wanted, weights()[0].weight)
                self._rows[site, variant] = rows._replace(values=self.workspace.park(rows.values))

    def _install(self, run: Run) -> None:
        self.holdings.install([*self.layer.resident, *self.always], run.candidate)
        if self._rows:
            table = self.layer.table
            keys = [(site, run.candidate.get(site, SOURCE)) for site in self.layer.shards]
            rows = self._rows
            table.handler = lambda ids: table.look_up(ids, (rows[key] for key in keys))

    def _begin(self, run: Run) -> None:
        reached = self.stepper.begin(self.number, run)
        if isinstance(reached, State):
            self._keep(run, reached)
            return
        reached.state = self.workspace.park(reached.state.of_the_layer())
        if not self.stepper.keeps_outputs:  # The pause holds what the run will start from again.
            for branch in run.branches:
                branch.states[run.batch_number] = State().after(branch.states[run.batch_number])
        self._paused.append((run, reached))

    def _resume(self, run: Run, pause: Pause) -> None:
        pause.state = pause.state.after(run.stacked_state())
        self._keep(run, self.stepper.resume(self.number, pause, run))

    def _keep(self, run: Run, state: State) -> None:
        for branch, its_state in run.shares_of(state.of_the_layer()):
            before = branch.states[run.batch_number]
            if self.stepper.keeps_outputs and self.number > 0:
                before = before._replace(earlier=(*before.earlier, before.output))
            branch.states[run.batch_number] = self.workspace.park(its_state).after(before)

    def _run_stack(self, stack: range) -> Iterator[Watched[W]]:
        routed = self.layer.routed
        stack_watch = StackWatch(self.watch, routed, stack)
        by_choice: dict[tuple[Variant | None, ...], list[tuple[Run, Pause]]] = {}
        for run, pause in self._paused:
            by_choice.setdefault(tuple(run.candidate.get(site) for site in routed), []).append((run, pause))
        for alike in by_choice.values():
            for run, pause in alike:
                observer = stack_watch.observer(self._mask(run)) if self.watch.sites else None
                values = [self.holdings.values(site, run.candidate) for site in routed]
                self.layer.run_experts(pause.call, stack, values, observer)
                del values  # Or it would stay beside the next variant.
        if self.watch.sites:
            calls = [(pause.call, self._mask(run)) for run, pause in self._paused]
            traffic = Traffic(self.layer, stack, calls, self.holdings.source_weight)
            yield from stack_watch.results(traffic)

    def _observing(self, linears: LinearWatch[W], run: Run, is_resumed: bool) -> AbstractContextManager[None]:
        return linears.observing(self._mask(run), is_resumed) if self.watch.sites else nullcontext()

    def _mask(self, run: Run) -> Tensor:
        return run.batch.mask.flatten().to(self.workspace.device)
