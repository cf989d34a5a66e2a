import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse, random_feeds
from tests.passes.drafts import Draft, attributes

BOTH = ["deconv-to-conv", "deconv-to-subpixel"]
ONE_CONV = "deconv-to-subpixel:zero-taps=true"


def deconv(settings, x="1,4,5,6", w=(4, 3, 3, 3), opset=17, **weights):
    y = ",".join("?" * len(getattr(w, "shape", w)))
    return parse(f"g (float[{x}] x) => (float[{y}] y) {{ y = ConvTranspose<{settings}>(x, w) }}", opset, w=w, **weights)


def check_drawn_deconv(data, name, max_stride, is_spoilt=True):
    draft = Draft(data, ("float32", "float32", "float16"))
    rank, group = draft.integer(1, 3), draft.integer(1, 3)
    strides = [draft.integer(1, max_stride)] * rank if draft.flag() else draft.integers(1, max_stride, rank)
    strides[0] = max(strides[0], min(max_stride, 2))
    kernel, dilations, sizes = draft.integers(1, 5, rank), draft.integers(1, 3, rank), draft.integers(1, 5, rank)
    extra = [draft.integer(0, stride - 1) for stride in strides]
    spans = (np.array(kernel) - 1) * dilations + 1 + extra
    full = ((np.array(sizes) - 1) * strides + spans).tolist()
    settings, dynamic = {"strides": strides, "dilations": dilations, "group": group}, range(2, 2 + rank)
    padding = draft.pick("pads", "pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER", "output_shape")
    if padding == "pads":
        begins = [draft.integer(0, size - 1) for size in full]
        settings["pads"] = begins + [
            draft.integer(0, size - 1 - begin) for size, begin in zip(full, begins, strict=True)
        ]
    elif padding == "output_shape":
        reach = np.subtract(full, extra).tolist()
        settings["output_shape"] = [
            size + draft.integer(0, step - 1) for size, step in zip(reach, strides, strict=True)
        ]
        extra, dynamic = [0] * rank, ()
    else:
        assume(padding == "VALID" or (spans - extra >= strides).all())
        settings["auto_pad"] = padding
        extra = [0] * rank if draft.nested else extra  # in a branch, onnxruntime cannot run SAME with output padding
    inputs, outputs = draft.integers(1, 3, 2)
    x = draft.input([2, inputs * group, *sizes], [0, *dynamic])
    bias = draft.weight(outputs * group) if draft.flag() else None
    weights = draft.weight(inputs * group, outputs, *kernel)
    y = draft.op("ConvTranspose", x, weights, bias, output_padding=extra, **settings)
    if is_spoilt:
        draft.feeds[x].flat[draft.integers(0, draft.feeds[x].size - 1, 2)] = np.inf, draft.pick(-np.inf, np.nan)
    assert draft.check(name, y).counts["ConvTranspose"] == 0


@given(st.data())
def test_any_deconv_of_stride_one(data):
    check_drawn_deconv(data, "deconv-to-conv", 1)


@given(st.data())
def test_any_strided_deconv(data):
    check_drawn_deconv(data, "deconv-to-subpixel", 4)


@given(st.data())
def test_any_strided_deconv_as_one_conv(data):
    check_drawn_deconv(data, ONE_CONV, 4, is_spoilt=False)


@pytest.mark.parametrize(("extra", "ops"), [(1, ["DepthToSpace"]), (0, ["DepthToSpace", "Slice"])])
def test_the_upstream_case_keeps_the_size_that_onnx_defines(extra, ops):
    model = deconv(f"strides=[2,2], pads=[4,4,4,4], output_padding=[{extra},{extra}]", "N,4,H,W", (4, 1, 9, 9))
    assert attributes(check(model, ONE_CONV, ["Conv", *ops]).model, "Conv")[0]["kernel_shape"] == [5, 5]
    convs = attributes(check(model, BOTH, [*["Conv"] * 4, "Concat", *ops]).model, "Conv")
    assert [conv["kernel_shape"] for conv in convs] == [[5, 5], [5, 4], [4, 5], [4, 4]]


def test_a_stride_that_divides_the_kernel_needs_one_conv_and_no_zeros():
    outcome = check(deconv("strides=[2,2], pads=[1,1,1,1]", w=(4, 3, 4, 4)), BOTH, ["Conv", "DepthToSpace", "Slice"])
    assert attributes(outcome.model, "Conv")[0]["kernel_shape"] == [2, 2]


@pytest.mark.parametrize("padding", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_an_output_shape_that_crops(padding):
    check(deconv(f'strides=[2,2], output_shape=[10,12], auto_pad="{padding}"'), BOTH)


@pytest.mark.parametrize("opset", [9, 13])
def test_three_dynamic_sizes_hold_at_every_size(opset):
    model = deconv("strides=[2,3,1], group=2", "N,4,D,H,W", (4, 3, 3, 2, 2), opset)
    check(model, BOTH, feeds=[random_feeds(model, smallest=size) for size in (1, 4)])


def test_each_pass_leaves_the_other_stride_alone():
    check_refused(deconv("strides=[2,2]"), "deconv-to-conv")
    check_refused(deconv("strides=[1,1]"), "deconv-to-subpixel")


def test_the_target_runs_both():
    text = """g (float[N,4,H,W] x) => (float[N,4,?,?] y) {
        a = ConvTranspose(x, w)  r = Relu(a)  y = ConvTranspose<strides=[2,2]>(r, w) }"""
    assert check(parse(text, w=(4, 4, 3, 3)), None, target="cldnn").counts["ConvTranspose"] == 0


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("g (float[1,2,3] x, float[2,2,2] w) => (float[1,2,4] y) { y = ConvTranspose(x, w) }", "not constant"),
        (deconv("strides=[2,2], output_shape=[10,12]", "1,4,H,W"), "--input-shape"),
        (deconv('strides=[4,4], auto_pad="SAME_UPPER"'), "runtimes disagree"),
        (deconv("strides=[9000,9000]"), "would grow"),
        (deconv("pads=[0,0,0,0]", w=np.full((4, 1, 2, 2), np.inf, np.float32)), "not all finite"),
        (deconv("strides=[2,2]", w=(4, 0, 3, 3)), "empty"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, BOTH, reason)


def test_an_empty_batch():
    model = parse("g (float[N,2,T] x) => (float[N,3,?] y) { y = ConvTranspose <strides = [2]> (x, w) }", w=(2, 3, 4))
    check(model, None, target="cldnn", feeds=[{"x": np.ones((batch, 2, 5), np.float32)} for batch in (0, 2)])
