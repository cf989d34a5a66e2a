import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.measure import count_nodes
from optimizer.io.load import load_model
from optimizer.testing import assert_equivalent, check, check_refused, parse, rewrite
from tests.optimizer.shapes.programs import GridProgram, Program, working_feeds

PASS = "fold-shapes"
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "four": [4], "last": [-1], "i0": 0, "i1": 1}


def model(signature, body, opset=17, **weights):
    used = {name: number for name, number in NUMBERS.items() if name in body}
    return parse(f"g {signature} {{ {body} }}", opset, **used, **weights)


def sized(*shapes, name="x"):
    return [{name: np.arange(np.prod(shape), dtype=np.float32).reshape(shape)} for shape in shapes]


def constant_input(outcome, index=1):
    return load_model(outcome.model).graph.nodes[-1].input(index).const.array().tolist()


SIZES = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one)"


def test_known_sizes_become_constants():
    check(model("(float[n, 3] x) => (int64[1] y)", "s = Shape(x) m = Gather(s, one) y = Mul(m, two)"), PASS, [])


@pytest.mark.parametrize(
    ("target", "result", "expected"),
    [("n, m, three, four", "?, ?, ?, ?", [0, 0, 3, 4]), ("p, three, four", "?, ?, ?", [-1, 3, 4])],
)
def test_reshape_targets_become_constant(target, result, expected):
    body = f"{SIZES} p = Mul(n, m) t = Concat<axis = 0>({target}) y = Reshape<allowzero = 1>(x, t)"
    before = model(f"(float[n, m, 12] x) => (float[{result}] y)", body)
    assert constant_input(check(before, PASS, feeds=sized((2, 5, 12), (0, 1, 12), (3, 0, 12)))) == expected


@pytest.mark.parametrize(
    ("target", "reason"), [("n, four, m", "beside a size that may be 0"), ("m, n, four", "more than one of its sizes")]
)
def test_reshape_targets_that_stay_dynamic(target, reason):
    body = f"{SIZES} t = Concat<axis = 0>({target}) y = Reshape<allowzero = 1>(x, t)"
    outcome = rewrite(model("(float[n, m, 4] x) => (float[?, ?, ?] y)", body), PASS)
    assert outcome.ops == ["Shape", "Gather", "Reshape"]
    assert any(reason in each for each in outcome.reasons)


def test_expand_needs_no_size_that_its_input_has():
    body = "n = Shape<end = 1>(x) t = Concat<axis = 0>(n, four) y = Expand(x, t)"
    outcome = check(model("(float[n, 1] x) => (float[n, 4] y)", body), PASS, feeds=sized((0, 1), (1, 1), (3, 1)))
    assert constant_input(outcome) == [1, 4]


def test_slice_to_the_end():
    body = "n = Shape(x) y = Slice(x, one, n)"
    check(model("(float[n] x) => (float[?] y)", body), PASS, ["Slice"], feeds=sized((0,), (1,), (4,)))


def test_slice_from_the_end_of_an_axis_that_may_be_too_short():
    body = "n = Shape(x) b = Sub(n, three) y = Slice(x, b, n)"
    outcome = check(model("(float[n] x) => (float[?] y)", body), PASS, feeds=sized((2,), (5,)))
    assert outcome.ops == ["Shape", "Sub", "Slice"]


RESIZE = (
    's = Shape(x) t = Mul(s, factors) y = Resize<mode = "linear", coordinate_transformation_mode = "{}">(x, roi, , t)'
)


def resize(mode):
    roi = np.float32([0, 0, 0, 0, 1, 1, 0.5, 0.5])
    return model("(float[1, 2, h, w] x) => (float[1, 2, ?, ?] y)", RESIZE.format(mode), factors=[1, 1, 2, 3], roi=roi)


@pytest.mark.parametrize("mode", ["half_pixel", "align_corners", "pytorch_half_pixel", "asymmetric"])
def test_resize_by_whole_factors(mode):
    check(resize(mode), PASS, ["Resize"], feeds=sized((1, 2, 1, 1), (1, 2, 7, 5)))


def test_resize_that_crops():
    check_refused(resize("tf_crop_and_resize"), PASS, "crops")


@pytest.mark.parametrize("opset", [13, 17])
def test_equal_sizes_are_computed_once_from_the_input(opset):
    body = """a = Relu(x) b = Transpose(a) sa = Shape(a) sb = Shape(b)
        n1 = Gather(sa, i0) n2 = Gather(sb, i1) u1 = Unsqueeze(n1, zero) u2 = Unsqueeze(n2, zero)
        t1 = Concat<axis = 0>(u1, two) t2 = Concat<axis = 0>(u2, two) y = ConstantOfShape(t1) z = Expand(w, t2)"""
    signature = "(float[n, m] x, float[1] w) => (float[n, 2] y, float[n, 2] z, float[m, n] b)"
    graph = load_model(check(model(signature, body, opset), PASS).model).graph
    assert [node.input().name for node in graph.nodes if node.op == "Shape"] == ["x"]
    assert len(graph.nodes) == (7 if opset == 13 else 6)


def test_a_tensor_that_is_only_measured_goes():
    body = "a = Add(x, z) b = Relu(a) y = Shape(b)"
    check(model("(float[n, 1] x, float[4] z) => (int64[2] y)", body), PASS, ["Shape", "Concat"])


