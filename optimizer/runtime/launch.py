"""Starting the child process. Quick to import, so that the child can load its runtime while the parent loads onnx."""

import atexit
import os
import subprocess
import sys
from contextlib import suppress

BACKENDS = {
    "onnxruntime": "optimizer.runtime.onnxruntime.backend:OnnxRuntime",
    "openvino": "optimizer.runtime.openvino:OpenVino",
    "tract": "optimizer.runtime.tract:Tract",
    "opencv": "optimizer.runtime.opencv:OpenCv",
}
"""The class of each backend, by the name that a target gives it."""
GROUP = "onnx_opt.backends"
"""Each entry point in this group names one more."""
REFERENCE = "onnxruntime"
"""The backend that says what a model computes. It folds constants and verifies for every target."""

_FEWER_PAGE_FAULTS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216:glibc.malloc.mmap_threshold=33554432"
"""Touching new memory takes about a tenth of the child's time, so it takes large pages and reuses what it frees."""

_waiting: list[subprocess.Popen[bytes]] = []


def all_backends() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=GROUP)} | BACKENDS


def prestart() -> None:
    """Start a child for the next `Runtime` to adopt. It never outlives this process."""
    if not _waiting:
        _waiting.append(obtain_child(None))


def obtain_child(deployed: str | None) -> subprocess.Popen[bytes]:
    """A child for the reference backend, tuned for our own use, or one for a named backend as its users have it."""
    if deployed:
        return _spawn(BACKENDS.get(deployed) or all_backends()[deployed], {})
    with suppress(IndexError):
        return _waiting.pop()
    return _spawn(BACKENDS[REFERENCE], {"GLIBC_TUNABLES": _FEWER_PAGE_FAULTS})


def end_child(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()
    for pipe in (child.stdin, child.stdout):
        if pipe is not None:
            with suppress(OSError):  # a request that was never read
                pipe.close()


def _spawn(backend: str, tuning: dict[str, str]) -> subprocess.Popen[bytes]:
    # -P keeps every folder but the installed ones off the module path, so no user's numpy.py is imported.
    return subprocess.Popen(
        [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "worker.py"), backend],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**tuning, **os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


@atexit.register
def _end_unadopted() -> None:
    while _waiting:
        end_child(_waiting.pop())
