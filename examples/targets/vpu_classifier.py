"""A classifier for the Myriad X, with a grouped Conv whose result is too large, a dilated Conv and a Gemm.

python examples/targets/vpu_classifier.py [FOLDER]    # the same as: opt classifier.onnx --target vpu --strict
"""

from shared import build, run

GRAPH = """
classifier (float[1, 16, 56, 56] image) => (float[1, 10] scores) {
    [grouped] wide = Conv<group = 2, pads = [1, 1, 1, 1]>(image, grouped_filters)
    [relu] active = Relu(wide)
    [pool] pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(active)
    [dilated] context = Conv<dilations = [2, 2], pads = [2, 2, 2, 2]>(pooled, dilated_filters)
    [average] averaged = GlobalAveragePool(context)
    [flatten] flat = Flatten(averaged)
    [classify] scores = Gemm<transB = 1>(flat, classes, bias)
}
"""

if __name__ == "__main__":
    model = build(GRAPH, grouped_filters=(256, 8, 3, 3), dilated_filters=(32, 256, 3, 3), classes=(10, 32), bias=(10,))
    run(model, target="vpu", strict=True)
