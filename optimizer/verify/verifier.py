"""Verifying a rewritten model against its original."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from optimizer.graph import Model
from optimizer.graph.proto.declarations import is_disproved
from optimizer.graph.proto.write import Skeleton
from optimizer.rewrite.driver import Rewrite
from optimizer.runtime.errors import CrashError, HangError, brief
from optimizer.verify.interface import interface_changes, new_violation
from optimizer.verify.local.structure import same_bytes
from optimizer.verify.runs.baseline import Baseline
from optimizer.verify.runs.records import Rerun
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import Difference
from optimizer.verify.verdict import Verification


class Verifier(AbstractContextManager["Verifier"]):
    """Runs the original in the background from the moment it is made."""

    def __init__(
        self,
        reference: Skeleton,
        model: Model,
        settings: VerifySettings,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        """`model` is the IR of `reference`, and may be rewritten once this returns."""
        # The IR shares the reference's protobufs, so a faulty pass could change both.
        self._reference = reference.copy()
        self._model = model
        self._progress = progress or (lambda _: None)
        self.baseline = Baseline(self._reference, model, settings)

    def __exit__(self, *exception: object) -> None:
        self.baseline.close()

    def check(self, result: Skeleton, model: Model, log: Sequence[Rewrite]) -> Verification:
        """`model` is the IR that `result` was written from, and `log` says how it got there."""
        return self._check(result, model, log).note_ignored(self.baseline.prober.ignored)

    def _check(self, result: Skeleton, model: Model, log: Sequence[Rewrite]) -> Verification:
        baseline, report = self.baseline, Verification()
        is_converted = model is not self._model
        outputs = zip(model.graph.output_infos, model.graph.outputs, strict=True)
        corrected = {info.name for info, value in outputs if is_disproved(info, value)}
        changes = interface_changes(self._reference.proto, result.proto, corrected)
        report.interface = [change.text for change in changes if change.breaks_callers or not is_converted]
        if report.interface:
            return report.conclude("failed", f"the result's interface is not the original's: {report.interface[0]}")
        if not log and same_bytes(self._reference, result):
            return self._pass_identical(report)
        from concurrent.futures import ThreadPoolExecutor

        from optimizer.verify.rewrite_check import RewriteCheck

        violation = new_violation(self._reference.proto, result.proto)
        with ThreadPoolExecutor(1) as aside:
            check = RewriteCheck(baseline, self._reference, model, log, is_converted, report, self._progress, aside)
            is_batch_proven = baseline.stacks_alike(result)
            baseline.refuse_invalid()  # the first to wait for the child
            baseline.wait()
            if baseline.is_fatal or not baseline.probes:
                return _inconclusive(report, baseline.obstacle("the original model"))
            try:
                if not is_batch_proven:
                    baseline.search.run_second_batch()
                return check.decide(result, violation)
            except (CrashError, HangError) as error:
                return _inconclusive(report, f"{brief(error)} on the result; {baseline.remedy(error)}")

    def amplifies_rounding(self, reruns: list[Rerun]) -> bool:
        """Whether the original's outputs move as far as in these reruns when it is rounded differently."""
        from optimizer.verify.local.amplification import first_unexplained
        from optimizer.verify.local.check import LocalCheck
        from optimizer.verify.local.history import Anchors

        local = LocalCheck(self.baseline, self._model, Anchors(), [], lambda node: False)
        places = [value for node in self.baseline.nodes for value in node.outputs]
        return first_unexplained(local, self._model, reruns, places) is None

    def _pass_identical(self, report: Verification) -> Verification:
        """Nothing can differ, but exit 0 also says that the file works."""
        baseline, message = self.baseline, "the result is identical to the original"
        if run := baseline.first_run():
            baseline.record([Rerun(run, dict.fromkeys(run.outputs, Difference()))], report)
            return report.conclude("passed", message)
        baseline.refuse_invalid()
        if baseline.partial:
            return report.conclude("passed", f"{message}; {baseline.excuse()}")
        return _inconclusive(report, baseline.obstacle("the original model"))


def _inconclusive(report: Verification, cause: str) -> Verification:
    return report.conclude("inconclusive", f"the result could not be verified: {cause}. --no-verify skips the check")
