"""Models with local functions."""

import pytest

from optimizer import compare, optimize, plan
from optimizer.runtime.child import Runtime
from optimizer.testing import parse
from tests.optimizer.verify.support import CUSTOM, NEG_AS_MUL, assert_blamed, assert_passed, one_rule, swap, verify

IMPORTS = '<domain: "my", opset_import: ["": 17, "my": 1]>'


def chain(count):
    """The outputs tell nothing, so each rewrite is checked on its own."""
    calls = "  ".join(f"n{i} = Neg(v{i})  v{i + 1} = my.F{i}<slope = 0.5>(n{i})" for i in range(count))
    body = "<slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    functions = "\n".join(f"{IMPORTS} F{i} {body}" for i in range(count))
    return parse(CUSTOM + f"g (float[8] v0) => (float[8] y) {{ {calls}  y = Sub(v{count}, v{count}) }}\n{functions}")


JOBS = {
    "kept": lambda model: assert_passed(verify(model, NEG_AS_MUL), local=200),
    "inlined": lambda model: assert_passed(verify(model, "inline-functions"), local=200),
    "planned": plan,
}


@pytest.mark.parametrize("job", JOBS)
def test_what_onnxruntime_loads_grows_no_faster_than_the_functions(job, monkeypatch):
    load, loaded = Runtime.load, []

    def counting(runtime, model, *arguments):
        loaded.append(len(model.proto.functions))
        load(runtime, model, *arguments)

    monkeypatch.setattr(Runtime, "load", counting)
    JOBS[job](chain(200))
    assert 200 <= sum(loaded) <= 8 * 200


def test_a_call_that_is_replaced_by_another_body_is_caught():
    text = f"g (float[8] x) => (float[8] y) {{ a = my.F(x)  y = Sub(a, a) }} {IMPORTS} F (p) => (q) {{ q = Sin(p) }}"
    assert_passed(verify(CUSTOM + text, swap("my::F", "Sin")), proven=1)
    assert_blamed(verify(CUSTOM + text, swap("my::F", "Cos")))


NOISY = f"""{CUSTOM} g (float[64] x) => (float[64] y) {{ a = my.Two(x)  b = my.Two(x)  n = Neg(b)  y = Add(a, n) }}
    {IMPORTS} Two (p) => (q) {{ r = my.One(p)  s = my.One(p)  q = Sub(r, s) }}
    {IMPORTS} One (p) => (q) {{ r = RandomNormalLike(p)  s = RandomNormalLike(p)  q = Sub(r, s) }}"""


@pytest.mark.parametrize("settings", [{}, {"passes": NEG_AS_MUL}, {"opset": 18}], ids=["inlined", "kept", "converted"])
def test_random_ops_in_functions_draw_the_same_in_both_models(settings):
    result = optimize(parse(NOISY), **settings)
    [output] = result.report["verification"]["outputs"]
    assert (output["status"], output["telling"]) == ("identical", True)
    assert compare(parse(NOISY), result.to_proto())


@pytest.mark.parametrize("op", ["my::Two", "RandomNormalLike"])
def test_merged_draws_of_functions_are_caught(op):
    def first_draw(patch, node):
        first = next(reader for reader in node.input(0).readers if reader.op == op)
        return None if first is node else first.output

    inlining = ["inline-functions"] if op == "RandomNormalLike" else []
    assert_blamed(verify(NOISY, *inlining, one_rule(op, first_draw)))
