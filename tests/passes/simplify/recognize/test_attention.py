from itertools import product

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optimizer
from optimizer.io.load import load_model
from optimizer.testing import assert_close, assert_equivalent, check, check_refused, random_feeds
from tests.harness import arrays, open_session
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-attention"
APART = {"q": [2, 4, "s", 8], "k": [2, 4, "t", 8], "v": [2, 4, "t", 6]}
JOINED = {"q": [2, "s", 32], "k": [2, "t", 32], "v": [2, "t", 32]}
SCORES = "q @ Transpose(k, perm=[0, 1, 3, 2])"
MODERATE = "q = Sin(Cast(i, to=1)); k = Cos(Cast(j, to=1));"
INTEGERS = {"i": ("int32", [2, 4, 3, 8]), "j": ("int32", [2, 4, 5, 8])}
IN_FLOAT32 = ["Cast", "Cast", "Cast", "Attention", "Cast"]
LOWEST = float(np.finfo(np.float32).min)


def split(name, heads=4):
    return f"Transpose(Reshape({name}, [0, 0, {heads}, 8]), perm=[0, 2, 1, 3])"


def join(name):
    return f"Reshape(Transpose({name}, perm=[0, 2, 1, 3]), [0, 0, 32])"


def repeat(name, axis=2):
    times = [1, 1, 1, 1, 1]
    times[axis] = 2
    return f"Reshape(Expand(Unsqueeze({name}, [{axis}]), {times}), [0, 4, -1, 8])"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "scores",
    [
        SCORES,
        f"{SCORES} / 2.5",
        "(q * 0.6) @ (0.6 * Transpose(k, perm=[0, 1, 3, 2]))",
        f"Tanh({SCORES} * 0.3 / 2) * 2",
    ],
)
def test_scales(scores, dtype):
    model = spell(f"y = Softmax({scores}) @ v", dtype=dtype, **APART)
    check(model, PASS, IN_FLOAT32 if dtype == "float16" else ["Attention"])


def test_softmax_in_float32():
    program = f"y = Cast(Softmax(Cast({SCORES} * 0.1, to=1)), to=10) @ v"
    check(spell(program, dtype="float16", **APART), PASS, IN_FLOAT32)


def test_float16_scores_that_may_overflow_are_computed_in_float32():
    model = spell(f"y = Softmax({SCORES}) @ v", dtype="float16", **APART)
    check(model, PASS, IN_FLOAT32, feeds={name: np.full_like(x, 255) for name, x in random_feeds(model).items()})


@pytest.mark.parametrize(("gain", "has_casts"), [(1, False), (100, True)])
def test_float16_scores_of_normalized_rows(gain, has_casts):
    program = "n = LayerNormalization(x, g); y = Softmax((n @ a) @ Transpose(n @ b, perm=[0, 2, 1]) * 0.001) @ n"
    weights = {"g": np.full(64, gain, np.float16), "a": (64, 8), "b": (64, 8)}
    outcome = check(spell(program, dtype="float16", weights=weights, x=[2, 5, 64]), PASS)
    assert ("Cast" in outcome.ops) == has_casts


def test_heads_are_split_and_joined_by_the_op():
    keys = "Transpose(Reshape(k, [0, 0, 4, 8]), perm=[0, 2, 3, 1])"
    program = f"o = Softmax({split('q * 0.3')} @ {keys}) @ {split('v')}; y = {join('o')}"
    check(spell(program, **JOINED), PASS, ["Attention"])


def test_batch_and_heads_on_one_axis():
    q, k, v = (f"Reshape({split(name)}, [-1, 5, 8])" for name in "qkv")
    program = f"""s = Reshape({q} @ Transpose({k}, perm=[0, 2, 1]), [-1, 4, 5, 5]) + m
    o = Reshape(Reshape(Softmax(s), [-1, 5, 5]) @ {v}, [-1, 4, 5, 8]); y = {join("o")}"""
    model = spell(program, weights={"m": (5, 5)}, q=[2, 5, 32], k=[2, 5, 32], v=[2, 5, 32])
    check(model, PASS, ["Attention"])


