"""Results run in a runtime that takes sizes of one name to be equal."""

import numpy as np
import pytest

from optimizer import optimize
from optimizer.testing import assert_close, check, parse, rewrite
from tests.harness import arrays, open_session, run


def assert_runs_as_users_run_it(before, feeds):
    after = optimize(before).to_proto()
    assert after.graph.input == before.graph.input
    assert after.graph.node != before.graph.node
    for optimized in (False, True):
        assert_close(run(before, feeds), open_session(after, optimized, shares_buffers=True).run(None, feeds))


@pytest.mark.parametrize("declared", ["", "<float[n,s,4] e>"])
def test_two_lengths_that_never_meet_share_no_buffer(declared):
    before = parse(
        f"""g (float[n,s,4] query, float[n,s,4] doc) => (float[n,4] y) {declared} {{
            a = Sin(query) u = ReduceSum(a, one) r = Reshape(doc, same) c = Add(r, u) e = Cos(c)
            y = ReduceSum<keepdims=0>(e, one)
        }}""",
        one=[1],
        same=[0, -1, 4],
    )
    assert_runs_as_users_run_it(before, arrays(query=(2, 3, 4), doc=(2, 12, 4)))


BROADCAST = "s = Sin(a) t = Cos(s) r = Reshape(b, same) u = Add(t, r) v = Tanh(u) {0} = Erf(v)"


@pytest.mark.parametrize("rows", [(1, 3), (3, 1)])
@pytest.mark.parametrize(
    "body",
    [
        BROADCAST.format("y"),
        f"y = If<then_branch = t () => (float[n,4] p) {{ {BROADCAST.format('p')} }},"
        " else_branch = e () => (float[n,4] q) { q = Neg(a) }>(c)",
        "m = MatMul(a, w) r = Reshape(b, same) y = Add(m, r)",
    ],
)
def test_one_row_is_broadcast_against_many(body, rows):
    before = parse(f"g (float[n,4] a, float[n,4] b, bool c) => (float[n,4] y) {{ {body} }}", same=[-1, 4], w=(4, 4))
    assert_runs_as_users_run_it(before, arrays(a=(rows[0], 4), b=(rows[1], 4)) | {"c": np.array(True)})


@pytest.mark.parametrize("first", ["Reshape(a, same)", "Neg(a)"])
@pytest.mark.parametrize("shape", [(1, 3, 4), (2, 1, 4)])
def test_a_sum_before_a_normalization_still_broadcasts(first, shape):
    before = parse(
        f"""g (float[n,s,4] a, float[n,s,4] b) => (float[n,s,4] y) {{
            r = {first} i = Identity(b) s = Add(r, i) y = LayerNormalization(s, w, w)
        }}""",
        same=[0, -1, 4],
        w=(4,),
    )
    assert_runs_as_users_run_it(before, arrays(a=shape, b=(2, 3, 4)))


@pytest.mark.parametrize(("other", "ops"), [("n,s,4", ["Reshape", "Add"]), ("m,t,4", ["Add"]), ("4", ["Add"])])
def test_only_a_namesake_is_read_through_a_reshape(other, ops):
    before = parse(
        f"""g (float[n,s,4] a, float[{other}] b) => (float[n,s,4] y) {{
            i = Identity(a) s = Add(i, b) y = LayerNormalization(s, w, w)
        }}""",
        w=(4,),
    )
    feeds = arrays(a=(2, 3, 4), b=(2, 3, 4)[-len(other.split(",")) :])
    check(before, None, [*ops, "LayerNormalization"], feeds=feeds)


def test_a_vector_is_not_taken_for_the_bias_of_a_product():
    before = parse(
        """g (float[3,4] a, float[4,n] v, float[n] b) => (float[3,n] y) {
            s = Shape(v) r = Reshape(v, s) m = MatMul(a, r) y = Add(m, b)
        }"""
    )
    assert_runs_as_users_run_it(before, arrays(a=(3, 4), v=(4, 1), b=(5,)))


@pytest.mark.parametrize("shapes", [((1, 3, 4), (2, 3, 4)), ((2, 3, 4), (2, 1, 4))])
@pytest.mark.parametrize(
    "body",
    [
        "t = Mul(r, r) s = Add(a, t) l = LayerNormalization(s, w, w) y = Add(l, l)",
        "m = Sin(a) c = Cos(m) s = Add(r, c) t = Tanh(s) y = Sin(t)",
    ],
)
def test_the_float32_copies_of_float16_tensors_get_no_shared_name(body, shapes):
    text = f"g (float16[n,s,4] a, float16[n,s,4] b) => (float16[n,s,4] y) {{ r = Reshape(b, same) {body} }}"
    feeds = {name: array.astype(np.float16) for name, array in arrays(a=shapes[0], b=shapes[1]).items()}
    assert_runs_as_users_run_it(parse(text, same=[0, -1, 4], w=np.float16([1, 2, 3, 4])), feeds)


@pytest.mark.parametrize(("kind", "taken"), [("seq", "SequenceAt(a, first)"), ("optional", "OptionalGetElement(a)")])
def test_a_name_inside_a_container_counts(kind, taken):
    before = parse(
        f"""g ({kind}(float[n,s,4]) a, float[n,s,4] b) => (float[n,s,4] y) {{
            x = {taken} p = Sin(x) q = ReduceSum(p, one) r = Reshape(b, same) c = Add(r, q) e = Cos(c) y = Sin(e)
        }}""",
        first=np.int64(0),
        one=[1],
        same=[0, -1, 4],
    )
    feeds = arrays(a=(2, 3, 4), b=(2, 5, 4))
    assert_runs_as_users_run_it(before, feeds | {"a": [feeds["a"]]} if kind == "seq" else feeds)


def test_many_readers_do_not_each_get_a_declaration():
    chain = " ".join(f"m{i} = Mul(a, t{i}) t{i + 1} = Sin(m{i})" for i in range(100))
    before = parse(f"g (float[n,4] a, float[n,4] b) => (float[n,4] t100) {{ t0 = Identity(b) {chain} }}")
    assert len(rewrite(before, None).model.graph.value_info) < 4
    assert_runs_as_users_run_it(before, arrays(a=(1, 4), b=(3, 4)))


def test_sizes_that_are_proven_equal_keep_their_name():
    before = parse(
        """g (float[n,2] a, float[n,2] b) => (float[n,4] y) <float[n,4] c> {
            i = Identity(b) c = Concat<axis=1>(a, i) y = Cos(c)
        }"""
    )
    assert rewrite(before, None).model.graph.value_info == before.graph.value_info


def test_a_broadcast_size_keeps_one_name_so_that_later_layers_fuse():
    before = parse(
        """g (float[n,s,4] a, float[n,s,4] b) => (float[n,s,4] y) <float[n,s,4] t, float[n,s,4] u> {
            i = Identity(b) t = Mul(a, i) u = Cos(t) y = Add(t, u)
        }"""
    )
    t, u = (info.type for info in rewrite(before, None).model.graph.value_info)
    assert t == u != before.graph.input[0].type
    assert all(dim.dim_param for dim in t.tensor_type.shape.dim[:2])
