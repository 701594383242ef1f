"""Random chains of reshapes, transposes, slices and joins, followed without data and compared with numpy."""

import random
from math import prod

import numpy as np
import pytest

from orcasaq.formats.safetensors import Stored
from orcasaq.planning.tracing.arranging import arrange
from orcasaq.planning.tracing.trace import Node, Trace, TracedTensor, Untraceable
from orcasaq.planning.tracing.views import as_slabs, follow
from orcasaq.rounding.methods import Copy
from orcasaq.rounding.slabs import copy_slab
from orcasaq.source.encodings.scales import Block, BlockScales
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


def test_a_slab_never_spans_two_scaled_matrices():
    scales = BlockScales.of(SHAPE, Stored("scales", "F32", (4, 2, 1), "file", 0), Block(4, 8))
    node, values = weight("a")
    node, values = step("Reshape", values.reshape(-1, SHAPE[-1]), None, node)
    assert as_slabs(follow(node, WEIGHTS), node.shape)
    with pytest.raises(Untraceable, match="rows cross"):
        as_slabs(follow(node, {"a": WEIGHTS["a"]._replace(scales=scales)}), node.shape)


@pytest.mark.parametrize("added", [1.0, -1.0, 0.5])
def test_a_constant_that_the_runtime_adds_is_added(added):
    node, values = weight("a")
    constant, _ = step("Broadcast", values, None, step("Constant", np.float32(added), added)[0])
    tree, expected = step("Add", values + added, None, node, constant)
    trace = Trace(runtime="mlx-lm", tensors=[TracedTensor(name="norm.weight", role="other", tree=tree)])
    (tensor,) = arrange(trace, WEIGHTS, None)
    assert tensor.add_one == (added == 1)
    found = copy_slab(tensor.formula or tensor.parts[0], read, Copy("F32", tensor.add_one))
    assert np.array_equal(found.ravel(), expected.ravel())


def test_a_trace_of_the_first_experts_is_extended_only_if_they_are_stacked_in_order():
    names = [f"mlp.experts.{number}.up_proj.weight" for number in range(5)]
    weights = {name: Weight.plain(Stored(name, "F32", (6, 8), "file", 0)) for name in names}

    def stacked(*order):
        matrices = [step("Input", np.empty((6, 8)), names[number])[0] for number in order]
        joined, values = step("Concatenate", np.empty((18, 8)), 0, *matrices)
        tree, _ = step("Reshape", values.reshape(3, 6, 8), None, joined)
        tensor = TracedTensor(name="mlp.switch_mlp.up_proj.weight", role="routed", quantizable=True, tree=tree)
        return arrange(Trace(runtime="mlx-lm", experts=3, tensors=[tensor]), weights, len(names))

    (tensor,) = stacked(0, 1, 2)
    assert (tensor.shape, tensor.sources) == ((5, 6, 8), tuple(names))
    with pytest.raises(Untraceable, match="aren't stacked alike"):
        stacked(0, 2, 1)
