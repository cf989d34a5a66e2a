import errno
import os
import shutil
from pathlib import Path

import onnx
import pytest

from examples.conv_pool import build
from optimizer import UsageError, optimize
from optimizer.io import layout
from optimizer.testing import assert_equivalent, parse
from tests.optimizer.io.stored import contents, store, which
from tests.optimizer.io.stored import write as write_result

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def save_external(path, location):
    onnx.save(build(), path, save_as_external_data=True, location=location, size_threshold=0)


def test_external_data_stays_external_and_equal():
    save_external("m.onnx", "weights")
    report = optimize("m.onnx", [], output="out.onnx").report
    assert onnx.load("out.onnx") == onnx.load("m.onnx")
    assert report["after"]["bytes"] == os.path.getsize("out.onnx") + os.path.getsize("out.onnx.data")


def test_a_model_past_the_protobuf_limit_gets_a_data_file(monkeypatch):
    monkeypatch.setattr(layout, "MAX_PROTOBUF_BYTES", 100_000)
    optimize(build(), output="out.onnx")
    assert os.path.getsize("out.onnx") < 10_000
    assert_equivalent(build(), onnx.load("out.onnx"))


def test_the_input_s_data_file_is_never_overwritten():
    save_external("m.onnx", "out.onnx.data")
    before = Path("out.onnx.data").read_bytes()
    optimize("m.onnx", "split-conv-pool", output="out.onnx")
    with pytest.raises(UsageError, match="holds the weights"):
        optimize("m.onnx", output="out.onnx.data")
    assert Path("out.onnx.data").read_bytes() == before
    assert_equivalent(onnx.load("m.onnx"), onnx.load("out.onnx"))


def test_a_replaced_file_keeps_its_permissions():
    Path("out.onnx").touch(0o600)
    optimize(build(), verify=False).save("out.onnx")
    assert os.stat("out.onnx").st_mode & 0o777 == 0o600


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link, os.rename])
def test_data_that_another_tool_wrote_is_never_replaced(duplicate):
    save_external("m.onnx", "m.onnx.data")
    duplicate("m.onnx", "backup.onnx")
    save_external("other.onnx", "other.bin")
    before = onnx.load("backup.onnx")
    for _ in range(2):
        optimize("other.onnx", "split-conv-pool", output="m.onnx", verify=False)
    assert onnx.load("backup.onnx") == before
    assert sorted(map(str, Path().glob("*.data"))) == ["m.onnx.1.data", "m.onnx.data"]
    assert_equivalent(before, onnx.load("m.onnx"))


def test_replacing_a_link_keeps_the_model_that_it_led_to():
    save_external("v1", "m.onnx.data")
    os.symlink("v1", "m.onnx")
    before = Path("m.onnx.data").read_bytes()
    optimize("m.onnx", "split-conv-pool", output="m.onnx", verify=False)
    assert Path("m.onnx.data").read_bytes() == before
    assert_equivalent(build(), onnx.load("m.onnx"))


@pytest.mark.parametrize("location", ["m.onnx.data", "weights"])
def test_in_place_a_copy_of_the_model_keeps_its_weights(location):
    store(1, "m.onnx", location)
    shutil.copy("m.onnx", "m.bak")
    before = Path(location).read_bytes()
    first = write_result("m.onnx", "m.onnx").report
    shutil.copy("m.onnx", "m.bak2")
    assert first["left_data_files"] == [location] != [first["data_file"]]
    for _ in range(2):
        write_result("m.onnx", "m.onnx")
    assert Path(location).read_bytes() == before
    assert which("m.onnx") == which("m.bak") == which("m.bak2") == 1


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_s_weights_are_known_under_another_name(link):
    store(1, "source.onnx")
    write_result("source.onnx", "out.onnx")
    model = onnx.load("out.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "sub/../alias"
    model.graph.node[0].input[1] = "doubled"
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["w", "w"], ["doubled"]))
    onnx.save(model, "in.onnx")
    os.mkdir("sub")
    link("out.onnx.data", "alias")
    before = Path("out.onnx.data").read_bytes()
    assert write_result("in.onnx", "out.onnx").report["data_file"] == "out.onnx.1.data"
    assert Path("out.onnx.data").read_bytes() == before
    with pytest.raises(UsageError, match="holds the weights"):
        write_result("in.onnx", "out.onnx.data")


def test_reruns_give_the_same_files_under_the_same_names():
    results = []
    for number in (1, 1, 2, 1, None, 1):
        if number is None:
            os.remove("out/m.onnx")
            continue
        store(number, "m.onnx")
        os.makedirs("out", exist_ok=True)
        report = write_result("m.onnx", "out/m.onnx").report
        assert (which("out/m.onnx"), report["left_data_files"]) == (number, [])
        assert sorted(os.listdir("out")) == ["m.onnx", "m.onnx.data"]
        results += [contents("out")] * (number == 1)
    assert all(each == results[0] for each in results)


@pytest.mark.parametrize(
    "duplicate", [os.link, os.rename, lambda old, new: (os.rename(old, new), os.symlink(new, old))]
)
def test_an_earlier_result_that_lives_on_under_another_name_keeps_its_weights(duplicate):
    store(0, "m.onnx")
    write_result("m.onnx", "out.onnx")
    duplicate("out.onnx", "v0.onnx")
    for number in (1, 2):
        store(number, "m.onnx")
        report = write_result("m.onnx", "out.onnx").report
        assert (which("v0.onnx"), which("out.onnx")) == (0, number)
    assert sorted(map(str, Path().glob("out*"))) == ["out.onnx", "out.onnx.1.data", "out.onnx.data"]
    assert report["after"]["bytes"] == os.path.getsize("out.onnx") + os.path.getsize("out.onnx.1.data")


@pytest.mark.parametrize("is_external", [False, True])
def test_a_file_of_several_megabytes_is_written_whole(is_external):
    model = parse("g (float[1,1500] x) => (float[1,1500] y) { y = MatMul(x, w) }", w=(1500, 1500))
    onnx.save(model, "m.onnx", save_as_external_data=is_external)
    write_result("m.onnx", "out.onnx")
    assert onnx.load("out.onnx") == onnx.load("m.onnx")


def several_megabytes():
    sizes = {"a": (700_001,), "b": (3,), "c": (262_144,), "d": (1_500,)}
    return parse("g () => (float[963648] y) { y = Concat<axis = 0>(a, b, c, d) }", **sizes)


def test_a_large_file_is_whole_even_if_the_system_writes_less_than_asked(monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, content, offset: pwrite(file, content[:300_000], offset))
    onnx.save(several_megabytes(), "m.onnx")
    optimize("m.onnx", [], output="out.onnx", verify=False)
    assert Path("out.onnx").read_bytes() == Path("m.onnx").read_bytes()


@pytest.mark.parametrize("full_at", [0, 1 << 20, 3 << 20])
def test_a_disk_that_fills_in_any_part_of_a_large_file_leaves_nothing(full_at, monkeypatch):
    def until_full(file, content, offset, pwrite=os.pwrite):
        if offset == full_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, content, offset)

    monkeypatch.setattr(os, "pwrite", until_full)
    with pytest.raises(UsageError, match="No space left"):
        optimize(several_megabytes(), [], output="out.onnx", verify=False)
    assert os.listdir() == []
