"""A plan that has been tampered with must be caught, both statically and by running it."""

import numpy as np
import pytest

from optimizer.errors import InconclusiveError, MismatchError
from optimizer.io.load import load_model
from optimizer.memory.check import check_plan
from optimizer.memory.planner import plan_memory
from optimizer.pipeline import load_target
from optimizer.testing import RUNTIME, parse, random_feeds
from optimizer.verify.plans.execute import verify_plan
from tests.optimizer.memory.planning import TARGETS, planned

SKIP = (
    "g (float[1,64] x) => (float[1,64] y) { a = Softmax(x) b = Softmax(a) c = Softmax(b) d = Add(a, c) y = Softmax(d) }"
)
JOIN = "g (float[1,64] x) => (float[1,128] y) { a = Sin(x) b = Cos(x) c = Concat<axis=1>(a, b) y = Softmax(c) }"


class Tampered:
    def __init__(self, text, target="cpu"):
        proto = parse(text)
        self.feeds, self.model = random_feeds(proto), load_model(proto)
        self.plan = plan_memory(self.model, load_target(target))
        self.values = {value.name: value for value in self.plan.tensors}

    def offset(self, name):
        return self.plan.tensors[self.values[name]].offset

    def move(self, name, offset):
        value = self.values[name]
        self.plan.tensors[value] = self.plan.tensors[value]._replace(offset=offset)
        if value in self.plan.roots:
            self.plan.roots[value].offset = offset

    def assert_caught(self, name):
        with pytest.raises(MismatchError, match=f"'{name}'"):
            check_plan(self.plan)
        with pytest.raises(MismatchError, match=f"wrong: '{name}'"):
            verify_plan(self.model, self.plan, self.feeds, RUNTIME)


@pytest.mark.parametrize("target", TARGETS)
def test_a_buffer_on_top_of_a_live_one(target):
    case = Tampered(SKIP, target)
    case.move("c", case.offset("a"))
    case.assert_caught("a")


def test_a_result_on_top_of_the_input_that_its_kernel_reads():
    case = Tampered("g (float[1,64] x) => (float[1,64] y) { a = Softmax(x) b = Softmax(a) y = Softmax(b) }")
    case.move("b", case.offset("a"))
    case.assert_caught("a")


@pytest.mark.parametrize("target", TARGETS)
def test_views_in_each_others_place(target):
    case = Tampered(JOIN, target)
    a, b = case.offset("a"), case.offset("b")
    case.move("a", b)
    case.move("b", a)
    case.assert_caught("c")


@pytest.mark.parametrize("offset", [-64, 1 << 20])
def test_an_offset_outside_the_region(offset):
    case = Tampered(SKIP)
    case.move("b", offset)
    case.assert_caught("b")


def test_an_overwrite_of_a_tensor_that_is_still_needed():
    case = Tampered("g (float[1,64] x) => (float[1,64] y) { a = Softmax(x) b = Neg(a) c = Add(a, b) y = Softmax(c) }")
    a, b = case.values["a"], case.values["b"]
    case.plan.tensors[b] = case.plan.tensors[a]
    case.plan.views.overwrites[b] = a
    case.assert_caught("a")


def test_a_body_that_overwrites_what_it_captures():
    case = Tampered(
        """g (float[1,64] x) => (float[1,64] y) {
            n = Constant<value=int64 {2}>()  a = Softmax(x)
            y = Loop(n, "", x) <body = body (int64 i, bool go, float[1,64] v) => (bool more, float[1,64] w) {
                more = Identity(go)  p = Add(a, v)  q = Softmax(p)  w = Softmax(q) }> }"""
    )
    case.move("w", case.offset("a"))
    case.assert_caught("a")


def test_a_float16_model_is_checked_as_sharply():
    case = Tampered(SKIP.replace("float", "float16"))
    verify_plan(case.model, case.plan, case.feeds, RUNTIME)
    case.move("c", case.offset("a"))
    case.assert_caught("a")


def test_random_ops_give_the_same_numbers_on_both_sides():
    text = (
        "g (float[64] x) => (float[64] y) { a = Neg(x) r = RandomNormalLike(a) s = RandomUniformLike(r) y = Add(r, s) }"
    )
    assert planned(text).peak_bytes > 0


def test_a_model_that_onnxruntime_cannot_run():
    model = load_model(
        parse('<ir_version: 10, opset_import: ["": 17, "my": 1]> g (float[4] x) => (float[4] y) { y = my.Op(x) }')
    )
    with pytest.raises(InconclusiveError, match="cannot be executed"):
        verify_plan(model, plan_memory(model, load_target("cpu")), {"x": np.ones(4, np.float32)}, RUNTIME)


def test_a_loop_that_never_runs():
    text = """g (float[3] x, int64 n) => (float[?,3] s) {
        s = Loop(n, "") <body = b (int64 i, bool go) => (bool more, float[3] o) { more = Not(go)  o = Neg(x) }> }"""
    assert "s" in dict(planned(text, feeds={"x": np.ones(3, np.float32), "n": np.array(0)}).unplanned)
