"""Running a part of transformers' model: one layer, half of one, or what follows the last.

Nothing here knows an architecture. The model's own forward pass is called, with the layers before the wanted one
answering from a saved state, and is stopped once that one has run.
"""

import re
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from orcasaq.errors import OrcaError

from ..texts import Batch
from .branches import Run, State
from .budget import Workspace
from .experts import ExpertCall
from .places import Places
from .skeleton import is_looped, layers_of
from .tables import Table

_MIXER = re.compile(r"Attention|Attn|Mamba|Delta|MLA")
_DELTA_ATTENTION = "chunk_kimi_delta_attention"
_DELTA_CHUNK = 8


class _Stop(Exception):
    """Ends a forward pass that has given what was wanted."""


@dataclass
class Pause:
    """A pass that has reached a layer's experts. They are streamed, so it waits for all of them with the others."""

    call: ExpertCall
    state: State  # What it started from, with what it has added to the shared dicts so far.
    mixed: dict[nn.Module, Any] = field(default_factory=dict)  # Attention's outputs, which aren't computed again.


class Stepper:
    """A turn is one run of a layer. Turns are numbered as the layers are, unless the model loops over some."""

    def __init__(self, model: Any, places: Places, workspace: Workspace) -> None:
        self._model = model
        self._turns = places.turns
        self.keeps_outputs = is_looped(model)
        self._workspace = workspace
        self._layers = layers_of(model)
        self._mixers = [list(_mixers_in(layer)) for layer in self._layers]
        # Whenever the model calls a layer, it gets `in_place_of_layers`, which each way of running sets.
        self.real_forwards = [_with_short_chunks(layer) for layer in self._layers]
        self.in_place_of_layers: Callable[..., Any]
        for number, layer in enumerate(self._layers):
            layer.forward = partial(self._intercept, number)

    def ids_for(self, table: Table, turn: int, run: Run) -> Tensor:
        """Run a layer up to its lookup table."""
        asked = []

        def note(ids: Tensor) -> Tensor:
            asked.append(ids)
            raise _Stop

        table.handler = note
        self._run_layer(turn, run.stacked_state(), run)
        return asked[0]

    def begin(self, turn: int, run: Run) -> State | Pause:
        """Run a layer up to its experts, or all of it if it has none."""
        layer = self._turns[turn]
        state = run.stacked_state()
        if not layer.routed:
            return self._run_layer(turn, state, run)
        experts = layer.experts
        calls = []
        mixed = {}

        def wait(inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            calls.append(ExpertCall(inputs, chosen, shares, experts.count, self._workspace))
            raise _Stop

        def keep(mixer: nn.Module, _: Any, output: Any) -> None:
            mixed[mixer] = self._workspace.park(tree_map_only(Tensor, Tensor.clone, output))  # It may be added to.

        experts.handler = wait
        with ExitStack() as hooks:
            hooks.callback(delattr, experts, "handler")
            for mixer in self._mixers[layer.number]:
                hooks.enter_context(mixer.register_forward_hook(keep))
            reached = self._run_layer(turn, state, run)
        if not calls:
            return reached
        return Pause(calls[0], reached._replace(output=state.output), mixed)

    def resume(self, turn: int, pause: Pause, run: Run) -> State:
        """Run the layer again, now that its experts' answer is known."""
        experts = self._turns[turn].experts
        experts.handler = lambda *_: self._workspace.fetch(pause.call.outputs)
        with ExitStack() as stand_ins:
            stand_ins.callback(delattr, experts, "handler")  # Or each layer would hold on to its last pause.
            for mixer, output in pause.mixed.items():
                stand_ins.enter_context(_answering(mixer, self._workspace.fetch(output)))
            return self._run_layer(turn, pause.state, run)

    def finish(self, state: State, batch: Batch, logits: bool) -> tuple[Tensor, Any]:
        """From the last layer's state: the final norm's output and, if asked for, the logits."""
        state = self._workspace.fetch(state)
        outputs = _replayed(state)
        self.in_place_of_layers = lambda *_, **__: next(outputs)
        return self._run_head(state, batch, logits)

    def refuse_unless_chained(self, state: State, batch: Batch) -> None:
        """A state holds one layer's output, so each layer must run once, on nothing older than the one before it.

        All but the last two answer with NaN here, and none of that may reach the last layer or the head.
        """
        if self.keeps_outputs:
            return
        state = self._workspace.fetch(state)
        poisoned = tree_map_only(Tensor, _as_nan, state.output)
        depth = len(self._layers)
        called = []
        last_inputs: list[Any] = []

        def answer(number: int, *args: Any, **kwargs: Any) -> Any:
            called.append(number)
            last_inputs[:] = tree_leaves((args, kwargs))
            return poisoned if number < depth - 2 else state.output

        self.in_place_of_layers = answer
        head_input, _ = self._run_head(state, batch, logits=False)
        is_reached = _has_nan([head_input, *last_inputs]) and not _has_nan(tree_leaves(state.output))
        if is_reached or called != list(range(depth)):
            raise OrcaError(
                f"transformers' {self._model.config.model_type} repeats layers, or keeps their outputs for later ones, "
                "so it can't be run a layer at a time"
            )

    def _run_head(self, state: State, batch: Batch, logits: bool) -> tuple[Tensor, Any]:
        head_inputs = []

        def before_head(_: Any, inputs: tuple[Tensor]) -> None:
            head_inputs.append(inputs[0])
            if not logits:
                raise _Stop

        with (
            self._model.get_output_embeddings().register_forward_pre_hook(before_head),
            _answering(self._model.get_input_embeddings(), state.embedded),
        ):
            output = self._forward(batch, copies=1)
        return head_inputs[0], output.logits if logits else None

    def _intercept(self, number: int, *args: Any, **kwargs: Any) -> Any:
        return self.in_place_of_layers(number, *args, **kwargs)

    def _run_layer(self, wanted_turn: int, parked: State, run: Run) -> State:
        """Its output is None if the layer was stopped."""
        state = self._workspace.fetch(parked)
        shared = dict(state.shared or {})
        replayed = list(islice(_replayed(state), wanted_turn))
        outputs = []

        def run_only_wanted(number: int, *args: Any, **kwargs: Any) -> Any:
            if replayed:
                return replayed.pop(0)
            with _sharing(kwargs, shared):
                outputs.append(self.real_forwards[number](*args, **kwargs))
            raise _Stop

        self.in_place_of_layers = run_only_wanted
        with _answering(self._model.get_input_embeddings(), state.embedded):
            self._forward(run.batch, len(run.branches))
        return parked._replace(output=outputs.pop() if outputs else None, shared=shared)

    def _forward(self, batch: Batch, copies: int) -> Any:
        """The model's output, or None if it was stopped."""
        try:
            return self._model(**batch.inputs(self._workspace.device, copies))
        except _Stop:
            return None
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError) as error:
            model_type = self._model.config.model_type
            raise OrcaError(f"transformers' {model_type} fails when run a layer at a time: {error!r}") from error


