"""Small models that differ in both graph and weights, so that a mix of two is neither."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from optimizer import optimize
from optimizer.testing import parse

_STEPS = ("Relu", "Abs", "Sin", "Cos", "Tanh")


def numbered(number):
    text = f"""g (float[1,40] x) => (float[1,40] y) {{
        i = Identity(x) m = MatMul(i, w) s = {_STEPS[number]}(m) y = Add(s, b) }}"""
    return parse(text, w=np.full((40, 40), number + 2, np.float32), b=np.full(40, number + 2, np.float32))


def store(number, path, location=None):
    """With its weights in `location`, which is PATH.data unless it is False."""
    location = f"{Path(path).name}.data" if location is None else location
    if location:
        Path(path).with_name(location).unlink(missing_ok=True)
    onnx.save(numbered(number), path, save_as_external_data=bool(location), location=location or None, size_threshold=0)


def which(model):
    """The number of a model or of the one at a path, which has to be whole."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model, format="protobuf")
    [number] = [_STEPS.index(node.op_type) for node in model.graph.node if node.op_type in _STEPS]
    assert [np.unique(numpy_helper.to_array(each)).tolist() for each in model.graph.initializer] == [[number + 2]] * 2
    return number


def write(source, output, **settings):
    return optimize(source, output=output, verify=False, **settings)


def contents(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
