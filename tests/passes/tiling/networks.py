"""Random convolutional networks with awkward geometry."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from optimizer.graph.windows import Window


class RandomNetwork:
    def __init__(self, random):
        self.random = random
        self.opset = random.choice([11, 13, 17, 19, 21])
        self.rng = np.random.default_rng(random.randrange(1000))
        self.nodes, self.weights = [], []
        sizes = [random.randint(23, 90), *[random.randint(5, 14)] * random.choice([0, 1, 1, 1])]
        self.shapes = {"x": (random.choice([1, 1, 2]), random.randint(1, 3), *sizes)}

    def build(self):
        layers = [self.conv] * 3 + [self.pool, self.deconv, self.resize, self.pad, self.residual, self.branches]
        layers += [self.u_shape, self.excite, self.bottleneck, self.shuffle, self.crop, self.activation]
        features = [self.conv("x")]
        for _ in range(self.random.randint(2, 7)):
            features.append(self.random.choice(layers)(features[-1]))
        last = features[-1]
        outputs = [self.global_pool(last) if self.random.random() < 0.3 else self.same_conv(last, 1)]
        if self.random.random() < 0.3:
            outputs.append(self.same_conv(self.random.choice(features), 1))
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, self.shapes[name]) for name in names]
            for names in (["x"], outputs)
        )
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def noise(self, *shape):
        return self.constant((self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32))

    def op(self, op, inputs, channels=None, sizes=None, **attributes):
        name, (batch, same_channels, *same_sizes) = f"v{len(self.nodes)}", self.shapes[inputs[0]]
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        self.shapes[name] = (batch, channels or same_channels, *(sizes or same_sizes))
        return name

    def windowed(self, op, inputs, windows, channels=None, **attributes):
        sizes = [window.output_size(size) for window, size in zip(windows, self.shapes[inputs[0]][2:], strict=True)]
        if min(sizes) < 2 or max(sizes) > max(200, *self.shapes[inputs[0]][2:]):
            return inputs[0]
        if any(window.dilation > 1 for window in windows):
            attributes["dilations"] = [window.dilation for window in windows]
        pads = [window.begin for window in windows] + [window.end for window in windows]
        strides, kernel = [window.stride for window in windows], [window.kernel for window in windows]
        return self.op(op, inputs, channels, sizes, kernel_shape=kernel, strides=strides, pads=pads, **attributes)

    def windows(self, x, dilated=True, **settings):
        choice, windows = self.random.choice, []
        for size in self.shapes[x][2:]:
            kernel, dilation = choice([1, 2, 3, 3, 4, 5]), choice([1, 1, 2]) if dilated else 1
            kernel = kernel if kernel * dilation < size else 1
            pads = self.random.randrange(kernel), self.random.randrange(kernel)
            windows.append(Window(kernel, choice([1, 1, 2, 3]), dilation, *pads, **settings))
        return windows

    def conv(self, x):
        windows, channels = self.windows(x), self.random.randint(4, 12)
        weights = self.noise(channels, self.shapes[x][1], *(window.kernel for window in windows))
        return self.windowed("Conv", [x, weights, self.noise(channels)], windows, channels)

    def same_conv(self, x, channels, group=1):
        kernel, dilation = self.random.choice([1, 2, 3, 5]), self.random.choice([1, 1, 2])
        begin = self.random.randint(0, (kernel - 1) * dilation)
        windows = [Window(kernel, 1, dilation, begin, (kernel - 1) * dilation - begin)] * (len(self.shapes[x]) - 2)
        weights = self.noise(channels, self.shapes[x][1] // group, *[kernel] * len(windows))
        return self.windowed("Conv", [x, weights, self.noise(channels)], windows, channels, group=group)

    def pool(self, x):
        ceil_mode = self.random.random() < 0.5
        windows = self.windows(x, dilated=False, ceil_mode=ceil_mode)
        for window, size in zip(windows, self.shapes[x][2:], strict=True):
            # Before opset 22, onnx counts a last window that starts in the padding, and onnxruntime does not.
            if (
                ceil_mode
                and window.output_size(size) != 1 - (window.span - size - window.begin - window.end) // window.stride
            ):
                return x
        if self.random.random() < 0.5:
            return self.windowed("MaxPool", [x], windows, ceil_mode=ceil_mode)
        return self.windowed(
            "AveragePool", [x], windows, ceil_mode=ceil_mode, count_include_pad=self.random.randrange(2)
        )

    def deconv(self, x):
        windows = [w._replace(output_padding=self.random.randrange(w.stride)) for w in self.windows(x, transposed=True)]
        inputs = [x, self.noise(self.shapes[x][1], 5, *(window.kernel for window in windows)), self.noise(5)]
        return self.windowed("ConvTranspose", inputs, windows, 5, output_padding=[w.output_padding for w in windows])

    def resize(self, x, factor=None):
        factor = factor or self.random.choice([2, 3])
        sizes = [size * factor for size in self.shapes[x][2:]]
        if len(sizes) != 2 or max(sizes) > 300:
            return x
        empty = self.constant(np.zeros(0, np.float32)) if self.opset < 13 else ""
        inputs = [x, empty, self.constant(np.float32([1, 1, factor, factor]))]
        if self.random.random() < 0.5:
            inputs = [x, empty, empty, self.constant([*self.shapes[x][:2], *sizes])]
        choices = {
            "mode": ["nearest", "nearest", "linear", "cubic"],
            "nearest_mode": ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
            "coordinate_transformation_mode": ["asymmetric", "half_pixel", "pytorch_half_pixel"],
        }
        return self.op(
            "Resize", inputs, sizes=sizes, **{key: self.random.choice(each) for key, each in choices.items()}
        )

    def pad(self, x):
        mode, sizes = self.random.choice(["constant", "reflect", "edge"]), self.shapes[x][2:]
        lowest = -1 if mode == "constant" and min(sizes) > 4 else 0
        begin, end = ([self.random.randint(lowest, min(size - 1, 6)) for size in sizes] for _ in range(2))
        inputs = [x, self.constant([0, 0, *begin, 0, 0, *end]), self.constant(np.float32(0.5))]
        return self.op("Pad", inputs, sizes=[sum(each) for each in zip(sizes, begin, end, strict=True)], mode=mode)

    def crop(self, x):
        rows, *rest = self.shapes[x][2:]
        start, step = self.random.randrange(3), self.random.randint(1, 2)
        operands = [self.constant([each]) for each in (start, -1, 2, step)]
        return x if rows < 9 else self.op("Slice", [x, *operands], sizes=[len(range(start, rows - 1, step)), *rest])

    def shuffle(self, x):
        if len(self.shapes[x]) != 4 or self.shapes[x][2] > 100:
            return x
        sizes, mode = [2 * size for size in self.shapes[x][2:]], self.random.choice(["DCR", "CRD"])
        return self.op("DepthToSpace", [self.same_conv(x, 12)], 3, sizes, blocksize=2, mode=mode)

    def activation(self, x):
        if self.random.random() < 0.5:
            return self.op("Mul", [x, self.op("Sigmoid", [x])])
        return self.op("Add", [self.op("Relu", [x]), self.noise(*self.shapes[x][2:])])

    def residual(self, x):
        return self.op("Add", [x, self.same_conv(self.op("Relu", [self.same_conv(x, 6)]), self.shapes[x][1])])

    def bottleneck(self, x):
        return self.same_conv(self.op("Relu", [self.same_conv(self.same_conv(x, 24), 24, group=24)]), 3)

    def branches(self, x):
        return self.op("Concat", [self.same_conv(x, 2), x, self.same_conv(x, 3)], self.shapes[x][1] + 5, axis=1)

    def u_shape(self, x):
        if len(self.shapes[x]) != 4 or min(self.shapes[x][2:]) < 4 or self.shapes[x][2] > 150:
            return x
        up = self.resize(self.same_conv(self.windowed("MaxPool", [x], [Window(2, 2)] * 2), 4), 2)
        odd = [size % 2 for size in self.shapes[x][2:]]
        up = self.op("Pad", [up, self.constant([0] * 6 + odd)], sizes=self.shapes[x][2:])
        return self.op("Concat", [x, up], self.shapes[x][1] + 4, axis=1)

    def global_pool(self, x):
        op = self.random.choice(["GlobalAveragePool", "GlobalMaxPool"])
        return self.op(op, [x], sizes=[1] * (len(self.shapes[x]) - 2))

    def excite(self, x):
        return self.op("Mul", [x, self.op("Sigmoid", [self.global_pool(x)])])
