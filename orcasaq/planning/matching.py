"""Finding the tensors that a rule selects, in time that follows what it matches and not the size of the model."""

import fnmatch
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from .layout import Layout
from .policy import Rule, layer_range
from .tensors import ModelTensor

Tensors = set[ModelTensor]

_WILDCARD = re.compile(r"[*?\[]")
_CHARACTER_CLASS = re.compile(r"\[!?+.[^\]]*\]")
_GRAM = 4  # Globs are looked up by runs of this many plain characters.


class TensorIndex:
    """A model's tensors, by each thing that a rule can select on."""

    def __init__(self, tensors: Iterable[ModelTensor], layout: Layout) -> None:
        self._all = set(tensors)
        self._depth = layout.depth
        self._by_kind: dict[tuple[str, str | None], Tensors] = defaultdict(set)
        self._by_layer: dict[int, Tensors] = defaultdict(set)
        for tensor in self._all:
            self._by_kind[tensor.role, tensor.projection].add(tensor)
            if tensor is layout.head:  # It may be an embedding too.
                self._by_kind["head", None].add(tensor)
            if tensor.layer is not None:
                self._by_layer[tensor.layer].add(tensor)
        self._layers = sorted(self._by_layer)
        self._of_kinds: dict[tuple[tuple[str, ...], tuple[str, ...]], Tensors] = {}
        self._of_pattern: dict[str, Tensors] = {}
        self._by_ending: dict[str, Tensors] = defaultdict(set)
        self._by_gram: dict[str, Tensors] = defaultdict(set)

    def matching(self, rule: Rule) -> Tensors:
        selected = [self._in_roles(rule.role, rule.projection)]
        if rule.layers:
            selected.append(_union(list(map(self.in_layers, rule.layers))))
        if rule.pattern:
            selected.append(_union(list(map(self.named, rule.pattern))))
        return set.intersection(*sorted(selected, key=len))

    def has_any(self, roles: tuple[str, ...]) -> bool:
        return bool(self._in_roles(roles, ()))

    def in_layers(self, text: str) -> Tensors:
        wanted = layer_range(text, self._depth)
        first = bisect_left(self._layers, wanted.start)
        stop = bisect_left(self._layers, wanted.stop)
        return _union([self._by_layer[layer] for layer in self._layers[first:stop]])

    def named(self, pattern: str) -> Tensors:
        """Patterns are globs on the end of the runtime's module path, or of the name in the release."""
        if pattern not in self._of_pattern:
            find = self._matching_glob if _WILDCARD.search(pattern) else self._ending_with
            self._of_pattern[pattern] = find(pattern)
        return self._of_pattern[pattern]

    def _in_roles(self, roles: tuple[str, ...], projections: tuple[str, ...]) -> Tensors:
        if (roles, projections) not in self._of_kinds:
            found = set()
            for (role, projection), tensors in self._by_kind.items():
                if (not roles or role in roles) and (not projections or projection in projections):
                    found |= tensors
            self._of_kinds[roles, projections] = found
        return self._of_kinds[roles, projections]

    def _ending_with(self, ending: str) -> Tensors:
        if not self._by_ending:
            for tensor in self._all:
                for its_ending in _endings(tensor):
                    self._by_ending[its_ending].add(tensor)
        return self._by_ending.get(ending, set())

    def _matching_glob(self, glob: str) -> Tensors:
        if not self._by_gram:
            for tensor in self._all:
                for gram in _grams(" ".join(_names(tensor))):
                    self._by_gram[gram].add(tensor)
        candidates = [self._all]
        for plain_run in _WILDCARD.split(_CHARACTER_CLASS.sub("?", glob)):
            candidates += [self._by_gram.get(gram, set()) for gram in _grams(plain_run)]
        is_match = re.compile(fnmatch.translate(glob)).match
        likely = set.intersection(*sorted(candidates, key=len))
        return {tensor for tensor in likely if any(map(is_match, _endings(tensor)))}


def _names(tensor: ModelTensor) -> set[str]:
    source = tensor.sources[0].replace(".experts.0.", ".experts.N.")  # It stands for them all.
    names = {tensor.path, tensor.name, source, source.removesuffix(".weight")}
    if tensor.leaf == "kv_b_proj":  # A policy may name the halves that another runtime splits it into.
        names.update(tensor.path.replace("kv_b_proj", half) for half in ("embed_q", "unembed_out"))
    return names


def _endings(tensor: ModelTensor) -> set[str]:
    """Each of its names, from each of their dots on."""
    endings = set()
    for name in _names(tensor):
        while name:
            endings.add(name)
            name = name.partition(".")[2]
    return endings


def _grams(text: str) -> set[str]:
    return {text[start : start + _GRAM] for start in range(len(text) - _GRAM + 1)}


def _union(sets: list[Tensors]) -> Tensors:
    return sets[0] if len(sets) == 1 else set().union(*sets)
