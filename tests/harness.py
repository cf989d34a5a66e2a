"""One harness for every rule: it adds the checker, numerical equivalence and idempotence to each case.

It runs onnxruntime itself, so that a fault in the product's verifier cannot hide a fault in a rule.
"""

import os
from collections import Counter
from typing import NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from optimizer.edits.opset import convert_opset
from optimizer.graph.proto.write import model_to_skeleton
from optimizer.io.layout import to_model_proto
from optimizer.io.load import build_model, load, load_model
from optimizer.pipeline import build_pipeline
from optimizer.rewrite.driver import Rewriter
from optimizer.runtime.child import Runtime
from optimizer.targets import load_target

NEWEST_OPSET = 28
RUNTIME = Runtime()


def parse(text, opset=17, ir_version=10, **weights):
    """A model from a graph in ONNX text syntax. Each weight is an array, or the shape of a random float32 one."""
    header = "" if text.lstrip().startswith("<") else f'<ir_version: {ir_version}, opset_import: ["": {opset}]>\n'
    model = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(1)
    for name, weight in weights.items():
        array = rng.standard_normal(weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


class Outcome(NamedTuple):
    model: onnx.ModelProto
    fired: list[str]
    """The rule behind each rewrite."""
    reasons: list[str]
    """Why each near miss was one."""
    notes: list[str]

    @property
    def ops(self):
        """The main graph's op types in order, without Constant."""
        return [node.op_type for node in self.model.graph.node if node.op_type != "Constant"]

    @property
    def counts(self):
        """Op types, in subgraphs too."""
        return Counter(node.op for node in load_model(self.model).graph.walk() if node.op != "Constant")


def rewrite(model, passes, target="cpu", skip=(), shuffle=None, opset=None):
    """Run a pass or a list of them, by name or as objects; None runs the target's pipeline."""
    target = load_target(target) if isinstance(target, str) else target
    pipeline = build_pipeline(target, passes if passes is None or isinstance(passes, list) else [passes], opset)
    graph = build_model(convert_opset(load(model).skeleton, opset)) if opset else load_model(model)
    rewriter = Rewriter(graph, target, RUNTIME, skip, shuffle=shuffle)
    pipeline.run(rewriter)
    assert not rewriter.faults, rewriter.faults
    reasons = [miss.reason for step in pipeline.steps for miss in step.missed]
    notes = [note for step in pipeline.steps for note in step.notes]
    return Outcome(to_model_proto(model_to_skeleton(graph)), [each.rule for each in rewriter.log], reasons, notes)


def check(before, passes, after=None, *, feeds=None, tolerance=None, **settings):
    """Assert that the passes fire and give a valid, equivalent model that they then leave alone.

    `after` is the expected model, up to names, or the list of its op types.
    """
    before = parse(before) if isinstance(before, str) else before
    outcome = rewrite(before, passes, **settings)
    assert outcome.fired, f"nothing fired; near misses: {outcome.reasons}"
    onnx.checker.check_model(outcome.model, full_check=True)
    assert interface(outcome.model) == interface(before)
    assert_equivalent(before, outcome.model, feeds, tolerance)
    assert rewrite(outcome.model, passes, **settings).fired == []
    if isinstance(after, list):
        assert outcome.ops == after
    elif after is not None:
        assert structure(outcome.model) == structure(parse(after) if isinstance(after, str) else after)
    return outcome


def check_refused(model, passes, reason=None, **settings):
    """Assert that the passes change nothing and, if `reason` is given, that a near miss contains it."""
    model = parse(model) if isinstance(model, str) else model
    outcome = rewrite(model, passes, **settings)
    assert outcome.fired == []
    assert outcome.model == model
    assert reason is None or any(reason in given for given in outcome.reasons), outcome.reasons


def interface(model):
    constants = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else ()
    return [info for info in model.graph.input if info.name not in constants], list(model.graph.output)


def structure(model):
    """What each output computes, with no inner names."""

    def describe(value):
        if value is None:
            return None
        if value.const is not None:
            return value.const.dtype, value.const.array().tolist()
        if value.producer is None:
            return value.name
        node = value.producer
        attributes = {name: repr(setting) for name, setting in node.attrs.items() if not node.subgraphs}
        bodies = [[describe(output) for output in body.outputs] for body in node.subgraphs]
        return node.op, attributes, bodies, [describe(each) for each in node.inputs], node.outputs.index(value)

    return [describe(value) for value in load_model(model).graph.outputs]


def run(model, feeds):
    return open_session(model).run(None, feeds)


def open_session(model, optimized=False, shares_buffers=False):
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = shares_buffers  # it takes sizes of one name to be equal
    # These are inexact whatever the model: two requantize, and one changes the sign of a zero.
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "WeightBiasQuantization;NotWhereFusion"
    )
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def arrays(**shapes):
    """Random float32 inputs of these shapes."""
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def random_feeds(model, seed=0, smallest=2):
    """Signed floats, small integers, and another size for each dynamic dimension."""
    rng = np.random.default_rng(seed)
    defaults = {tensor.name for tensor in model.graph.initializer}
    sizes, feeds = {}, {}
    for info in model.graph.input:
        if info.name in defaults:
            continue
        tensor = info.type.tensor_type
        shape = [
            dim.dim_value if dim.HasField("dim_value") else sizes.setdefault(dim.dim_param, smallest + len(sizes))
            for dim in tensor.shape.dim
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = rng.integers(0, 2, shape) if dtype.kind in "iub" else rng.standard_normal(shape) * 2
        feeds[info.name] = np.asarray(values).astype(dtype)
    return feeds


def assert_equivalent(before, after, feeds=None, tolerance=None):
    """`feeds` is one dict of inputs or a list of them. `tolerance` is a share of each output's peak."""
    feeds = [random_feeds(before, 0), random_feeds(before, 1, smallest=5)] if feeds is None else feeds
    for each in feeds if isinstance(feeds, list) else [feeds]:
        for expected, actual in zip(run(before, each), run(after, each), strict=True):
            assert_close(expected, actual, tolerance)


def assert_close(expected, actual, tolerance=None):
    if not isinstance(expected, np.ndarray):
        if isinstance(expected, list):
            for pair in zip(expected, actual, strict=True):
                assert_close(*pair, tolerance)
        else:
            assert expected == actual
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    share = tolerance or (5e-3 if expected.dtype == np.float16 else 2e-5)
    peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=share, atol=share * peak)
