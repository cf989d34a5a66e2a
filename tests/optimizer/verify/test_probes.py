"""Each model runs only on inputs that meet a condition, which has to be derived or searched for."""

import numpy as np
import pytest

from optimizer.errors import UsageError
from optimizer.inputs.probes import InputSettings, Prober
from optimizer.io.load import build_model, load
from optimizer.shapes.control import forget
from optimizer.testing import parse
from optimizer.verify import Verifier, VerifySettings


def found(model, custom_op_libraries=(), **inputs):
    skeleton = load(parse(model) if isinstance(model, str) else model).skeleton
    settings = VerifySettings(InputSettings(**inputs), custom_op_libraries=custom_op_libraries)
    with Verifier(skeleton, build_model(skeleton), settings) as verifier:
        verifier.baseline.wait()
        return [run.probe.feeds for run in verifier.baseline.runs]


def test_floats_are_signed_and_sizes_differ_between_dimensions_and_runs():
    runs = found("g (float[N, A, B] x) => (float[N, A, B] y) { y = Relu(x) }")
    assert len(set(runs[0]["x"].shape)) == 3 and 1 not in runs[0]["x"].shape
    assert len({run["x"].shape for run in runs}) == len(runs) > 2
    assert runs[0]["x"].min() < 0 < runs[0]["x"].max()


def test_the_seed_decides_the_values():
    model = "g (float[8] x) => (float[8] y) { y = Relu(x) }"
    first, again, other = (found(model, seed=seed)[0]["x"].tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_indices_span_their_table():
    text = "g (int32[N, 64] a) => (float[N, 64, 2] y) { i = Cast<to = 7>(a)  y = Gather(table, i) }"
    indices = found(parse(text, table=(1000, 2)))[0]["a"]
    assert 0 <= indices.min() < 100 and 900 < indices.max() < 1000


def test_lengths_fit_their_sequence():
    text = 'g (float[T, N, 3] x, int32[N] n) => (float[T, 1, N, 2] y) { y = RNN<hidden_size = 2>(x, w, r, "", n) }'
    for feeds in found(parse(text, w=(1, 2, 3), r=(1, 2, 2))):
        assert not feeds["x"].size or (feeds["n"].max() == len(feeds["x"]) and feeds["n"].min() > 0)


def test_related_dimensions_are_solved():
    text = "g (float[P] a, float[S] b, float[T] c) => (float[T] y) { j = Concat<axis = 0>(a, b)  y = Add(j, c) }"
    feeds = found(text)[0]
    assert len(feeds["a"]) + len(feeds["b"]) == len(feeds["c"])


def test_a_size_that_a_weight_fixes_is_solved():
    text = "g (float[N, 1, H, W] x) => (float[N, 2] y) { f = Flatten(x)  y = MatMul(f, w) }"
    assert found(parse(text, w=(37 * 37, 2)))[0]["x"].shape[2:] == (37, 37)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<group = 2>(x, w)",
        "y = BatchNormalization(x, k, k, k, k)",
        "y, rest = Split<axis = 1>(x, parts)",
        """y = If(c) <then_branch = t () => (float[] p) { p = Conv<group = 2>(x, w) },
                      else_branch = e () => (float[] q) { q = BatchNormalization(x, k, k, k, k) }>""",
    ],
)
def test_dynamic_channels_are_solved(body):
    model = parse(
        f"g (float[N, C, T] x, bool c) => (float[] y) {{ {body} }}", w=(2, 501, 1), k=(1002,), parts=[2, 1000]
    )
    assert {feeds["x"].shape[1] for feeds in found(model)} == {1002}


def test_sizes_are_divisible_where_strides_demand_it():
    text = """g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) {
        p = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)  u = Resize(p, "", scales)  y = Add(u, x) }"""
    runs = found(parse(text, scales=np.float32([1, 1, 32, 32])))
    assert len(runs) > 1 and all(size % 32 == 0 for feeds in runs for size in feeds["x"].shape[2:])


def test_a_batch_that_only_works_at_one_is_found():
    text = "g (float[N, 6] x) => (float[2, 3] y) { y = Reshape(x, shape) }"
    assert found(parse(text, shape=[2, 3]))[0]["x"].shape == (1, 6)


def test_values_that_steer_branches_are_tried():
    text = """g (float[4] x, int64 a) => (float[4] y) { c = Equal(a, rate)
        y = If(c) <then_branch = t () => (float[4] p) { p = Neg(x) },
                   else_branch = e () => (float[4] q) { q = Sin(x) }> }"""
    assert {int(feeds["a"]) == 22050 for feeds in found(parse(text, rate=np.int64(22050)))} == {True, False}


def test_integer_divisors_are_never_zero():
    assert all(run["b"].all() for run in found("g (int64[99] a, int64[99] b) => (int64[99] y) { y = Div(a, b) }"))


def test_an_input_of_unknown_rank_gets_the_shape_that_its_reader_needs():
    model = parse("g (float[] x) => (float[] y) { y = Conv(x, w) }", w=(2, 5, 3, 3))
    assert found(model)[0]["x"].shape[1] == 5


