"""Changing the shapes of a model's inputs, and which initializers a caller may override."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from optimizer.errors import UsageError, unknown_name
from optimizer.graph.dims import UNNAMED
from optimizer.graph.from_proto import subgraph_protos
from optimizer.graph.to_proto import Skeleton
from optimizer.io.load import build_model
from optimizer.shapes import find_contradiction
from optimizer.shapes.declared import is_fixed

Dimension = TensorShapeProto.Dimension


def required_input_names(graph: GraphProto) -> list[str]:
    defaults = _initializer_names(graph)
    return [info.name for info in graph.input if info.name not in defaults]


def input_dimension_names(graph: GraphProto) -> set[str]:
    return {dim.dim_param for info in graph.input for dim in _dims(info)} - {""}


def freeze_initializers(skeleton: Skeleton) -> Skeleton:
    """Take the inputs that have a default out of the interface, which makes them constants."""
    if skeleton.proto.ir_version < 4:  # they are constants already
        return skeleton
    edited = _copy(skeleton)
    graph, defaults = edited.proto.graph, _initializer_names(skeleton.proto.graph)
    del graph.input[:]
    graph.input.extend(info for info in skeleton.proto.graph.input if info.name not in defaults)
    return edited


def set_input_shapes(
    skeleton: Skeleton, shapes: Mapping[str, Sequence[int | str | None]], dims: Mapping[str, int] | None = None
) -> Skeleton:
    """Give inputs these shapes and named dimensions these sizes, and bring the other declared shapes in line."""
    edited = _copy(skeleton)
    graph = edited.proto.graph
    _check_dimension_names(graph, dims or {})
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
        _forget_declared_sizes(graph)
    kept = {size for shape in shapes.values() for size in shape if isinstance(size, str)}
    for info in _declarations(graph):
        for dim in _dims(info):
            if len(sizes := implied.get(dim.dim_param, set())) == 1 and dim.dim_param not in kept - set(dims or ()):
                [dim.dim_value] = sizes
    for info, value in zip(graph.output, build_model(edited).graph.outputs, strict=True):
        for dim, inferred in zip(_dims(info), value.shape or (), strict=False):
            if isinstance(inferred, int):
                dim.dim_value = inferred
            elif not dim.WhichOneof("value") and repr(inferred) in kept:
                dim.dim_param = repr(inferred)
    return edited


def refuse_false_freedom(skeleton: Skeleton, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Refuse to declare fixed dimensions dynamic if the graph has their sizes built in, as a Reshape often does."""
    declared = {info.name: [dim.dim_value for dim in _dims(info)] for info in skeleton.proto.graph.input}

    def scaled(factor: float) -> dict[str, list[int | str | None]]:
        return {
            name: [
                math.ceil(old * factor) if old > 0 and not isinstance(size, int) else size
                for size, old in zip_longest(shape, declared[name], fillvalue=0)
            ]
            for name, shape in shapes.items()
        }

    # Smaller is tried too, since a table of positions may end at the size that was fixed.
    trials = [trial for trial in (scaled(2), scaled(0.5)) if trial != scaled(1)]
    contradictions = [find_contradiction(build_model(set_input_shapes(skeleton, trial))) for trial in trials]
    if contradictions and all(contradictions):
        raise UsageError(
            "--input-shape: the graph has sizes built in, so they cannot be made dynamic; "
            f"at twice the size, {contradictions[0]}"
        )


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


def _check_dimension_names(graph: GraphProto, dims: Mapping[str, int]) -> None:
    known = input_dimension_names(graph)
    for name in dims:
        if name not in known:
            raise UsageError(f"--dim: {unknown_name('input dimension', name, known)}")


def _forget_declared_sizes(main: GraphProto) -> None:
    for graph in _graphs(main):
        del graph.value_info[:]
        for info in (*graph.output, *(() if graph is main else graph.input)):
            for dim in _dims(info):
                dim.ClearField("dim_value")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraph_protos(node):
            yield from _graphs(body)


def _declarations(main: GraphProto) -> list[ValueInfoProto]:
    return [info for graph in _graphs(main) for info in (*graph.input, *graph.output, *graph.value_info)]


def _dims(info: ValueInfoProto) -> Sequence[Dimension]:
    return info.type.tensor_type.shape.dim


def _initializer_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}


def _copy(skeleton: Skeleton) -> Skeleton:
    proto = ModelProto()
    proto.CopyFrom(skeleton.proto)
    return Skeleton(proto, skeleton.blobs)
