"""The decisions of the Myriad X compiler of OpenVINO 2021.4.2, which the vpu target reproduces."""

import pytest

from optimizer.pipeline import load_target
from optimizer.testing import check, check_refused, parse, rewrite


def conv_pool(size, kernel=3, pool="MaxPool", window=3, relu=False, batch=1, group=1):
    channels, height, width = map(int, size.split("x"))
    text = f"""g (float[{batch},16,{height},{width}] x) => (float[{batch},{channels},?,?] y) {{
        c = Conv<pads={[kernel // 2] * 4}, group={group}>(x, w, b)  {"r = Relu(c)" if relu else ""}
        y = {pool}<kernel_shape=[{window},{window}], strides=[2,2]>({"r" if relu else "c"}) }}"""
    return parse(text, w=(channels, 16 // group, kernel, kernel), b=(channels,))


@pytest.mark.parametrize(
    ("size", "variation", "convs"),
    [
        ("256x56x56", {}, 4),
        ("256x56x56", {"relu": True}, 4),
        ("128x48x48", {}, 1),
        ("128x49x48", {}, 2),
        ("128x48x41", {}, 1),
        ("128x49x41", {}, 2),
        ("64x96x96", {}, 2),
        ("64x112x112", {}, 1),
        ("256x57x57", {}, 4),
        ("80x64x64", {}, 1),
        ("256x56x56", {"window": 2}, 1),
        ("256x56x56", {"kernel": 1, "window": 2}, 4),
        ("256x56x56", {"pool": "AveragePool"}, 1),
        ("256x56x56", {"pool": "AveragePool", "window": 2}, 4),
        ("128x40x40", {"batch": 2}, 1),
        ("256x56x56", {"group": 2}, 4),
        ("256x56x56", {"group": 2, "relu": True}, 4),
        ("256x57x56", {"kernel": 1, "window": 2}, 1),
    ],
)
def test_number_of_tiles(size, variation, convs):
    model = conv_pool(size, **variation)
    outcome = check(model, None, target="vpu") if convs > 1 else rewrite(model, None, "vpu")
    assert outcome.counts["Conv"] == outcome.counts[variation.get("pool", "MaxPool")] == convs


def test_one_stream_has_room_for_larger_tiles(tmp_path):
    profile = tmp_path / "one-stream.toml"
    profile.write_text('extends = "vpu"\n[memory]\nslices = 19\n')
    assert check(conv_pool("256x56x56"), None, target=load_target(profile)).counts["Conv"] == 2


@pytest.mark.parametrize(
    ("variation", "reason"),
    [({"window": 2}, "as one op"), ({"pool": "AveragePool"}, "AveragePool in hardware"), ({"kernel": 17}, "Conv in")],
)
def test_hardware_conditions_hold_under_the_target_alone(variation, reason):
    model = conv_pool("256x56x56", **variation)
    check_refused(model, "split-conv-pool", reason, target="vpu")
    assert rewrite(model, "split-conv-pool").counts["Conv"] == 4


def test_a_pair_with_an_odd_side_is_not_fused():
    assert rewrite(conv_pool("256x58x58", window=2), None, "vpu").counts["Conv"] == 4