def _replayed(state: State) -> Iterator[Any]:
    """What each earlier turn answers. Where only the last output is kept, the model needs no other."""
    return chain(state.earlier, repeat(state.output))


def _with_short_chunks(layer: nn.Module) -> Callable[..., Any]:
    """Its forward. transformers' Kimi delta attention takes 6 MB a token in GLM, in its own chunks of 64."""
    forward = layer.forward
    code = sys.modules[type(layer).__module__]
    attend = getattr(code, _DELTA_ATTENTION, None)
    if attend is None:
        return forward

    def run(*args: Any, **kwargs: Any) -> Any:
        setattr(code, _DELTA_ATTENTION, partial(attend, chunk_size=_DELTA_CHUNK))
        try:
            return forward(*args, **kwargs)
        finally:
            setattr(code, _DELTA_ATTENTION, attend)

    return run


def _as_nan(tensor: Tensor) -> Tensor:
    return tensor * torch.nan if tensor.is_floating_point() else tensor


def _has_nan(values: list[Any]) -> bool:
    return any(value.isnan().any() for value in values if isinstance(value, Tensor))


def _mixers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that mix tokens."""
    for child in module.children():
        if _MIXER.search(type(child).__name__):
            yield child
        else:
            yield from _mixers_in(child)


@contextmanager
def _answering(module: nn.Module, output: Any) -> Iterator[None]:
    """The module gives this, and doesn't run. Each call gets a copy, as a model may change it in place."""
    vars(module)["forward"] = lambda *_, **__: tree_map_only(Tensor, Tensor.clone, output)
    try:
        yield
    finally:
        del vars(module)["forward"]


@contextmanager
def _sharing(arguments: dict[str, Any], shared: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Gemma 4's layers hand keys and values on in a dict that the model makes anew for each pass."""
    dicts = {name: value for name, value in arguments.items() if isinstance(value, MutableMapping)}
    given = {name: dict(value) for name, value in dicts.items()}
    for name, value in dicts.items():
        value.update(shared.get(name, {}))
    try:
        yield
    finally:
        for name, value in dicts.items():
            if added := {key: item for key, item in value.items() if item is not given[name].get(key)}:
                shared[name] = added
