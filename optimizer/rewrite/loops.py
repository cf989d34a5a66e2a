"""Putting the steps of a Loop into a patch."""

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value, require
from optimizer.graph.operands import known_integer
from optimizer.rewrite.patch import Patch
from optimizer.shapes.control import control_shapes


def unrolled(patch: Patch, loop: Node, count: int) -> list[Value]:
    """The results of a Loop that starts, and is over after `count` steps. Refuses if it may stop before."""
    counter_shape, flag_shape = control_shapes(loop)
    if counter_shape is None or flag_shape is None:
        raise Refusal("its counter or condition is not known to be a scalar or a vector")
    flag = patch.constant(np.ones((1,) * len(flag_shape)), TensorProto.BOOL)
    carried, scanned = [loop.input(index) for index in range(2, len(loop.inputs))], []
    for step in range(count):
        counter = patch.constant(np.full((1,) * len(counter_shape), step), TensorProto.INT64)
        condition, *results = patch.inline(loop.subgraphs[0], [counter, flag, *carried])
        while passed_on := condition.made_by("Identity"):
            condition = passed_on.input()
        # The standard ignores the body's condition in a Loop that is given none, but onnxruntime does not.
        require(step == count - 1 or known_integer(condition), "it may stop early")
        carried = results[: len(carried)]
        scanned.append([patch.op("Unsqueeze", value, axes=[0]) for value in results[len(carried) :]])
    stacked = [patch.op("Concat", *rows, axis=0) if count > 1 else rows[0] for rows in zip(*scanned, strict=True)]
    return [*carried, *stacked]
