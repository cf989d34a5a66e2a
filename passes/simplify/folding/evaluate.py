"""Computing groups: with numpy where every node has a kernel, and otherwise in one run of onnxruntime."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from optimizer.graph import Node, Tensor, Value
from optimizer.graph.proto.write import Skeleton
from optimizer.ops.traits import MOVES
from optimizer.rewrite import Refusal, require
from optimizer.runtime.child import RunError, Runtime
from passes.simplify.folding.groups import Group
from passes.simplify.folding.kernels import has_kernel, run_kernel

Results = dict[Value, Tensor]


def evaluate(groups: Sequence[Group], runtime: Runtime) -> Iterator[tuple[Group, Results | Refusal]]:
    batch = []
    for group in groups:
        if all(map(has_kernel, group.nodes)):
            try:
                yield group, with_numpy(group)
            except Refusal as refusal:
                yield group, refusal
        else:
            batch.append(group)
    if batch:
        yield from _with_onnxruntime(batch, runtime)


def with_numpy(group: Group) -> Results:
    known: Results = {}
    reads_left = Counter([*group.results, *(value for node in group.nodes for value in node.inputs)])
    for node in group.nodes:
        try:
            tensors = run_kernel(node, [known.get(value, value.const) if value else None for value in node.inputs])
            for value, tensor in zip(node.outputs, tensors, strict=True):
                _check_result(value, tensor)
                known[value] = tensor
        except Refusal as refusal:
            raise Refusal(refusal.reason, node) from None
        for read in node.reads():
            reads_left[read] -= 1
            if not reads_left[read]:
                known.pop(read, None)
    return {value: known[value] for value in group.results}


def _with_onnxruntime(groups: Sequence[Group], runtime: Runtime) -> Iterator[tuple[Group, Results | Refusal]]:
    wanted = [value for group in groups for value in group.results]
    try:
        arrays = runtime.evaluate(_model_of([node for group in groups for node in group.nodes], wanted), {})
    except RunError as error:
        if len(groups) == 1:
            culprit = next(node for node in reversed(groups[0].nodes) if not has_kernel(node))
            yield groups[0], Refusal(f"onnxruntime cannot compute it: {error}", culprit)
        else:
            yield from _with_onnxruntime(groups[: len(groups) // 2], runtime)
            yield from _with_onnxruntime(groups[len(groups) // 2 :], runtime)
        return
    computed = dict(zip(wanted, arrays, strict=True))
    for group in groups:
        results = {value: Tensor.from_array(np.asarray(computed[value])) for value in group.results}
        try:
            for value, tensor in results.items():
                _check_result(value, tensor)
        except Refusal as refusal:
            yield group, Refusal(refusal.reason, value.producer)
        else:
            yield group, results


def _check_result(value: Value, tensor: Tensor) -> None:
    shape = tensor.shape if value.static_shape is None else value.static_shape
    agrees = (tensor.dtype, tensor.shape) == (value.dtype, shape) and value.rank in (None, len(shape))
    require(agrees, "its result does not have the type and shape that the standard gives it")
    assert value.producer is not None
    if tensor.dtype == TensorProto.FLOAT16 and value.producer.op not in MOVES:
        # Runtimes that compute float16 in float32 never see this overflow.
        require(not np.isinf(tensor.array()).any(), "its result overflows float16")


def _model_of(nodes: Sequence[Node], outputs: Sequence[Value]) -> Skeleton:
    model = nodes[0].model
    skeleton = Skeleton(ModelProto(ir_version=max(model.ir_version, 4)), model.blobs.copy())
    skeleton.proto.opset_import.add(domain="", version=model.opset)
    graph = skeleton.proto.graph
    graph.name = "constants"
    names: dict[Value, str] = {}  # values from several scopes may share a name

    def name_of(value: Value | None) -> str:
        if value is None or not value.name:
            return ""
        if value not in names:
            names[value] = f"v{len(names)}"
            if value.const is not None:
                value.const.write_to(graph.initializer.add(), skeleton.blobs)
                graph.initializer[-1].name = names[value]
        return names[value]

    for node in nodes:
        inputs, results = list(map(name_of, node.inputs)), list(map(name_of, node.outputs))
        graph.node.add(op_type=node.op, input=inputs, output=results, attribute=node.proto.attribute)
    for value in outputs:
        graph.output.add(name=names[value]).type.tensor_type.elem_type = value.dtype
    return skeleton
