"""Testing a pass. It draws and compares values by itself, so that a fault in the verifier cannot hide one in a rule."""

from collections import Counter
from collections.abc import Collection
from random import Random
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, checker, numpy_helper, parser

from optimizer.edits.opset import convert_opset
from optimizer.graph import Value
from optimizer.graph.proto.read import initializer_names
from optimizer.graph.proto.write import model_to_skeleton
from optimizer.graph.tensor import numpy_dtype
from optimizer.io.layout import to_model_proto
from optimizer.io.load import build_model, load, load_model
from optimizer.pipeline import build_pipeline, load_target, lowering_pipeline
from optimizer.rewrite.driver import Rewriter
from optimizer.runtime.backend import LoadOptions
from optimizer.runtime.child import Runtime
from optimizer.runtime.onnxruntime.kernels import require_kernel_at
from optimizer.shapes.declared import is_fixed
from optimizer.targets import Target
from optimizer.verify.interface import declared_inputs

RUNTIME = Runtime()


def parse(text: str, opset: int = 17, ir_version: int = 10, **weights: Any) -> ModelProto:
    """A model from a graph in ONNX text syntax. Each weight is an array, or the shape of a random float32 one."""
    header = "" if text.lstrip().startswith("<") else f'<ir_version: {ir_version}, opset_import: ["": {opset}]>\n'
    model, rng = parser.parse_model(header + text), np.random.default_rng(1)
    for name, weight in weights.items():
        array = rng.standard_normal(weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


class Outcome(NamedTuple):
    model: ModelProto
    fired: list[str]
    """The rule behind each rewrite."""
    reasons: list[str]
    """Why each near miss was one."""
    notes: list[str]

    @property
    def ops(self) -> list[str]:
        """The main graph's op types in order, without Constant."""
        return [node.op_type for node in self.model.graph.node if node.op_type != "Constant"]

    @property
    def counts(self) -> Counter[str]:
        """Op types, in subgraphs too."""
        return Counter(node.op for node in load_model(self.model).graph.walk() if node.op != "Constant")


def rewrite(
    model: ModelProto,
    passes: Any,
    target: str | Target = "cpu",
    skip: Collection[str] = (),
    shuffle: Random | None = None,
    opset: int | None = None,
) -> Outcome:
    """Run a pass or a list of them, by name or as objects. None runs the target's pipeline."""
    target = load_target(target) if isinstance(target, str) else target
    pipeline = build_pipeline(target, passes if passes is None or isinstance(passes, list) else [passes], opset)
    graph, fired = load_model(model), []
    if opset and opset < graph.opset:
        lowering = Rewriter(graph, target._replace(opset=opset), RUNTIME, skip)
        lowering_pipeline(pipeline, target).run(lowering)
        assert not lowering.faults, lowering.faults
        fired = [each.rule for each in lowering.log]
    if opset:
        graph = build_model(convert_opset(model_to_skeleton(graph), opset, require_kernel_at))
    rewriter = Rewriter(graph, target, RUNTIME, skip, shuffle=shuffle)
    pipeline._replace(in_order=[*pipeline.in_order, *pipeline.lossy]).run(rewriter)
    assert not rewriter.faults, rewriter.faults
    reasons = [miss.reason for step in pipeline.steps for miss in step.missed]
    notes = [note for step in pipeline.steps for note in step.notes]
    return Outcome(
        to_model_proto(model_to_skeleton(graph)), fired + [each.rule for each in rewriter.log], reasons, notes
    )


def check(
    before: ModelProto | str,
    passes: Any,
    after: Any = None,
    *,
    feeds: Any = None,
    tolerance: Any = None,
    **settings: Any,
) -> Outcome:
    """Assert that the passes fire and give a valid, equivalent model that they then leave alone.

    `after` is the expected model, up to names, or the list of its op types.
    """
    before = parse(before) if isinstance(before, str) else before
    outcome = rewrite(before, passes, **settings)
    assert outcome.fired, f"nothing fired; near misses: {outcome.reasons}"
    checker.check_model(outcome.model, full_check=True)
    assert interface(outcome.model) == interface(before), "the inputs or outputs have changed"
    assert_equivalent(before, outcome.model, feeds, tolerance)
    assert not (again := rewrite(outcome.model, passes, **settings).fired), f"a second run fires {again}"
    if isinstance(after, list):
        assert outcome.ops == after, f"the ops are {outcome.ops}"
    elif after is not None:
        found, expected = map(_structure, (outcome.model, parse(after) if isinstance(after, str) else after))
        assert found == expected, f"the result is {found}, not {expected}"
    return outcome


def check_refused(model: ModelProto | str, passes: Any, reason: str | None = None, **settings: Any) -> None:
    """Assert that the passes change nothing and, if `reason` is given, that a near miss contains it."""
    model = parse(model) if isinstance(model, str) else model
    outcome = rewrite(model, passes, **settings)
    assert not outcome.fired and outcome.model == model, f"the model has changed, by {outcome.fired}"
    assert reason is None or any(reason in given for given in outcome.reasons), outcome.reasons


def interface(model: ModelProto) -> object:
    return list(declared_inputs(model).values()), list(model.graph.output)


def _structure(model: ModelProto) -> object:
    """What each output computes, with no inner names."""

    def describe(value: Value | None) -> object:
        if value is not None and value.const is not None:
            return value.const.dtype, value.const.array().tolist()
        if value is None or (node := value.producer) is None:
            return value and value.name
        attributes = {name: repr(setting) for name, setting in node.attrs.items() if not node.subgraphs}
        bodies = [list(map(describe, body.outputs)) for body in node.subgraphs]
        return node.op, attributes, bodies, list(map(describe, node.inputs)), node.outputs.index(value)

    return list(map(describe, load_model(model).graph.outputs))


def random_feeds(model: ModelProto, seed: int = 0, smallest: int = 2) -> dict[str, Any]:
    """Signed floats, small integers, and another size for each dynamic dimension."""
    rng, defaults, feeds = np.random.default_rng(seed), initializer_names(model.graph), {}
    sizes: dict[str, int] = {}
    for info in (each for each in model.graph.input if each.name not in defaults):
        dims, dtype = info.type.tensor_type.shape.dim, numpy_dtype(info.type.tensor_type.elem_type)
        shape = [d.dim_value if is_fixed(d) else sizes.setdefault(d.dim_param, smallest + len(sizes)) for d in dims]
        values = rng.integers(0, 2, shape) if dtype.kind in "iub" else rng.standard_normal(shape) * 2
        feeds[info.name] = np.asarray(values).astype(dtype)
    return feeds


def assert_equivalent(before: ModelProto, after: ModelProto, feeds: Any = None, tolerance: float | None = None) -> None:
    """`feeds` is one dict of inputs or a list of them. `tolerance` is a share of each output's peak."""
    feeds = [random_feeds(before, 0), random_feeds(before, 1, smallest=5)] if feeds is None else feeds
    results = []
    for model in (before, after):
        RUNTIME.load(load(model).skeleton, LoadOptions(reuses_buffers=False, threads=1))
        results.append(list(map(RUNTIME.run, feeds if isinstance(feeds, list) else [feeds])))
    assert_close(results[0], results[1], tolerance)


def assert_close(expected: Any, actual: Any, tolerance: float | None = None) -> None:
    if isinstance(expected, list):
        for one, other in zip(expected, actual, strict=True):
            assert_close(one, other, tolerance)
    elif not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        share = tolerance or (5e-3 if expected.dtype == np.float16 else 2e-5)
        peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=share, atol=share * peak, strict=True)
