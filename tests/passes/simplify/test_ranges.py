import math
from types import SimpleNamespace

import numpy as np
import pytest

from onnx_opt_passes.simplify.ranges import range_of
from optimizer.io.load import load_model
from tests.harness import run
from tests.passes.simplify.recognize.spelling import spell

BOUNDED = "t = Sin(Cast(Cast(x, to=9), to=1) + w); "
INPUTS = [np.full((4, 4), number, np.float32) for number in (0, 3e38, np.inf, -np.inf, np.nan)]
INPUTS.append(np.float32(np.eye(4) * 1e6))


@pytest.mark.parametrize(
    ("program", "is_finite"),
    [
        ("y = Tanh(x)", False),
        ("y = Clip(x, -2)", False),
        ("y = Neg(Abs(x)) - 1", False),
        ("y = Softmax(x)", False),
        ("y = LayerNormalization(x, g, g) @ w", False),
        ("y = Where(Less(x, 0), 1e999, 0) * 0", False),
        (BOUNDED + "y = 1 / t", False),
        (BOUNDED + "y = t * 3e38 * 2", False),
        (BOUNDED + "y = t / (t + 2) - Relu(t)", True),
        (BOUNDED + "y = Gelu(Gemm(t, w, g, alpha=9.0, transA=1))", True),
        (BOUNDED + "y = RMSNormalization(t, g) @ Softmax(Concat(t, w, axis=1))", True),
        (BOUNDED + "q = Unsqueeze(t, [0, 1]); y = Attention(q, q, q * 5)", True),
    ],
)
def test_every_result_is_within_the_range(program, is_finite):
    model = spell(program, weights={"w": (4, 4), "g": (4,)}, x=[4, 4])
    found = range_of(load_model(model).graph.outputs[0], SimpleNamespace(cache={}))
    assert (found.peak < math.inf) == is_finite
    for x in INPUTS:
        [y] = run(model, {"x": x})
        assert (((found.low <= y) & (y <= found.high)) | (np.isnan(y) & found.has_nan)).all()
