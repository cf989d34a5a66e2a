"""Ops whose function body in onnx is as exact as their kernels."""

from onnx import AttributeProto, FunctionProto, defs, helper

from optimizer.graph import Node, Value
from optimizer.graph.attributes import decode_attribute
from optimizer.graph.operands import MOVED_ATTRIBUTES
from optimizer.graph.proto.functions import called_body
from optimizer.graph.schemas import find_schema
from optimizer.rewrite import Refusal, require

from .speller import Speller, spelling

_OPS = (
    "BlackmanWindow Celu CenterCropPad Elu HammingWindow HannWindow "
    "NegativeLogLikelihoodLoss Selu Shrink SoftmaxCrossEntropyLoss Softsign SwiGLU ThresholdedRelu"
)
_CONSTANT_TYPES = {"value_float": 1, "value_floats": 1, "value_int": 7, "value_ints": 7}


@spelling(*_OPS.split())
def inline_onnx_body(s: Speller, node: Node) -> list[Value | None]:
    """op(x) = the function body that the standard gives for it."""
    function = _body(node)
    values: dict[str, Value | None] = dict(zip(function.input, node.inputs, strict=False))
    for step in called_body(function, node.proto).node:
        require(all(each.type != AttributeProto.GRAPH for each in step.attribute), "its body has a subgraph")
        settings = {each.name: decode_attribute(each, node.model.blobs) for each in step.attribute}
        op, inputs = step.op_type, [values.get(name) for name in step.input]
        if op == "Constant":
            [(name, content)] = settings.items()
            results = [s.patch.constant(content, _CONSTANT_TYPES.get(name))]
        elif op == "CastLike" and inputs[0] and inputs[1]:  # which the model's opset may lack
            results = [s.cast(inputs[0], inputs[1].dtype)]
        else:
            for name, moved in MOVED_ATTRIBUTES.get(op, {}).items():
                if node.opset < moved.since and inputs[moved.position :]:
                    raise Refusal(f"its body gives {op} its {name} in a way that opset {node.opset} lacks")
            results = s.node(op, *inputs, outputs=len(step.output), **settings)
        values.update(zip(step.output, results, strict=False))
    return [values.get(name) for name in function.output]


def _body(node: Node) -> FunctionProto:
    """That of the model's opset or, for an elementwise op that got its body later, the first."""
    schema = find_schema(node.op, node.opset)
    if schema is not None and not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        schema = find_schema(node.op, defs.onnx_opset_version())
    if schema is None:
        raise Refusal("it is no standard op at this opset")
    fixed, varying = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((each for each in fixed + varying if each <= node.opset), default=min(fixed + varying))
    if version in fixed:
        serialized = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [helper.make_tensor_type_proto(value.dtype if value else 0, None) for value in node.inputs]
        call = helper.make_node(
            node.op, ["x" * bool(x) for x in node.inputs], ["y" * bool(y.name) for y in node.outputs]
        )
        call.attribute.extend(node.proto.attribute)
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    require(serialized, "onnx gives no body for such a node")
    function = FunctionProto.FromString(serialized)
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.type
    )
    return function
