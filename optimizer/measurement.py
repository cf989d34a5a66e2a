"""Measuring latency, start-up time and memory in the runtime that a target names."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from optimizer.edits.interface import required_input_names
from optimizer.errors import InconclusiveError, MismatchError, UsageError
from optimizer.inputs.datasets import Feeds
from optimizer.io.load import Loaded
from optimizer.pipeline import load_target
from optimizer.prepare import build_checked, edit_interface
from optimizer.report import FORMAT, Report
from optimizer.runtime.backend import ModelFile
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import OptionError, RunError, brief
from optimizer.runtime.files import as_file
from optimizer.runtime.launch import REFERENCE
from optimizer.runtime.timing import ratios, take_turns
from optimizer.settings import Settings
from optimizer.verify import Verifier


def bench_models(models: Sequence[Loaded], names: Sequence[str | None], settings: Settings) -> Report:
    """Each model gets a process of its own, and all get the inputs that suit the first."""
    runtime = load_target(settings.target).runtime or REFERENCE
    progress = settings.progress or (lambda _: None)
    with ExitStack() as resources:
        subjects = [
            _Subject(resources.enter_context(settings.deployed_runtime(runtime)), resources, loaded, name, settings)
            for loaded, name in zip(models, names, strict=True)
        ]
        progress("finding inputs")
        feeds = _find_feeds(models[0], settings)
        progress("loading")
        entries = [subject.start(feeds) for subject in subjects]
        progress("timing")
        turns = take_turns([partial(subject.time, feeds) for subject in subjects], settings.seconds * len(subjects))
        for subject, entry, own in zip(subjects, entries, turns, strict=True):
            runs = [seconds for turn in own for seconds in turn]
            entry |= {"runs": len(runs), "latency_seconds": _spread(runs), "memory_bytes": subject.added_memory()}
            entry["ops"] = subject.profile(feeds) if settings.profile else None
    return {
        "format": FORMAT,
        "runtime": runtime,
        "threads": settings.threads,
        "input_shapes": {name: list(np.shape(fed)) for name, fed in feeds.items() if isinstance(fed, np.ndarray)},
        "models": entries,
        "ratio": _spread(ratios(turns[1], turns[0])) if turns[1:] else None,
    }


class _Subject:
    def __init__(
        self, runtime: Runtime, resources: ExitStack, loaded: Loaded, name: str | None, settings: Settings
    ) -> None:
        self._runtime = runtime
        self._name = name
        self._threads = settings.threads
        runtime.require_installed()
        self._memory_at_start = runtime.peak_memory()
        self._file: ModelFile = resources.enter_context(
            as_file(loaded.skeleton, None if loaded.is_result else loaded.path)
        )

    def start(self, feeds: Feeds) -> dict[str, Any]:
        if missing := [name for name in self._file.inputs if name not in feeds]:
            raise UsageError(f"the second model has an input '{missing[0]}' that the first lacks")
        with self._explaining():
            start = time.perf_counter()
            self._runtime.open(self._file, self._threads)
            load_seconds = time.perf_counter() - start
        [first_run] = self.time(feeds, 0)
        return {"model": self._name, "load_seconds": load_seconds, "first_run_seconds": first_run}

    def time(self, feeds: Feeds, seconds: float) -> list[float]:
        with self._explaining():
            return self._runtime.time(self._own(feeds), seconds)

    def added_memory(self) -> int | None:
        peak = self._runtime.peak_memory()
        return None if peak is None or self._memory_at_start is None else peak - self._memory_at_start

    def profile(self, feeds: Feeds) -> list[dict[str, Any]]:
        try:
            kernels = self._runtime.profile(self._file, self._own(feeds), self._threads)
        except RunError as error:
            raise UsageError(f"--profile: {self._runtime.name}: {brief(error)}") from None
        counts, seconds = Counter(op for op, _ in kernels), dict[str, float]()
        for op, taken in kernels:
            seconds[op] = seconds.get(op, 0.0) + taken
        total, slowest = sum(seconds.values()), sorted(seconds.items(), key=lambda entry: -entry[1])
        return [
            {"op": op, "count": counts[op], "seconds": taken, "share": taken / total} for op, taken in slowest if taken
        ]

    def _own(self, feeds: Feeds) -> Feeds:
        return {name: feeds[name] for name in self._file.inputs}

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OptionError as error:
            raise UsageError(str(error)) from None
        except RunError as error:
            place = f" at {error.op}" if error.op else ""
            raise MismatchError(
                f"{self._name or 'the model'} fails in {self._runtime.name}{place}: {brief(error)}"
            ) from None


def _find_feeds(loaded: Loaded, settings: Settings) -> Feeds:
    """As verification would. The shapes that the user gave choose the inputs, and the model is timed as it is."""
    skeleton, edit = edit_interface(loaded.skeleton, settings)
    if edit and edit.opened:
        raise UsageError("--input-shape: a model is timed as it is, so a fixed size cannot change here")
    model = build_checked(skeleton, settings)
    with Verifier(skeleton, model, settings.for_verification(skeleton.proto.graph)) as verifier:
        baseline = verifier.baseline
        run = baseline.first_run()
        baseline.refuse_invalid()
        if run is None and baseline.loads:
            raise InconclusiveError(f"no inputs were found: {baseline.obstacle('the model')}")
        # Another runtime may have the kernels that onnxruntime lacks.
        given = baseline.prober.given[0] if baseline.prober.given else {}
        probe = run.probe if run else next(iter(baseline.partial), None) or next(baseline.prober.completed(given), None)
    if probe is None:
        raise InconclusiveError("no inputs could be generated; pass --input-data")
    return {name: probe.feeds[name] for name in required_input_names(skeleton.proto.graph)}


def _spread(values: list[float]) -> dict[str, float]:
    return dict(zip(("p10", "median", "p90"), np.percentile(values, [10, 50, 90]).tolist(), strict=True))
