"""A small model of every kind. Each leads from `x` through `a` and `b` to `y`, which has the shape of `x`."""

import numpy as np
import onnx

from optimizer.testing import parse

SHAPE = (1, 8, 8, 8)
_FIXED = "g (float[1,8,8,8] x) => (float[1,8,8,8] y)"
_CONV = "a = Identity(x) c = Conv<pads=[2,2,2,2]>(a, w) r = Relu(c) b = Sin(r) y = Cos(b)"
_WEIGHT = (8, 8, 5, 5)


def _importing(domain):
    return f'<ir_version: 10, opset_import: ["": 17, "{domain}": 1]>\n'


_TEXTS = {
    "fixed": f"{_FIXED} {{ {_CONV} }}",
    "external": f"{_FIXED} {{ {_CONV} }}",
    "dynamic": f"g (float[N,8,8,8] x) => (float[N,8,8,8] y) {{ {_CONV} }}",
    "subgraphs": f"""{_FIXED} <int64 n = {{2}}, bool t = {{1}}, float zero = {{0}}> {{
        a = Identity(x) m = ReduceMean<keepdims=0>(a) p = Greater(m, zero)
        c = If(p) <then_branch = yes () => (float[1,8,8,8] u) {{ u = Conv<pads=[2,2,2,2]>(a, w) }},
                   else_branch = no () => (float[1,8,8,8] v) {{ i = Identity(a) v = Abs(i) }}>
        b = Loop(n, t, c) <body = step (int64 k, bool go, float[1,8,8,8] s) => (bool on, float[1,8,8,8] next) {{
            on = Identity(go) next = Sin(s) }}>
        y = Cos(b) }}""",
    "functions": f"""{_importing("local")} {_FIXED} {{ a = Identity(x) b = local.Block(a, w) y = Cos(b) }}
        <domain: "local", opset_import: ["": 17]>
        Block (p, q) => (r) {{ c = Conv<pads=[2,2,2,2]>(p, q) r = Relu(c) }}""",
    # With a scale that is a power of two, the Conv is exact however it is tiled.
    "qdq": f"""{_FIXED} <float s = {{0.0625}}, int8 z = {{0}}> {{
        a = Identity(x) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z)
        wq = QuantizeLinear(w, s, z) wd = DequantizeLinear(wq, s, z) c = Conv<pads=[2,2,2,2]>(d, wd)
        e = QuantizeLinear(c, s, z) b = DequantizeLinear(e, s, z) y = Cos(b) }}""",
    "custom": f"""{_importing("acme")} {_FIXED} {{
        a = Identity(x) b = Conv<pads=[2,2,2,2]>(a, w) c = acme.Warp(b) y = Cos(c) }}""",
    "ml": f"""{_importing("ai.onnx.ml")} {_FIXED} <int64[2] flat = {{64,8}}, int64[4] back = {{1,8,8,8}}> {{
        a = Identity(x) c = Conv<pads=[2,2,2,2]>(a, w) b = Reshape(c, flat)
        s = ai.onnx.ml.Scaler<offset=[1.0], scale=[0.5]>(b) n = ai.onnx.ml.Normalizer<norm="L2">(s)
        y = Reshape(n, back) }}""",
}
KINDS = list(_TEXTS)


def store(kind, path):
    weight = np.random.default_rng(0).normal(0, 0.1, _WEIGHT).astype(np.float32)
    model = parse(_TEXTS[kind], w=weight)
    onnx.save(model, path, save_as_external_data=kind == "external", location=f"{path}.data")
