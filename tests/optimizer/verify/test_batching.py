import numpy as np
import pytest

from optimizer.testing import parse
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


RIGHT_ON_ONE_SAMPLE = {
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
