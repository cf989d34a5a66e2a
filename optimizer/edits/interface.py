"""Changing the shapes of a model's inputs, and which initializers a caller may override."""

from collections.abc import Mapping, Sequence
from itertools import chain

from onnx import FunctionProto, GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from optimizer.errors import UsageError, unknown_name
from optimizer.graph.dims import UNNAMED, Dim, Shape, depends_on_data, evaluate, symbols, unnamed_symbol
from optimizer.graph.proto.declarations import innermost
from optimizer.graph.proto.functions import all_node_protos
from optimizer.graph.proto.read import initializer_names, remove_where, subgraph_protos
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.shapes.declared import is_fixed

Dimension = TensorShapeProto.Dimension


def required_input_names(graph: GraphProto) -> list[str]:
    defaults = initializer_names(graph)
    return [info.name for info in graph.input if info.name not in defaults]


def input_dimension_names(graph: GraphProto) -> set[str]:
    return {dim.dim_param for info in graph.input for dim in _dims(info)} - {""}


def freeze_initializers(skeleton: Skeleton) -> Skeleton:
    """Take the inputs that have a default out of the interface, which makes them constants."""
    if skeleton.proto.ir_version < 4:  # they are constants already
        return skeleton
    edited, defaults = skeleton.copy(), initializer_names(skeleton.proto.graph)
    remove_where(edited.proto.graph.input, lambda info: info.name in defaults)
    return edited


def set_input_shapes(
    skeleton: Skeleton, shapes: Mapping[str, Sequence[int | str | None]], dims: Mapping[str, int] | None = None
) -> Skeleton:
    """Give inputs these shapes and named dimensions these sizes, and bring the other declared shapes in line."""
    edited = skeleton.copy()
    graph = edited.proto.graph
    given_names = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    known = input_dimension_names(graph) | given_names
    if unknown := [name for name in dims or () if name not in known]:
        raise UsageError(f"--dim: {unknown_name('input dimension', unknown[0], known)}")
    implied: dict[str, set[int]] = {}
    overrides_fixed = False
    for info in graph.input:
        if info.name in shapes:
            overrides_fixed |= _set_shape(info, shapes[info.name], implied)
    for name, size in (dims or {}).items():
        if implied.setdefault(name, {size}) != {size}:
            raise UsageError(
                f"--dim {name}={size} contradicts --input-shape, which makes it {max(implied[name] - {size})}"
            )
    # A name that was given two sizes did not stand for one size, so what was declared with it says nothing.
    if overrides_fixed or any(len(sizes) > 1 for sizes in implied.values()):
        _forget_declared_sizes(edited.proto)
    fixed = {name: min(sizes) for name, sizes in implied.items() if len(sizes) == 1}
    for name in given_names - set(dims or ()):
        fixed.pop(name, None)
    for info in chain(graph.input, *_inner_declarations(edited.proto)):
        _fix_names(info, fixed)
    names, old_names = symbol_names(graph), input_dimension_names(skeleton.proto.graph)
    for info, value in zip(graph.output, build_model(edited).graph.outputs, strict=True):
        if value.shape is None:  # the file's word is all there is
            _fix_names(info, fixed)
        elif info.type.tensor_type.HasField("shape"):
            _declare_inferred(info, value.shape, names, old_names, overrides_fixed)
    return edited


def _fix_names(info: ValueInfoProto, sizes: Mapping[str, int]) -> None:
    for dim in innermost(info.type).tensor_type.shape.dim:
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]


def _declare_inferred(
    info: ValueInfoProto, shape: Shape, names: Mapping[str, str], old_names: set[str], is_resized: bool
) -> None:
    declared = info.type.tensor_type.shape.dim
    if len(declared) != len(shape):
        del declared[:]
        declared.extend(Dimension() for _ in shape)
    for dim, size in zip(declared, shape, strict=True):
        name = size_name(size, names)
        if isinstance(size, int):
            dim.dim_value = size
        elif name and (name not in old_names or not dim.WhichOneof("value")):
            dim.dim_param = name
        elif is_resized and dim.dim_param in set(names.values()) - {name} and not depends_on_data(size):
            dim.ClearField("dim_param")


