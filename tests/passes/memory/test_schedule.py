from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.memory.planner import plan_memory
from optimizer.pipeline import load_target
from optimizer.testing import check, check_refused, parse, rewrite
from tests.optimizer.memory.planning import TARGETS, planned, random_model


def peak(model, target="cpu"):
    return plan_memory(load_model(model), load_target(target)).peak_bytes


def interleaved(count, result="y"):
    """Branches whose large tensors are all computed before any is reduced."""
    large = " ".join(f"a{i} = Softmax(x)" for i in range(count))
    small = " ".join(f"b{i} = ReduceMax<axes=[0]>(a{i})" for i in range(count))
    return f"{large} {small} {result} = Sum({', '.join(f'b{i}' for i in range(count))})"


def test_one_branch_after_another():
    model = parse(f"g (float[256,16] x) => (float[1,16] y) {{ {interleaved(100)} }}")
    assert peak(model) >= 100 * 16384
    assert peak(check(model, "schedule").model) <= 16384 + 100 * 64


def test_the_hungrier_branch_goes_first():
    model = parse(
        """g (float[64,16] x) => (float[64,16] y) {
            kept = Softmax(x)  wide = Concat<axis=1>(x, x, x)  m = ReduceMax<axes=[1]>(wide)  p = Mul(kept, m)
            y = Softmax(p) }"""
    )
    assert check(model, "schedule").ops == ["Concat", "ReduceMax", "Softmax", "Mul", "Softmax"]


def test_subgraphs_are_ordered():
    model = parse(
        f"""g (float[256,16] x, bool c) => (float[1,16] y) {{
            y = If(c) <then_branch = t () => (float[1,16] o) {{ {interleaved(3, "o")} }},
                       else_branch = e () => (float[1,16] p) {{ p = ReduceMin<axes=[0]>(x) }}> }}"""
    )
    assert peak(check(model, "schedule").model) == 16384 + 3 * 64


def test_state_is_still_read_before_it_is_written():
    model = parse(
        f"""g (float[256,16] x, float[1,16] h) => (float[1,16] n, float[1,16] y) {{
            {interleaved(3, "s")}  y = Add(s, h)  n = Neg(b0) }}"""
    )
    target = load_target("cpu")._replace(state=(("n", "h"),))
    plan = planned(check(model, "schedule", target=target).model, state=target.state)
    assert not plan.state[0].staged


def test_a_best_order_is_kept():
    check_refused("g (float[8] x) => (float[8] y) { a = Sin(x) b = Cos(x) y = Add(b, a) }", "schedule")


def test_dynamic_shapes_are_explained():
    check_refused("g (float[N] x) => (float[N] y) { y = Sin(x) }", "schedule", "--dim N=")


@given(st.integers(0, 10**6), st.sampled_from(TARGETS))
def test_never_worse_and_settles(seed, target):
    model = random_model(seed, 20)
    ordered = rewrite(model, "schedule", target).model
    assert peak(ordered, target) <= peak(model, target)
    assert rewrite(ordered, "schedule", target).fired == []
