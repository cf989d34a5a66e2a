"""What must hold of a target's pipeline on any valid model."""

from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from optimizer import testing
from optimizer.errors import UsageError
from optimizer.graph.proto.read import nested_node_protos, subgraph_protos
from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets import Limits
from tests import harness
from tests.fuzz.undefined import is_undefined
from tests.fuzz.widening import run_widened

_ALIGNING_FILTERS = {"align-slice", "align-split"}
"""They select with weights of 0, as the GNA has to, whose integer data is always finite."""
_PROBES = 32
_PROBE_ULPS = 4


class Mode(NamedTuple):
    """How onnxruntime is set up. A result has to hold in each mode in which the original does."""

    optimized: bool = False
    shares_buffers: bool = False

    def __str__(self):
        return " with onnxruntime's optimizations" * self.optimized + " with shared buffers" * self.shares_buffers


class Verdict(NamedTuple):
    fired: list[str]
    fault: str | None = None
    unstable: bool = False
    """Some elements differ, but rounding alone moves each of those as far in the original."""


def rewritten(case, skip=()):
    opset = case.opset if case.opset and _has_form_at_opset(case) else None
    return testing.rewrite(case.model, None, target_of(case), skip, opset=opset)


def target_of(case):
    """The target "lacking" has no high ranks, and lacks some of the graph's own ops."""
    if case.target != "lacking":
        return case.target
    rng, ops = Random(case.model.ByteSize()), sorted({node.op for node in load_model(case.model).graph.walk()})
    lacked = rng.sample(ops, min(len(ops), rng.randint(1, 4)))
    return load_target("cpu")._replace(limits=Limits(forbidden_ops=tuple(lacked), max_rank=rng.choice([None, 2, 3, 4])))


def _has_form_at_opset(case):
    """Not if the conversion is refused, or if onnxruntime lacks a kernel there or its optimizer goes wrong."""
    try:
        converted = testing.rewrite(case.model, [], opset=case.opset).model
    except UsageError:
        return False
    try:
        onnx.checker.check_model(converted, full_check=True)
    except onnx.shape_inference.InferenceError:
        # Until opset 9 onnx infers too little to find the faults of a draw. Otherwise the result's check decides.
        return load_model(case.model).opset > 9
    try:
        harness.open_session(converted)
    except Exception as error:  # onnxruntime's errors have no common base
        if "NOT_IMPLEMENTED" not in str(error):
            raise
        return False
    return all(new.modes >= old.modes for old, new in zip(case.runs, with_modes(converted, case.runs), strict=True))


