import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from optimizer import compare, optimize
from optimizer.errors import UsageError
from optimizer.inputs.datasets import Datasets, save_feeds
from optimizer.testing import parse

GRAPH = parse('g (float[N, 2] "a/b:0", int64[N] file) => (int64[N] y) { y = Identity(file) }').graph
INPUTS = {info.name: info for info in GRAPH.input}
FEEDS = {"a/b:0": np.ones((3, 2), np.float32), "file": np.arange(3)}


def read(*sources):
    return Datasets(sources, INPUTS, list(INPUTS)).feeds


def test_saved_inputs_read_back(tmp_path):
    np.testing.assert_equal(read(save_feeds(FEEDS, tmp_path / "x.npz")), [FEEDS])


def test_single_arrays_join_until_a_name_repeats(tmp_path):
    np.save(tmp_path / "a=1.npy", np.ones((3, 2)))
    np.save(tmp_path / "n.npy", np.arange(3, dtype=np.int32))
    first, second = read(f"a/b:0={tmp_path}/a=1.npy", f"file={tmp_path}/n.npy", f"file={tmp_path}/n.npy")
    assert [fed.dtype for fed in first.values()] == [np.float32, np.int64] and list(second) == ["file"]


def test_a_test_data_folder_or_the_one_above_is_read(tmp_path):
    folder = tmp_path / "test_data_set_0"
    folder.mkdir()
    for index, array in enumerate(FEEDS.values()):
        (folder / f"input_{index}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    np.testing.assert_equal(read(folder, tmp_path), [FEEDS, FEEDS])


def test_unnamed_arrays_are_taken_in_order_and_a_tensor_file_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", *FEEDS.values())
    (tmp_path / "n.pb").write_bytes(numpy_helper.from_array(FEEDS["file"]).SerializeToString())
    np.testing.assert_equal(read(tmp_path / "x.npz", f"file={tmp_path}/n.pb"), [FEEDS, {"file": FEEDS["file"]}])


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"fiel": np.arange(3)}, "did you mean 'file'"),
        ({"a/b:0": np.ones((3, 5))}, r"has shape \[3, 5\], but the model takes \[N, 2\]"),
        ({"file": np.array([0.5])}, "not valid as int64"),
        ({"file": np.array(["a"])}, "not valid as int64"),
        ({"a/b:0": np.ones((3, 2)), "FILE": np.ones((3, 3))}, "did you mean 'file'"),
        ({"a/b:0": np.ones((3, 2)), "ids": np.arange(3)}, "did you mean 'file'"),
        ({"labels": np.ones((3, 3))}, "unknown input 'labels'"),
        ({"a/b:0": np.full((3, 2), 1e300)}, "not valid as float32"),
        ({}, "is empty"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(feeds, cause):
    with pytest.raises(UsageError, match=cause):
        read(feeds)


def test_endings_and_numbered_names_are_read_in_any_case(tmp_path):
    folder = tmp_path / "TEST_DATA_SET_0"
    folder.mkdir()
    for index, (name, array) in enumerate(FEEDS.items()):
        (folder / f"INPUT_{index}.PB").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    with (tmp_path / "X.NPZ").open("wb") as file:
        np.savez(file, *FEEDS.values())
    np.testing.assert_equal(read(tmp_path, tmp_path / "X.NPZ", *folder.iterdir()), [FEEDS] * 3)


def test_a_folder_of_arrays_is_one_set(tmp_path):
    np.save(tmp_path / "file.npy", FEEDS["file"].astype(">i4"))
    np.save(tmp_path / "labels.npy", np.array([{}]))
    np.testing.assert_equal(read(tmp_path), [{"file": FEEDS["file"]}])


def test_arrays_that_are_no_input_are_ignored_and_named(tmp_path):
    model, path = parse("g (float[N, 2] x) => (float[N, 2] y) { i = Identity(x)  y = Neg(i) }"), tmp_path / "x.npz"
    np.savez(path, labels=np.arange(5), x=np.arange(10).reshape(5, 2), classes=np.array([{}]))
    for report in (optimize(model, input_data=path).report, compare(model, model, input_data=path).report):
        assert report["verification"]["input_shapes"] == [{"x": [5, 2]}]
        assert report["verification"]["message"].endswith("no input of the model: 'labels', 'classes'")


def test_labels_are_not_taken_for_an_input_that_is_left_out():
    [feeds] = read({"a/b:0": np.ones((3, 2)), "labels": np.arange(3)})
    assert list(feeds) == ["a/b:0"]


def test_text_and_bfloat16_survive_a_file(tmp_path):
    graph = parse("g (string[1] s, bfloat16[2] b) => (string[1] y) { y = Identity(s) }").graph
    np.savez(tmp_path / "x.npz", s=["é".encode()], b=np.array([0.5, 3], ml_dtypes.bfloat16))
    [feeds] = Datasets([tmp_path / "x.npz"], {info.name: info for info in graph.input}, ["s", "b"]).feeds
    assert (feeds["s"].tolist(), feeds["b"].tolist()) == (["é"], [0.5, 3])


def test_files_that_cannot_be_used_are_refused(tmp_path):
    (tmp_path / "text.npz").write_text("PK\3\4 not an archive")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "plain.npy", np.arange(3))
    (tmp_path / "empty").mkdir()
    causes = {"none.npz": "No such file", "text.npz": "not a .npy", "pickled.npy": "objects", "plain.npy": "NAME="}
    for name, cause in (causes | {"empty": "holds no input_0.pb"}).items():
        with pytest.raises(UsageError, match=cause):
            read(tmp_path / name)
