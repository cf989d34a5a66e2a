"""A tile may round otherwise than the whole, and tip the step after it. That is no fault, and it hides none."""

import numpy as np
import pytest

from onnx_opt_passes.tiling.emit.builder import TileBuilder
from optimizer import optimize
from optimizer.errors import MismatchError
from optimizer.testing import parse
from tests.harness import run

STEP = 0.05
TAILS = {
    "quantized": "e = QuantizeLinear(c, s, z) y = DequantizeLinear(e, s, z)",
    "two layers": """e = QuantizeLinear(c, s, z) b = DequantizeLinear(e, s, z) f = Conv<pads=[2,2,2,2]>(b, w)
        g = QuantizeLinear(f, s, z) y = DequantizeLinear(g, s, z)""",
}


def on_a_grid(tail):
    """Inputs and weights are multiples of the step, so one sum in twenty lies on an edge."""
    weight = np.round(np.random.default_rng(0).normal(0, 2, (8, 8, 5, 5))) * STEP
    text = f"""g (float[1,8,16,8] x) => (float[1,8,16,8] y) <float s = {{{STEP}}}, int8 z = {{0}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) c = Conv<pads=[2,2,2,2]>(d, w) {tail} }}"""
    return parse(text, w=weight.astype(np.float32))


def scale_in_tiles(monkeypatch, op, factor):
    copy = TileBuilder.copy

    def scaled(self, node, *arguments, **attributes):
        results = copy(self, node, *arguments, **attributes)
        return [self.op("Mul", results[0], self.scalar(factor, results[0].dtype))] if node.op == op else results

    monkeypatch.setattr(TileBuilder, "copy", scaled)


@pytest.mark.parametrize("tail", TAILS)
def test_a_step_that_a_tile_tips_is_no_fault(tail, monkeypatch):
    scale_in_tiles(monkeypatch, "Conv", 1 + 2**-22)  # whether a real kernel differs depends on the processor
    verification = optimize(on_a_grid(TAILS[tail]), memory_budget="min").report["verification"]
    assert [output["status"] for output in verification["outputs"]] == ["amplifies rounding"]


def test_real_tiles_are_within_one_step():
    model = on_a_grid(TAILS["quantized"])
    feeds = {"x": np.random.default_rng(1).normal(size=(1, 8, 16, 8)).astype(np.float32)}
    tiled = optimize(model, memory_budget="min").to_proto()
    assert len(tiled.graph.node) > 2 * len(model.graph.node)
    np.testing.assert_allclose(run(tiled, feeds), run(model, feeds), rtol=0, atol=STEP * 1.001)


@pytest.mark.parametrize("tail", TAILS)
def test_a_wrong_tile_is_caught_though_it_too_moves_one_step(tail, monkeypatch):
    scale_in_tiles(monkeypatch, "Conv", 1.0002)
    with pytest.raises(MismatchError, match="tile-to-budget"):
        optimize(on_a_grid(TAILS[tail]), memory_budget="min")


def test_a_fault_behind_the_step_is_caught(monkeypatch):
    scale_in_tiles(monkeypatch, "Conv", 1 + 2**-22)
    scale_in_tiles(monkeypatch, "DequantizeLinear", 1.0002)
    with pytest.raises(MismatchError, match="tile-to-budget"):
        optimize(on_a_grid(TAILS["two layers"]), memory_budget="min")
