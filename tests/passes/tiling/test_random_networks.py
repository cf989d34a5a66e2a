from random import Random

import onnx
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.memory.planner import plan_memory
from optimizer.pipeline import load_target
from optimizer.testing import assert_equivalent, random_feeds, rewrite
from tests.passes.tiling.networks import RandomNetwork

networks = st.integers(0, 10**9).map(lambda seed: RandomNetwork(Random(seed)).build())


def arena(model, **settings):
    return plan_memory(load_model(model), load_target("cpu"), **settings).peak_bytes


def rewritten(model, request):
    outcome = rewrite(model, request)
    assert not any("would have the shape" in reason for reason in outcome.reasons)
    onnx.checker.check_model(outcome.model, full_check=True)
    assert_equivalent(model, outcome.model, random_feeds(model), tolerance=1e-4)
    return outcome.model


@given(networks, st.sampled_from(["tile-rows", "tile-rows", "tile-channels"]), st.integers(2, 30), st.booleans())
def test_any_number_of_tiles_computes_the_same(model, name, tiles, everything):
    rewritten(model, f"{name}:tiles={tiles}" + ":limit=0" * everything)


@given(networks, st.floats(0, 1))
def test_every_budget_from_the_least_upwards_is_met(model, share):
    untiled = arena(model, steps=0)
    least = arena(rewritten(model, "fit-memory:budget=min:max-tiles=16"), steps=0)
    assert least <= untiled
    budget = int(least + share**2 * (untiled - least))
    fitted = rewritten(model, f"fit-memory:budget={budget}:max-tiles=16")
    assert arena(fitted, steps=0) <= budget or arena(fitted) <= budget


@given(networks, st.sampled_from(["tile-rows", "tile-channels", "fit-memory:max-tiles=8"]))
def test_clean_up_leaves_tiles_alone(model, passes):
    assert rewrite(rewrite(rewrite(model, None).model, passes).model, None).fired == []
