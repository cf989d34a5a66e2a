"""Measuring a command as a whole process, and printing tables."""

import math
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

if TYPE_CHECKING:  # a process that measures the memory of its children should stay small
    from optimizer.graph import Model

OPT = str(Path(sys.executable).with_name("opt"))
MIB = 1 << 20
AGREES = 1e-3
"""The largest error, as a share of an output's peak, that counts as agreement."""


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float
    """The largest resident memory of the process tree."""
    exit_code: int
    error: str


def measure(command: Sequence[str | Path], timeout: float = 600) -> Measurement:
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        finished = threading.Event()
        samples = [0]

        def watch() -> None:
            while not finished.wait(0.02):
                with suppress(psutil.Error):
                    samples.append(sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
                    if time.perf_counter() - start > timeout:
                        process.kill()

        watcher = threading.Thread(target=watch)
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        finished.set()
        watcher.join()
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip()[-300:]
    # Sampling can miss a spike. The system's own figure cannot, but covers one process, and starts from our own peak.
    is_informative = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    largest_process = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) * is_informative
    return Measurement(seconds, max(*samples, largest_process) / MIB, os.waitstatus_to_exitcode(status), message)


def largest_error(expected: list, actual: list) -> float:
    """As a share of each output's peak. Axes of size 1 may differ, since some runtimes drop or add them."""
    if [each.squeeze().shape for each in expected] != [each.squeeze().shape for each in actual]:
        return math.inf
    pairs = ((a.astype(float).ravel(), b.astype(float).ravel()) for a, b in zip(expected, actual, strict=True))
    errors = [float(abs(a - b).max(initial=0) / (abs(a).max(initial=0) or 1)) for a, b in pairs]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, for the docs."""
    print("\n| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def corpus_models(folder: Path, names: Sequence[str] = ()) -> list[Path]:
    """The named models, or all but the `light_*` ones, which have no real weights."""
    if names:
        return [folder / f"{name}.onnx" for name in names]
    return [
        path for path in sorted(folder.glob("*.onnx")) if not path.name.startswith("light_") and "." not in path.stem
    ]


def count_nodes(model: "Model") -> int:
    """Subgraphs count; Constant nodes do not."""
    return sum(node.op != "Constant" for node in model.graph.walk())
