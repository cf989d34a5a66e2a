import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.errors import UsageError
from optimizer.io.load import load_model
from optimizer.memory.plan_file import plan_to_json
from optimizer.memory.planner import estimate_peak, plan_memory
from optimizer.pipeline import load_target
from optimizer.testing import assert_close, parse, random_feeds
from tests.harness import run
from tests.optimizer.memory.planning import TARGETS, planned, random_model, tensors

CPU = load_target("cpu")
CHAIN = "g (float[1,64] x) => (float[1,64] y) { a = Softmax(x) b = Softmax(a) c = Softmax(b) y = Softmax(c) }"


def test_the_file_gives_every_tensor_an_address():
    plan = json.loads(json.dumps(plan_to_json(planned(CHAIN))))
    assert (plan["format"], plan["alignment"], plan["lower_bound"]) == (1, 64, 512)
    assert {name: region["size"] for name, region in plan["regions"].items()} == {
        "arena": 512,
        "input": 256,
        "output": 256,
    }
    assert [entry["region"] for entry in plan["tensors"].values()] == ["input", "arena", "arena", "arena", "output"]
    b = plan["tensors"]["b"]
    assert (b["shape"], b["strides"], b["dtype"], b["view_of"]) == ([1, 64], [256, 4], "float32", None)
    assert plan["tensors"]["a"]["offset"] == plan["tensors"]["c"]["offset"] != b["offset"]


def test_timeline():
    timeline = planned(CHAIN).timeline()
    assert [step["live_bytes"] for step in timeline["steps"]] == [256, 512, 512, 256]
    assert [(each["name"], each["first"], each["last"]) for each in timeline["buffers"]] == [
        ("a", 0, 1),
        ("b", 1, 2),
        ("c", 2, 3),
    ]


def test_a_device_with_narrow_elements():
    entry = tensors(CHAIN, "gna")["a"]
    assert (entry["dtype"], entry["model_dtype"], entry["strides"]) == ("float16", "float32", [128, 2])


@pytest.mark.parametrize(
    ("shape", "advice"), [("[N,4]", "--dim N=SIZE"), ("[?,4]", "--input-shape x:SIZE,4"), ("[]", "--input-shape x:")]
)
def test_a_dynamic_input_is_named(shape, advice):
    model = load_model(parse(f"g (float{shape} x) => (float[] y) {{ y = Relu(x) }}"))
    assert estimate_peak(model, CPU) is None
    with pytest.raises(UsageError, match=advice):
        plan_memory(model, CPU)


def test_sizes_that_depend_on_data_are_not_guessed():
    model = parse("g (float[8] x) => (int64[1,?] y) { r = Relu(x) n = NonZero(r) y = Neg(n) }")
    plan = plan_to_json(planned(model))
    assert (list(plan["tensors"]), list(plan["unplanned"])) == (["x", "r"], ["n", "y"])
    assert not estimate_peak(load_model(model), CPU).is_whole


def test_sequences_and_strings_are_unplanned():
    plan = planned(
        """g (float[4] x) => (float[?] y, string[4] t) {
            s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis=0>(s)  t = Cast<to=8>(x) }"""
    )
    assert {"s", "t"} <= dict(plan.unplanned).keys()


def test_absurd_sizes_are_unplanned():
    model = load_model(parse(CHAIN.replace("1,64", "4000000000,4000000000")))
    assert not estimate_peak(model, CPU).is_whole
    assert "more than" in dict(plan_memory(model, CPU).unplanned)["a"]


@pytest.mark.parametrize("target", TARGETS)
def test_scalars_empty_tensors_and_odd_outputs(target):
    planned(
        """g (float x, float[0,3] e, float[2,3] m) => (float y, float[2,3] c, float[2,3] m, float k, float y) {
            a = Neg(x)  y = Abs(a)  f = Neg(e)  n = Neg(m)  c = Concat<axis=0>(f, n)  unused = Sin(n)
            k = Constant<value=float {2}>() }""",
        target,
    )


