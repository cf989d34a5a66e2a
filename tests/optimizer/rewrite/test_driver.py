from random import Random

import pytest

from optimizer.errors import MismatchError
from optimizer.io.load import load_model
from optimizer.pipeline import build_pipeline, load_target
from optimizer.rewrite import Pass, Patch, Refusal, graph_rule, rule
from optimizer.rewrite.driver import Miss, Rewriter
from optimizer.testing import RUNTIME, assert_equivalent, parse, rewrite
from tests.fuzz import motifs

NEGATIONS = "g (float[3] x) => (float[3] y) { a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) y = Relu(d) }"


@rule("Neg")
def cancel_negations(node):
    inner = node.input().made_by("Neg")
    if inner is None:
        raise Refusal("it is alone")
    return Patch(node, "a note").replace(node.output, inner.input())


def run(*rules, text=NEGATIONS, skip=()):
    target = load_target("cpu")
    pipeline = build_pipeline(target, [Pass("trial", "", rules)])
    rewriter = Rewriter(load_model(parse(text)), target, RUNTIME, skip)
    pipeline.run(rewriter)
    return rewriter, pipeline.steps[0]


def test_rewrites_are_logged_and_misses_of_removed_nodes_are_not():
    rewriter, step = run(cancel_negations)
    assert [entry[:5] for entry in rewriter.log] == [
        (1, "trial", "cancel-negations", "b", "a note"),
        (2, "trial", "cancel-negations", "d", "a note"),
    ]
    assert (step.applied, step.missed) == (2, [])


def test_a_miss_is_listed_once():
    _, step = run(cancel_negations, text=NEGATIONS.replace("Relu", "Neg"))
    assert step.missed == [Miss("cancel-negations", "y", "it is alone", None, None)]


@pytest.mark.parametrize("name", ["trial", "cancel-negations"])
def test_skipping(name):
    assert run(cancel_negations, skip=[name])[0].log == []


def test_a_rule_that_raises_does_not_stop_the_others():
    @rule()
    def broken(node):
        raise KeyError("oops")

    rewriter, _ = run(broken, cancel_negations)
    assert len(rewriter.model.graph.nodes) == 1
    assert "rule broken failed on node 'a'" in rewriter.faults[0]


def test_a_rule_that_never_settles_is_switched_off():
    @graph_rule
    def restless(graph, context):
        patch = Patch(graph.nodes[-1])
        yield patch.replace_node(graph.nodes[-1], patch.copy(graph.nodes[-1]))

    [fault] = run(restless)[0].faults
    assert "restless" in fault and "switched off" in fault


def test_a_rule_that_changes_a_shape_is_named():
    @rule("Relu")
    def widen(node):
        patch = Patch(node)
        return patch.replace(node.output, patch.op("Unsqueeze", node.input(), axes=[0]))

    with pytest.raises(MismatchError, match="--skip widen"):
        run(widen)


def test_shapes_follow_a_rewrite():
    text = "g (float[6] x, int64[2] s) => (float[?,?] y) { t = Identity(s) r = Reshape(x, t) y = Neg(r) }"

    @rule("Identity")
    def pin(node):
        patch = Patch(node)
        return patch.replace(node.output, patch.constant([2, 3], node.output.dtype))

    assert run(pin, text=text)[0].model.graph.outputs[0].shape == (2, 3)


def test_facts_that_only_a_fresh_inference_finds_are_used_in_the_first_run():
    text = "g (uint8[1] x) => (int32[1] y) { a = Cast <to = 1> (x) b = Cast <to = 6> (a) y = Abs(b) }"
    assert rewrite(rewrite(parse(text), None).model, None).fired == []


def test_a_deep_graph_needs_no_recursion():
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(3000))
    rewriter, _ = run(cancel_negations, text=f"g (float[3] v0) => (float[3] y) {{ {chain} y = Relu(v3000) }}")
    assert len(rewriter.model.graph.nodes) == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_worklists_order_does_not_matter(seed):
    model = parse(
        """g (float[N,4] x) => (float[N,4] y) <bool yes = {1}> {
            t = Transpose(x)  i = Identity(t)  u = Transpose(i)  w = Transpose(W)  m = MatMul(u, w)
            b = If (yes) <then_branch = t () => (float[4] p) { p = Neg(B) },
                          else_branch = e () => (float[4] q) { q = Abs(B) }>
            a = Add(m, b)  r = Relu(a)  s = Relu(a)  y = Mul(r, s)
        }""",
        W=(4, 4),
        B=(4,),
    )
    shuffled = rewrite(model, None, shuffle=Random(seed))
    assert shuffled.ops == rewrite(model, None).ops == ["Gemm", "Relu", "Mul"]
    assert_equivalent(model, shuffled.model)


def test_every_rules_pattern_settles_in_any_order():
    for entries in motifs.motifs_by_rule().values():
        shuffled = rewrite(motifs.build(entries[0]), None, shuffle=Random(0))
        assert rewrite(shuffled.model, None).fired == [], entries[0]["rule"]
