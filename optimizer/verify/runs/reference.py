"""Computing a standard op for which onnxruntime has no kernel."""

import warnings
from typing import Any

import numpy as np

from optimizer.io.layout import to_model_proto
from optimizer.runtime.errors import RunError
from optimizer.runtime.fragment import Fragment

_MAX_ELEMENTS = 1 << 16
"""onnx's evaluator loops in Python, in this process, where no time limit holds."""


def run_in_reference_evaluator(fragment: Fragment) -> list[Any] | None:
    """None if that is not possible either."""
    if sum(getattr(fed, "size", 0) for fed in fragment.feeds.values()) > _MAX_ELEMENTS:
        return None
    from onnx.reference import ReferenceEvaluator

    # It reports what it lacks, and bad inputs, with any kind of error.
    try:
        evaluator = ReferenceEvaluator(to_model_proto(fragment.model))
    except Exception:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = evaluator.run(None, fragment.feeds)
    except Exception as error:
        raise RunError(f"it lacks a kernel, and onnx.reference fails: {error.__cause__ or error}") from None
    return [np.asarray(output) if isinstance(output, np.generic) else output for output in outputs]
