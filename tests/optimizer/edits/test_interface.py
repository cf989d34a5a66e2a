import pytest

from optimizer import UsageError, inspect, optimize
from optimizer.edits.shape_syntax import parse_dims, parse_shapes
from optimizer.testing import assert_close, parse, random_feeds
from tests.harness import run

SHARED = parse("g (float[N,S] a, float[N,S] b) => (float[N,?] y) { y = Concat<axis=1>(a, b) }")
FIXED = parse("g (float[1,4] x) => (float[1,4] y) <float[1,4] t> { t = Relu(x) y = Sin(t) }")
CHAIN = parse("g (float[N,4] x, float[4] late) => (float[N,4] y) { a = Mul(x, w) b = Sin(a) y = Add(b, late) }", w=(4,))


def interface(model, **settings):
    facts = inspect(optimize(model, **settings).to_proto())
    return {port["name"]: port["shape"] for port in (*facts["inputs"], *facts["outputs"])}


@pytest.mark.parametrize(
    "text", ["x:0:1,3,8", "x:0=[1, 3, 8]", "1x3x8", "1 X 3 X 8", "(1,3,8,)", "x:0: 1 3 8", "1\u00d73\u00d78"]
)
def test_spellings_of_a_shape(text):
    assert parse_shapes(text, ["x:0"], "--input-shape") == {"x:0": (1, 3, 8)}


def test_spellings_of_dimensions():
    assert parse_dims(["batch=1, past + 1 = 9", "n:3"]) == {"batch": 1, "past + 1": 9, "n": 3}


def test_a_size_reaches_every_place_where_its_name_stands():
    expected = {"a": [2, 3], "b": [2, 3], "y": [2, 6]}
    assert interface(SHARED, input_shapes="a:2,3") == interface(SHARED, dims={"N": 2, "S": 3}) == expected
    assert interface(SHARED, input_shapes=["a:?,3", "b:-1,5"]) == {"a": ["N", 3], "b": ["N", 5], "y": ["N", 8]}


def test_a_fixed_size_is_replaced_with_all_that_was_declared_from_it():
    assert interface(FIXED, input_shapes={"x": [8, 4]}) == {"x": [8, 4], "y": [8, 4]}
    assert interface(FIXED, input_shapes="batch,4") == {"x": ["batch", 4], "y": ["batch", 4]}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"input_shapes": "2,3"}, "which input"),
        ({"input_shapes": "a:2,3 b:2,3"}, "repeat the option"),
        ({"input_shapes": "a:2,3.5"}, "not a size"),
        ({"input_shapes": "a:2,3", "dims": "N=4"}, "contradicts"),
        ({"dims": "N=many"}, "whole number"),
        ({"outputs": "z"}, "unknown tensor"),
    ],
)
def test_refusals(settings, cause):
    with pytest.raises(UsageError, match=cause):
        optimize(SHARED, **settings)


def test_cutting():
    assert interface(CHAIN, outputs="a,b") == {"x": ["N", 4], "a": ["N", 4], "b": ["N", 4]}
    assert interface(CHAIN, inputs="a") == {"a": ["N", 4], "late": [4], "y": ["N", 4]}
    assert not optimize(CHAIN, [], inputs="a").to_proto().graph.initializer


def test_a_default_is_no_constant_until_it_is_frozen():
    model = parse("g (float[4] x, float[4] w) => (float[4] y) { n = Neg(w) y = Mul(x, n) }", w=(4,))
    kept = optimize(model)
    assert kept.to_proto() == model
    assert "--freeze-initializers" in kept.report["hints"][0]
    frozen = optimize(model, freeze_initializers=True).to_proto()
    assert ([info.name for info in frozen.graph.input], len(frozen.graph.node)) == (["x"], 1)


def test_a_size_that_is_built_into_the_graph_cannot_be_made_dynamic():
    model = parse("g (float[1,2,2] x) => (float[1,4] y) <int64[2] s = {1, 4}> { y = Reshape(x, s) }")
    with pytest.raises(UsageError, match=r"cannot be made dynamic.*Reshape"):
        optimize(model, input_shapes="batch,2,2")


def test_a_cut_takes_no_stale_size_from_the_file():
    model = parse("""<ir_version: 10, opset_import: ["": 17, "custom": 1]>
        g (float[N,4] x) => (float[1,4] a, float[N,4] y) <float[1,4] c> { a = Sin(x) c = custom.Op(a) y = Cos(c) }""")
    assert interface(model, inputs="a", outputs="c", verify=False) == {"a": ["N", 4], "c": [None, None]}


def test_a_cut_and_a_frozen_model_compute_what_the_file_does():
    body = "a = Mul(x, w) b = Sin(a) y = Add(b, x)"
    model = parse(f"g (float[N,4] x, float[4] w) => (float[N,4] y, float[N,4] a) {{ {body} }}", w=(4,))
    feeds = random_feeds(model)
    y, a = run(model, feeds)
    assert_close(y, run(optimize(model, inputs="a", outputs="y").to_proto(), feeds | {"a": a})[0])
    assert_close(a, run(optimize(model, outputs="a", freeze_initializers=True).to_proto(), feeds)[0])
