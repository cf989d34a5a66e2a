"""Computing a standard op for which onnxruntime has no kernel."""

import warnings
from typing import Any

import numpy as np

from optimizer.io.layout import to_model_proto
from optimizer.verify.assemble import Assembly

_MAX_ELEMENTS = 1 << 16
"""onnx's evaluator loops in Python, in this process, where no time limit holds."""


def run_in_reference_evaluator(assembly: Assembly) -> list[Any] | None:
    """None if that is not possible either."""
    if sum(getattr(fed, "size", 0) for fed in assembly.feeds.values()) > _MAX_ELEMENTS:
        return None
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = ReferenceEvaluator(to_model_proto(assembly.model)).run(None, assembly.feeds)
    except Exception:  # it reports what it lacks with any kind of error
        return None
    return [np.asarray(output) if isinstance(output, np.generic) else output for output in outputs]
