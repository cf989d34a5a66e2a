"""What the examples in this folder have in common."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from optimizer import optimize


def build(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    """A model from a graph in ONNX text syntax, with seeded weights of these shapes."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + text)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def run(model: onnx.ModelProto, **settings: Any) -> None:
    """Write the model and its optimized form to the folder on the command line, or to the current one."""
    folder = Path(*sys.argv[1:2])
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / f"{model.graph.name}.onnx"
    onnx.save(model, source)
    result = optimize(source, **settings)
    result.save(source.with_suffix(".opt.onnx"))
    for rewrite in result.report["rewrites"]:
        print(f"{rewrite['pass']} at {rewrite['node']} {rewrite['note']}".strip())
    for violation in result.report["violations"]:
        print(f"over a limit: {violation['node']}: {violation['reason']}")
    print("verification", result.report["verification"]["verdict"])
