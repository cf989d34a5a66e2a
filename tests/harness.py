"""onnxruntime in the tests' own process, with none of the product in between."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime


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


def _loads(opset):
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g (float x) => (float y) {{ y = Neg(x) }}'
    try:
        return bool(open_session(onnx.parser.parse_model(text)))
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
        return False


NEWEST_OPSET = next(filter(_loads, range(onnx.defs.onnx_opset_version(), 0, -1)))
"""That both onnx and onnxruntime know."""
