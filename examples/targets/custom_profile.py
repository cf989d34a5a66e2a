"""A model for the accelerator that npu.toml describes. Its 7x7 Conv breaks a limit that no pass can mend.

python examples/targets/custom_profile.py [FOLDER]    # the same as: opt block.onnx --target examples/targets/npu.toml
"""

from pathlib import Path

from shared import build, run

GRAPH = """
block (float[1, 3, 32, 32] image) => (float[1, 4, 32, 32] masks) {
    [stem] stem = Conv<pads = [3, 3, 3, 3]>(image, stem_filters)
    [widen] wide = Conv<pads = [1, 1, 1, 1]>(stem, widen_filters)
    [relu] active = Relu(wide)
    [pool] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    [upscale] masks = ConvTranspose<strides = [2, 2]>(pooled, upscale_filters)
}
"""

if __name__ == "__main__":
    model = build(GRAPH, stem_filters=(8, 3, 7, 7), widen_filters=(64, 8, 3, 3), upscale_filters=(64, 4, 2, 2))
    run(model, target=Path(__file__).with_name("npu.toml"))
