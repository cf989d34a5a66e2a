"""What must hold of the default pipeline on any valid model."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from tests import harness
from tests.fuzz.builder import all_graphs

_PROBES = 6
_PROBE_ULPS = 4


class Verdict(NamedTuple):
    fired: list[str]
    fault: str | None = None
    unstable: bool = False
    """The outputs differ, but rounding alone moves the original's as far, so the case shows nothing."""


def judge(case, skip=()):
    fired, stage = [], "crash"
    try:
        outcome = harness.rewrite(case.model, None, skip=skip)
        fired, stage = outcome.fired, "invalid model"
        if not fired:
            return Verdict([])
        onnx.checker.check_model(outcome.model, full_check=True)
        assert harness.interface(outcome.model) == harness.interface(case.model), "the interface changed"
        size = case.model.ByteSize()
        assert outcome.model.ByteSize() <= size + max(4096, size // 100), "the file grew"
        session = harness.open_session(outcome.model)
        stage = "second run"
        again = harness.rewrite(outcome.model, None, skip=skip).fired
        assert not again, again
        stage, unstable = "mismatch", False
        tolerance = 5e-3 if _has_float16(case.model) else None
        for feeds, outputs in case.runs:
            if _is_past_a_stated_limit(fired, feeds, outputs):
                continue
            for index, (expected, actual) in enumerate(zip(outputs, session.run(None, feeds), strict=True)):
                try:
                    harness.assert_close(expected, actual, tolerance)
                except AssertionError:
                    if not _is_rounding(case.model, feeds, index, expected, actual):
                        raise
                    unstable = True
    except Exception as error:
        return Verdict(fired, f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    return Verdict(fired, unstable=unstable)


def _is_past_a_stated_limit(fired, feeds, outputs):
    """onnxruntime's Attention rejects empty inputs, and its LpNormalization gives 0 where a division gives NaN."""
    if any("attention" in rule for rule in fired) and any(array.size == 0 for array in feeds.values()):
        return True
    floats = [array for array in outputs if isinstance(array, np.ndarray) and array.dtype.kind == "f"]
    return "lp-normalization-from-norm" in fired and any(np.isnan(array).any() for array in floats)


def _has_float16(model):
    return "float16" in onnx.printer.to_text(onnx.shape_inference.infer_shapes(model))


def _is_rounding(model, feeds, index, expected, actual):
    """Whether a few units in the last place of the inputs and weights move the original's output as much."""
    if not isinstance(expected, np.ndarray) or expected.shape != actual.shape:
        return False
    rng = np.random.default_rng(0)

    def nudged(array):
        if array.dtype.kind != "f":
            return array
        ulp = max(np.finfo(array.dtype).eps, np.finfo(np.float32).eps)
        return np.asarray(array * (1 + _PROBE_ULPS * ulp * rng.uniform(-1, 1, array.shape)), array.dtype)

    for _ in range(_PROBES):
        probe = onnx.ModelProto.FromString(model.SerializeToString())
        for tensor in (tensor for graph in all_graphs(probe.graph) for tensor in graph.initializer):
            if np.prod(tensor.dims) > 1:  # scalars are exponents and bounds, which no rewrite rounds
                tensor.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(tensor)), tensor.name))
        moved = harness.run(probe, {name: nudged(array) for name, array in feeds.items()})[index]
        if moved.shape == expected.shape and 2 * _distance(expected, moved) >= _distance(expected, actual):
            return True
    return False


def _distance(a, b):
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a - b))
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)
