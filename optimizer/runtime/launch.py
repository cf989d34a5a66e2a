"""Starting the child process. Quick to import, so that the child can load onnxruntime while the parent loads onnx."""

import atexit
import os
import subprocess
import sys
from contextlib import suppress

_FEWER_PAGE_FAULTS = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216:glibc.malloc.mmap_threshold=33554432"
"""Touching new memory takes about a tenth of the child's time, so it takes large pages and reuses what it frees."""

_waiting: list[subprocess.Popen[bytes]] = []


def prestart() -> None:
    """Start a child for the next `Runtime` to adopt. It never outlives this process."""
    if not _waiting:
        _waiting.append(_spawn())


def obtain_child() -> subprocess.Popen[bytes]:
    try:
        return _waiting.pop()
    except IndexError:
        return _spawn()


def end_child(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()
    for pipe in (child.stdin, child.stdout):
        if pipe is not None:
            with suppress(OSError):  # a request that was never read
                pipe.close()


def _spawn() -> subprocess.Popen[bytes]:
    # -P keeps every folder but the installed ones off the module path, so no user's numpy.py is imported.
    return subprocess.Popen(
        [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={
            "GLIBC_TUNABLES": _FEWER_PAGE_FAULTS,
            **os.environ,
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENBLAS_NUM_THREADS": "1",
        },
    )


@atexit.register
def _end_unadopted() -> None:
    while _waiting:
        end_child(_waiting.pop())
