"""Made-up values for what no run provides: the results of custom ops, and the inputs of a loop's body."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from optimizer.graph import Value
from optimizer.graph.dims import evaluate
from optimizer.graph.tensor import holds_floats, is_float, onnx_dtype
from optimizer.graph.wiring import Wiring
from optimizer.inputs.axes import declared_sizes
from optimizer.inputs.random_values import MAX_ELEMENTS, RandomValues, can_be_drawn
from optimizer.inputs.roles import Role
from optimizer.inputs.shape_guesses import Readers, guess_dtype, guess_shape
from optimizer.runtime.errors import RunError


def is_declared(value: Value, sizes: Mapping[str, int]) -> bool:
    """Whether a made-up tensor can take the place of `value` with no guess: floats of a shape that the model states."""
    dtype, shape = _declaration(value, sizes)
    return is_float(dtype) and shape is not None and None not in shape


def _declaration(value: Value, sizes: Mapping[str, int]) -> tuple[int, list[int | None] | None]:
    info = value.declaration or ValueInfoProto()
    shape = declared_sizes(info, sizes) if value.shape is None else [evaluate(dim, sizes) for dim in value.shape]
    return value.dtype or info.type.tensor_type.elem_type, shape


def made_up(value: Value, like: Any, readers: Readers, source: RandomValues) -> Any:
    """A tensor that fits what is proven or declared of `value` and what reads it, and otherwise resembles `like`."""
    dtype, sizes = _declaration(value, source.sizes)
    dtype = (
        dtype or guess_dtype(value, readers) or (onnx_dtype(like.dtype) if holds_floats(like) else TensorProto.FLOAT)
    )
    start = like.shape if isinstance(like, np.ndarray) else (2, 4)
    if sizes is not None and len(sizes) != len(start):
        start = (4,) * len(sizes)
    shape = guess_shape(value, readers, start)
    if sizes is not None:
        guessed = shape if len(shape) == len(sizes) else start
        shape = tuple(guess if size is None or size < 0 else size for size, guess in zip(sizes, guessed, strict=True))
    if not can_be_drawn([shape]):
        raise RunError(f"'{value.name}' would have to be made up with more than {MAX_ELEMENTS} elements")
    return source.draw(dtype, shape, Role(limits=[3] if source.style == "plain" else []))


def body_argument(value: Value, wiring: Wiring) -> Value | None:
    """The outer value that an input of a subgraph starts from or is a slice of."""
    owner = value.graph.owner
    if owner is None or owner.op not in ("Loop", "Scan", "SequenceMap") or not value.is_input:
        return None
    index = list(value.graph.inputs).index(value)
    arguments = wiring(owner)
    return arguments[index] if index < len(arguments) and not (owner.op == "Loop" and index < 2) else None


def body_input(value: Value, argument: Any, readers: Readers, source: RandomValues) -> Any:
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
