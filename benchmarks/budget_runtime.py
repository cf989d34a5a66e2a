"""What a model costs in stock onnxruntime with default options."""

import ctypes
import os
import platform
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import psutil

_FEWEST_ROUNDS = 3
_ENOUGH_SECONDS = 6
"""Slow models get fewer rounds than were asked for, once their timed runs have taken this long."""


class AddedMemory(NamedTuple):
    """Resident bytes. onnxruntime's arena never shrinks, so what it holds after a run is its peak."""

    session: int
    first_run: int
    three_runs: int
    """From the second run on, onnxruntime puts all tensors into one more block, laid out from the first run."""


class Cost(NamedTuple):
    memory: AddedMemory
    seconds: float
    """The median of the timed runs."""


def measure_costs(paths: Sequence[Path], rounds: int, one_thread: bool) -> list[Cost]:
    """Each model has a fresh process. They take turns, so that a change in the machine's load affects all alike."""
    with ExitStack() as stack:
        workers = {path: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for path in paths}
        warm_ups = [worker.submit(_added_memory, path, one_thread) for path, worker in workers.items()]
        memory = [warm_up.result() for warm_up in warm_ups]
        times: list[list[float]] = []
        while len(times) < rounds and (len(times) < _FEWEST_ROUNDS or sum(map(sum, times)) < _ENOUGH_SECONDS):
            times.append([worker.submit(_timed_run, path, one_thread).result() for path, worker in workers.items()])
    return [Cost(added, median(own)) for added, own in zip(memory, zip(*times, strict=True), strict=True)]


@cache
def _session(path: Path, one_thread: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(one_thread)
    return onnxruntime.InferenceSession(path, options)


def _timed_run(path: Path, one_thread: bool) -> float:
    session = _session(path, one_thread)
    feeds = _feeds(session)
    clock = time.thread_time if one_thread else time.perf_counter
    time.sleep(0 if one_thread else 0.1)  # the last session's threads spin for a while
    start = clock()
    session.run(None, feeds)
    return clock() - start


def _added_memory(path: Path, one_thread: bool) -> AddedMemory:
    process = psutil.Process()
    empty = process.memory_info().rss
    session = _session(path, one_thread)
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
