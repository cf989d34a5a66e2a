"""Comparing what was inferred with what a run gives."""

import numpy as np
import onnx

from optimizer.graph.dims import Expr, bounds, evaluate
from optimizer.graph.tensor import numpy_dtype
from optimizer.io.load import load_model
from optimizer.shapes import find_contradiction
from tests.harness import run


def input_sizes(model, feeds):
    pairs = [(value.shape, feeds[value.name]) for value in model.graph.inputs if value.shape and value.name in feeds]
    return {
        repr(dim): size
        for shape, feed in pairs
        for dim, size in zip(shape, np.shape(feed), strict=True)
        if isinstance(dim, Expr)
    }


def assert_facts_hold(model, feeds, results):
    """`results` maps names of values to what they were. Dimensions that compare equal must have been equal."""
    sizes, seen = input_sizes(model, feeds), {}
    for value in model.graph.values():
        actual = results.get(value.name)
        if not isinstance(actual, np.ndarray | np.generic):
            continue
        where = f"{value.producer} {value} is {actual.shape}"
        if value.dtype and actual.dtype.kind not in "OSU":
            assert numpy_dtype(value.dtype) == actual.dtype, where
        claims = []
        if value.shape is not None:
            assert value.rank == actual.ndim, where
            claims += zip(value.shape, actual.shape, strict=True)
        if value.data is not None:
            claims += zip(value.data, actual.ravel().tolist(), strict=True)
        for dim, number in claims:
            low, high = bounds(dim)
            assert low <= number <= high, where
            assert evaluate(dim, sizes) in (None, number), f"{where}: {dim} is {number} at {sizes}"
            assert seen.setdefault(dim, number) == number, where


def assert_sound(proto, feeds):
    """Run the model with every value as an output."""
    model, exposed = load_model(proto), onnx.ModelProto()
    exposed.CopyFrom(proto)
    names = [name for node in proto.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    assert_facts_hold(model, feeds, dict(zip(names, run(exposed, feeds), strict=True)))
    assert find_contradiction(model) is None
