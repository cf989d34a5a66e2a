"""Cutting a model at inner values."""

from collections.abc import Sequence

from onnx import GraphProto, ValueInfoProto, helper

from optimizer.edits.interface import size_name, symbol_names
from optimizer.errors import UsageError, unknown_name
from optimizer.graph import Graph, Value
from optimizer.graph.order import reachable
from optimizer.graph.proto.read import without
from optimizer.graph.proto.write import MODELLED_FIELDS, Skeleton
from optimizer.io.load import build_model


def extract(skeleton: Skeleton, inputs: Sequence[str], outputs: Sequence[str]) -> Skeleton:
    """The part of the model that computes `outputs` (by default its own) from `inputs` and from its own inputs.

    Inputs of the model that this part does not read are dropped. Each text may list several names, with commas.
    """
    graph = build_model(skeleton).graph
    values = {value.name: value for value in graph.values()}
    sources = _find(inputs, values, graph, "--inputs")
    results = _find(outputs, values, graph, "--outputs") or graph.outputs
    needed = reachable(results, lambda value: value.producer.reads() if value.producer and value not in sources else ())
    nodes = {value.producer for value in needed if value.producer and value not in sources}
    for value in sources:
        if value.producer in nodes:
            raise UsageError(
                f"--inputs: '{value.name}' comes from a node whose other outputs are needed; list those too"
            )

    original = skeleton.proto.graph
    kept = {value.name for value in needed} - {value.name for value in sources}
    part = without(original, *MODELLED_FIELDS)
    part.input.extend(_declare(value, original, is_input=True) for value in sources)
    part.input.extend(info for info in original.input if info.name in kept)
    part.output.extend(_declare(value, original, is_input=False) for value in results)
    part.node.extend(node.proto for node in graph.nodes if node in nodes)
    part.initializer.extend(tensor for tensor in original.initializer if tensor.name in kept)
    part.sparse_initializer.extend(sparse for sparse in original.sparse_initializer if sparse.values.name in kept)
    inner = kept - {value.name for value in results}
    part.value_info.extend(info for info in original.value_info if info.name in inner)
    proto = without(skeleton.proto, "graph")
    proto.graph.CopyFrom(part)
    return Skeleton(proto, skeleton.blobs)


def _find(texts: Sequence[str], values: dict[str, Value], graph: Graph, option: str) -> list[Value]:
    names = [name for text in texts for name in ([text] if text in values else map(str.strip, text.split(","))) if name]
    for name in names:
        if name in values:
            continue
        if node := next((node for node in graph.nodes if node.name == name and node.outputs), None):
            raise UsageError(f"{option}: '{name}' is a node, not a tensor; its output is '{node.output.name}'")
        raise UsageError(f"{option}: {unknown_name('tensor', name, values)}")
    return [values[name] for name in dict.fromkeys(names)]


def _declare(value: Value, original: GraphProto, is_input: bool) -> ValueInfoProto:
    """A declaration for a new place in the interface. What the file says of an inner value may be stale."""
    kept = (*original.input, *(() if is_input else original.output))
    if info := next((info for info in kept if info.name == value.name), None):
        return info
    if value.container is not None:
        return ValueInfoProto(name=value.name, type=value.container)
    if value.dtype and value.shape is not None:
        names = symbol_names(original)
        shape = [dim if isinstance(dim, int) else size_name(dim, names) for dim in value.shape]
        return helper.make_tensor_value_info(value.name, value.dtype, shape)
    if info := next((info for info in (*original.output, *original.value_info) if info.name == value.name), None):
        unproven = ValueInfoProto(name=info.name, type=info.type)
        for dim in unproven.type.tensor_type.shape.dim:
            dim.ClearField("dim_value")
        return unproven
    if value.dtype:
        return helper.make_tensor_value_info(value.name, value.dtype, None)
    raise UsageError(f"cannot cut at '{value.name}': its type is neither declared nor inferable")
