from onnx import helper

from tests import harness
from tests.fuzz import checks, motifs
from tests.fuzz.campaign import run_campaign
from tests.fuzz.generator import Case, generate


def test_a_slice_of_random_graphs():
    tally = run_campaign(graphs=400, seed=0)
    assert tally.faults == {}
    assert len(tally.unstable) < 8
    assert len(tally.fired) > len(tally.silent_rules)


def test_every_default_rule_has_a_motif():
    assert [rule for rule in motifs.default_rules() if rule not in motifs.motifs_by_rule()] == [], motifs.__doc__


def test_a_seed_always_gives_the_same_graph():
    first, second = ([case and case.model for case in map(generate, range(10))] for _ in range(2))
    assert first == second
    assert any(first)


def test_a_wrong_rewrite_is_reported(monkeypatch):
    model = harness.parse("g (float[8] x) => (float[8] y) { t = Identity(x) y = LeakyRelu <alpha = 0.5> (t) }")
    feeds, rewrite = harness.random_feeds(model), harness.rewrite
    case = Case(model, [(feeds, harness.run(model, feeds))])
    assert checks.judge(case).fault is None

    def wrong(*arguments, **settings):
        outcome = rewrite(*arguments, **settings)
        outcome.model.graph.node[-1].attribute[0].CopyFrom(helper.make_attribute("alpha", 0.501))
        return outcome

    monkeypatch.setattr(harness, "rewrite", wrong)
    assert checks.judge(case).fault.startswith("mismatch")
