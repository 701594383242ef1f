"""Random chains of reshapes, transposes, slices and joins, followed without data and compared with numpy."""

import random
from math import prod

import numpy as np
import pytest

from orcasaq.formats.safetensors import Stored
from orcasaq.planning.tracing.trace import Node, Untraceable
from orcasaq.planning.tracing.views import as_slabs, follow
from orcasaq.source.encodings.weight import Weight
from orcasaq.source.formulas import Formula
from orcasaq.source.slabs import Slab

SHAPE = (4, 6, 8)
SIZE = prod(SHAPE)
FILE = np.arange(2 * SIZE, dtype=np.float32)
WEIGHTS = {name: Weight.plain(Stored(name, "F32", SHAPE, "file", 4 * SIZE * n)) for n, name in enumerate("ab")}


def read(span):
    return FILE.tobytes()[span.start : span.stop]


def step(op, values, argument, *inputs):
    return Node(op=op, shape=values.shape, dtype="F32", argument=argument, inputs=inputs), values


def weight(name):
    return step("Input", WEIGHTS[name].stored.array(read).reshape(SHAPE), name)


def change(choose, node, values):
    op = choose.choice(["Reshape", "Transpose", "Slice"])
    if op == "Transpose":
        order = choose.sample(range(values.ndim), values.ndim)
        return step(op, values.transpose(order), order, node)
    if op == "Reshape":
        shape = [values.size]
        for _ in range(choose.randint(1, 3)):
            divisor = choose.choice([n for n in range(1, shape[-1] + 1) if shape[-1] % n == 0])
            shape[-1:] = [divisor, shape[-1] // divisor]
        return step(op, values.reshape(shape), None, node)
    picks = [slice(0, None, 1)] * values.ndim
    axis = choose.randrange(values.ndim)
    start = choose.randrange(values.shape[axis])
    picks[axis] = slice(start, choose.randint(start + 1, values.shape[axis]), choose.randint(1, 2))
    return step(op, values[tuple(picks)], [[pick.start for pick in picks], [pick.step for pick in picks]], node)


def chain(seed, name):
    choose = random.Random(seed)
    result = weight(name)
    for _ in range(choose.randint(0, 3)):
        result = change(choose, *result)
    return result


def random_tree(seed):
    choose = random.Random(-seed)
    node, values = chain(seed, "a")
    if seed % 2:
        other_node, other_values = chain(seed, "b")
        axis = choose.randrange(values.ndim)
        node, values = step("Concatenate", np.concatenate([values, other_values], axis), axis, node, other_node)
    for _ in range(choose.randint(0, 2)):
        node, values = change(choose, node, values)
    return node, values


def test_slabs_hold_the_right_elements_or_the_tree_is_refused():
    followed = 0
    for seed in range(3000):
        node, expected = random_tree(seed)
        try:
            slabs = as_slabs(follow(node, WEIGHTS), node.shape)
        except Untraceable:
            continue
        followed += 1
        rows = np.concatenate([slab.raw(read) for slab in slabs])
        assert np.array_equal(rows, expected.reshape(-1, expected.shape[-1])), seed
    assert followed > 1000  # Refusing everything would pass the loop.


def test_a_formula_gives_any_tree():
    for seed in range(300):
        node, expected = random_tree(seed)
        formula = Formula(node, tuple(Slab.whole(WEIGHTS[name]) for name in node.sources()))
        assert np.array_equal(formula.evaluate(lambda slab: slab.raw(read)).ravel(), expected.ravel()), seed


@pytest.mark.parametrize("op", ["Exp", "Negative"])
def test_arithmetic_is_never_taken_for_a_view(op):
    node, values = weight("a")
    with pytest.raises(Untraceable, match="changes values"):
        follow(step(op, values, None, node)[0], WEIGHTS)
