"""What a model costs in stock onnxruntime with default options."""

import ctypes
import os
import platform
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import psutil


class AddedMemory(NamedTuple):
    """Resident bytes. onnxruntime's arena never shrinks, so what it holds after a run is its peak."""

    session: int
    first_run: int
    three_runs: int
    """From the second run on, onnxruntime puts all tensors into one more block, laid out from the first run."""


def added_memory(path: Path) -> AddedMemory:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh_process:
        return fresh_process.submit(_added_memory, path).result()


def latencies(paths: Sequence[Path], rounds: int, one_thread: bool) -> list[float]:
    """Median seconds. The models take turns, so that a change in the machine's load affects all alike."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(one_thread)
    clock = time.thread_time if one_thread else time.perf_counter
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    feeds = _feeds(sessions[0])
    times: list[list[float]] = [[] for _ in paths]
    for _ in range(2 + rounds):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(0 if one_thread else 0.2)  # the last session's threads spin for a while
            start = clock()
            session.run(None, feeds)
            own.append(clock() - start)
    return [median(own[2:]) for own in times]


def _added_memory(path: Path) -> AddedMemory:
    process = psutil.Process()
    empty = process.memory_info().rss
    session = onnxruntime.InferenceSession(path)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or else the run would first use up what loading has freed
    loaded = process.memory_info().rss
    feeds = _feeds(session)
    sizes = [process.memory_info().rss]
    for _ in range(3):
        outputs = session.run(None, feeds)
        sizes.append(process.memory_info().rss)
        del outputs
    return AddedMemory(loaded - empty, sizes[1] - sizes[0], max(sizes) - sizes[0])


def _feeds(session: onnxruntime.InferenceSession) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {info.name: rng.standard_normal(info.shape, np.float32) for info in session.get_inputs()}