def test_a_mask_for_each_head_on_one_axis_with_the_batch():
    q, k, v = (f"Reshape({split(name)}, [-1, 5, 8])" for name in "qkv")
    program = f"o = Softmax({q} @ Transpose({k}, perm=[0, 2, 1]) + m) @ {v}; y = {join('Reshape(o, [2, 4, 5, 8])')}"
    model = spell(program, q=[2, 5, 32], k=[2, 5, 32], v=[2, 5, 32], m=[8, 1, 5])
    assert "Transpose" not in check(model, PASS).ops


def test_a_single_head():
    check(spell("y = Softmax(q @ Transpose(k, perm=[0, 2, 1])) @ v", **JOINED), PASS, ["Attention"])


@given(st.permutations(range(4)), st.permutations(range(4)), st.permutations(range(4)))
def test_any_layouts(of_query, of_key, of_result):
    shapes = {
        "q": [APART["q"][of_query.index(axis)] for axis in range(4)],
        "k": [[2, 4, 8, "t"][of_key.index(axis)] for axis in range(4)],
    }
    scores = f"Transpose(q, perm={of_query}) @ Transpose(k, perm={of_key})"
    outcome = check(spell(f"y = Transpose(Softmax({scores}) @ v, perm={of_result})", **APART | shapes), PASS)
    assert len(outcome.ops) <= 5


GROUPED = JOINED | {"k": [2, "t", 16], "v": [2, "t", 16]}


def grouped(keys, values):
    return f"o = Softmax({split('q')} @ Transpose({keys}, perm=[0, 1, 3, 2])) @ {values}; y = {join('o')}"


def test_grouped_queries():
    check(spell(grouped(repeat(split("k", 2)), repeat(split("v", 2))), **GROUPED), PASS, ["Attention"])


@pytest.mark.parametrize("axes", [(1, 1), (1, 2), (2, 1)])
def test_heads_that_are_tiled_are_not_groups(axes):
    program = grouped(repeat(split("k", 2), axes[0]), repeat(split("v", 2), axes[1]))
    assert check(spell(program, **GROUPED), PASS).counts["Expand"] == 2


def test_one_key_head_for_all():
    check(spell(f"y = Softmax({SCORES}) @ v", **APART | {"k": [2, 1, "t", 8], "v": [2, 1, "t", 6]}), PASS)


CACHED = f"nk = Concat(pk, {split('k', 2)}, axis=2); nv = Concat(pv, {split('v', 2)}, axis=-2)\n"
PAST = {"pk": [2, 2, "p", 8], "pv": [2, 2, "p", 8]}


def test_cache():
    program = "v = Neg(k)\n" + CACHED + grouped(repeat("nk") + " * 0.3", repeat("nv"))
    model = spell(program, outputs="y nk nv", q=GROUPED["q"], k=GROUPED["k"], **PAST)
    feeds = [random_feeds(model), random_feeds(model)]
    feeds[1] |= {name: feeds[1][name][:, :, :0] for name in PAST}
    check(model, PASS, ["Neg", "Attention"], feeds=feeds)


def test_a_cache_that_the_queries_depend_on_stays_outside():
    program = CACHED + grouped(repeat("nk"), repeat("nv")).replace("(q,", "(q + ReduceMean(nk, keepdims=0),")
    assert check(spell(program, outputs="y nk nv", **GROUPED, **PAST), PASS).counts["Concat"] == 2


def test_a_causal_op_does_not_take_a_cache_which_would_move_its_diagonal():
    program = "y = Attention(q, Concat(pk, k, axis=2), Concat(pv, v, axis=2), is_causal=1)"
    check_refused(
        spell(program, q=[1, 2, 3, 8], k=[1, 2, 3, 8], v=[1, 2, 3, 8], pk=[1, 2, 2, 8], pv=[1, 2, 2, 8]), PASS
    )


def test_an_op_that_is_already_there_absorbs_its_surroundings():
    program = f"o = Attention({split('q * 2')}, {split('k')}, {split('v')}, is_causal=1); y = {join('o')}"
    check(spell(program, **JOINED), PASS, ["Attention"])