def symbol_names(graph: GraphProto) -> dict[str, str]:
    """What the inputs call each size, by the symbols that inference may have for it."""
    return {
        symbol: dim.dim_param
        for info in graph.input
        for axis, dim in enumerate(_dims(info))
        if dim.dim_param not in UNNAMED
        for symbol in (dim.dim_param, repr(unnamed_symbol(info.name, axis)))
    }


def size_name(size: Dim, names: Mapping[str, str]) -> str | None:
    """The name of the inputs' size that this is, given that sizes of one name are equal."""
    own = symbols(size)
    is_same = all(evaluate(size, dict.fromkeys(own, number)) == number for number in (1, 2, 3, 2**31 - 1))
    return names.get(own[0]) if is_same and len({names.get(symbol) for symbol in own}) == 1 else None


def with_sizes(skeleton: Skeleton, sizes: Mapping[tuple[str, int], int | None]) -> Skeleton:
    """A copy to experiment on, with these sizes by input and axis, and no other size declared. None is dynamic."""
    sized = skeleton.copy()
    graph = sized.proto.graph
    inputs = {info.name: info for info in graph.input}
    for (name, axis), size in sizes.items():
        _dims(inputs[name])[axis].CopyFrom(Dimension(dim_value=size))
    _forget_declared_sizes(sized.proto)
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    return sized


def check_rank(info: ValueInfoProto, shape: Sequence[object], option: str) -> None:
    if not info.type.HasField("tensor_type"):
        raise UsageError(f"{option}: input '{info.name}' is not a tensor")
    if info.type.tensor_type.HasField("shape") and len(_dims(info)) != len(shape):
        raise UsageError(
            f"{option}: input '{info.name}' has {len(_dims(info))} dimensions, but {len(shape)} were given"
        )


def _set_shape(info: ValueInfoProto, shape: Sequence[int | str | None], implied: dict[str, set[int]]) -> bool:
    """Returns whether a fixed size was replaced. The sizes that named dimensions get are added to `implied`."""
    check_rank(info, shape, "--input-shape")
    declared = info.type.tensor_type.shape
    declared.SetInParent()
    declared.dim.extend(Dimension() for _ in range(len(shape) - len(declared.dim)))
    overrides_fixed = False
    for dim, size in zip(declared.dim, shape, strict=True):
        was_fixed = is_fixed(dim)
        overrides_fixed |= was_fixed and dim.dim_value != size
        if isinstance(size, int):
            if dim.dim_param not in UNNAMED:
                implied.setdefault(dim.dim_param, set()).add(size)
            dim.dim_value = size
        elif size is not None:
            dim.dim_param = size
        elif was_fixed:
            dim.ClearField("dim_value")
    return overrides_fixed


def _forget_declared_sizes(model: ModelProto) -> None:
    """Types stay, since nothing else tells those of a custom op. Inner ranks go, as a Squeeze may change them."""
    inner, ports = _inner_declarations(model)
    for info in inner:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for info in (*model.graph.output, *inner, *ports):
        for dim in innermost(info.type).tensor_type.shape.dim:
            dim.ClearField("dim_value")


def _inner_declarations(model: ModelProto) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    """Those of the inner values of all graphs and functions, and those of the subgraphs' inputs and outputs."""
    bodies = [body for node in all_node_protos(model) for body in subgraph_protos(node)]
    holders: list[GraphProto | FunctionProto] = [model.graph, *model.functions, *bodies]
    inner = [info for holder in holders for info in holder.value_info]
    return inner, [info for body in bodies for info in (*body.input, *body.output)]


def _dims(info: ValueInfoProto) -> Sequence[Dimension]:
    return info.type.tensor_type.shape.dim
