"""Run the pass of this package by name, as any installed pass is run.

pip install examples/plugin && python examples/plugin/demo.py [FOLDER]    # the same as: opt cube.onnx -p expand-pow
"""

import sys
from pathlib import Path

import onnx

from optimizer import optimize

GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
cube (float[batch, 8] x) => (float[batch, 8] y) <float three = {3}> { y = Pow(x, three) }
"""

if __name__ == "__main__":
    source = Path(*sys.argv[1:2], "cube.onnx")
    source.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(GRAPH), source)
    result = optimize(source, passes=["expand-pow"])
    result.save(source.with_suffix(".opt.onnx"))
    print(result.report["before"]["ops"], "became", result.report["after"]["ops"])
    print("verification", result.report["verification"]["verdict"])