@pytest.mark.parametrize(
    "thirds",
    [
        "q = Gather(p, one); k = Gather(p, zero); v = Gather(p, two)",
        "a, b, c = Split(p, num_outputs=3); q = Squeeze(a, [0]); k = Squeeze(b, [0]); v = Squeeze(c, [0])",
    ],
)
def test_packed_projection(thirds):
    program = f"""p = Transpose(Reshape(x, [0, 0, 3, 4, 8]), perm=[2, 0, 3, 1, 4]); {thirds}
    o = Softmax({SCORES} * 0.3) @ v; y = {join("o")}"""
    weights = {name: np.int64(index) for index, name in enumerate(("zero", "one", "two"))}
    check(spell(program, weights=weights, x=["n", "s", 96]), PASS, ["Split", "Attention"])


@pytest.mark.parametrize(
    "shape", [[], ["t"], ["s", 1], ["s", "t"], [4, 1, "t"], [2, 1, 1, "t"], [1, 4, "s", "t"], [2, 4, "s", "t"]]
)
@pytest.mark.parametrize("opset", [23, 25])
def test_mask_shapes(shape, opset):
    check(spell(f"y = Softmax(m + {SCORES}) @ v", opset, **APART, m=shape), PASS)


@pytest.mark.parametrize("guard", ["p", "Where(IsNaN(p), 0, p)"])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e30])
@pytest.mark.parametrize(
    "scores",
    [
        f"{SCORES} + m",
        f"{SCORES} + Where(c, 0, fill)",
        f"{SCORES} + (1 - Cast(c, to=1)) * fill",
        f"{SCORES} + stored",
        f"Where(c, {SCORES}, fill)",
        f"Where(Not(c), fill, {SCORES} + bias) + m",
    ],
)
def test_fully_masked_rows_keep_their_result(scores, fill, guard):
    if "Cast" in scores and fill == -np.inf:
        fill = -1e35
    keep = np.tril(np.ones((3, 5), bool), -1)
    added = np.where(keep, 0, fill).astype(np.float32)
    weights = {"fill": np.float32(fill), "stored": added, "bias": (3, 5)}
    shapes = {"v": [2, 4, 5, 6], "m": [3, 5], "c": ("bool", [3, 5])}
    model = spell(f"{MODERATE} p = Softmax({scores}); y = {guard} @ v", weights=weights, **shapes, **INTEGERS)
    outcome = check(model, PASS, feeds=random_feeds(model) | {"m": added, "c": keep})
    assert "Softmax" not in outcome.ops
    assert ("IsNaN" in outcome.ops) == ("IsNaN" in guard and scores.endswith("+ m"))


@pytest.mark.parametrize(("fill", "guard"), [(-65504, "p"), (-np.inf, "p"), (-np.inf, "Where(IsNaN(p), 0, p)")])
def test_fully_masked_rows_in_float16(fill, guard):
    shapes = {"q": [2, 4, 3, 8], "k": [2, 4, 5, 8], "v": [2, 4, 5, 6], "m": [3, 5]}
    model = spell(f"p = Softmax({SCORES} * 0.1 + m); y = {guard} @ v", dtype="float16", **shapes)
    mask = np.where(np.tril(np.ones((3, 5), bool), -1), 0, fill).astype(np.float16)
    check(model, PASS, feeds=random_feeds(model) | {"m": mask})


def guarded(q, k, v):
    return f"p = Softmax({q} @ Transpose({k}, perm=[0, 1, 3, 2]) + m); o = Where(IsNaN(p), 0, p) @ {v}; "


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "k v"])
@pytest.mark.parametrize("mask", [["s", 1], [1]])
@pytest.mark.parametrize(
    ("program", "shapes", "outputs"),
    [
        (guarded("q", "k", "v") + "y = Neg(o)", APART, "y"),
        (guarded(split("q"), split("k"), split("v")) + f"y = {join('o')}", JOINED, "y"),
        (guarded(split("q"), repeat(split("k", 2)), repeat(split("v", 2))) + f"y = {join('o')}", GROUPED, "y"),
        (CACHED + guarded(split("q"), repeat("nk"), repeat("nv")) + f"y = {join('o')}", GROUPED | PAST, "y nk nv"),
    ],
)
def test_weights_that_a_guard_zeroes_stay_zero(program, shapes, outputs, mask, spoilt):
    model = spell(program, outputs=outputs, m=mask, **shapes)
    feeds = [random_feeds(model), random_feeds(model)]
    for each, number in zip(feeds, (np.inf, np.nan), strict=True):
        for name in spoilt.split():
            each[name].flat[-1] = number
    assert "Softmax" not in check(model, PASS, feeds=feeds).ops


