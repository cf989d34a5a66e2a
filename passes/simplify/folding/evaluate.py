"""Computing groups: with numpy where every node has a kernel, and otherwise in one run of the runtime."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from optimizer.graph import Refusal, Tensor, Value, require
from optimizer.ops.traits import MOVES
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import RunError

from .groups import Group
from .kernels import has_kernel, run_kernel

Results = dict[Value, Tensor]


def evaluate(groups: Sequence[Group], runtime: Runtime) -> Iterator[tuple[Group, Results | Refusal]]:
    batch = []
    for group in groups:
        if all(map(has_kernel, group.nodes)):
            yield group, with_numpy(group)
        else:
            batch.append(group)
    if batch:
        yield from _with_runtime(batch, runtime)


def with_numpy(group: Group) -> Results | Refusal:
    known: Results = {}
    reads_left = Counter([*group.results, *(value for node in group.nodes for value in node.inputs)])
    for node in group.nodes:
        try:
            tensors = run_kernel(node, [known.get(value, value.const) if value else None for value in node.inputs])
            for value, tensor in zip(node.outputs, tensors, strict=True):
                _check_result(value, tensor)
                known[value] = tensor
        except Refusal as refusal:
            return refusal.at(node)
        for read in node.reads():
            reads_left[read] -= 1
            if not reads_left[read]:
                known.pop(read, None)
    return {value: known[value] for value in group.results}


def _with_runtime(groups: Sequence[Group], runtime: Runtime) -> Iterator[tuple[Group, Results | Refusal]]:
    from optimizer.runtime.fragment import Fragment, Header

    wanted = [value for group in groups for value in group.results]
    nodes = [node for group in groups for node in group.nodes]
    try:
        arrays = runtime.evaluate(Fragment(Header(nodes[0].model), nodes, {}, wanted).model, {})
    except RunError as error:
        if len(groups) == 1:
            culprit = next(node for node in reversed(groups[0].nodes) if not has_kernel(node))
            yield groups[0], Refusal(f"{runtime.name} cannot compute it: {error}", culprit)
        else:
            yield from _with_runtime(groups[: len(groups) // 2], runtime)
            yield from _with_runtime(groups[len(groups) // 2 :], runtime)
        return
    computed = dict(zip(wanted, arrays, strict=True))
    for group in groups:
        results = {value: Tensor.from_array(np.asarray(computed[value])) for value in group.results}
        try:
            for value, tensor in results.items():
                _check_result(value, tensor)
        except Refusal as refusal:
            yield group, refusal.at(value.producer)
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
