"""Made-up values for what no run provides: the results of custom ops, and the inputs of a loop's body."""

from typing import Any

import numpy as np
from onnx import TensorProto

from optimizer.graph import Value
from optimizer.graph.dims import evaluate
from optimizer.graph.tensor import onnx_dtype
from optimizer.verify.closeness import holds_floats
from optimizer.verify.guesses import Readers, guess_dtype, guess_shape
from optimizer.verify.roles import Role
from optimizer.verify.values import Source
from optimizer.verify.wiring import Wiring


def made_up(value: Value, like: Any, readers: Readers, source: Source) -> Any:
    """A tensor that fits what is proven or declared of `value` and what reads it, and otherwise resembles `like`."""
    graph = value.graph
    infos = (*graph.output_infos, *graph.inputs.values(), graph.value_infos.get(value.name))
    declared = next((info.type.tensor_type for info in infos if info and info.name == value.name), None)
    is_array = isinstance(like, np.ndarray)
    dtype = value.dtype or (declared.elem_type if declared else 0) or guess_dtype(value, readers)
    dtype = dtype or (onnx_dtype(like.dtype) if holds_floats(like) else TensorProto.FLOAT)
    sizes: list[int | None] | None = None
    if value.shape is not None:
        sizes = [evaluate(dim, source.sizes) for dim in value.shape]
    elif declared and declared.HasField("shape"):
        sizes = [dim.dim_value if dim.dim_value > 0 else source.sizes.get(dim.dim_param) for dim in declared.shape.dim]
    start = like.shape if is_array else (2, 4)
    if sizes is not None and len(sizes) != len(start):
        start = (4,) * len(sizes)
    shape = guess_shape(value, readers, start)
    if sizes is not None:
        guessed = shape if len(shape) == len(sizes) else start
        shape = tuple(guess if size is None or size < 0 else size for size, guess in zip(sizes, guessed, strict=True))
    return source.draw(dtype, shape, Role(limits=[3] if source.style == "plain" else []))


def body_argument(value: Value, wiring: Wiring) -> Value | None:
    """The outer value that an input of a subgraph starts from or is a slice of."""
    owner = value.graph.owner
    if owner is None or owner.op not in ("Loop", "Scan", "SequenceMap") or not value.is_input:
        return None
    index = list(value.graph.inputs).index(value)
    arguments = wiring(owner)
    return arguments[index] if index < len(arguments) and not (owner.op == "Loop" and index < 2) else None


def body_input(value: Value, argument: Any, readers: Readers, source: Source) -> Any:
    """What an input of a subgraph might hold in some iteration. Floats are drawn, since sums start out as zeros."""
    owner = value.graph.owner
    assert owner is not None
    index = list(value.graph.inputs).index(value)
    if owner.op == "Loop" and index < 2:
        number = np.array((1, 0, 2)[source.turn % 3], np.int64) if index == 0 else np.array(True)
        return number.reshape((1,) * (value.rank or 0))
    if owner.op == "SequenceMap" and isinstance(argument, list) and argument:
        return argument[0]
    if owner.op == "Scan" and isinstance(argument, np.ndarray):
        scanned = index - len(value.graph.inputs) + owner.attr("num_scan_inputs")
        axis = owner.attr("scan_input_axes")[scanned] if scanned >= 0 and owner.attr("scan_input_axes") else 0
        if scanned >= 0 and argument.size and -argument.ndim <= axis < argument.ndim:
            return np.asarray(np.take(argument, -1, axis))
    if holds_floats(argument):
        return source.draw(onnx_dtype(argument.dtype), argument.shape, Role())
    return made_up(value, None, readers, source) if argument is None else argument