def test_sizes_that_may_be_empty_get_the_op_only_on_request():
    model = spell(f"y = Softmax({SCORES}) @ v", **APART)
    check_refused(model, None, "refuses an empty batch or sequence; pass --opset 23")
    for request in ({"opset": 23}, {"passes": [PASS]}, {"target": "onnxruntime"}):
        report = optimizer.optimize(model, verify=False, **request).report
        assert report["after"]["ops"] == {"Attention": 1}
        assert "refuses an empty batch" in report["hints"][0]
    fixed = spell(f"y = Softmax({SCORES}) @ v", q=[1, 4, 3, 8], k=[1, 4, 5, 8], v=[1, 4, 5, 8])
    report = optimizer.optimize(fixed, verify=False, opset=23).report
    assert (report["after"]["ops"], report["hints"]) == ({"Attention": 1}, [])


def test_an_op_that_runs_as_its_parts_keeps_taking_an_empty_batch():
    program = f"o = Attention({split('q')}, {split('k')}, {split('v')}); y = {join('o')}"
    check_refused(spell(program, 25, **JOINED), None, "refuses an empty", skip=["merge-duplicates"])


def test_an_op_takes_no_cache_unasked_if_there_may_be_no_new_keys():
    program = "y = Attention(q, Concat(pk, k, axis=2), Concat(pv, v, axis=2))"
    shapes = {name: [1, 2, "t" if name in "kv" else 3, 8] for name in ("q", "k", "v", "pk", "pv")}
    check_refused(spell(program, **shapes), None, "refuses an empty")


@pytest.mark.parametrize(
    ("program", "settings", "reason"),
    [
        (f"y = Softmax({SCORES}) @ v", {"opset": 22}, "it is Attention, which opset 22 lacks; pass --opset 23"),
        (f"y = Softmax({SCORES}) @ v", {"dtype": "float64"}, "does not compute in float64"),
        (f"p = Softmax({SCORES}); y = p @ v", {"outputs": "y p"}, "weights have another reader"),
        (f"s = {SCORES}; y = Softmax(s) @ v", {"outputs": "y s"}, "'s' has another reader"),
        (
            f"y = Softmax({SCORES} + m) @ v",
            {"k": [2, 1, "t", 8], "q": [2, 1, "s", 8], "m": ["h", 1, 1]},
            "agree in size",
        ),
        (f"y = Softmax(Where(c, {SCORES}, -10)) @ v", {"c": ("bool", ["s", "t"])}, "set to -10"),
        (f"y = Softmax(Where(c, {SCORES}, -1e30)) @ v", {"c": ("bool", ["s", "t"])}, "would get through"),
        (f"y = Softmax({SCORES}) @ v", {"k": [1, 4, "t", 8]}, "agree in size"),
        (f"y = Softmax({SCORES}, axis=2) @ v", {}, None),
        (f"y = Softmax({SCORES} * -1) @ v", {}, None),
        (f"y = Softmax(({SCORES} + m) * 2) @ v", {"m": ["s", "t"]}, None),
        (f"p = Softmax({SCORES}); y = Where(IsNaN(p), 1, p) @ v", {}, None),
    ],
)
def test_refusals(program, settings, reason):
    check_refused(spell(program, **APART | settings), PASS, reason)


