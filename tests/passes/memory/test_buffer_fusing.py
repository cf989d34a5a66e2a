import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.memory.plan_file import plan_to_json
from optimizer.testing import check, parse, rewrite
from tests.optimizer.memory.planning import planned, random_model

STRIDED = "g (float[2,4,8] x) => (float[2,8,8] y) { a = Sin(x) b = Cos(x) c = Concat<axis=1>(a, b) y = Softmax(c) }"


def record(model):
    return next((json.loads(entry.value) for entry in model.metadata_props if entry.key == "opt.views"), None)


def test_views_are_recorded_and_reach_the_default_plan():
    model = check(STRIDED, "buffer-fusing").model
    assert record(model) == {"format": 1, "policy": "cldnn", "views": [["a", "c", [0, 0, 0]], ["b", "c", [0, 4, 0]]]}
    assert (planned(STRIDED).bytes_saved, planned(model).bytes_saved) == (0, 512)


def test_a_stale_record_is_ignored_and_then_removed():
    model = rewrite(parse(STRIDED), "buffer-fusing").model
    model.graph.node[2].input[1] = "a"
    assert planned(model).bytes_saved == 0
    assert record(check(model, "buffer-fusing").model) is None


@pytest.mark.parametrize("damage", [("[0,4,0]", "[0,3,0]"), ('"format":1', '"format":2'), ("]]]}", "")])
def test_a_damaged_record_is_ignored(damage):
    model = rewrite(parse(STRIDED), "buffer-fusing").model
    model.metadata_props[0].value = model.metadata_props[0].value.replace(*damage)
    assert planned(model).bytes_saved == 0


def test_the_target_runs_it_and_explains_each_copy():
    text = """g (float[2,4,8] x) => (float[2,12,8] y) {
        a = Sin(x)  b = Cos(x)  c = Concat<axis=1>(a, b)  s = Softmax(c)  y = Concat<axis=1>(s, x) }"""
    assert "copies 768 B because 'y' is a graph output" in check(text, None, target="cldnn").reasons


def test_reorders_that_change_no_bytes_go():
    check(
        """g (float[2,1,3] x) => (float[1,2,3] y) {
            a = Transpose<perm=[2,1,0]>(x)  b = Transpose<perm=[2,1,0]>(a)  c = Cast<to=1>(b)  d = Sin(c)
            e = Transpose<perm=[1,0,2]>(d)  y = Neg(e) }""",
        "buffer-fusing",
        ["Sin", "Reshape", "Neg"],
    )


@pytest.mark.parametrize("name", ["buffer-fusing", "special-stages"])
def test_elementwise_ops_stay_in_place_between_recorded_views(name):
    text = """g (float[2,64,8] x) => (float[2,2,8] y) {
        p = Softmax(x)  q = Sin(p)  r = Cos(q)  a = ReduceMax<axes=[1]>(r)  b = Neg(a)  d = Abs(a)
        c = Concat<axis=1>(b, d)  y = Softmax(c) }"""
    plan = planned(check(text, name).model)
    entries = plan_to_json(plan)["tensors"]
    assert (entries["q"]["overwrites"], entries["r"]["overwrites"], entries["d"]["view_of"]) == ("p", "q", "c")
    assert plan.peak_bytes <= planned(text).peak_bytes


@given(st.integers(0, 10**6), st.sampled_from(["buffer-fusing", "special-stages"]))
def test_a_plan_of_recorded_views_executes(seed, name):
    model = rewrite(random_model(seed), name).model
    entries = plan_to_json(planned(model))["tensors"]
    assert all(entries[view]["view_of"] == parent for view, parent, _ in (record(model) or {"views": []})["views"])


def test_the_record_has_the_name_under_which_a_shadowing_value_is_saved():
    text = """g (float[2,2,2] x, bool k) => (float[2,4] y) {
        i = If<then_branch = t () => (float[2,4] u) { s = Sin(x)  f = Flatten(s)  u = Neg(f) },
               else_branch = e () => (float[2,4] v) { v = Flatten(x) }>(k)
        s = Cos(i)  y = Neg(s) }"""
    model = rewrite(parse(text), "buffer-fusing").model
    assert record(model)["views"] == [["f", "s_1", None]]
    assert rewrite(model, "buffer-fusing").fired == []
