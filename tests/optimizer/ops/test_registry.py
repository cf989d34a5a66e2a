"""Teaching the tool an op of one's own."""

from importlib.metadata import EntryPoint

import pytest

from optimizer import inspect, optimize, plan
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.ops import Op, like, register, registry
from optimizer.ops.microsoft.entries import add
from optimizer.testing import parse


@pytest.fixture(autouse=True)
def own_table():
    assert registry.OPS["com.microsoft::Gelu"].shape
    known = dict(registry.OPS)
    yield
    registry.OPS.clear()
    registry.OPS.update(known)
    registry.PLUGIN_FAULTS.clear()


def model(body, shape="4,8", **weights):
    header = '<ir_version: 10, opset_import: ["": 17, "acme": 1]>'
    return parse(f"{header} g (float[{shape}] x) => (float[] y) {{ {body} }}", **weights)


DENSE = model("a = acme.Dense(x, w) b = Relu(a) y = acme.Dense(b, v)", w=(16, 8), v=(2, 16))


def test_one_entry_gives_shapes_macs_and_a_plan():
    assert inspect(DENSE)["macs"] == 0 and set(plan(DENSE, verify=False)["unplanned"]) == {"a", "b", "y"}
    register(
        "acme::Dense",
        Op(
            shape=lambda node: (known_shape(node.input(0))[0], known_shape(node.input(1))[0]),
            macs=lambda node: fixed_shape(node.input(0))[0] * node.input(1).const.size,
        ),
    )
    assert inspect(DENSE)["macs"] == 4 * 16 * 8 + 4 * 2 * 16
    planned = plan(DENSE, verify=False)
    assert planned["unplanned"] == {} and planned["peak_bytes"] == 4 * 16 * 4
    assert {name: (each["dtype"], each["shape"]) for name, each in planned["tensors"].items() if name != "x"} == {
        "a": ("float32", [4, 16]),
        "b": ("float32", [4, 16]),
        "y": ("float32", [4, 2]),
    }


def test_an_op_that_is_like_a_standard_one_is_tiled_too():
    register("acme::ScaledConv", like("Conv", inputs=[1, 2]))
    body = "a = acme.ScaledConv<pads = [1,1,1,1]>(s, x, w) y = acme.ScaledConv(s, a, v)"
    given = model(body, "1,2,64,64", s=(), w=(32, 2, 3, 3), v=(1, 32, 1, 1))
    report = optimize(given, memory_budget="200KiB", verify=False).report
    assert report["before"]["macs"] == 64 * 64 * 32 * (18 + 1)
    assert report["before"]["peak_activation_bytes"] == 512 << 10 and report["after"]["ops"]["acme::ScaledConv"] > 2


@pytest.mark.parametrize(("is_deterministic", "count"), [(False, 2), (True, 1)])
def test_equal_nodes_are_merged_only_if_the_entry_allows_it(is_deterministic, count):
    register("acme::Noise", Op(lambda node: node.input().shape, is_deterministic=is_deterministic))
    report = optimize(model("a = acme.Noise(x) b = acme.Noise(x) y = Sub(a, b)"), verify=False).report
    assert report["after"]["ops"]["acme::Noise"] == count


def test_an_entry_that_raises_knows_nothing():
    register("acme::Dense", Op(shape=lambda node: 1 / 0, macs=lambda node: 1 / 0))
    facts = inspect(DENSE)
    assert facts["macs"] is None and facts["peak_activation_bytes"] is None


@pytest.mark.parametrize("shape", [lambda node: 1 / 0, lambda node: [4, 16]])
def test_a_faulty_entry_is_named(shape):
    register("acme::Dense", Op(shape))
    [warning] = optimize(DENSE, verify=False).report["warnings"]
    assert warning.startswith("the entry of the op 'acme::Dense' failed")


def test_an_entry_of_ones_own_wins_over_a_built_in_one_that_is_loaded_later():
    register("com.microsoft::Gelu", own := Op(macs=lambda node: 5))
    add("Gelu", like("Relu"))
    assert registry.OPS["com.microsoft::Gelu"] is own


def test_entry_points_are_loaded_when_an_unknown_op_is_met(tmp_path, monkeypatch):
    (tmp_path / "acme_ops.py").write_text("from optimizer.ops import *\nregister('acme::Fresh', like('Relu'))")
    monkeypatch.syspath_prepend(tmp_path)
    plugins = [EntryPoint(name, name, registry.GROUP) for name in ("absent_ops", "acme_ops")]
    monkeypatch.setattr(registry, "entry_points", lambda group: plugins)
    registry._load_families.cache_clear()
    report = optimize(model("a = acme.Fresh(x) y = Neg(a)"), verify=False).report
    assert report["after"]["peak_activation_bytes"] is not None
    assert report["warnings"] == ["the ops of 'absent_ops' could not be loaded: No module named 'absent_ops'"]
