"""Optimize ONNX models, and verify the result.

    from optimizer import optimize
    optimize("model.onnx", passes=["split-conv-pool"]).save("out.onnx")

Names are imported on first use, so that the command can start without numpy and onnx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optimizer.errors import InconclusiveError, LimitError, MismatchError, ModelError, OptError, UsageError

if TYPE_CHECKING:
    from optimizer.api import Comparison, bench, compare, inspect, optimize, plan
    from optimizer.result import Result

__all__ = [
    "Comparison",
    "InconclusiveError",
    "LimitError",
    "MismatchError",
    "ModelError",
    "OptError",
    "Result",
    "UsageError",
    "bench",
    "compare",
    "inspect",
    "optimize",
    "plan",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'optimizer' has no attribute '{name}'")
    return getattr(import_module("optimizer.result" if name == "Result" else "optimizer.api"), name)
