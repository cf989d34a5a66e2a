import numpy as np
import pytest
from onnx import numpy_helper

from optimizer.errors import UsageError
from optimizer.verify.datasets import read_datasets, save_feeds
from tests.harness import parse

GRAPH = parse('g (float[N, 2] "a/b:0", int64[N] file) => (int64[N] y) { y = Identity(file) }').graph
INPUTS = {info.name: info for info in GRAPH.input}
FEEDS = {"a/b:0": np.ones((3, 2), np.float32), "file": np.arange(3)}


def read(*sources):
    return read_datasets(sources, INPUTS, list(INPUTS))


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
        ({}, "is empty"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(feeds, cause):
    with pytest.raises(UsageError, match=cause):
        read(feeds)


def test_files_that_cannot_be_used_are_refused(tmp_path):
    (tmp_path / "text.npz").write_text("PK\3\4 not an archive")
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.save(tmp_path / "plain.npy", np.arange(3))
    causes = {"none.npz": "No such file", "text.npz": "not a .npy", "pickled.npy": "objects", "plain.npy": "NAME="}
    for name, cause in (causes | {"": "holds no input_0.pb"}).items():
        with pytest.raises(UsageError, match=cause):
            read(tmp_path / name)
