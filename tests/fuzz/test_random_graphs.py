from random import Random

import pytest

from optimizer import testing
from tests.fuzz import checks, motifs
from tests.fuzz.campaign import run_campaign
from tests.fuzz.generator import generate, runnable_case
from tests.passes.simplify.recognize.spelling import spell


def test_a_slice_of_random_graphs():
    tally = run_campaign(graphs=300, seed=0)
    assert tally.faults == {}
    assert len(tally.unstable) < 8
    assert len(tally.fired) > len(tally.silent_rules)


def test_every_default_rule_has_a_motif():
    assert [rule for rule in motifs.default_rules() if rule not in motifs.motifs_by_rule()] == [], motifs.__doc__


def test_a_seed_always_gives_the_same_graph():
    first, second = ([case and case.model for case in map(generate, range(10))] for _ in range(2))
    assert first == second
    assert any(first)


@pytest.mark.parametrize(
    ("right", "wrong", "stage"),
    [
        ("y = LeakyRelu(x, alpha=0.5)", "y = LeakyRelu(x, alpha=0.501)", "run on any inputs"),
        ("y = 1 / (x + 0)", "y = 1 / x", "run on"),
        ("y = x / ReduceL2(x, [1])", "y = LpNormalization(x)", "run on flat inputs"),
        ("y = Reshape(x, [0, 2, 4])", "y = Reshape(x, [0, 2, -1])", "run on empty inputs"),
        ("y = Where(Less(x, 1e30), x, 0) * 0 + x", "y = x * 0 + x", "run on infinite inputs"),
        ("y = Shape(z)", "y = Shape(x)", "run on unequal inputs"),
        (
            "d = x - ReduceMean(x, [1]); y = ReduceMean(d * d, [1])",
            "y = ReduceMean(x * x, [1]) - ReduceMean(x, [1]) ** 2",
            "run on large mean inputs",
        ),
    ],
)
def test_a_wrong_rewrite_is_reported(right, wrong, stage, monkeypatch):
    right, wrong = (spell(program, x=["n", 8], z=["n", 8]) for program in (right, wrong))
    cases = [runnable_case(right, Random(seed)) for seed in range(6)]
    wrong.graph.output[0].CopyFrom(right.graph.output[0])
    assert not any(checks.judge(case).fault for case in cases)
    monkeypatch.setattr(testing, "rewrite", lambda *_, **__: testing.Outcome(wrong, [], [], []))
    assert any((checks.judge(case).fault or "").startswith(stage) for case in cases)
