"""Runs whose result depends on which kernel of onnxruntime happens to compute it."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from optimizer.graph.proto.read import subgraph_protos
from optimizer.ops.elements import INTEGER_RANGES
from tests import harness

_EDGE = 3e38
_MAY_LEAVE_THE_RANGE = ("Div", "Exp", "Log", "Pow", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin", "Sqrt")


def is_undefined(model, feeds, must_be_finite):
    """Whether the run does one of the things that `_suspects` lists, at any depth of the model."""
    if must_be_finite and not all(np.isfinite(array).all() for array in feeds.values()):
        return True
    model = onnx.ModelProto.FromString(model.SerializeToString())
    names = (f"assertion_{number}" for number in itertools.count())
    holders = [model.graph, *model.functions]
    for holder in holders:

        def op(op_type, *inputs, holder=holder, **attributes):
            arguments = [each if isinstance(each, str) else op("Constant", value=_tensor(each)) for each in inputs]
            name = next(names)
            holder.node.append(helper.make_node(op_type, arguments, [name], name, **attributes))
            return name

        for node in list(holder.node):
            holders += subgraph_protos(node)
            for found in _suspects(node, op, must_be_finite):
                count = op("ReduceSum", op("Cast", found, to=TensorProto.FLOAT), keepdims=0)
                op("Gather", [0], op("Cast", count, to=TensorProto.INT64))  # fails unless the count is 0
    session = harness.open_session(model)
    try:
        session.run(None, feeds)
    except Exception as error:
        return "assertion_" in str(error)
    return False


def _tensor(content):
    return numpy_helper.from_array(np.float32(content))


def _suspects(node, op, must_be_finite):
    """Boolean tensors that are true where the node's result is not settled."""

    def operand():
        return op("Cast", node.input[0], to=TensorProto.FLOAT)

    def size():
        return op("Abs", op("Cast", node.output[0], to=TensorProto.FLOAT))

    match node.op_type:
        case "ReduceMax" | "ReduceMin":  # ONNX does not say whether NaN wins, and it depends on the layout
            yield op("IsNaN", operand())
        case "MaxPool":  # likewise, and some kernels start from the lowest number
            yield op("Not", op("Greater", operand(), -np.inf))
        case "AveragePool":  # some kernels start from +0, and they differ on an input shorter than the window
            yield op("Less", op("Div", 1, operand()), -_EDGE)
            window = {each.name: np.array(each.ints) for each in node.attribute}
            least = window["kernel_shape"] - window.get("pads", np.zeros(2)).reshape(2, -1).sum(0)
            yield op("Less", op("Cast", op("Shape", node.input[0]), to=TensorProto.FLOAT), [0, 0, *least])
        case "Clip":  # it makes the largest number of infinity, and sums of those overflow or not by their order
            yield op("Greater", size(), _EDGE)
        case "Cast" if any(each.name == "to" and each.i in INTEGER_RANGES for each in node.attribute):
            yield op("Not", op("Less", op("Abs", operand()), _EDGE))  # ONNX does not say which integer infinity is
        case "Reciprocal":  # of a subnormal number
            yield op("And", op("Greater", size(), _EDGE), op("Cast", node.input[0], to=TensorProto.BOOL))
    if must_be_finite and node.op_type in _MAY_LEAVE_THE_RANGE:
        yield op("Not", op("Less", size(), _EDGE))