@pytest.mark.parametrize(
    "text",
    [
        "g (seq(float[N]) s) => (float[M] y) { y = ConcatFromSequence<axis = 0>(s) }",
        "g (optional(float[3]) o) => (bool y) { y = OptionalHasElement(o) }",
        "g (string[3] s) => (string[3] y) { y = Identity(s) }",
        "g (int4[3] q, float8e4m3fn[3] f) => (float[3] y, float[3] z) { y = Cast<to = 1>(q)  z = Cast<to = 1>(f) }",
        "g (float[N, 9] x, int64[1] k) => (float[N, K] y, int64[N, K] i) { y, i = TopK(x, k) }",
    ],
)
def test_every_kind_of_input_can_be_made(text):
    assert found(parse(text, opset=21))


@pytest.mark.parametrize(
    "text",
    [
        "g (float[2, 3, 4] x, int64[2] shape) => (float[4, 6] y) { y = Reshape(x, shape) }",
        "g (float[N, 3, 4] x, int64[2] shape) => (float[N, 12] y) { y = Reshape(x, shape) }",
        "g (float[6] x, int64[2] parts) => (float[2] y, float[4] z) { y, z = Split(x, parts) }",
        'g (float[1, 1, 2, 2] x, float[4] s) => (float[1, 1, H, W] y) { y = Resize<mode = "linear">(x, "", s) }',
    ],
)
def test_an_argument_with_few_valid_values_is_guessed(text):
    assert len(found(text)) > 1


TWO = "g (float[N, T] a, float[N, T] b) => (float[N, T] y) { y = Add(a, b) }"


def shapes_of(runs):
    return {tuple(fed.shape for fed in feeds.values()) for feeds in runs}


def test_a_test_shape_holds_for_every_run_and_is_where_related_inputs_start():
    runs = found(TWO, shapes={"a": (5, 40)})
    assert runs[0]["b"].shape == (5, 40)
    assert shapes_of(runs) == {((5, 40), b) for b in [(5, 40), (1, 40), (5, 1), (1, 1)]}


def test_sizes_that_are_given_may_differ_under_one_name():
    assert shapes_of(found(TWO, shapes={"a": (5, 40), "b": (5, 1)})) == {((5, 40), (5, 1))}
    a, b = np.arange(6).reshape(2, 3), np.arange(3).reshape(1, 3)
    assert shapes_of(found(TWO, data=[{"a": a, "b": b}])) == {((2, 3), (1, 3))}


def test_axes_that_ops_tie_together_part_from_their_namesakes_together():
    text = """g (float[T] a, float[T] b, float[T] c, float[T] d) => (float[T] y, float[T] z) {
        y = Add(a, c)  z = Add(b, d) }"""
    lengths = {tuple(shape[0] for shape in shapes) for shapes in shapes_of(found(text))}
    assert any(1 < a == c < b == d for a, b, c, d in lengths) and any(a == c > b == d > 1 for a, b, c, d in lengths)


def test_a_model_that_runs_only_at_unequal_sizes_under_one_name_is_run():
    text = """g (float[T] past, float[T] new, float[T] mask) => (float[T] y) {
        j = Concat<axis = 0>(past, new)  y = Add(j, mask) }"""
    feeds = found(text)[0]
    assert len(feeds["mask"]) == len(feeds["past"]) + len(feeds["new"])


def test_a_small_model_is_tried_at_each_size_of_zero():
    shapes = {feeds["x"].shape for feeds in found("g (float[N, T] x) => (float[N, T] y) { y = Relu(x) }")}
    assert {tuple(map(bool, shape)) for shape in shapes} == {(True, True), (False, True), (True, False)}


def test_inputs_that_the_user_leaves_out_are_made_to_match():
    [feeds] = found(TWO, data=[{"a": np.random.default_rng(0).random((3, 21))}])
    assert feeds["a"].dtype == np.float32 and feeds["b"].shape == (3, 21)


def test_given_inputs_on_which_the_model_fails_are_refused():
    with pytest.raises(UsageError, match="does not run on these inputs"):
        found(TWO, data=[{"a": np.ones((3, 2)), "b": np.ones((3, 5))}])


def test_a_library_that_does_not_load_is_refused(tmp_path):
    library = tmp_path / "kernels.so"
    with pytest.raises(UsageError, match="is not a file"):
        found(TWO, custom_op_libraries=[library])
    library.write_text("text")
    with pytest.raises(UsageError, match="--custom-op-library"):
        found(TWO, custom_op_libraries=[library])


@pytest.mark.parametrize(
    ("dtype", "categories", "known"),
    [("string", 'cats_strings = ["red", "blue"]', {"red", "blue"}), ("int64", "cats_int64s = [100, 200]", {100, 200})],
)
def test_categories_are_those_that_the_encoder_knows(dtype, categories, known):
    model = parse(f"""g ({dtype}[32] x) => (float[32, 1, 2] y) {{
        column = Flatten(x)  y = ai.onnx.ml.OneHotEncoder<zeros = 0, {categories}>(column) }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    assert set(found(model)[0]["x"].ravel().tolist()) == known


def test_inputs_can_be_drawn_while_shapes_are_inferred_afresh():
    model = build_model(load(parse("g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")).skeleton)
    prober = Prober(model, model.graph.walk(), InputSettings())
    forget(model.graph)
    assert next(prober.attempts(0, "plain", [])).feeds["x"].shape == (2, 3)
