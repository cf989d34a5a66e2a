"""An upscaler for an Intel GPU, with a ConvTranspose of stride 1 and one of stride 2, at any image size.

python examples/targets/cldnn_upscaler.py [FOLDER]    # the same as: opt upscaler.onnx --target cldnn --strict
"""

from shared import build, run

GRAPH = """
upscaler (float[1, 1, height, width] image) => (float[1, 1, ?, ?] large) {
    [extract] features = Conv(image, extract_filters)
    [relu] active = Relu(features)
    [restore] restored = ConvTranspose(active, restore_filters)
    [upscale] large = ConvTranspose<strides = [2, 2], pads = [4, 4, 4, 4], output_padding = [1, 1]>(
        restored, upscale_filters, bias)
}
"""

if __name__ == "__main__":
    shapes = {"extract_filters": (16, 1, 3, 3), "restore_filters": (16, 8, 3, 3), "upscale_filters": (8, 1, 9, 9)}
    run(build(GRAPH, **shapes, bias=(1,)), target="cldnn", strict=True)
