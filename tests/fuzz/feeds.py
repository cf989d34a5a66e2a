"""Inputs for a random model: ordinary ones, and those on which rewrites tend to go wrong."""

import re

import numpy as np
from onnx import helper, numpy_helper


def _with_some(numbers):
    return lambda x, rng: np.where(rng.random(x.shape) < rng.choice([0.05, 0.3]), rng.choice(numbers, x.shape), x)


CONTENTS = {
    "ordinary": lambda x, rng: x,
    "ties": lambda x, rng: np.round(x * 2) / 2,
    "flat": lambda x, rng: np.full(x.shape, rng.choice([255, 255, 0, -0.0, 1])),
    "large mean": lambda x, rng: x + rng.choice([-1000, 100, 1000]),
    "large": lambda x, rng: x * rng.choice([50, 1e4]),
    "zeros": lambda x, rng: np.where(rng.random(x.shape) < 0.7, x * 0, x),
    "infinite": _with_some([np.inf, -np.inf]),
    "nan": _with_some([np.nan, np.nan, np.inf, -np.inf]),
}
"""What to make of normally distributed numbers."""


def draw_shapes(model, rng, kind):
    """The shape of each input. `kind` is "any", "likely" to be valid, "empty", or "unequal" under one name."""
    sizes, common = {}, rng.choice([1, 2, 4, 6, 8])

    def size_of(dim):
        if dim.HasField("dim_value"):
            return dim.dim_value
        known = re.search(r"_was(\d+)$", dim.dim_param)
        size = rng.choice([1, 2, 3, 4, 5, 7]) if kind == "any" else int(known[1]) if known else common
        if kind == "empty" and rng.random() < 0.5:
            size = 0
        if kind == "unequal" and rng.random() < 0.3:
            return rng.choice([1, 1, 2, 3, 12])
        return sizes.setdefault(dim.dim_param, size) if dim.dim_param else size

    return {info.name: [size_of(dim) for dim in info.type.tensor_type.shape.dim] for info in model.graph.input}


def draw_feeds(model, rng, shapes, content, small_integers):
    arrays = np.random.default_rng(rng.getrandbits(32))
    defaults = {tensor.name: tensor for tensor in model.graph.initializer}
    feeds = {}
    for info in model.graph.input:
        shape, dtype = shapes[info.name], helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if info.name in defaults:
            if model.ir_version > 3 and dtype.kind == "f":
                feeds[info.name] = np.asarray(numpy_helper.to_array(defaults[info.name]) * 0.5 + 0.25, dtype)
        elif dtype.kind == "f":
            # One spoilt input among sound ones shows what all of them together would hide.
            chosen = content if not feeds or arrays.random() < 0.6 else "ordinary"
            chosen = "ordinary" if len(shapes) > 1 and not feeds and arrays.random() < 0.3 else chosen
            with np.errstate(over="ignore"):
                feeds[info.name] = np.asarray(
                    CONTENTS[chosen](np.asarray(arrays.standard_normal(shape) * 2), arrays), dtype
                )
        else:
            low, high = (0, 2) if small_integers or dtype.kind == "b" else (-5 * (dtype.kind == "i"), 9)
            values = arrays.integers(low, high, () if content == "flat" else shape)
            feeds[info.name] = np.full(shape, values).astype(dtype)
    return feeds
