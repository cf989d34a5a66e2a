from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import psutil
import pytest

from optimizer import UsageError, optimize
from optimizer.graph.blobs import Blob
from optimizer.io.layout import referencing_pieces
from optimizer.io.load import load
from optimizer.io.write import ModelStaging
from optimizer.runtime import errors
from optimizer.runtime.backend import LoadOptions
from optimizer.runtime.child import Runtime
from optimizer.testing import RUNTIME, parse

X = {"x": np.float32([1, -2, 3])}


def skeleton(body, opset=21, dtype="float", **weights):
    return load(parse(f"g ({dtype}[3] x) => ({dtype}[] y) {{ {body} }}", opset=opset, **weights)).skeleton


def test_an_unknown_runtime_is_named(tmp_path):
    (tmp_path / "target.toml").write_text('runtime = "onxruntime"')
    with pytest.raises(UsageError, match="key 'runtime': unknown runtime 'onxruntime'; did you mean 'onnxruntime'"):
        optimize(parse("g (float[9] x) => (float[9] y) { y = Relu(x) }"), target=tmp_path / "target.toml")


@pytest.mark.parametrize(
    ("model", "kind", "blame"),
    [
        (skeleton("y = Erf(x)", dtype="int32", opset=12), errors.MissingKernelError, "runtime"),
        (skeleton("y = Add(x, w)", w=np.int64([1])), errors.OperandError, "model"),
        (skeleton("y = Relu<colour = 1>(x)"), errors.InvalidGraphError, None),
    ],
)
def test_refusals_to_load_are_typed(model, kind, blame):
    with pytest.raises(kind) as caught:
        RUNTIME.load(model)
    assert caught.value.blame == blame


def test_a_failed_run_names_its_op():
    with pytest.raises(errors.RunError) as caught:
        RUNTIME.evaluate(skeleton("i = Cast<to = 7>(x) y = Gather(x, i)"), X)
    assert caught.value.op == "Gather"


def test_a_library_that_does_not_load_is_to_blame():
    with Runtime(libraries=[Path(__file__)]) as runtime, pytest.raises(errors.LibraryError):
        runtime.load(skeleton("y = Neg(x)"))


def test_time_and_memory_are_read_in_the_child():
    with Runtime() as runtime:
        runtime.load(skeleton("y = Neg(x)"))
        before = runtime.peak_memory()
        large = skeleton("e = Tile(x, n) s = Sin(e) y = ReduceMax(s)", n=np.int64([1 << 23]))
        runtime.load(large, LoadOptions(optimizes=True, threads=1))
        assert min(runtime.time(X)) > 0
        assert runtime.peak_memory() - before >= 3 * 4 << 23


def test_no_child_is_left_to_map_a_file_when_it_is_replaced(tmp_path, monkeypatch):
    path, others, seen = tmp_path / "m.onnx", set(psutil.Process().children()), []
    onnx.save(parse("g (float[4000] x) => (float[4000] y) { i = Identity(x) y = Add(i, w) }", w=(4000,)), path)
    commit = ModelStaging.commit
    monkeypatch.setattr(ModelStaging, "commit", lambda self: (seen.append(psutil.Process().children()), commit(self)))
    optimize(path, output=path, plan=True)
    assert set(seen[0]) <= others


def test_weights_on_a_second_drive_go_inside_the_model(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(parse("g () => (float[2000] y) { y = Add(v, w) }", v=(2000,), w=(2000,)), path)
    model, second = load(path).skeleton, load(path).skeleton.blobs.blobs[1]
    second.source.path = PureWindowsPath("D:/m.onnx")
    model.blobs.blobs[1] = second
    pieces, folder = referencing_pieces(model)
    assert folder == tmp_path and [piece for piece in pieces if isinstance(piece, Blob)] == [second]
