"""Writing test graphs as Python expressions."""

import ast

import numpy as np
from onnx import helper, numpy_helper, shape_inference

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow", ast.MatMult: "MatMul"}


def spell(program, opset=23, dtype="float32", outputs="y", weights=None, **inputs):
    """A model from assignments such as "m = ReduceMean(x, [-1]); y = x - m".

    Numbers are constants of `dtype`, and lists are int64. An input is a shape, or a pair of a dtype and a shape.
    A weight is an array, or the shape of a random one.
    """
    nodes, tensors, names = [], [], {}
    rng = np.random.default_rng(3)
    for name, weight in (weights or {}).items():
        array = rng.standard_normal(weight).astype(dtype) if isinstance(weight, tuple) else np.asarray(weight)
        tensors.append(numpy_helper.from_array(array, name))

    def emit(tree, targets=None):
        match tree:
            case ast.Name():
                return names.get(tree.id, tree.id)
            case ast.BinOp():
                op, operands, attributes = _OPERATORS[type(tree.op)], [tree.left, tree.right], {}
            case ast.Call():
                op, operands = tree.func.id, tree.args
                attributes = {each.arg: ast.literal_eval(each.value) for each in tree.keywords}
            case _:
                content = ast.literal_eval(tree)
                if content is None:
                    return ""
                array = np.array(content, np.int64 if isinstance(content, list) else dtype)
                tensors.append(numpy_helper.from_array(array, f"c{len(tensors)}"))
                return tensors[-1].name
        arguments = [emit(each) for each in operands]
        nodes.append(helper.make_node(op, arguments, targets or [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for statement in ast.parse("\n".join(line.strip() for line in program.splitlines())).body:
        targets = [each.id for each in ast.walk(statement.targets[0]) if isinstance(each, ast.Name)]
        names[targets[0]] = emit(statement.value, targets)

    def info(name, spec):
        kind, shape = spec if isinstance(spec, tuple) else (dtype, spec)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)

    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    graph = helper.make_graph(nodes, "g", [info(*each) for each in inputs.items()], results, tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    for declared, inferred in zip(model.graph.output, shape_inference.infer_shapes(model).graph.output, strict=True):
        declared.CopyFrom(inferred)
    return model
