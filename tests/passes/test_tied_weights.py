import pytest

from optimizer.testing import check, parse

POOL = "MaxPool<kernel_shape=[1,1]>"


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("fc-to-conv", "a = MatMul(x, m) y = MatMul(a, m)"),
        ("deconv-to-subpixel", "a = ConvTranspose<strides=[2,2]>(x, w) y = ConvTranspose<strides=[2,2]>(a, w)"),
        ("split-grouped-conv", "a = Conv<group=2>(x, g) y = Conv<group=2>(a, g)"),
        ("split-conv-pool:limit=256:tiles=2", f"a = Conv(x, w) p = {POOL}(a) b = Conv(p, w) y = {POOL}(b)"),
    ],
)
def test_a_weight_under_two_nodes_is_still_stored_once(name, body):
    def weight_bytes(model):
        return sum(len(tensor.raw_data) for tensor in model.graph.initializer if tensor.data_type == tensor.FLOAT)

    text = f"g (float[1,4,8,8] x) => (float[1,4,?,?] y) {{ {body} }}"
    before = parse(text, m=(8, 8), w=(4, 4, 2, 2), g=(4, 2, 2, 2))
    outcome = check(before, name)
    assert len(outcome.fired) == 2
    assert weight_bytes(outcome.model) == weight_bytes(before)
