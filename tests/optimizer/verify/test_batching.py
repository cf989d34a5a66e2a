import copy
import itertools
import warnings

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from optimizer.io.load import load
from optimizer.testing import assert_close, parse
from optimizer.verify.batching import stacking_axes
from tests import harness
from tests.optimizer.verify.support import NEG_AS_MUL, assert_blamed, assert_passed, one_rule, verify


def costly(tail="y = Neg(a)", output="float[N, 3000, 512] y"):
    body = f"p = MatMul(x, w)  q = MatMul(p, w)  a = MatMul(q, w)  {tail}"
    return parse(f"g (float[N, 3000, 512] x) => ({output}) {{ {body} }}", w=(512, 512))


def ints(*numbers):
    return np.array(numbers, np.int64)


def count(patch, a):
    return patch.op("Gather", patch.op("Shape", a), np.int64(0))


def as_float(patch, size):
    return patch.op("Cast", size, to=1)


def capped_count(patch, a):
    capped = patch.op("Min", patch.op("Shape", a), ints(2, 2, 2))
    return as_float(patch, patch.op("Gather", capped, np.int64(0)))


def interleaved(patch, a):
    return patch.op("Reshape", patch.op("Transpose", a, perm=[1, 0, 2]), patch.op("Shape", a))


def parity(patch, a):
    return as_float(patch, patch.op("Gather", patch.op("Mod", patch.op("Shape", a), ints(2, 2, 2)), np.int64(0)))


def normalized_as_channels(patch, a):
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    turned = patch.op("Transpose", a, perm=[1, 0, 2])
    normalized = patch.op("BatchNormalization", turned, one, zero, zero, one, epsilon=0)
    return patch.op("Transpose", normalized, perm=[1, 0, 2])


def with_a_bias_for_each_row(patch, a):
    rows, weights = patch.op("Reshape", a, ints(-1, 512)), np.eye(512, dtype=np.float32)
    return patch.op("Reshape", patch.op("Gemm", rows, weights, np.zeros((3000, 1), np.float32)), ints(-1, 3000, 512))


RIGHT_ON_ONE_SAMPLE = {
    "scaled by the count's parity": lambda patch, a: patch.op("Mul", a, parity(patch, a)),
    "normalized as channels": normalized_as_channels,
    "a bias for each row": with_a_bias_for_each_row,
    "a bound for each sample": lambda patch, a: patch.op("Clip", a, patch.op("ReduceMin", a, axes=[1, 2], keepdims=0)),
    "frozen": lambda patch, a: patch.op("Reshape", a, patch.op("Min", patch.op("Shape", a), ints(1, 3000, 512))),
    "reversed": lambda patch, a: patch.op("Slice", a, starts=[-1], ends=[-(2**62)], axes=[0], steps=[-1]),
    "summed up": lambda patch, a: patch.op("CumSum", a, np.int64(0)),
    "averaged": lambda patch, a: patch.op("Expand", patch.op("ReduceMean", a, axes=[0]), patch.op("Shape", a)),
    "first for all": lambda patch, a: patch.op("Expand", patch.op("Gather", a, ints(0)), patch.op("Shape", a)),
    "scaled by the count": lambda patch, a: patch.op("Mul", a, as_float(patch, count(patch, a))),
    "scaled by a capped count": lambda patch, a: patch.op("Mul", a, capped_count(patch, a)),
    "interleaved": interleaved,
}


def test_a_costly_batch_is_proven_instead_of_run():
    verification = verify(costly(), NEG_AS_MUL)
    assert_passed(verification)
    assert verification["input_shapes"] == [{"x": [1, 3000, 512]}]
    assert "each sample of a batch alone" in verification["message"]


@pytest.mark.parametrize("fault", RIGHT_ON_ONE_SAMPLE)
def test_a_fault_that_needs_a_batch_is_caught(fault):
    def spoil(patch, node):
        return patch.op("Neg", RIGHT_ON_ONE_SAMPLE[fault](patch, node.input(0)), name="done")

    assert_passed(verify(costly(), one_rule("Neg", spoil), test_shapes="1,3000,512"))
    assert_blamed(verify(costly(), one_rule("Neg", spoil)))


@pytest.mark.parametrize(
    "model",
    [
        costly("b = Softmax<axis = 0>(a)  y = Neg(b)"),
        costly("y = Neg(a)  z = Shape(a)", output="float[N, 3000, 512] y, int64[3] z"),
        costly("top = Constant<value_float = 6.0>()  b = Min(a, top)  y = Neg(b)"),
    ],
    ids=["samples mix", "an output counts them", "a threshold"],
)
def test_a_batch_runs_if_it_may_show_more(model):
    verification = verify(model, NEG_AS_MUL)
    assert_passed(verification)
    assert [shapes["x"][0] for shapes in verification["input_shapes"]] == [1, 2]


OTHERS = ("samples", "one sample", "as they are")
PICKS = ([0], [-1], [0, -1])


def batched_variants(case):
    """The case with a batch on an axis of its first input, whose other inputs are samples too, or constants."""
    arrays = dict(zip((info.name for info in case.model.graph.input), case.data_sets[0][0], strict=True))
    if not arrays or not all(getattr(each, "dtype", np.dtype("O")).kind in "fib" for each in arrays.values()):
        return
    first = next(iter(arrays))
    for axis, others, from_end in itertools.product(range(arrays[first].ndim), OTHERS, (False, True)):
        length = arrays[first].shape[axis]
        places = {name: axis + (each.ndim - arrays[first].ndim) * from_end for name, each in arrays.items()}
        alike = {name: at for name, at in places.items() if at >= 0 and arrays[name].shape[at : at + 1] == (length,)}
        batch = alike if others == "samples" else {first: axis}
        model = copy.deepcopy(case.model)
        model.ir_version, model.opset_import[0].version = 10, min(model.opset_import[0].version, 21)
        for info in list(model.graph.input):
            if info.name in batch:
                shape = ["N" if at == batch[info.name] else size for at, size in enumerate(arrays[info.name].shape)]
                info.CopyFrom(helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, shape))
                continue
            model.graph.input.remove(info)
            array = np.asarray(arrays[info.name])
            if others == "one sample" and length and info.name in alike:
                array = array.take([0], alike[info.name])
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
        for info in model.graph.output:
            info.type.tensor_type.ClearField("shape")
        if length:
            yield model, batch, arrays


def test_what_is_proven_of_each_op_holds_in_onnxruntime():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    proven = set()
    for case in cases:
        for model, batch, arrays in batched_variants(case):
            one, other, both = ({name: arrays[name].take(which, at) for name, at in batch.items()} for which in PICKS)
            try:
                axes = stacking_axes(load(model).skeleton, batch)
                session = axes and harness.open_session(model)
                singles = axes and [session.run(None, one), session.run(None, other)]
            except Exception:  # the variant is invalid, or has no kernel
                continue
            for axis, together, *apart in zip(axes, session.run(None, both), *singles, strict=True) if axes else ():
                assert_close(np.concatenate(apart, axis), together)
                proven.add(model.graph.node[0].op_type)
    assert len(proven) > 80
