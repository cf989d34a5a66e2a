"""Running the original, in the background, and comparing another model on the same inputs."""

import threading
from typing import Any

import numpy as np

from optimizer.errors import ModelError, UsageError
from optimizer.graph import Model, Node
from optimizer.graph.dims import evaluate, symbols
from optimizer.graph.proto.functions import custom_nodes_of
from optimizer.graph.proto.write import Skeleton
from optimizer.inputs.probes import Probe, Prober
from optimizer.runtime.errors import CrashError, HangError, LibraryError, MissingKernelError, RunError, brief
from optimizer.verify.interface import is_invalid
from optimizer.verify.runs.interpreter import UnloadableError
from optimizer.verify.runs.piecewise import Piecewise
from optimizer.verify.runs.records import Rerun, Run
from optimizer.verify.runs.search import RunSearch
from optimizer.verify.runs.seeds import Seeds
from optimizer.verify.runs.session import Session
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import END_TO_END, Difference, Tolerance, is_informative, measure, worst
from optimizer.verify.verdict import Verification, listed


class Baseline:
    def __init__(self, original: Skeleton, model: Model, settings: VerifySettings, rival: Model | None = None) -> None:
        """Reads `model`, the original's IR, before it returns. `rival` is a second model for which there is no log."""
        self.settings = settings
        self.runtime = settings.runtime()
        self.tolerance = END_TO_END._replace(rtol=settings.rtol, atol=settings.atol)
        self.nodes: list[Node] = model.graph.walk()
        self.prober = Prober(model, self.nodes, settings.inputs, rival)
        self.seeds = Seeds(original.proto, settings.inputs.seed)
        self._is_rewritten = rival is None
        self.loads = False
        self.partial: list[Probe] = []
        """If custom ops lack kernels: the inputs on which the rest of the original ran. Then there are no `runs`."""
        self.piecewise: Piecewise | None = None
        self.original = self.seeds.stamped(original)
        # Loading again half way, to do without reuse, would restart the random draws.
        self._session = Session(self.runtime, self.original, not (self.seeds.are_needed and self.prober.axes.shared))
        self._has_answered, self._has_finished = threading.Event(), threading.Event()
        self.search = RunSearch(
            self._session, self.prober, settings.timeout, self.seeds.are_needed, self._has_answered.set
        )
        self._outputs = [info.name for info in original.proto.graph.output]
        self._raised: BaseException | None = None
        self.runtime.start()
        with self.search.deciding:
            threading.Thread(target=self._work, daemon=True).start()
            self._stacking = self._stacking_axes(original)
            self.search.may_put_off_batch = self._stacking is not None

    def wait(self) -> None:
        self._has_finished.wait()
        if self._raised:
            raise self._raised
        if self.loads or self.is_fatal or self.piecewise:
            return
        # Inside a function, an unknown op shows as an error of types.
        if isinstance(self.error, MissingKernelError) or custom_nodes_of(self.original.proto):
            self._run_piecewise()

    def first_run(self) -> Run | None:
        """Waits for no more than that, and calls off the search for others."""
        self.search.one_is_enough = True
        self._has_answered.wait()
        if self.prober.given or not self.runs:
            self.wait()
        return self.runs[0] if self.runs else None

    def close(self) -> None:
        if not self._has_finished.is_set():
            self.runtime.abort()
            self._has_finished.wait()
        self.runtime.close()

    @property
    def runs(self) -> list[Run]:
        return self.search.runs

    @property
    def error(self) -> RunError | None:
        """Why the original did not run."""
        return self.search.error

    @property
    def _is_refused(self) -> bool:
        """Whether onnxruntime would not load the original, nor the part of it that failed."""
        return not (self.loads or self.is_fatal) and (not self.piecewise or isinstance(self.error, UnloadableError))

    @property
    def is_fatal(self) -> bool:
        return isinstance(self.error, CrashError | HangError)

    @property
    def probes(self) -> list[Probe]:
        """The inputs on which the original ran as far as it has to. Without any, nothing can be verified."""
        return [run.probe for run in self.runs] or self.partial

    def stacks_alike(self, other: Skeleton) -> bool:
        """Whether both models are proven to compute a batch sample by sample, so that no run on one is needed."""
        return self._stacking is not None and self._stacking == self._stacking_axes(other)

    def _stacking_axes(self, model: Skeleton) -> list[int | None] | None:
        if not self.prober.costly_batch:
            return None
        from optimizer.verify.batching import stacking_axes

        return stacking_axes(model, self.prober.costly_batch)

    def informative_outputs(self, runs: list[Run]) -> list[str]:
        return [name for name in self._outputs if any(is_informative(run.outputs[name]) for run in runs)]

    def refuse_invalid(self) -> None:
        """Raises if onnxruntime refuses the original for a fault of the model, and not for a kernel that it lacks."""
        self._has_answered.wait()
        if not self.loads:
            self.wait()
            if self.error and self._is_refused and is_invalid(self.original.proto, self.error):
                raise ModelError(f"the model is invalid: {brief(self.error)}")

    def obstacle(self, which: str) -> str:
        """Why there are no `runs`, and what would help. `which` is what to call the original."""
        if self.partial:
            return f"{self.excuse()}; {self.remedy()}"
        if self.is_fatal:
            return f"{self.error} on {which}; {self.remedy()}"
        return f"onnxruntime cannot run {which} ({brief(self.error)}); {self.remedy()}"

    def excuse(self) -> str:
        """Why there are `probes` but no `runs`."""
        assert self.piecewise is not None
        ops, stop = list(self.piecewise.custom_ops), self.piecewise.stopped_at
        rest = f"as far as node '{stop.label}', which needs real results" if stop else "on made-up results"
        named = f"op{'s' * (len(ops) > 1)} {listed(ops)}"
        return f"onnxruntime has no kernel for the custom {named}, and the rest runs {rest}"

    def remedy(self, error: RunError | None = None) -> str:
        """The option that would let verification finish."""
        error = error or self.error
        if isinstance(error, HangError):
            return "pass a longer --timeout, or --input-data with inputs on which the model ends"
        if self.partial:
            return "pass --custom-op-library with the model's kernels"
        if self.loads or not (self._is_refused or self.is_fatal):
            return "pass --input-data with real inputs" + ("" if self.runs else ", or --test-shape with valid shapes")
        return "only a runtime that loads the model can settle this"

    def forgo_empty_attention(self, other: Model) -> None:
        """Drop the made-up sizes at which the other model's Attention gets an empty query or key.

        It refuses those, and the nodes before it may rely on that, so that one of them is the first to fail.
        """
        operands = [value for node in other.graph.nodes if node.op == "Attention" for value in node.inputs[:2] if value]
        dims = {dim for value in operands for dim in value.shape or ()}

        def is_refused(probe: Probe) -> bool:
            sizes = _symbol_sizes(other, probe) if dims and probe.is_edge else {}
            return 0 in sizes.values() and any(evaluate(dim, sizes) == 0 for dim in dims)

        self.search.runs = [run for run in self.runs if not is_refused(run.probe)]
        self.partial = [probe for probe in self.partial if not is_refused(probe)]

    def try_model(self, model: Skeleton) -> list[Rerun]:
        """Run a model that has its seeds on the inputs of each run. Stops at an error."""
        reruns: list[Rerun] = []
        whole = Session(self.runtime, model, self._session.reuses_buffers, must_reuse=self._is_rewritten)
        session = whole if self.loads or not self.runs else self._in_pieces(model, False)
        for run in self.runs:
            try:
                outputs = session.run(run.probe)
            except RunError as error:
                if run.probe.excuses(error):
                    continue
                return [*reruns, Rerun(run, {}, error)]
            if isinstance(session, Piecewise) and session.lost_precision:
                self.tolerance = self.tolerance._replace(float64_share=1.0)
            rerun = Rerun(run, self._measure(run, outputs, self.tolerance))
            if self.settings.has_tolerance:
                rerun = rerun._replace(
                    built_in=self._measure(run, outputs, self.tolerance._replace(rtol=None, atol=None))
                )
            reruns.append(rerun)
        return reruns

    def try_rest(self, model: Skeleton) -> RunError | None:
        """Why another model with custom ops does not run as far as it has to, on inputs on which the original did."""
        try:
            self._in_pieces(model, True).run(self.partial[0])
        except RunError as error:
            return error
        return None

    def record(self, reruns: list[Rerun], report: Verification) -> None:
        finished = [rerun for rerun in reruns if rerun.error is None]
        report.runs = len(finished)
        report.input_shapes = [
            {name: list(fed.shape) for name, fed in rerun.run.probe.feeds.items() if isinstance(fed, np.ndarray)}
            for rerun in finished
        ]
        informative = self.informative_outputs([rerun.run for rerun in finished])
        for name in self._outputs if finished else ():
            differences = [rerun.differences[name] for rerun in finished]
            leading = worst(differences)
            status = "identical" if all(each.is_exact for each in differences) else "agrees"
            report.outputs.append(
                {
                    "name": name,
                    "status": status if leading.agrees else "differs",
                    "max_abs_error": None if leading.unlike else max(each.absolute for each in differences),
                    "max_rel_error": None if leading.unlike else max(each.relative for each in differences),
                    "tolerance": None if leading.unlike else max(each.tolerance for each in differences),
                    "telling": name in informative,
                }
            )

    def _measure(self, run: Run, outputs: dict[str, Any], tolerance: Tolerance) -> dict[str, Difference]:
        return {name: measure(run.outputs[name], outputs[name], tolerance) for name in self._outputs}

    def _work(self) -> None:
        try:
            self._session.open()
            self.loads = True
            self.search.find()
            self.runtime.unload()
        except RunError as error:
            self.search.error = error
            if isinstance(error, LibraryError):
                self._raised = UsageError(f"--custom-op-library: {brief(error)}")
        except BaseException as error:
            self._raised = error
        finally:
            if self.search.has_restarted:  # a child that this thread started anew would end with it
                self.runtime.close()
            self._has_finished.set()
            self._has_answered.set()

    def _run_piecewise(self) -> None:
        """Not in the background, since it builds an IR, which would race with the rewriting for symbols."""
        self.piecewise = self._in_pieces(self.original, True)
        self.search = RunSearch(self.piecewise, self.prober, self.settings.timeout, self.seeds.are_needed)
        try:
            self.search.find()
        except RunError as error:
            self.search.error, self.search.runs = error, []
        if self.piecewise.custom_ops:
            # Whether the model takes unequal sizes is not known if a part of it was left out.
            self.partial = [run.probe for run in self.runs if not (run.probe.is_edge and self.piecewise.stopped_at)]
            self.search.runs = []
        if self.piecewise.lost_precision:
            self.tolerance = self.tolerance._replace(float64_share=1.0)

    def _in_pieces(self, model: Skeleton, may_make_up: bool) -> Piecewise:
        return Piecewise(self.runtime, model, self.seeds, self.prober, may_make_up)


def _symbol_sizes(model: Model, probe: Probe) -> dict[str, int]:
    return {
        name: size
        for value in model.graph.inputs
        for dim, size in zip(value.shape or (), getattr(probe.feeds.get(value.name), "shape", ()), strict=False)
        for name in symbols(dim)
    }