def without_size_names(model):
    """onnxruntime shares buffers between tensors whose sizes have the same names."""
    for info in (*model.graph.input, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return model


@pytest.mark.parametrize("rank", [3, 4])
def test_sizes_of_one_name_may_be_broadcast_against_each_other(rank):
    heads, order = [4] * (rank - 3), [*range(rank - 2), rank - 1, rank - 2]
    shapes = {"q": ["b", *heads, "s", 8], "k": ["b", *heads, "t", 8], "v": ["b", *heads, "t", 6]}
    model = spell(f"y = Softmax(q @ Transpose(k, perm={order}) + m) @ v", **shapes, m=["b", *heads, "s", "t"])
    feeds = [
        arrays(q=(bq, *heads, sq, 8), k=(bk, *heads, tk, 8), v=(bv, *heads, 5, 6), m=(bm, *heads, sm, tm))
        for bq, bk, bv, bm in product([1, 2], repeat=4)
        for sq, sm in ((3, 3), (1, 3), (3, 1))
        for tk, tm in ((5, 5), (1, 5), (5, 1))
    ]
    after = check(model, PASS)
    assert "Softmax" not in after.ops
    sessions = [open_session(without_size_names(each)) for each in (model, after.model)]
    for each in feeds:
        assert_close(*(session.run(None, each)[0] for session in sessions))


def layer(x, target):
    heads = f"Transpose(Reshape({x}, [0, 0, 4, 8]), perm=[0, 2, 1, 3])"
    mixed = f"Softmax({heads} @ Transpose({heads}, perm=[0, 1, 3, 2]) * 0.1 + m) @ {heads}"
    return f"Reshape(Transpose({mixed}, perm=[0, 2, 1, 3]), {target}) @ w"


def test_only_the_first_layer_is_widened_to_the_batch_of_the_mask():
    program = f"h = {layer('x', '[0, 0, 32]')}; y = {layer('h', '[0, 0, 32]')}"
    model = spell(program, weights={"w": (32, 32)}, x=["b", "s", 32], m=["masks", 1, "s", "s"])
    feeds = [arrays(x=(rows, 3, 32), m=(masks, 1, 3, 3)) for rows, masks in ((2, 2), (1, 2), (2, 1))]
    first, second = (
        node for node in load_model(check(model, PASS, feeds=feeds).model).graph.nodes if node.op == "Attention"
    )
    assert first.input().made_by("Expand") and second.input().made_by("MatMul")


def test_a_later_reshape_shows_that_the_mask_does_not_widen_the_batch():
    program = f"y = {layer('x', 'Concat(Shape(x, end=2), [-1], axis=0)')}"
    model = spell(program, weights={"w": (32, 32)}, x=["b", "s", 32], m=["b", 1, 1, "s"])
    feeds = [arrays(x=(2, 3, 32), m=(masks, 1, 1, 3)) for masks in (1, 2)]
    [attention] = (
        node for node in load_model(check(model, PASS, feeds=feeds).model).graph.nodes if node.op == "Attention"
    )
    assert attention.input().name == "x"


def test_a_decoder_s_stored_keys_are_not_copied():
    shapes = {"x": ["b", 4, 1, 8], "k": ["b", 4, "t", 8], "v": ["b", 4, "t", 8]}
    check_refused(spell(f"q = Relu(x); y = Softmax({SCORES}) @ v", **shapes), PASS, "agree in size")


@pytest.mark.parametrize("rest", ["y = Neg(o)", "y = o @ w"])
def test_values_of_a_dynamic_width(rest):
    program = f"o = Softmax(q @ Transpose(k, perm=[0, 2, 1])) @ v; {rest}"
    model = spell(program, weights={"w": (3, 4)}, q=[2, 5, 8], k=[2, 7, 8], v=[2, 7, "d"])
    after = optimizer.optimize(model, opset=23).to_proto()
    inferred = onnx.shape_inference.infer_shapes(after, strict_mode=True).graph
    assert all(
        dim.dim_value or dim.dim_param for info in inferred.value_info for dim in info.type.tensor_type.shape.dim
    )
    assert_equivalent(model, after, arrays(q=(2, 5, 8), k=(2, 7, 8), v=(2, 7, 3)))


def test_a_refused_attention_leaves_empty_inputs_as_they_were():
    program = """t = Transpose(x, perm=[0, 2, 1]); p = Softmax(Where(c, x @ t, -1e30)); y = p @ x
    z = Reshape(Flatten(x, axis=2), Shape(x))"""
    model = spell(program, outputs="y z", x=["b", "s", 8], c=("bool", [1]))
    after = optimizer.optimize(model, opset=23, verify=False).to_proto()
    assert_equivalent(model, after, arrays(x=(0, 0, 8)) | {"c": np.array([True])})
