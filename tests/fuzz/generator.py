"""Random valid models, each with inputs that it runs on and the outputs that it gives."""

import math
from random import Random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from optimizer.io.load import load_model
from tests import harness
from tests.fuzz import motifs, mutations
from tests.fuzz.builder import Builder, Unfit, inferred, need, rename
from tests.fuzz.checks import with_modes
from tests.fuzz.feeds import CONTENTS, draw_feeds, draw_shapes
from tests.fuzz.steps import FAMILIES, LAYERS, STEPS

_OPSETS = (9, 10, 11, 12, 13, 13, 14, 15, 16, 17, 17, 18, 18, 19, 20, 21, 22, 23, 24, 25, 26, 28)
_DTYPES = ["float32"] * 8 + ["float64", "float16", "int64", "int32", "bool"]
_DEVICES = ("vpu", "cldnn", "gna")
_TARGETS = ["cpu"] * 17 + ["vpu", "cldnn", "gna", "onnxruntime", "onnxruntime", "lacking", "lacking"]
_MAX_ELEMENTS = 200_000


class Run(NamedTuple):
    feeds: dict
    outputs: list
    kind: str = "ordinary"
    modes: frozenset = frozenset()
    """The `checks.Mode`s in which the model gives these outputs."""


class Case(NamedTuple):
    model: onnx.ModelProto
    runs: list[Run]
    target: str = "cpu"
    opset: int | None = None

    @property
    def is_default(self):
        return self.target == "cpu" and self.opset is None


def generate(seed, target=None, opset=None):
    """The case for a seed, or None if the draw was not a valid model. Without either setting, both are drawn."""
    rng = Random(seed)
    drawn = rng.choice(_TARGETS), rng.choice([None] * 14 + [23, 23, 24, rng.choice(_OPSETS)])
    target, opset = (target or "cpu", opset) if target or opset else drawn
    try:
        b = _from_motif(rng) if rng.random() < (0.2 if target in _DEVICES else 0.6) else _from_steps(rng, target)
    except Unfit:
        return None
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3, 4])):
        any(b.attempt(rng.choice(mutations.MUTATIONS)) for _ in range(3))
    while b.chance(0.25):
        if b.attempt(rng.choice(mutations.WRAPPERS)) and b.chance(0.4):
            _grow(b, STEPS, 2)
    if b.chance(0.15):
        b.attempt(mutations.probe_output)
    if b.chance(0.05):
        b.attempt(mutations.use_ir_version_3)
    case = runnable_case(b.model, rng) if all(map(_is_small, b.values.values())) else None
    return case and case._replace(target=target, opset=opset)


def _is_small(var):
    return math.prod(size if isinstance(size, int) else 5 for size in var.shape) <= _MAX_ELEMENTS


def _draw_motif(rng):
    model = motifs.build(rng.choice(rng.choice(list(motifs.motifs_by_rule().values()))))
    for info in model.graph.output:
        info.ClearField("type")
    del model.graph.value_info[:]
    need(any(not entry.domain for entry in model.opset_import))
    return model


def _from_motif(rng):
    b = Builder(rng, _draw_motif(rng))
    while b.chance(0.25):
        b.attempt(_chain_motif)
    if b.chance(0.3):
        _grow(b, STEPS, 3)
    return b


def _chain_motif(b):
    """Append another motif, which reads values that are already there where they fit."""
    other = _draw_motif(b.rng)
    need(not other.functions and other.ir_version > 3 and b.model.ir_version > 3)
    prefix, bound = b.fresh("m"), {}
    for var in Builder(b.rng, other).values.values():
        if any(info.name == var.name for info in other.graph.input) and (source := _source_for(b, var)):
            bound[var.name] = source
    need(not any(tensor.name in bound for tensor in other.graph.initializer))
    rename(other.graph, lambda name: bound.get(name, f"{prefix}_{name}"))
    b.graph.input.extend(info for info in other.graph.input if info.name not in bound.values())
    b.graph.initializer.extend(other.graph.initializer)
    b.graph.node.extend(other.graph.node)
    for info in other.graph.output:
        mutations.expose(b, info.name)


def _source_for(b, wanted):
    def fits(var):
        sizes = zip(var.shape, wanted.shape, strict=False)
        return var.rank == wanted.rank and all(ours == theirs or isinstance(theirs, str) for ours, theirs in sizes)

    peers = [var for var in b.values.values() if var.dtype == wanted.dtype]
    if fitting := [var.name for var in peers if fits(var)]:
        return fitting[-1]
    if peers and all(isinstance(size, int) for size in (*peers[-1].shape, *wanted.shape)) and 0 not in peers[-1].shape:
        indices = np.arange(math.prod(wanted.shape)).reshape(wanted.shape) % math.prod(peers[-1].shape)
        return b.op("Gather", b.op("Reshape", peers[-1], b.constant([-1])), b.constant(indices))
    return None


