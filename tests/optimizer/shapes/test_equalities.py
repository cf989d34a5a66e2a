import numpy as np
import pytest

from optimizer import optimize
from optimizer.io.load import load_model
from optimizer.testing import assert_equivalent, parse, rewrite
from tests.harness import arrays, run


def test_one_name_on_two_inputs_may_stand_for_two_lengths():
    mean = "{0}s = ReduceSum<keepdims=0>({0}, one) {0}d = Shape({0}) {0}n = Gather({0}d, one) {0}f = Cast<to=1>({0}n)"
    before = parse(
        f"""g (float[batch,sequence,4] query, float[batch,sequence,4] doc) => (float[batch,4] a, float[batch,4] b) {{
            {mean.format("query")} {mean.format("doc")} a = Div(querys, queryf) b = Div(docs, docf)
        }}""",
        one=[1],
    )
    feeds = arrays(query=(2, 3, 4), doc=(2, 12, 4))
    for found, given in zip(run(optimize(before).to_proto(), feeds), feeds.values(), strict=True):
        np.testing.assert_allclose(found, given.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "body", "is_proven"),
    [
        ("float[n,4] a, float[n,4] b", "y = Add(a, b)", False),
        ("float[n,4] a, float[n,4] b", "y = Concat<axis=0>(a, b)", False),
        ("float[n,4] a, float[m,2] b", "y = Concat<axis=1>(a, b)", True),
        ("float[n,k] a, float[n,2] b", "y = Concat<axis=1>(a, b)", False),
        ("float[n,4] a, float[m,2] b", "t = Transpose(a) y = MatMul(t, b)", True),
        ("float[n,4] a, float[m,2] b", "y = Gemm<transA=1>(a, b)", True),
        ("float[n,4] a, float[m,4] b", "s = Shape(b) y = Reshape<allowzero=1>(a, s)", True),
        ("float[n,4] a, float[m,2] b", "unread = Gemm<transA=1>(a, b) y = Neg(a)", False),
        (
            "float[n,4] a, float[m,2] b, bool c",
            "y = If<then_branch = t () => (float[] p) { p = Gemm<transA=1>(a, b) },"
            " else_branch = e () => (float[] q) { q = Neg(a) }>(c)",
            False,
        ),
    ],
)
def test_sizes_are_equal_only_where_an_op_demands_it(inputs, body, is_proven):
    a, b, *_ = load_model(parse(f"g ({inputs}) => (float[] y) {{ {body} }}")).graph.inputs
    assert (a.shape[0] == b.shape[0]) == is_proven


def test_a_state_has_the_batch_of_its_sequence():
    text = 'g (float[t,n,3] x, float[1,m,2] h) => (float[] y) { y = RNN<hidden_size=2>(x, w, r, "", "", h) }'
    x, h = load_model(parse(text, w=(1, 2, 3), r=(1, 2, 2))).graph.inputs
    assert x.shape[1] == h.shape[1]


def test_a_later_demand_lets_earlier_sizes_be_shared():
    before = parse(
        """g (float[n,4] a, float[m,2] b) => (float[?,6] y, int64[2] sizes) {
            p = Shape<end=1>(a) q = Shape<end=1>(b) sizes = Concat<axis=0>(p, q) y = Concat<axis=1>(a, b)
        }"""
    )
    after = rewrite(before, None)
    assert after.counts["Shape"] == 1
    assert_equivalent(before, after.model, arrays(a=(3, 4), b=(3, 2)))


def test_an_empty_cache_may_have_another_batch():
    before = parse(
        """g (float[n,past] cache, float[n,new] x) => (float[?,?] y, int64[1] rows) {
            y = Concat<axis=1>(cache, x) rows = Shape<end=1>(y)
        }"""
    )
    assert_equivalent(before, rewrite(before, None).model, arrays(cache=(1, 0), x=(3, 2)))


def test_a_reshape_keeps_its_shape_where_two_sizes_are_zero():
    before = parse(
        """g (float[n,m,4] x) => (float[?,?,?] y) {
            s = Shape(x) flat = Flatten<axis=2>(x) r = Relu(flat) y = Reshape(r, s)
        }"""
    )
    feeds = [arrays(x=shape) for shape in ((0, 0, 4), (0, 3, 4), (2, 3, 4))]
    assert_equivalent(before, rewrite(before, None).model, feeds)
