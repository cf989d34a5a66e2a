"""Sizes that the declarations do not suggest: unequal ones under one name, and 0."""

import numpy as np
import pytest

from optimizer import compare, optimize
from optimizer.testing import parse
from tests.optimizer.verify.support import NEG_AS_MUL, assert_blamed, assert_passed, one_rule, verify

MEANS = """g (float[B, T, 4] query, float[B, T, 4] doc) => ({output}) <int64[1] one = {{1}}> {{
    q = ReduceSum<keepdims = 0>(query, one)  qs = Shape<start = 1, end = 2>(query)  qn = Cast<to = 1>(qs)
    d = ReduceSum<keepdims = 0>(doc, one)  ds = Shape<start = 1, end = 2>(doc)  dn = Cast<to = 1>(ds)
    a = Div(q, qn)  b = Div(d, dn)  s = Add(a, b)  {last} }}"""


def shape_of_first_input(patch, node):
    first = next(iter(node.graph.inputs))
    return None if node.input(0) is first else patch.op("Shape", first, name="done", **node.attrs)


TRUSTS_NAMES = one_rule("Shape", shape_of_first_input)


@pytest.mark.parametrize(
    ("output", "last"), [("float[B, 4] y", "y = Neg(s)"), ("int64[B, 1] y", "y = ArgMax<axis = 1>(s)")]
)
def test_a_rule_that_trusts_equal_names_is_caught(output, last):
    assert_blamed(verify(MEANS.format(output=output, last=last), TRUSTS_NAMES))


def test_a_costly_model_gets_one_set_in_which_each_name_is_unequal():
    text = """g (float[B, T, 300000] a, float[B, T, 300000] b) => (float[B, T] y, float[B, T] z) {
        n = Neg(a)  y = ReduceMax<axes = [2], keepdims = 0>(n)  z = ReduceMax<axes = [2], keepdims = 0>(b) }"""
    [shapes] = [each for each in verify(text, NEG_AS_MUL)["input_shapes"] if each["a"] != each["b"]]
    assert shapes["a"][0] != shapes["b"][0] and shapes["a"][1] != shapes["b"][1]


def test_a_rule_that_overlooks_broadcasting_is_caught():
    text = "g (float[T] a, float[T] b) => (float[T] y, int64[1] n) { y = Add(a, b)  n = Shape(y) }"
    assert_blamed(verify(text, TRUSTS_NAMES))


def test_sizes_that_an_op_demands_to_be_equal_may_be_trusted():
    text = """g (float[T, 2] a, float[T, 2] b) => (float[T, 4] y, int64[2] n) {
        y = Concat<axis = 1>(a, b)  n = Shape(b) }"""
    assert_passed(verify(text, TRUSTS_NAMES))


def test_buffers_that_onnxruntime_shares_by_name_are_no_obstacle():
    text = """g (float[T] a, float[T] b) => (float[1] y) {
        p = Neg(a)  s = ReduceMax(p)  t = Add(s, b)  u = Sin(t)  q = Neg(u)  y = ReduceMax(q) }"""
    assert_passed(verify(text, NEG_AS_MUL, test_shapes={"a": (3,), "b": (12,)}), uncovered=[])


def test_a_rule_that_fails_on_an_empty_batch_is_caught():
    by_rows = one_rule("Flatten", lambda patch, node: patch.op("Reshape", node.input(0), np.array([0, -1])))
    assert_blamed(verify("g (float[N, 4, 2] x) => (float[N, 8] y) { y = Flatten(x) }", by_rows))


def test_attention_may_refuse_an_empty_batch():
    text = """g (float[N, 2, 3, 4] x) => (float[N, 2, 3, 4] y) {
        k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x) }"""

    def fused(patch, node):
        return patch.op("Attention", *[node.input(1)] * 3, scale=1.0) if node.output.is_output else None

    assert_passed(verify(parse(text, opset=23), one_rule("MatMul", fused)))


def test_a_node_before_attention_may_be_the_one_to_refuse_but_no_other_empty_size():
    text = """g (float[N, 2, T, 4] x, float[M, 4, 2] u) => (float[N, 2, T, 4] y, float[M, 8] z) {
        k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)  z = Flatten(u) }"""
    model = parse(text, opset=23)

    def fused(patch, node):
        x = patch.op("Reshape", node.input(1), np.array([0, 2, -1, 4]))
        return patch.op("Attention", x, x, x, scale=1.0) if node.output.is_output else None

    attention = one_rule("MatMul", fused)
    assert compare(model, optimize(model, attention).to_proto())
    by_rows = one_rule("Flatten", lambda patch, node: patch.op("Reshape", node.input(0), np.array([0, -1])))
    assert not compare(model, optimize(model, [attention, by_rows], verify=False).to_proto())


def test_a_size_that_comes_out_negative_is_never_drawn():
    text = """g (float[1, 1, H] x, float[1, W] m) => (float[1, 1, A] y, float[1, W] z) {
        c = ConvTranspose<pads = [20, 20]>(x, w)  i = Identity(c)  y = Concat<axis = 2>(i, c)  z = Neg(m) }"""
    assert verify(parse(text, w=(1, 1, 3)))["runs"] > 1


def fails_at(length, how):
    """A model whose x is [T], on which onnxruntime crashes or hangs if T is that long."""
    text = f"""g (float[T] x) => (float[T] y, int64 z) {{
        n = Size(x)  is_bad = Equal(n, bad)  {how}  a = Neg(x)  y = Relu(a) }}"""
    return parse(text, bad=length, least=-(2**63), one=1, minus=-1)


CRASH = "d = Where(is_bad, minus, one)  z = Div(least, d)"
HANG = """z = Loop("", is_bad, one) <body = b (int64 i, bool c, int64 s) => (bool d, int64 t) {
    d = Identity(c)  t = Identity(s) }>"""


@pytest.mark.parametrize(("length", "how"), [(7, CRASH), (0, CRASH), (7, HANG)], ids=["first", "empty", "hang"])
def test_a_crash_or_hang_of_the_original_at_one_size_moves_on(length, how):
    verification = verify(fails_at(length, how), NEG_AS_MUL, timeout=12)
    assert_passed(verification)
    lengths = {shapes["x"][0] for shapes in verification["input_shapes"]}
    assert length not in lengths and len(lengths) > 2


def test_a_crash_of_the_result_alone_is_a_failure():
    def with_a_gap(patch, node):
        return patch.op("Neg", patch.op("Sum", node.input(0), None, node.input(0)), name="done")

    verification = verify("g (float[3] x) => (float[3] y) { y = Neg(x) }", one_rule("Neg", with_a_gap))
    assert verification["verdict"] == "failed" and "crashed" in verification["message"]
