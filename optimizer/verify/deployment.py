"""Running a verified result in the runtime that it is meant for, with that runtime's optimizations on."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from optimizer.edits.interface import required_input_names
from optimizer.graph.proto.write import Skeleton
from optimizer.inputs.probes import Probe
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import CrashError, HangError, RunError, brief
from optimizer.runtime.files import as_file
from optimizer.units import counted
from optimizer.verify.runs.records import Rerun, Run
from optimizer.verify.runs.seeds import without_noise
from optimizer.verify.tolerance import Tolerance, has_non_finite, measure
from optimizer.verify.verifier import Verifier

Stored: TypeAlias = tuple[Skeleton, Path | None]
"""A model, and the file that holds just that, if there is one."""

_MOST_RUNS = 4
_OWN_ARITHMETIC = 0.01
"""A runtime that moves the original by less than this share of its peak only approximates, as with a quick Tanh."""
_SATURATION = 5e-7
"""Nor is this much a fault. Each runtime's Sigmoid and Tanh end in steps of 1e-7, and a flat output holds no more."""
_SCATTER = 4
"""The result may then be this many times as far off, since such errors scatter from one graph to the next."""


class Deployment(NamedTuple):
    runtime: str
    verdict: str
    message: str
    op: str | None = None
    """The op at which the model fails."""
    original_fails: bool | None = None
    """None if there was no need to try it."""


def check_deployment(runtime: Runtime, verifier: Verifier, result: Stored, original: Stored) -> Deployment:
    baseline = verifier.baseline
    baseline.wait()  # an unchanged model is verified after its first run
    required = set(required_input_names(result[0].proto.graph))
    runs = baseline.runs or [Run(probe, {}) for probe in baseline.partial]
    # Few runtimes take empty tensors, overridden weights or NaN as the standard says, and few users send them.
    usual = [run for run in runs if not (run.probe.is_edge or has_non_finite(list(run.outputs.values())))] or runs[:1]
    usual = [run for run in usual if run.probe.feeds.keys() <= required][:_MOST_RUNS] or usual[:1]
    if not baseline.seeds.are_needed:
        return _Check(runtime, verifier, usual, result, original).decide()
    # Each runtime draws numbers of its own. The file has to run, and a copy without the noise has to agree.
    outcome = _Check(runtime, verifier, [Run(run.probe, {}) for run in usual], result, original).decide()
    quiet = without_noise(result[0]), without_noise(original[0])
    if outcome.verdict != "passed" or quiet[0] is None or quiet[1] is None or not baseline.loads:
        return outcome
    names = [info.name for info in result[0].proto.graph.output]
    try:
        with baseline.settings.runtime() as reference:
            reference.load(quiet[0])
            usual = [Run(run.probe, dict(zip(names, reference.run(run.probe.feeds), strict=True))) for run in usual]
    except RunError:  # the model needs its noise
        return outcome
    outcome = _Check(runtime, verifier, usual, (quiet[0], None), (quiet[1], None)).decide()
    return outcome._replace(message=f"{outcome.message} (with the noise of its random ops set to 0)")


