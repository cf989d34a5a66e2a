"""The oldest IR version that can hold a model. Old runtimes refuse a newer one, whatever the opset."""

from collections.abc import Iterator

from onnx import ModelProto, TensorProto, TypeProto, helper

from optimizer.graph import Model, Tensor

_FIRST_TYPE = {9: 17, 10: 21, 11: 23, 12: 24, 13: 25}
"""By IR version, the number of the first element type that it brought: float8, int4, float4, float8e8m0 and int2."""
_LAST_KNOWN_TYPE = 26
_CONTAINERS = {"sequence_type": 6, "map_type": 6, "sparse_tensor_type": 8, "optional_type": 8}


def oldest_ir_version(proto: ModelProto, model: Model) -> int:
    """`model` is its IR. Never below 4, where an initializer that is also an input would lose its meaning.

    The metadata of nodes and values needs no version: a reader that does not know those fields skips them.
    """
    needs = [4, helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)]
    needs += [proto.ir_version] * bool(proto.configuration)
    for graph in model.graph.graphs():
        needs += [5] * bool(graph.proto.quantization_annotation) + [6] * bool(graph.proto.sparse_initializer)
        tensors = [each for node in graph.members for each in node.attrs.values() if isinstance(each, Tensor)]
        dtypes = {value.dtype for value in graph.values()} | {tensor.dtype for tensor in tensors}
        declared = [info.type for info in (*graph.proto.input, *graph.proto.output, *graph.proto.value_info)]
        for kind in (*declared, *(value.container for value in graph.values() if value.container)):
            needs += _containers(kind, dtypes)
        newest = max(dtypes, default=TensorProto.FLOAT)
        needs += [version for version, first in _FIRST_TYPE.items() if newest >= first]
        needs += [proto.ir_version] * (newest > _LAST_KNOWN_TYPE)
    return max(needs)


def _containers(kind: TypeProto, dtypes: set[int]) -> Iterator[int]:
    """The version of each container in the type. Its element type is added to `dtypes`."""
    while (field := kind.WhichOneof("value")) in _CONTAINERS:
        yield _CONTAINERS[field]
        if field == "sparse_tensor_type":
            dtypes.add(kind.sparse_tensor_type.elem_type)
            return
        kind = kind.map_type.value_type if field == "map_type" else getattr(kind, field).elem_type
    dtypes.add(kind.tensor_type.elem_type)
