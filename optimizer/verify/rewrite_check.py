"""Weighing the evidence on a rewritten model: end to end first, then rewrite by rewrite where that is not enough."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import cache, cached_property, partial
from typing import Any

from optimizer.graph import Model
from optimizer.graph.proto.read import model_from_proto
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.tensor import holds_floats
from optimizer.graph.wiring import as_it_is, as_it_was
from optimizer.inputs.probes import Probe
from optimizer.rewrite.driver import Rewrite
from optimizer.runtime.errors import CrashError, HangError, KilledError
from optimizer.units import counted
from optimizer.verify.local.amplification import first_unexplained, output_differences
from optimizer.verify.local.check import LocalCheck, Mismatch
from optimizer.verify.local.history import Claim, History
from optimizer.verify.local.structure import same_model
from optimizer.verify.runs.baseline import Baseline
from optimizer.verify.runs.records import Rerun
from optimizer.verify.tolerance import is_all_nan
from optimizer.verify.verdict import Verification, listed

_PLAINLY_ROUNDING = 1e-5
"""An error at the outputs below this share of their scale does not call for a closer look at a costly model."""


class RewriteCheck:
    def __init__(
        self,
        baseline: Baseline,
        reference: Skeleton,
        model: Model,
        log: Sequence[Rewrite],
        is_converted: bool,
        report: Verification,
        progress: Callable[[str], None],
        aside: Executor,
    ) -> None:
        """`is_converted` says that the log starts from the reference in another opset.

        Proofs go to `aside`, to be worked out while this thread waits for the runtime.
        """
        self._aside = aside
        self._baseline = baseline
        self._reference = reference
        self._model = model
        self._log = log
        self._is_converted = is_converted
        self._report = report
        self._progress = progress
        self._history = History(model, log, reference.proto.functions)
        self._finding_claims = aside.submit(lambda: [c for rewrite in log for c in self._history.open_claims(rewrite)])
        if is_converted and baseline.seeds.are_needed:
            baseline.seeds.adopt(self._converted.proto)
        baseline.seeds.follow(log)

    @property
    def _claims(self) -> list[Claim]:
        return self._finding_claims.result()

    @cached_property
    def _converted(self) -> Skeleton:
        from optimizer.edits.opset import convert_opset

        return convert_opset(self._reference, self._model.opset)

    @cached_property
    def _local(self) -> LocalCheck:
        self._progress("verifying each rewrite")
        history = self._history
        return LocalCheck(
            self._baseline, self._model, history.anchors, self._claims, lambda node: history.birth(node) > 0
        )

    def decide(self, result: Skeleton, violation: str | None) -> Verification:
        baseline = self._baseline
        baseline.search.reach([node for rewrite in self._log for node in rewrite.added if node.alive])
        baseline.forgo_empty_attention(self._model)
        informative = baseline.informative_outputs(baseline.runs)
        hidden = self._aside.submit(self._blind_claims, informative)
        gap_in_the_log = cache(partial(self._gap_in_the_log, result))
        ahead = self._aside.submit(lambda: hidden.result() and gap_in_the_log())  # it is sure to be needed then
        reruns = baseline.try_model(baseline.seeds.stamped(result, self._model.graph.walk()))
        baseline.record(reruns, self._report)
        if reruns and isinstance(reruns[-1].error, HangError | KilledError):
            raise reruns[-1].error
        # A tolerance that the user widens decides about the outputs alone. All else goes as it would without it.
        failing = [rerun.unloosened for rerun in reruns if not rerun.unloosened.agrees]
        everything = range(len(self._claims))
        blind = list(everything) if failing or not (reruns and baseline.loads) else hidden.result()
        mismatch = None
        if failing:
            mismatch = self._local.check(everything, failing[-1].run.probe, strict=True)
        elif reruns and len(blind) < len(everything) and (violation or self._deserves_a_closer_look(reruns)):
            mismatch = self._local.check(sorted(set(everything) - set(blind)), reruns[0].run.probe)
        if blind and not mismatch:
            edges = bool(failing) or baseline.prober.is_cheap or not self._shows_gross_faults(reruns, informative)
            mismatch = self._local.settle(blind, failing[-1].run.probe if failing else None, edges)
        if mismatch:
            return self._blame(mismatch, failing)
        if violation:
            return self._reject_invalid(violation)
        self._count_coverage(blind)
        is_settled = bool(reruns) and not failing and not blind and len(informative) == len(self._outputs)
        ahead.result()
        if not is_settled and (gap := gap_in_the_log() or self._gap_beside_the_log(result, reruns, bool(failing))):
            if failing:
                return self._fail(f"the result {failing[0]}, and {gap}", failing[0].run.probe)
            return self._give_up(gap)
        beyond_the_limit = [rerun for rerun in reruns if not rerun.agrees]
        return self._explain(beyond_the_limit) if beyond_the_limit else self._conclude("")

    @property
    def _outputs(self) -> dict[str, Any]:
        graph = self._model.graph
        return {info.name: value for info, value in zip(graph.output_infos, graph.sink.first_inputs, strict=True)}

    def _blind_claims(self, informative_outputs: list[str]) -> list[int]:
        """Those on which agreement of the outputs says too little."""
        if not self._claims:
            return []
        outputs = self._outputs
        informative = [outputs.pop(name) for name in dict.fromkeys(informative_outputs)]
        is_visible = self._history.visible_in(informative, list(outputs.values()))
        return [index for index, claim in enumerate(self._claims) if not is_visible(claim.old)]

    def _shows_gross_faults(self, reruns: list[Rerun], informative: list[str]) -> bool:
        """As those of sizes are. Then a costly model is spared the local checks at unequal sizes."""
        outputs = reruns[0].run.outputs if reruns else {}
        return bool(outputs) and len(informative) == len(outputs) and all(map(holds_floats, outputs.values()))

    def _deserves_a_closer_look(self, reruns: list[Rerun]) -> bool:
        """A fault can hide within the tolerance of a large output, but not in one that is the same to the bit."""
        usual = [rerun for rerun in reruns if not rerun.run.probe.is_edge]
        error = max(difference.relative for rerun in usual for difference in rerun.differences.values())
        enough = 0.0 if self._baseline.prober.is_cheap else _PLAINLY_ROUNDING
        return error > enough

    def _count_coverage(self, blind: list[int]) -> None:
        local: LocalCheck | None = vars(self).get("_local")
        unconfirmed = set(local.unconfirmed(range(len(self._claims))) if local else range(len(self._claims)))
        rewrites = [claim.rewrite.number if claim.rewrite else 0 for claim in self._claims]
        uncovered = {rewrites[index]: index for index in blind if index in unconfirmed}
        not_local = {rewrites[index] for index in unconfirmed}
        coverage = self._report.coverage
        coverage.proven = len(self._log) - len(set(rewrites))
        coverage.local = len(set(rewrites) - not_local)
        coverage.end_to_end = len(not_local) - len(uncovered)
        coverage.uncovered = [
            _describe(self._log[number - 1]) | {"reason": self._local.obstacles.get(index, "no inputs reach it")}
            for number, index in uncovered.items()
        ]

    def _gap_in_the_log(self, result: Skeleton) -> str | None:
        """Checking rewrites one by one speaks for the file only if the log leads from the original to that file."""
        model, reference = self._model, self._reference
        if not same_model(model_from_proto(*result), as_it_is, model, self._history.after(len(self._log))):
            return "it holds a change that no rewrite accounts for"
        is_intact = self._is_converted or same_model(model_from_proto(*reference), as_it_is, model, as_it_was)
        return None if is_intact else "a pass changed the graph in place instead of proposing a patch"

    def _gap_beside_the_log(self, result: Skeleton, reruns: list[Rerun], differs: bool) -> str | None:
        """No rewrite records a change to a function, or to the opset."""
        if not self._is_converted:
            sides = result.proto.functions, self._reference.proto.functions
            new, old = ({each.SerializeToString(deterministic=True) for each in side} for side in sides)
            return "one of its functions was changed" if (differs or not reruns) and new - old else None
        if not reruns:
            return "the conversion to another opset can only be checked by running the model"
        if all(is_all_nan(output) for rerun in reruns for output in rerun.run.outputs.values()):
            return "the conversion to another opset cannot be checked on outputs that are all NaN"
        converted = (output_differences(self._local, self._model, t, as_it_was) for t in reruns if not t.agrees)
        if all(each.agrees for differences in converted for each in differences.values()) or self._conversion_agrees():
            return None
        return "the conversion to another opset already does; leave out --opset"

    def _conversion_agrees(self) -> bool:
        """Run in one piece, as the original was: onnxruntime rounds a float16 model otherwise when it is cut up."""
        converted = self._converted
        if not same_model(model_from_proto(*converted), as_it_is, self._model, as_it_was):
            return False
        return all(rerun.agrees for rerun in self._baseline.try_model(self._baseline.seeds.stamped(converted)))

    def _explain(self, failing: list[Rerun]) -> Verification:
        """The outputs differ, yet no rewrite is wrong on its own."""
        if isinstance(failing[-1].error, CrashError):
            return self._fail(f"the result {failing[-1]}", failing[-1].run.probe)
        if failing[-1].error or self._baseline.settings.has_tolerance:
            return self._bisect(failing[-1])
        self._progress("measuring the effect of rounding")
        places = [self._history.anchors.original(old) for rewrite in self._log for old, _ in rewrite.replaced]
        if rerun := first_unexplained(self._local, self._model, failing, [*self._local.cancelling, *places]):
            return self._bisect(rerun)
        self._report.note_amplification()
        return self._conclude("; the outputs move as much when the original is rounded differently")

    def _bisect(self, rerun: Rerun) -> Verification:
        def differs(number: int) -> bool:
            differences = output_differences(self._local, self._model, rerun, self._history.after(number))
            return not all(difference.agrees for difference in differences.values())

        index = bisect_left(self._log, True, key=lambda rewrite: differs(rewrite.number))
        if index == len(self._log) or not self._log[index].replaced:
            return self._fail(f"the result {rerun}", rerun.run.probe)
        claim = Claim(*self._log[index].replaced[0], self._log[index])
        return self._blame(Mismatch(claim, rerun.run.probe, "is where the change starts"), [rerun])

    def _blame(self, mismatch: Mismatch, failing: list[Rerun]) -> Verification:
        rewrite, tensor = mismatch.claim.rewrite, mismatch.claim.old.name
        assert rewrite is not None
        self._report.culprit = _describe(rewrite) | {"tensor": tensor, "problem": mismatch.problem}
        named = listed([node.label for node in rewrite.removed if node.op != "Constant"] or [rewrite.node])
        return self._fail(
            (f"the result {failing[0]}. The first wrong rewrite is" if failing else "a rewrite is wrong:")
            + f" number {rewrite.number}, rule {rewrite.rule} of pass {rewrite.pass_name}, on {named}: "
            f"tensor '{tensor}' {mismatch.problem}. Pass --skip {rewrite.rule} to avoid it",
            mismatch.probe,
        )

    def _reject_invalid(self, violation: str) -> Verification:
        message = f"the result fails onnx's checker, which the original passes: {violation}"
        makers = ((node.name, each) for each in self._log for node in each.added if node.name in violation)
        if maker := max(makers, key=lambda named: len(named[0]), default=None):
            self._report.culprit = _describe(maker[1]) | {"tensor": None, "problem": violation}
            message += f". Pass --skip {maker[1].rule} to avoid it"
        return self._report.conclude("failed", message)

    def _fail(self, message: str, probe: Probe) -> Verification:
        return self._report.fail_on(probe.feeds, self._baseline.settings.failure_path, message)

    def _give_up(self, cause: str, skip: Sequence[str] = ()) -> Verification:
        baseline = self._baseline
        if not baseline.runs:
            cause += f". The whole model does not run: {baseline.excuse()}"
        others = "".join(f"--skip {rule} " for rule in skip) + ("avoids it; " if skip else "")
        message = f"the result could not be verified: {cause}; {baseline.remedy()}. {others}--no-verify skips the check"
        return self._report.conclude("inconclusive", message)

    def _conclude(self, remark: str) -> Verification:
        report, coverage = self._report, self._report.coverage
        if coverage.uncovered:
            first = coverage.uncovered[0]
            return self._give_up(
                f"{counted(len(coverage.uncovered), 'rewrite')} could not be checked, "
                f"the first by rule {first['rule']} at '{first['node']}', because {first['reason']}",
                list(dict.fromkeys(each["rule"] for each in coverage.uncovered)),
            )
        ways = {"proven": coverage.proven, "checked locally": coverage.local, "checked end to end": coverage.end_to_end}
        rewrites = ", ".join(f"{count} {way}" for way, count in ways.items() if count)
        runs = f"compared on {counted(report.runs, 'set')} of inputs" if report.runs else self._baseline.excuse()
        if self._baseline.search.owes_batch:
            runs += ", and both models provably treat each sample of a batch alone"
        if report.runs and not self._baseline.loads:
            runs += ", with stand-ins for kernels that onnxruntime lacks"
        return report.conclude("passed", runs + (f"; rewrites: {rewrites}" if rewrites else "") + remark)


def _describe(rewrite: Rewrite) -> dict[str, Any]:
    return {
        "rewrite": rewrite.number,
        "pass": rewrite.pass_name,
        "rule": rewrite.rule,
        "node": rewrite.node,
        "removed": [node.label for node in rewrite.removed],
        "added": [node.label for node in rewrite.added],
        "skip": f"--skip {rewrite.rule}",
    }
