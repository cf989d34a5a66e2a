"""The whole target, and the passes that insert layers, on random graphs of GNA ops."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets.state import with_state
from optimizer.testing import check, parse, random_feeds
from tests.passes.drafts import Draft
from tests.passes.gna.checker import violations

LAYERS = ["fc", "activation", "sum", "product", "concat", "split", "slice", "view", "conv", "scale"]


def grow(draft):
    """Random layers over tensors of shape [1, n]. Returns each tensor's n, and the tensors that nothing reads."""
    sizes = {draft.input([1, size]): size for size in (draft.pick(8, 40, 64), draft.pick(8, 32))}
    for _ in range(draft.integer(1, 10)):
        x, layer = draft.pick(*reversed(sizes)), draft.pick(*LAYERS)
        sizes.update(add_layer(draft, layer, x, sizes))
    read = {name for node in draft.nodes for name in node.input}
    return sizes, [name for name in sizes if name not in read and name not in draft.feeds]


def add_layer(draft, layer, x, sizes):
    size = sizes[x]
    twin = draft.pick(*(name for name in sizes if sizes[name] == size))
    if layer in ("sum", "product"):
        return {draft.op("Mul" if layer == "product" else draft.pick("Add", "Sub"), x, twin): size}
    if layer == "concat":
        parts = [x, *(draft.pick(*sizes) for _ in range(draft.integer(1, 2)))]
        return {draft.op("Concat", *parts, axis=1): sum(sizes[part] for part in parts)}
    if layer in ("split", "slice") and size > 1:
        cut = 32 if size > 32 and draft.flag() else draft.integer(1, size - 1)
        if layer == "split":
            return dict(
                zip(draft.op("Split", x, outputs=2, axis=1, split=[cut, size - cut]), [cut, size - cut], strict=True)
            )
        start, end = draft.pick((0, cut), (cut, size))
        return {draft.op("Slice", x, starts=[start], ends=[end], axes=[1]): end - start}
    if layer == "activation":
        return {draft.activation(x, [size]): size}
    if layer in ("view", "scale", "conv") and size % 4 == 0 and size >= 8:
        return over_channels(draft, layer, draft.reshape(x, [1, 2, size // 2]), size)
    outputs = draft.pick(8, 32, 40)
    weights = draft.constant(draft.rng.standard_normal((size, outputs)) / size**0.5)
    return {
        draft.op("MatMul", x, weights) if draft.flag() else draft.op("Gemm", x, weights, draft.weight(outputs)): outputs
    }


def over_channels(draft, layer, y, size):
    if layer == "scale":
        y = draft.op("Add", draft.op("Mul", y, draft.weight(2, 1)), draft.weight(2, 1))
    elif layer == "conv":
        y = draft.activation(draft.op("Conv", y, draft.weight(4, 2, 1)), [4, 1])
        y = draft.op("MaxPool", y, kernel_shape=[2], strides=[2])
    return {draft.reshape(draft.op("Transpose", y, perm=[0, 2, 1]) if draft.flag() else y, [1, size]): size}


def classes(model, feeds, state=()):
    return {name for name, _ in violations(model, feeds, state)}


@given(st.data())
def test_random_graphs_end_up_without_violations(data):
    draft = Draft(data, nested=False)
    sizes, outputs = grow(draft)
    state = []
    for old in list(draft.feeds):
        fitting = [name for name in sizes if sizes[name] == sizes[old] and name not in [*draft.feeds, *dict(state)]]
        state += [(draft.pick(*fitting), old)] if fitting and draft.flag() else []
    always = draft.op("Sigmoid", "x0")  # needs a diagonal layer, so something fires
    model = draft.model(*dict.fromkeys([*outputs, *dict(state), always]))
    target = with_state(load_target("gna"), load_model(model), state)
    outcome = check(model, None, feeds=draft.feeds, target=target, tolerance=1e-4)
    assert violations(outcome.model, draft.feeds, state) == []


@pytest.mark.parametrize(
    ("name", "need"),
    [
        ("insert-identity", lambda draft, x: draft.op("Mul", draft.op("Mul", x, x), x)),
        ("insert-diagonal", lambda draft, x: draft.op("Tanh", draft.op("Relu", x))),
        ("insert-copy", lambda draft, x: draft.op("Concat", x, x, axis=1)),
    ],
)
@given(data=st.data())
def test_each_inserting_pass_on_its_own(name, need, data):
    draft = Draft(data)
    sizes, outputs = grow(draft)
    draft.check(name, *outputs, need(draft, draft.pick(*sizes)))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Relu(x)", "width"),
        ("y = Add(x, x)", "width"),
        ("m = Mul(x, x) y = Add(m, m)", "width"),
        ("m = Mul(x, x) t = Transpose(m) y = Mul(t, t)", "width"),
        ("a, y = Split<axis=1>(x)", "alignment"),
        ("y = Concat<axis=1>(x, x)", "address"),
        ("a, b = Split<axis=0>(z) y = Concat<axis=1>(x, b)", "address"),
    ],
)
def test_the_checker_finds_each_class_of_violation(body, expected):
    model = parse(f"g (float[1,32] x, float[2,32] z) => (float[?,?] y) {{ {body} }}")
    assert classes(model, random_feeds(model)) == {expected}
    assert classes(check(model, None, target="gna").model, random_feeds(model)) == set()
