"""The two models of the memory-budget benchmark that the corpus lacks. Their weights are seeded noise."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


class _Network:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._graph = helper.make_graph([], "network", [], [])
        self._channels = {"image": 3}

    def constant(self, content: object) -> str:
        name = f"w{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(content, np.float32), name))
        return name

    def op(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op.lower()}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, None, None, None, **attributes))
        self._channels[name] = self._channels[inputs[0]]
        return name

    def conv(self, source: str, channels: int, kernel: int = 1, stride: int = 1, group: int = 1) -> str:
        shape = channels, self._channels[source] // group, kernel, kernel
        weights = self.constant(self._rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))
        bias = self.constant(self._rng.standard_normal(channels) / 10)
        result = self.op("Conv", source, weights, bias, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)
        self._channels[result] = channels
        return result

    def relu6(self, source: str) -> str:
        return self.op("Clip", source, self.constant(0), self.constant(6))

    def inverted_residual(self, source: str, expansion: int, channels: int, stride: int) -> str:
        width = self._channels[source] * expansion
        wide = self.relu6(self.conv(source, width)) if expansion > 1 else source
        result = self.conv(self.relu6(self.conv(wide, width, 3, stride, width)), channels)
        return self.op("Add", source, result) if stride == 1 and self._channels[source] == channels else result

    def residual(self, source: str, channels: int, stride: int) -> str:
        result = self.conv(self.op("Relu", self.conv(source, channels, 3, stride)), channels, 3)
        return self.op("Relu", self.op("Add", self.conv(source, channels, 1, stride) if stride > 1 else source, result))

    def finish(self, outputs: list[str]) -> ModelProto:
        self._graph.input.append(helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, "height", "width"]))
        for name in outputs:
            self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4))
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def mobilenet_v2() -> ModelProto:
    net = _Network()
    features = net.relu6(net.conv("image", 32, 3, 2))
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    for expansion, channels, blocks, stride in stages:
        for block in range(blocks):
            features = net.inverted_residual(features, expansion, channels, 1 if block else stride)
    return net.finish([net.conv(net.op("GlobalAveragePool", net.relu6(net.conv(features, 1280))), 1000)])


def pyramid_detector() -> ModelProto:
    """A ResNet-18 backbone, a top-down feature pyramid of four levels, and a head on each level."""
    net = _Network()
    stem = net.op("Relu", net.conv("image", 64, 7, 2))
    features = net.op("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    levels = []
    for channels in (64, 128, 256, 512):
        features = net.residual(net.residual(features, channels, 1 if channels == 64 else 2), channels, 1)
        levels.append(features)
    outputs, above = [], None
    for level in reversed(levels):
        merged = net.conv(level, 128)
        if above is not None:
            merged = net.op("Add", merged, net.op("Resize", above, "", net.constant([1, 1, 2, 2]), mode="nearest"))
        outputs.append(net.conv(net.op("Relu", net.conv(merged, 128, 3)), 15, 3))
        above = merged
    return net.finish(outputs)