def _from_steps(rng, target):
    opset = helper.make_opsetid("", rng.choice(_OPSETS))
    model = helper.make_model(helper.make_graph([], "random", [], []), opset_imports=[opset], ir_version=10)
    b = Builder(rng, model)
    sizes = [1, 1, 2, 3, 3, 4, 4, 6, "N", "M"] + [0, 0] * b.chance(0.2)
    shape = [rng.choice(sizes) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4, 4, 4]))]
    dtype, family = rng.choice(_DTYPES), rng.choice(FAMILIES)
    if target in _DEVICES:
        shape = [
            rng.choice([1, 2, "N", "N"]),
            rng.choice([2, 4]),
            *rng.choices([5, 6, 8, 8, "H", "W"], k=rng.randint(1, 2)),
        ]
        dtype, family = "float32", LAYERS
    b.attempt(Builder.input, np.dtype(dtype), shape)
    _grow(b, family * 6 + STEPS[:: rng.randint(1, 4)], 8)
    need(b.graph.node)
    return b


def _grow(b, steps, most):
    for _ in range(b.rng.randint(most // 4 + 1, most)):
        any(b.attempt(lambda b: b.choice(steps)(b, b.pick())) for _ in range(4))
    read = {name for node in b.graph.node for name in node.input}
    for position, node in enumerate(reversed(b.graph.node)):
        for name in node.output:
            if name in b.values and name not in read and (position == 0 or b.chance(0.85)):
                mutations.expose(b, name)


def runnable_case(model, rng):
    """Run the model, and declare its outputs. None unless it runs and onnx's checker accepts it."""
    try:
        session = harness.open_session(model)
        typed = inferred(model)
    except Exception:  # onnxruntime's errors have no common base
        return None
    runs = _runs(model, session, rng)
    if not runs or not model.graph.output:
        return None
    for index, (info, found) in enumerate(zip(model.graph.output, typed.graph.output, strict=True)):
        info.type.CopyFrom(found.type)
        if isinstance(runs[0].outputs[index], np.ndarray) and not _declare(info, [run.outputs[index] for run in runs]):
            return None
    if not all(_names_hold(model, run.feeds, run.outputs) for run in runs if run.kind != "unequal"):
        return None
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return Case(model, with_modes(model, runs))


def _runs(model, session, rng):
    """Those that work: first at several sizes, and then with other contents at a size that did."""
    runs, tried = [], []

    def attempt(kind, shapes, content, small_integers):
        try:
            feeds = draw_feeds(model, rng, shapes, content, small_integers)
            if kind != content:
                inferred(sized := _with_sizes_of(feeds, model), follow_values=True)
                need(not _joins_unlike_parts(sized))
            runs.append(Run(feeds, session.run(None, feeds), kind))
        except Exception:
            return False
        return True

    working = None
    for sizes in ("any", "likely", "any", "likely", "empty", "empty", "unequal", "unequal", "unequal"):
        shapes, small_integers = draw_shapes(model, rng, sizes), sizes == "likely" or (working and working[1])
        is_empty = any(0 in shape for shape in shapes.values())
        # onnxruntime's GatherND does not check its indices against an empty tensor.
        if (shapes in tried and working) or (is_empty and b"GatherND" in model.SerializeToString()):
            continue
        tried.append(shapes)
        if attempt(sizes, shapes, "ordinary", small_integers) and sizes in ("any", "likely"):
            working = working or (shapes, small_integers)
    if not working:  # kernels skip their checks on empty tensors, so those runs alone show no model to be valid
        return []
    for content in list(CONTENTS)[1:]:
        attempt(content, working[0], content, working[1])
    return runs


def _names_hold(model, feeds, outputs):
    """onnx takes a Slice of opset 10 to keep a named size. onnxruntime believes it, and then runs only by luck."""
    ports = [(info, feeds.get(info.name)) for info in model.graph.input]
    ports += zip(model.graph.output, outputs, strict=True)
    sizes = {}
    return all(
        sizes.setdefault(dim.dim_param, size) == size
        for info, array in ports
        if isinstance(array, np.ndarray)
        for dim, size in zip(info.type.tensor_type.shape.dim, array.shape, strict=False)
        if dim.dim_param not in ("", "?")
    )


def _with_sizes_of(feeds, model):
    """onnxruntime lets some wrong sizes pass, and then returns memory that it never wrote."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input:
        if info.name in feeds:
            for dim, size in zip(info.type.tensor_type.shape.dim, feeds[info.name].shape, strict=True):
                dim.dim_value = size
    return model


def _joins_unlike_parts(model):
    """onnx's inference misses some such Concats, and onnxruntime lets it pass if a part is empty."""
    for node in load_model(model).graph.walk() if b"Concat" in model.SerializeToString() else ():
        shapes = [value.static_shape for value in node.reads() if value.static_shape] if node.op == "Concat" else []
        if len({tuple(np.delete(shape, node.attr("axis"))) for shape in shapes}) > 1:
            return True
    return False


def _declare(info, arrays):
    """Fill in what inference left open. False if onnx and onnxruntime disagree on the shape."""
    if not info.type.tensor_type.HasField("shape"):
        dtype = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * arrays[0].ndim))
    tensor = info.type.tensor_type
    for dim in tensor.shape.dim:
        if dim.dim_param.startswith("unk__"):
            dim.Clear()
    return all(
        array.ndim == len(tensor.shape.dim)
        and all(
            dim.dim_value == size
            for dim, size in zip(tensor.shape.dim, array.shape, strict=True)
            if dim.HasField("dim_value")
        )
        for array in arrays
    )