def test_the_earliest_tensor_of_a_shape_is_measured():
    before = model("(float[n] x) => (int64[2] y, int64[1, ?] b)", "a = NonZero(x) b = Neg(a) y = Shape(b)")
    outcome = check(before, PASS, skip=["recompute-sizes"])
    assert load_model(outcome.model).graph.outputs[0].producer.input().name == "a"


def test_unnamed_sizes_are_not_shared():
    check_refused(model("(float[?] x, float[?] z) => (int64[1] y)", "a = Shape(x) b = Shape(z) y = Sub(a, b)"), PASS)


def test_sizes_that_change_in_a_loop_stay():
    body = """y = Loop(trips, "", x) <body = b (int64 i, bool go, float[2] p) => (bool on, float[?] q) {
        on = Identity(go) s = Shape(p) z = ConstantOfShape(s) q = Concat<axis = 0>(p, z) }>"""
    check_refused(model("(float[2] x) => (float[?] y)", body, trips=3), PASS)


GRID = """s = Shape(x) t = Shape(z) n = Gather(s, i0) m = Gather(t, i1) rows = Range(i0, n, i1) j = Range(i0, m, i1)
    i = Unsqueeze(rows, one)"""
PAIRS = """{} both = Add(i, j) size = Shape(both) ei = Expand(i, size) ej = Expand(j, size) ui = Unsqueeze(ei, last)
    uj = Unsqueeze(ej, last) at = Concat<axis = -1>({})"""


def test_gathering_a_whole_grid():
    body = PAIRS.format(GRID, "ui, uj") + " g = GatherND(x, at) y = Neg(g)"
    check(model("(float[n, m] x) => (float[n, m] y)", body.replace("Shape(z)", "Shape(x)")), PASS, ["Neg"])


def test_gathering_a_transposed_grid_stays():
    body = PAIRS.format(GRID, "uj, ui") + " y = GatherND(x, at)"
    assert "GatherND" in rewrite(model("(float[n, n] x, float[n, n] z) => (float[n, n] y)", body), PASS).ops


def test_gathering_the_start_of_each_row_of_a_flattened_tensor():
    body = f"""{GRID} e = Gather(x, i0) flat = Reshape(x, last) width = Gather(s, i1) start = Mul(i, width)
        at = Add(start, j) y = Gather(flat, at)"""
    before = model("(float[n, w] x, float[n, m] z) => (float[n, m] y, float[w] e)", body)
    feeds = [sized((3, 4))[0] | sized((3, m), name="z")[0] for m in (0, 2, 4)]
    assert check(before, PASS, feeds=feeds).counts["Slice"] == 1


def test_a_grid_that_may_be_empty_proves_no_range():
    before = model(
        "(float[n, w] x, float[n, m] z) => (float[n, m] y)", PAIRS.format(GRID, "ui, uj") + " y = GatherND(x, at)"
    )
    assert "its indices may be out of range" in rewrite(before, PASS).reasons


@pytest.mark.parametrize(("columns", "slices"), [([0], 1), ([1, 2], 2), ([-1], 1)])
def test_assigning_to_columns(columns, slices):
    start = "s = Shape(x) n = Gather(s, i0) rows = Range(i0, n, i1) i = Unsqueeze(rows, one)"
    body = PAIRS.format(start, "ui, uj") + " y = ScatterND(x, at, u)"
    before = model(f"(float[n, 4] x, float[n, {len(columns)}] u) => (float[n, 4] y)", body, j=columns)
    check(before, PASS, ["Slice"] * slices + ["Concat"])


@pytest.mark.parametrize(
    ("shape", "at", "reason"),
    [("4", [[1], [2]], "more nodes than its indices"), ("4, 4", [[1, 1], [1, 2]], "more than one axis")],
)
def test_scatters_that_stay(shape, at, reason):
    check_refused(
        model(f"(float[{shape}] x, float[2] u) => (float[{shape}] y)", "y = ScatterND(x, at, u)", at=at), PASS, reason
    )


@pytest.mark.parametrize(("op", "rest"), [("ScatterND(x, at, u)", "writes to"), ("GatherND(x, at)", "reads")])
def test_parts_of_a_dynamic_size_stay(op, rest):
    body = f"""x = Concat<axis = 0>(u, u, w) s = Shape(u) n = Gather(s, i0) r = Range(i0, n, i1) k = Add(r, i1)
        at = Unsqueeze(k, one) y = {op}"""
    outcome = rewrite(model("(float[n] u, float[1] w) => (float[?] y)", body), PASS)
    assert f"the part that it {rest} has a dynamic size" in outcome.reasons


@pytest.mark.parametrize("kind", [Program, GridProgram])
@given(seed=st.integers(0, 10**6))
def test_random_programs_keep_their_results_and_do_not_grow(kind, seed):
    before = kind(seed).model()
    after = rewrite(before, PASS).model
    assert_equivalent(before, after, list(working_feeds(before)))
    assert count_nodes(load_model(after)) <= count_nodes(load_model(before))


def test_a_constant_node_is_not_measured_since_a_folded_output_is_written_as_one():
    body = "c = Constant<value = float[2] {1, 2}>() a = Add(x, c) y = Shape(a)"
    skip = ["fold-known-sizes", "recompute-sizes"]
    check_refused(model("(float[1] x) => (int64[1] y, float[2] a)", body), PASS, skip=skip)
