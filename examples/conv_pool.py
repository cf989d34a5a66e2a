"""Write conv_pool.onnx: a small VGG-style block with seeded weights, in which there is something to simplify and split.

python examples/conv_pool.py [FOLDER] && opt conv_pool.onnx -p split-conv-pool
"""

import sys
from pathlib import Path

import numpy as np
import onnx

GRAPH = """
<ir_version: 10, opset_import: ["": 17]>
conv_pool (float[1, 16, 56, 56] image) => (float[1, 10] scores) {
    [conv] features = Conv<pads = [1, 1, 1, 1]>(image, filters)
    [norm] normalized = BatchNormalization(features, scale, shift, mean, variance)
    [relu] active = Relu(normalized)
    [pool] pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(active)
    [average] averaged = GlobalAveragePool(pooled)
    [flatten] flat = Flatten(averaged)
    [dropout] kept = Dropout(flat)
    [project] projected = MatMul(kept, classes)
    [offset] scores = Add(projected, bias)
}
"""


def build() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    weights = {
        "filters": rng.normal(0, 0.1, (256, 16, 3, 3)),
        "scale": rng.uniform(0.5, 1.5, 256),
        "shift": rng.normal(0, 0.1, 256),
        "mean": rng.normal(0, 0.1, 256),
        "variance": rng.uniform(0.5, 1.5, 256),
        "classes": rng.normal(0, 0.1, (256, 10)),
        "bias": rng.normal(0, 0.1, 10),
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(*sys.argv[1:2], "conv_pool.onnx"))
