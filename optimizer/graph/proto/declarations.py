"""The shapes that a changed model declares. One that a runtime let pass in the original may stop the result loading."""

from onnx import TypeProto, ValueInfoProto

from optimizer.graph.dims import Dim, depends_on_data
from optimizer.graph.ir import Graph, Value


def innermost(kind: TypeProto) -> TypeProto:
    """The type itself, or that of what a sequence or optional holds in the end."""
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind


def is_disproved(info: ValueInfoProto, value: Value) -> bool:
    """Whether the value never has the shape that is declared for it."""
    declared = info.type.tensor_type
    if value.shape is None or not declared.HasField("shape"):
        return False
    return len(declared.shape.dim) != len(value.shape) or any(
        isinstance(size, int) for _, size in _unproven_sizes(info, value)
    )


def correct(info: ValueInfoProto, value: Value) -> None:
    """Take back what is disproved of an output's shape."""
    if not is_disproved(info, value):
        return
    dims = info.type.tensor_type.shape.dim
    if len(dims) != value.rank:
        del dims[:]
        for size in value.shape or ():
            dims.add(dim_value=size if isinstance(size, int) else None)
    for axis, size in _unproven_sizes(info, value):
        if isinstance(size, int):  # left open, since onnx's own inference may be where the wrong number came from
            dims[axis].ClearField("dim_value")


def valid_value_infos(graph: Graph) -> list[ValueInfoProto]:
    """Without those that fix a size which follows the inputs: a runtime would fold a Shape node that now reads it."""
    if not graph.value_infos:
        return []
    values = {value.name: value for value in graph.values()}
    declared = ((info, values[name]) for name, info in graph.value_infos.items() if name in values)
    return [
        info
        for info, value in declared
        if not is_disproved(info, value) and all(depends_on_data(size) for _, size in _unproven_sizes(info, value))
    ]


def _unproven_sizes(info: ValueInfoProto, value: Value) -> list[tuple[int, Dim]]:
    """The axes that are declared with a number which is not the inferred size, each with that size."""
    pairs = enumerate(zip(info.type.tensor_type.shape.dim, value.shape or (), strict=False))
    return [
        (axis, size)
        for axis, (dim, size) in pairs
        # Exporters write -1 for any size, but onnx holds it against a number.
        if dim.HasField("dim_value") and dim.dim_value != size and (dim.dim_value >= 0 or isinstance(size, int))
    ]