def judge(case, skip=()):
    fired, stage, unstable = [], "crash", False
    try:
        outcome = rewritten(case, skip)
        fired, stage = outcome.fired, "invalid model"
        if outcome.model == case.model:
            return Verdict([])
        onnx.checker.check_model(outcome.model, full_check=True)
        assert testing.interface(outcome.model) == testing.interface(case.model), "the interface changed"
        if case.is_default:
            size = case.model.ByteSize()
            assert outcome.model.ByteSize() <= size + max(4096, size // 100), "the file grew"
        stage = "second run"
        again = testing.rewrite(outcome.model, None, target_of(case), skip).fired
        assert not again, again
        for mode in sorted({mode for run in case.runs for mode in run.modes}):
            stage = f"loading{mode}"
            session = harness.open_session(outcome.model, *mode)
            for run in (run for run in case.runs if mode in run.modes):
                stage = f"run on {run.kind} inputs{mode}"
                unstable |= _compare(case, run, session, outcome)
    except Exception as error:
        return Verdict(fired, f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return Verdict(fired, unstable=unstable)


def _compare(case, run, session, outcome):
    """Raise if the result fails or differs. Returns whether rounding had to explain a difference."""
    try:
        results = session.run(None, run.feeds)
    except Exception as error:
        is_refused = "Attention" in str(error) and "must be greater than 0" in str(error)
        is_announced = any("refuses an empty" in note for note in outcome.notes)
        if (is_refused and not case.is_default) or (
            is_announced and any(not array.size for array in run.feeds.values())
        ):
            return False  # the user asked for the op, and was told that it refuses empty sizes
        raise
    unstable, tolerance = False, _tolerance(case.model)
    for index, (expected, actual) in enumerate(zip(run.outputs, results, strict=True)):
        try:
            testing.assert_close(expected, actual, tolerance)
        except AssertionError:
            if not (
                _is_rounding(case, run.feeds, index, expected, actual)
                or is_undefined(case.model, run.feeds, must_be_finite=not _ALIGNING_FILTERS.isdisjoint(outcome.fired))
                or _is_float16_rounding(case.model, outcome, run.feeds, index)
                or _is_noise_around_zero(case.model, run.feeds, index, expected, actual)
            ):
                raise
            unstable = True
    return unstable


def with_modes(model, runs):
    """The runs, each with the modes in which the model gives its outputs."""

    def holds(run, mode):
        try:
            testing.assert_close(run.outputs, session(mode).run(None, run.feeds), tolerance)
        except Exception:
            return False
        return True

    session, tolerance = cache(lambda mode: harness.open_session(model, *mode)), _tolerance(model)
    usual = [Mode(optimized=True, shares_buffers=True)]
    unequal = [*usual, Mode(shares_buffers=True)]
    tried = [unequal if run.kind == "unequal" else usual for run in runs]
    return [
        run._replace(modes={Mode(), *(mode for mode in modes if holds(run, mode))})
        for run, modes in zip(runs, tried, strict=True)
    ]


def _tolerance(model):
    return 5e-3 if _has_float16(model) else 2e-5


def _has_float16(model):
    return "float16" in onnx.printer.to_text(onnx.shape_inference.infer_shapes(model))


def _is_float16_rounding(model, outcome, feeds, index):
    """onnxruntime rounds float16 only where a chain of ops ends. Attention has its own places, and is not excused."""
    if not _has_float16(model) or "attention-from-softmax" in outcome.fired:
        return False
    try:
        testing.assert_close(*(run_widened(each, feeds)[index] for each in (model, outcome.model)), 5e-3)
    except AssertionError:
        return False
    return True


def _is_noise_around_zero(model, feeds, index, expected, actual):
    """Where terms of about 1 cancel, as in x - Log(Exp(x)), the result may be nearer to the truth than the original."""
    if not isinstance(expected, np.ndarray) or (expected.shape, expected.dtype) != (actual.shape, np.float32):
        return False
    try:
        exact = run_widened(model, feeds, np.float32, np.float64)[index]
    except Exception:  # an op has no kernel in float64
        return False
    is_noise = (_gaps(expected, actual) <= _PROBE_ULPS * np.finfo(np.float32).eps).all()
    return is_noise and (_gaps(exact, actual) <= _gaps(exact, expected)).all()


def _is_rounding(case, feeds, index, expected, actual):
    """Whether a few units in the last place of the inputs and weights move each element of the original as far."""
    if not isinstance(expected, np.ndarray) or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f" and case.is_default:  # it rounds nothing differently before a step
        return False
    model = case.model
    rng = np.random.default_rng(0)

    def nudged(array):
        if array.dtype.kind != "f":
            return array
        ulp = max(np.finfo(array.dtype).eps, np.finfo(np.float32).eps)
        with np.errstate(over="ignore"):
            return np.asarray(array * (1 + _PROBE_ULPS * ulp * rng.uniform(-1, 1, array.shape)), array.dtype)

    allowed = _tolerance(model) * np.abs(expected[np.isfinite(expected)]).max(initial=0).astype(float)
    unexplained = _gaps(expected, actual) > 2 * allowed * (expected.dtype.kind == "f")
    for _ in range(_PROBES):
        probe = onnx.ModelProto.FromString(model.SerializeToString())
        for tensor in _rounded_constants(probe):
            tensor.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(tensor)), tensor.name))
        moved = harness.run(probe, {name: nudged(array) for name, array in feeds.items()})[index]
        if moved.shape == expected.shape:
            unexplained &= 2 * _gaps(expected, moved) < _gaps(expected, actual)
        if not unexplained.any():
            return True
    return False


def _rounded_constants(model):
    """The weights, and the single numbers that are added. Other single numbers are exponents and bounds."""
    nodes = [node for holder in (model.graph, *model.functions) for node in nested_node_protos(holder.node)]
    graphs = [model.graph, *(body for node in nodes for body in subgraph_protos(node))]
    tensors = [(tensor.name, tensor) for graph in graphs for tensor in graph.initializer]
    tensors += [(node.output[0], each.t) for node in nodes for each in node.attribute if each.HasField("t")]
    added = {name for node in nodes if node.op_type in ("Add", "Sub") for name in node.input}
    added |= {node.output[0] for node in nodes if node.domain}  # what a call passes to its function as an attribute
    added -= {name for node in nodes if node.op_type == "Pow" for name in node.input}
    return [tensor for name, tensor in tensors if np.prod(tensor.dims) > 1 or name in added]


def _gaps(a, b):
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))
    return np.where(np.isnan(gaps), np.inf, gaps)