BRANCHES = """g (float[1,64] x, bool c) => (float[1,64] y) {
    a = Softmax(x)
    r = If(c) <then_branch = t () => (float[1,64] o) { p = Neg(a) q = Softmax(p) o = Add(q, a) },
               else_branch = e () => (float[1,64] o) { p = Abs(a) q = Softmax(p) o = Mul(q, a) }>
    y = Softmax(r) }"""


@pytest.mark.parametrize("condition", [True, False])
def test_branches_share_memory(condition):
    feeds = {"x": np.linspace(-1, 1, 64, dtype=np.float32)[None], "c": np.array(condition)}
    plan = planned(BRANCHES, feeds=feeds)
    assert plan.peak_bytes == 4 * 256
    assert plan_to_json(plan)["tensors"]["1/else_branch/q"]["graph"] == "1/else_branch"


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_keeps_what_it_captures(target):
    entries = tensors(
        """g (float[1,64] x) => (float[1,64] y) {
            n = Constant<value=int64 {5}>()  a = Softmax(x)  b = Sin(x)
            l = Loop(n, "", b) <body = body (int64 i, bool go, float[1,64] v) => (bool more, float[1,64] w) {
                more = Identity(go)  p = Neg(a)  q = Softmax(p)  w = Add(q, v) }>
            y = Softmax(l) }""",
        target,
    )
    assert "overwrites" not in entries["p"]
    assert entries["a"]["last"] > entries["w"]["first"]


def test_scan():
    entries = tensors(
        """g (float[16] h, float[4,16] x) => (float[16] last, float[4,16] ys) {
            last, ys = Scan(h, x) <num_scan_inputs=1, scan_input_directions=[1],
                body = b (float[16] s, float[16] e) => (float[16] t, float[16] o) { t = Add(s, e)  o = Tanh(t) }> }"""
    )
    assert entries["o"]["graph"] == "0/body"


def test_state_is_one_buffer():
    plan = plan_to_json(
        planned(
            "g (float[1,32] x, float[1,32] h) => (float[1,32] n, float[1,32] y) "
            "{ s = Add(x, h) n = Tanh(s) y = Neg(n) }",
            "gna",
            state=(("n", "h"),),
        )
    )
    assert [(plan["tensors"][name]["region"], plan["tensors"][name]["offset"]) for name in "nh"] == [("state", 0)] * 2
    assert plan["state"] == [{"output": "n", "input": "h", "copy_after_run": False}]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("body", ["n = Tanh(x) y = Add(n, h)", "v = Flatten(h) n = Tanh(x) y = Neg(v)"])
def test_old_state_is_not_overwritten_while_it_is_needed(target, body):
    text = f"g (float[1,32] x, float[1,32] h) => (float[1,32] n, float[1,32] y) {{ {body} }}"
    plan = plan_to_json(planned(text, target, state=(("n", "h"),)))
    assert plan["state"][0]["copy_after_run"]
    assert (plan["tensors"]["h"]["region"], plan["tensors"]["n"]["region"]) == ("state", "output")


@given(st.integers(0, 10**6), st.sampled_from(TARGETS))
def test_random_graphs_execute(seed, target):
    model = random_model(seed)
    plan = planned(model, target)
    assert plan.lower_bound <= plan.peak_bytes
    assert plan.peak_bytes <= estimate_peak(load_model(model), load_target(target)).bytes


@pytest.mark.parametrize("target", ["cpu", "cldnn"])
def test_the_example_in_the_docs(target):
    page = (Path(__file__).parents[3] / "docs" / "memory-plans.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    for seed in range(8):
        model = random_model(seed)
        feeds, plan = random_feeds(model), plan_to_json(plan_memory(load_model(model), load_target(target)))
        assert_close(run(model, feeds), scope["execute"](model, plan, feeds))
