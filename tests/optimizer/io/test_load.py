import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from optimizer import ModelError, optimize
from optimizer.graph.tensor import byte_size
from optimizer.io.load import load, load_model
from optimizer.testing import parse

ADD = "g (float[2048] x) => (float[2048] y) { y = Add(x, w) }"
GOOD = parse(ADD, w=(2048,)).SerializeToString()


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, b"weights")
    return buffer.getvalue()


def serialized(text):
    return parse(f"g (float[2] x) => (float[2] y) {{ {text} }}").SerializeToString()


def with_weight(**fields):
    model = parse(ADD)
    model.graph.initializer.add(name="w", **{"data_type": TensorProto.FLOAT, "dims": [2048], **fields})
    return model.SerializeToString()


def written_back(model, folder):
    onnx.save(model, folder / "in.onnx")
    optimize(folder / "in.onnx", [], verify=False, output=folder / "out.onnx")
    return onnx.load(folder / "out.onnx")


def save_external(folder, **entries):
    model = parse(ADD)
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[2048], data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (GOOD[:5000], "truncated"),
        (GOOD[:-6], "truncated"),
        (GOOD[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (b"Entry not found", "text file"),
        (serialized("a = Add(x, y) y = Relu(a)"), "cycle"),
        (serialized("y = Add(x, ghost)"), "'ghost' is read by node 'y' but is undefined"),
        (serialized("z = Relu(x)"), "'y' is a graph output but is undefined"),
        (serialized("y = Relu(x) y = Abs(x)"), "defined twice"),
        (serialized("y = Constant<value = b () => (float[2] z) { z = Abs(x) }>()"), "exactly one value"),
        (serialized("y = Add(x)"), "Add does not allow"),
        (serialized("y = Softmax<axis = 0.5>(x)"), "'axis' of node 'y' is FLOAT, but Softmax takes INT"),
        (serialized('y = Constant<value_float = "one">()'), "is STRING"),
        (serialized("y = Cast(x)"), "lacks the attribute 'to'"),
        (parse(ADD, opset=0, w=(2048,)).SerializeToString(), "imports no opset"),
        (GOOD + b"\x12\x01\xe9", "producer_name is not valid UTF-8"),
        (with_weight(raw_data=bytes(5000)), "holds 5000 bytes"),
        (with_weight(raw_data=bytes(12)), "does not fit its shape"),
        (with_weight(dims=[1 << 30, 1 << 30]), "past the limit"),
        (with_weight(dims=[-1]), "negative"),
        (with_weight(data_type=999), "unknown data type"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "missing"),
        ({"location": "w.bin", "offset": 4}, "too short"),
        ({"location": "w.bin", "length": 4}, "needs 8192 bytes"),
        ({"location": "w.bin", "offset": "x"}, "no number"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "/outside.bin"}, "outside the model's folder"),
        ({"note": "location"}, "no valid file"),
        ({}, "no valid file"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    path = save_external(tmp_path / "model", **entries)
    for file in (tmp_path / "outside.bin", path.with_name("w.bin")):
        file.write_bytes(bytes(8192))
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(ModelError, match=cause):
        load_model(path)


def test_a_cache_in_which_model_and_data_are_links_into_one_store(tmp_path):
    stored = save_external(tmp_path / "blobs", location="w.bin")
    stored.with_name("hash").write_bytes(np.arange(2048, dtype="f").tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(stored)
    (tmp_path / "snapshot/w.bin").symlink_to(stored.with_name("hash"))
    result = optimize(tmp_path / "snapshot/m.onnx", "split-conv-pool")
    assert numpy_helper.to_array(result.to_proto().graph.initializer[0])[-1] == 2047


@pytest.mark.parametrize("dtype", sorted(set(TensorProto.DataType.values()) - {0, TensorProto.STRING}))
def test_large_tensors_of_every_type_stay_on_disk_and_come_back_whole(tmp_path, dtype):
    content = np.random.default_rng(0).bytes(byte_size(dtype, 1 << 15))
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.initializer.add(name="w", data_type=dtype, dims=[1 << 15], raw_data=content)
    assert written_back(model, tmp_path) == model
    assert load(tmp_path / "in.onnx").skeleton.proto.ByteSize() < 300
    [tensor] = load_model(tmp_path / "in.onnx").graph.initializers.values()
    assert tensor.array().tobytes() == numpy_helper.to_array(model.graph.initializer[0]).tobytes()


def test_what_the_ir_does_not_model_is_carried_through(tmp_path):
    model = parse("""
        <ir_version: 10, opset_import: ["": 17, "local": 1, "vendor": 3], metadata_props: ["key": "value"]>
        g (float[N] x, bool c, float unused) => (float[N] y, float[N] x) <float[7] stale> {
            stale, "" = vendor.Thing<mode = "fast">(x, "", sparse, floats)
            y = If(c) <then_branch = t () => (float[N] a) { a = local.f(stale) },
                       else_branch = e () => (float[N] b) { k = Constant<value_float = 1.0>() b = Add(x, k) }>
        }
        <domain: "local", opset_import: ["": 17]> f (p) => (q) { k = Constant<value_float = 1.0>() q = Add(p, k) }""")
    large = numpy_helper.from_array(np.arange(2000, dtype="f"), "sparse")
    for constant in (model.functions[0].node[0], model.graph.node[1].attribute[1].g.node[0]):
        constant.attribute[0].CopyFrom(helper.make_attribute("value", large))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(large, numpy_helper.from_array(np.arange(2000)), [9999])
    )
    model.graph.initializer.append(helper.make_tensor("floats", TensorProto.FLOAT, [2000], range(2000)))
    model.graph.initializer.append(helper.make_tensor("text", TensorProto.STRING, [900], [b"location"] * 900))
    model.graph.node[0].metadata_props.add(key="source", value="line 3")
    model.graph.doc_string = model.doc_string = "notes"
    assert written_back(model, tmp_path) == model
    assert load(tmp_path / "in.onnx").skeleton.proto.ByteSize() < 11_000


def test_unsorted_nodes_are_sorted(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Abs(a) a = Neg(x) }")
    assert [node.op_type for node in written_back(model, tmp_path).graph.node] == ["Neg", "Abs"]


def test_a_graph_on_an_op_that_takes_none_is_an_unfamiliar_attribute():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.node[0].attribute.append(helper.make_attribute("body", helper.make_graph([], "body", [], [])))
    assert load_model(model).graph.nodes[0].unfamiliar == ("body",)


def test_a_source_that_changes_after_loading_is_noticed(tmp_path):
    (tmp_path / "m.onnx").write_bytes(GOOD)
    result = optimize(tmp_path / "m.onnx", [], verify=False)
    (tmp_path / "m.onnx").write_bytes(GOOD + GOOD)
    with pytest.raises(ModelError, match="changed after"):
        result.save(tmp_path / "out.onnx")
