"""One-line graphs for tables of cases."""

import re

import numpy as np
import onnx

from optimizer.testing import parse

OPSETS = (9, 10, 11, 13, 18, 23, 28)
_MOVED = {"Clip": 11, "Pad": 11, "Slice": 10, "Split": 13, "Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


def graph(inputs, body, outputs="y", opset=17, **weights):
    """A model with inferred output types. An argument like [1, -1] or 0.5 becomes an int64 or float32 constant."""

    def constant(match):
        name, text = f"k{len(weights)}", match[0]
        is_float = bool(re.search("[.e]|inf", text))
        items = [float(item) if is_float else int(item) for item in text.strip("[]").split(",") if item]
        weights[name] = np.array(items if text[0] == "[" else items[0], np.float32 if is_float else np.int64)
        return name

    def arguments(match):
        return re.sub(r"\[[^\]]*\]|(?<![\w.])-?(?:inf|\d[\d.]*(?:e-?\d+)?)\b", constant, match[0])

    body = re.sub(r"\([^()]*\)", arguments, body)
    model = parse(f"g ({inputs}) => () {{ {body} }}", opset, **weights)
    inferred = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for name in outputs.split():
        tensor = inferred[name].type.tensor_type
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(name, tensor.elem_type, [None] * len(tensor.shape.dim))
        )
    return model


def call(op, source, opset, **operands):
    """An op whose operands are attributes or inputs, as the opset has it. They are given in the order of the inputs."""
    if opset >= _MOVED.get(op, 18):
        return f"{op}({source}, {', '.join(map(str, operands.values()))})"
    return f"{op}<{', '.join(f'{name}={value}' for name, value in operands.items())}>({source})"
