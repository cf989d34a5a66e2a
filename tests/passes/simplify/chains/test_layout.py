import math
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_opt_passes.memory.buffer_fusing import unit_transpose_to_reshape
from optimizer.rewrite import Pass
from optimizer.testing import assert_equivalent, check, check_refused, rewrite
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "merge-chains"


def sizes(*shapes):
    return [{"x": np.arange(math.prod(shape), dtype="f").reshape(shape)} for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "body", "after"),
    [
        ("N,6", "a = Reshape(x, [0,2,3]) y = Reshape(a, [-1,3,2])", ["Reshape"]),
        ("2,6", "a = Reshape(x, [4,3]) y = Reshape(a, [0,1,3])", ["Reshape"]),
        ("N,M", "a = Unsqueeze(x, [0]) y = Unsqueeze(a, [-1])", ["Unsqueeze"]),
        ("N,1,M", "a = Unsqueeze(x, [0]) y = Squeeze(a, [0,2])", ["Squeeze"]),
        ("N,M", "a = Unsqueeze(x, [1]) b = Squeeze(a, [1]) y = Relu(b)", ["Relu"]),
        ("N,2,3", "a = Transpose<perm=[1,2,0]>(x) y = Transpose(a)", ["Transpose"]),
        ("N,2,3", "a = Transpose(x) b = Transpose(a) y = Relu(b)", ["Relu"]),
        ("N,3,1,5", "a = Transpose<perm=[0,2,3,1]>(x) y = Reshape(a, [0,5,3,1])", ["Transpose"]),
        ("N,3,1", "a = Transpose<perm=[0,2,1]>(x) y = Flatten(a)", ["Squeeze"]),
        (
            "N,2,3,4",
            "a = Reshape(x, [-1,3,4]) b = Transpose<perm=[0,2,1]>(a) y = Reshape(b, [-1,2,4,3])",
            ["Transpose"],
        ),
        ("N,6", "a = Reshape(x, [0,2,3]) b = Relu(a) c = Mul(b, [2.0]) y = Flatten(c)", ["Relu", "Mul"]),
        ("1", "a = Reshape(x, [1,1]) b = Add(a, [2.0]) y = Squeeze(b)", ["Add", "Squeeze"]),
        ("N,1,5", "a = Squeeze(x, [1]) b = Pad(a, [0,1,0,2]) y = Unsqueeze(b, [1])", ["Pad"]),
        ("N,1,5", "a = Squeeze(x, [1]) b = Slice(a, [1], [4], [-1]) y = Unsqueeze(b, [1])", ["Slice"]),
        ("N,3,4", "a = ReduceMax<axes=[1], keepdims=0>(x) y = Unsqueeze(a, [1])", ["ReduceMax"]),
        ("N,3,4", "a = ReduceSum(x, [-1]) y = Squeeze(a, [2])", ["ReduceSum"]),
        ("N,3,4", "a = ReduceSum<keepdims=0>(x, [1]) y = ReduceSum<keepdims=0>(a, [1])", ["ReduceSum"]),
    ],
)
def test_chains_shrink(shape, body, after):
    check(graph(f"float[{shape}] x", body), PASS, after)


@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset(opset):
    first, second = call("Unsqueeze", "x", opset, axes=[0]), call("Unsqueeze", "a", opset, axes=[3])
    check(graph("float[N,M] x", f"a = {first} y = {second}", opset=opset), PASS, ["Unsqueeze"])


def test_merged_reshapes_stay_right_for_empty_tensors():
    model = graph("float[N,M,6] x", "a = Reshape(x, [0,0,2,3]) y = Reshape(a, [0,0,3,2])")
    check(model, PASS, ["Reshape"], feeds=sizes((0, 2, 6), (2, 0, 6), (3, 2, 6)))
    model = graph("float[0,4] x", "a = Unsqueeze(x, [0]) y = Reshape<allowzero=1>(a, [7,0])")
    check(model, PASS, ["Reshape"])


@pytest.mark.parametrize(
    ("shape", "body", "reason"),
    [
        ("N,M,4", "a = Unsqueeze(x, [0]) y = Reshape(a, [0,0,0,2,2])", "no single Reshape"),
        ("1,1,5", "a = Squeeze(x, [1]) b = Pad(a, [1,0,-1,0]) y = Unsqueeze(b, [1])", "pads an axis of size 1"),
        ("2,3", "a = Transpose(x) b = Reshape(a, [2,3]) y = Transpose(b)", None),
        ("N,4,6", "a = Reshape(x, [0,2,2,6]) b = Transpose<perm=[0,2,1,3]>(a) y = Reshape(b, [0,4,6])", None),
        ("N,6", "a = Reshape(x, [0,2,3]) b = Mul(a, [1.0,2.0,3.0]) y = Flatten(b)", None),
        ("N,6", "a = Reshape(x, [0,2,3]) b = Softmax(a) y = Flatten(b)", None),
        ("2,3,4", "a = ReduceMax<axes=[1], keepdims=0>(x) y = Unsqueeze(a, [0])", None),
        ("2,3,4", "a = ReduceL2<axes=[1]>(x) y = ReduceL2<axes=[2]>(a)", None),
    ],
)
def test_look_alikes_stay(shape, body, reason):
    check_refused(graph(f"float[{shape}] x", body), PASS, reason)


def test_rare_types_get_no_op_that_runtimes_lack():
    model = graph("float8e4m3fn[2,3] x", "a = Reshape(x, [6]) y = Reshape(a, [1,2,3])", opset=21)
    check_refused(model, PASS, "few ops")


def test_an_inner_output_survives():
    check(graph("float[2,3,4] x", "a = Transpose(x) y = Transpose<perm=[1,0,2]>(a)", "y a"), PASS, ["Transpose"] * 2)


def test_a_transpose_of_unit_axes_is_a_reshape():
    only = Pass("only", "", [unit_transpose_to_reshape])
    check(graph("float[N,1,3] x", "y = Transpose<perm=[0,2,1]>(x)"), only, ["Reshape"])
    check_refused(graph("float[N,2,3] x", "y = Transpose<perm=[0,2,1]>(x)"), only)


def random_shape(rng, primes):
    shape = [1] * rng.randint(1, 5)
    for prime in primes:
        shape[rng.randrange(len(shape))] *= prime
    return shape


@given(st.integers(0, 2**32))
def test_random_chains_move_every_element_to_the_same_place(seed):
    rng = Random(seed)
    primes = rng.choices([2, 2, 3], k=rng.randint(0, 4))
    shape = first = random_shape(rng, primes)
    body = ""
    for index in range(length := rng.randint(2, 7)):
        if rng.random() < 0.5:
            perm = rng.sample(range(len(shape)), len(shape))
            shape, step = [shape[axis] for axis in perm], f"Transpose<perm={perm}>(v{index})"
        else:
            shape = random_shape(rng, primes)
            step = f"Reshape(v{index}, {shape})"
        body += f" v{index + 1} = {step}"
    model = graph(f"float{first} v0", f"{body} y = Neg(v{length})")
    outcome = rewrite(model, PASS)
    assert len(outcome.ops) <= length + 1
    assert_equivalent(model, outcome.model)


def test_a_long_chain_takes_one_rewrite_for_each_node():
    body = " ".join(f"v{index + 1} = Transpose<perm=[1,2,0]>(v{index})" for index in range(1500))
    outcome = rewrite(graph("float[2,3,4] v0", body + " y = Neg(v1500)"), PASS)
    assert outcome.ops == ["Neg"]
    assert len(outcome.fired) <= 1500
