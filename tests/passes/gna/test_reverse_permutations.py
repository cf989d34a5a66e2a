import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check_refused, parse
from tests.passes.drafts import Draft


@given(st.data())
def test_any_order_that_keeps_the_batch_axis(data):
    draft = Draft(data, ("float32", "float16"))
    rank = draft.integer(1, 3)
    sample = draft.integers(1, 4, rank + 1)
    y = draft.op("Conv", draft.input([2, 2, *sample[1:]], [0]), draft.weight(sample[0], 2, *[1] * rank))
    if draft.flag():
        y = draft.op("MaxPool", draft.activation(y, [1]), kernel_shape=[1] * rank)
    if draft.flag():
        y = draft.reshape(y, [0, *reversed(sample)])
    axes = list(range(1, rank + 2))
    y = draft.op("Transpose", y, perm=[0, *draft.draw(st.permutations(axes).filter(lambda order: order != axes))])
    size, outputs = math.prod(sample), []
    flat = draft.op("Flatten", y) if draft.flag() else draft.reshape(y, [-1, size])
    for layer in draft.draw(st.lists(st.sampled_from(["MatMul", "Gemm", "transB"]), min_size=1, max_size=2)):
        weights = draft.weight(3, size) if layer == "transB" else draft.weight(size, 3)
        if layer == "MatMul":
            outputs.append(draft.op("MatMul", draft.reshape(flat, [0, 1, size]) if draft.flag() else flat, weights))
        else:
            outputs.append(draft.op("Gemm", flat, weights, draft.weight(3), transB=int(layer == "transB")))
    assert draft.check("reverse-permutations", *outputs).counts["Transpose"] == 0


@pytest.mark.parametrize(
    ("source", "perm", "rest", "length", "reason"),
    [
        ("x", "0,2,1", "y = MatMul(f, w)", 3, None),
        ("c", "1,0,2", "y = MatMul(f, w)", 3, "batch axis"),
        ("c", "0,2,1", "y = MatMul(f, w)", "L", "--input-shape"),
        ("c", "0,2,1", "y = MatMul(f, v)", 3, "not constant"),
        ("c", "0,2,1", "y = MatMul(f, w) z = Relu(t)", 3, "read elsewhere"),
        ("c", "0,2,1", "y = Gemm<transA=1>(f, narrow)", 3, "transposes its input"),
        ("c", "0,2,1", "m = MatMul(t, narrow) y = Flatten(m)", 3, "between the rows"),
    ],
)
def test_refusals(source, perm, rest, length, reason):
    text = f"""g (float[2,2,{length}] x, float[6,4] v) => (float[?,?] y) {{
        c = Conv(x, k)  t = Transpose<perm=[{perm}]>({source})  f = Flatten(t)  {rest} }}"""
    check_refused(parse(text, k=(2, 2, 1), w=(6, 4), narrow=(2, 4)), "reverse-permutations", reason)
