"""A tensor of unknown size never counts as fitting, and makes the peak a lower bound."""

import json
from pathlib import Path

import onnx
import pytest

from optimizer.testing import parse

HEADER = '<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1, "local": 1]>\n'
MODELS = {
    "custom op": """(float[1,1024,1024] x) => (float[1,1024,1024] y) {
        u = com.microsoft.Inverse(x) b = Sin(u) c = Cos(u) y = Mul(b, c) }""",
    "data": "(float[64] x) => (int64 y) { r = Relu(x) u = NonZero(r) y = ReduceSum<keepdims=0>(u) }",
    "sequence": "(float[4,8] x, int64 i) => (float[1,8] y) { u = SplitToSequence(x) y = SequenceAt(u, i) }",
    "strings": "(float[4] x) => (float[4] y) { u = Cast<to=8>(x) y = Cast<to=1>(u) }",
    "subgraph": """(float[64] x, bool c) => (int64 y) { y = If(c) <
        then_branch = a () => (int64 p) { u = NonZero(x) p = ReduceSum<keepdims=0>(u) },
        else_branch = b () => (int64 q) { q = ArgMax<keepdims=0>(x) }> }""",
    "function": """(float[64] x) => (float[64] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 17]> F (p) => (q) { u = Sin(p) q = Hardmax(u) }""",
}
OPTIONS = ("--no-verify", "--skip", "inline-functions")


@pytest.fixture(params=MODELS)
def unknown(request, folder):
    onnx.save(parse(f"{HEADER} g {MODELS[request.param]}"), "m.onnx")


def read(path):
    return json.loads(Path(path).read_text())


def test_no_budget_is_met(opt, unknown):
    error = opt("m.onnx", "--memory-budget", "1GiB", *OPTIONS, code=4).stderr
    assert "at least" in error
    assert "u'" in error
    assert not Path("m.opt.onnx").exists()


@pytest.mark.parametrize("options", [[], ["--memory-budget", "min"], ["--plan", "plan.json"]])
def test_the_summary_and_the_reports_say_at_least(opt, unknown, options):
    output = opt("m.onnx", *options, *OPTIONS, "--report", "r.json", "--report", "r.md", "--report", "r.html").output
    for text in (output, Path("r.md").read_text(), Path("r.html").read_text()):
        assert next(line for line in text.splitlines() if "peak memory" in line).count("at least") == 2
    after = read("r.json")["after"]
    assert (after["peak_activation_bytes"], type(after["peak_activation_bytes_at_least"])) == (None, int)


def test_inspect_and_plan_say_at_least(opt, unknown):
    assert "peak memory  at least" in opt("inspect", "m.onnx").output
    assert "the peak is at least" in opt("plan", "m.onnx", "--no-verify").output
    assert read("m.plan.json")["peak_is_at_least"]


def test_an_output_of_unknown_size_is_outside_the_budget_like_any_output(opt):
    onnx.save(parse("g (float[64] x) => (int64[1,?] y) { r = Relu(x) y = NonZero(r) }"), "m.onnx")
    assert "at least" not in opt("m.onnx", "--memory-budget", "256", "--no-verify").output


def test_an_inlined_function_is_counted(opt):
    onnx.save(parse(f"{HEADER} g {MODELS['function']}"), "m.onnx")
    opt("m.onnx", "--memory-budget", "256", "--no-verify")
    opt("m.onnx", "--memory-budget", "255", "--no-verify", code=4)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(float[9,4] x) => (float[9,9] y) { u = local.Unknown(x) t = Transpose(x) y = MatMul(u, t) }", "batch of 'u'"),
        (MODELS["function"], "calls a function"),
    ],
)
def test_what_is_not_known_does_not_keep_a_limit(opt, graph, reason):
    onnx.save(parse(f"{HEADER} g {graph}"), "m.onnx")
    Path("small.toml").write_text("[limits]\nmax_batch = 16")
    assert reason in opt("inspect", "m.onnx", "--target", "small.toml", "--strict", code=4).output