class _Check:
    def __init__(self, runtime: Runtime, verifier: Verifier, runs: list[Run], result: Stored, original: Stored) -> None:
        """A run without outputs only has to finish."""
        self._runtime = runtime
        self._verifier = verifier
        self._runs = runs
        self._result = result
        self._original = original

    def decide(self) -> Deployment:
        name, reruns = self._runtime.name, self._rerun(self._result)
        if all(rerun.agrees for rerun in reruns):
            return Deployment(name, "passed", self._agreement(len(reruns)))
        pairs = list(zip(reruns, self._rerun(self._original), strict=True))
        doubtful = [(new, old) for new, old in pairs if not (new.agrees or _is_as_near(new, old))]
        inexact = [new for new, _ in doubtful if new.error is None]
        if inexact and self._may_be_rounding and self._verifier.amplifies_rounding(inexact):
            doubtful = [(new, old) for new, old in doubtful if new.error]
            remark = "; the outputs move as much when the original is rounded differently"
        else:
            remark = "; it moves the original's outputs as much" * any(_is_as_near(*pair) for pair in pairs)
        if regression := next((new for new, old in doubtful if _works(old)), None):
            return self._failure(regression, None)
        # Generated inputs may be ones that this runtime takes from no model. Only an original that works shows that.
        are_odd = any(_works(old) for _, old in pairs) and not self._verifier.baseline.prober.given
        if doubtful and not (are_odd and all(new.error and old.error for new, old in doubtful)):
            return self._failure(*doubtful[0])
        remark += f"; on {len(doubtful)} more, the original fails there too" * bool(doubtful)
        return Deployment(name, "passed", self._agreement(len(pairs) - len(doubtful)) + remark, None, bool(doubtful))

    @cached_property
    def _may_be_rounding(self) -> bool:
        baseline = self._verifier.baseline
        return baseline.loads and not baseline.settings.has_tolerance and not baseline.seeds.are_needed

    def _agreement(self, count: int) -> str:
        deed = "loads and agrees" if self._runs[0].outputs else "loads and runs, with nothing to compare it with,"
        return f"{deed} in {self._runtime.name} on {counted(count, 'set')} of inputs"

    def _rerun(self, model: Stored) -> list[Rerun]:
        tolerance = self._verifier.baseline.tolerance
        names = [info.name for info in model[0].proto.graph.output]
        return [
            Rerun(run, {}, found) if isinstance(found, RunError) else _compared(run, names, found, tolerance)
            for run, found in zip(
                self._runs, _outputs(self._runtime, model, [r.probe for r in self._runs]), strict=True
            )
        ]

    def _failure(self, new: Rerun, old: Rerun | None) -> Deployment:
        from optimizer.verify.first_fault import place_of_fault

        blame = partial(place_of_fault, self._runtime, self._verifier.baseline.settings)
        name, (op, place) = self._runtime.name, blame(self._result[0], new)
        if new.error:
            message = f"the result fails in {name}{place}: {brief(new.error).rstrip('.')}"
        else:
            message = f"{name} computes the result differently{place and ', first'}{place}; it {new}"
        if old is None:
            return Deployment(name, "failed", f"{message}. The original works there", op, False)
        deed = "fails there too" if old.error else "is computed differently there too"
        message += f". The original {deed}{blame(self._original[0], old)[1]}"
        return Deployment(name, "failed", message, op, True)


def _outputs(runtime: Runtime, model: Stored, probes: Sequence[Probe]) -> Iterator[list[Any] | RunError]:
    with as_file(*model) as file:
        is_open, refusal = False, None
        for probe in probes:
            try:
                if refusal:
                    raise refusal
                if not is_open:
                    runtime.open(file)
                    is_open = True
                yield runtime.run(probe.feeds)
            except RunError as error:
                refusal = error if not is_open or isinstance(error, HangError) else None
                is_open = is_open and not isinstance(error, CrashError)
                yield error


def _compared(run: Run, names: list[str], outputs: list[Any], tolerance: Tolerance) -> Rerun:
    if len(outputs) != len(names):
        return Rerun(run, {}, RunError(f"it gives {counted(len(outputs), 'output')}, not {len(names)}"))
    found = {name: output for name, output in zip(names, outputs, strict=True) if name in run.outputs}
    return Rerun(run, {name: measure(run.outputs[name], found[name], tolerance) for name in found})


def _works(original: Rerun) -> bool:
    return original.error is None and all(
        each.agrees or (not each.unlike and (each.relative <= _OWN_ARITHMETIC or each.absolute <= _SATURATION))
        for each in original.differences.values()
    )


def _is_as_near(result: Rerun, original: Rerun) -> bool:
    return (
        _works(original)
        and not (result.error or original.agrees)
        and all(
            new.agrees or (not new.unlike and new.absolute <= _SCATTER * original.differences[name].absolute)
            for name, new in result.differences.items()
        )
    )
