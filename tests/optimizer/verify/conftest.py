import sys
import tempfile

import pytest

from optimizer.runtime import child, launch


@pytest.fixture(autouse=True)
def failing_inputs_stay_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(scope="module")
def idle_children():
    children = []
    yield children
    for each in children:
        launch.end_child(each)


@pytest.fixture(autouse=True)
def children_are_reused(request, idle_children, monkeypatch):
    """Starting onnxruntime would be most of each test's time. Tests of crashes get children of their own."""

    def keep_unless_broken(process):
        (launch.end_child if isinstance(sys.exception(), EOFError) else idle_children.append)(process)

    if "crash" not in request.node.name:
        obtain = launch.obtain_child
        monkeypatch.setattr(child, "obtain_child", lambda name: idle_children.pop() if idle_children else obtain(name))
        monkeypatch.setattr(child, "end_child", keep_unless_broken)
        monkeypatch.setattr(child.Runtime, "abort", lambda runtime: None)
