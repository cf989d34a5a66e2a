"""Comparing any two models. With no log to go by, tensors of the same name are expected to match."""

from collections.abc import Callable
from functools import cached_property

from optimizer.graph import Graph, Model, Value
from optimizer.graph.to_proto import Skeleton
from optimizer.io.load import build_model
from optimizer.runtime.child import CrashError, HangError
from optimizer.verify.amplification import first_unexplained
from optimizer.verify.audit import Audit, Mismatch
from optimizer.verify.baseline import Baseline, Trial, brief
from optimizer.verify.closeness import is_all_nan
from optimizer.verify.datasets import save_feeds
from optimizer.verify.history import Anchors, Claim
from optimizer.verify.interface import declared_inputs, interface_changes
from optimizer.verify.settings import VerifySettings
from optimizer.verify.structure import same_computation, same_model
from optimizer.verify.verdict import Verification, counted
from optimizer.verify.wiring import as_it_is


def compare_models(
    a: Skeleton, b: Skeleton, settings: VerifySettings, progress: Callable[[str], None] | None = None
) -> Verification:
    report = Verification()
    changes = interface_changes(a.proto, b.proto)
    report.interface = [change.text for change in changes]
    is_pinned = bool(settings.test_shapes or settings.input_data)
    if breaking := [each.text for each in changes if each.breaks_callers and not (each.is_size and is_pinned)]:
        return report.conclude("failed", f"the interfaces differ: {'; '.join(breaking[:5])}")
    if progress:
        progress("comparing")
    first = build_model(a)
    baseline = Baseline(a, first, settings, fixed=declared_inputs(a.proto).keys() - declared_inputs(b.proto).keys())
    try:
        return _Comparison(baseline, a, first, b, build_model(b), report).decide()
    except HangError as error:
        return report.conclude("inconclusive", f"{error} on the second model; {baseline.remedy(error)}")
    finally:
        baseline.close()


class _Comparison:
    def __init__(
        self, baseline: Baseline, a: Skeleton, first: Model, b: Skeleton, second: Model, report: Verification
    ) -> None:
        self._baseline = baseline
        self._first, self._second = first, second
        self._b = b
        self._report = report
        self._is_alike = first.opset == second.opset and all(f in a.proto.functions for f in b.proto.functions)
        """Whether nodes of both mean the same in one model."""

    @cached_property
    def _audit(self) -> Audit:
        anchors, second = Anchors(), self._second
        claims = _claims_by_name(self._first, second, anchors) if self._is_alike else []
        return Audit(self._baseline, second, anchors, claims, lambda node: node.model is second)

    def decide(self) -> Verification:
        baseline, report = self._baseline, self._report
        baseline.wait()
        if baseline.is_fatal:
            return report.conclude("inconclusive", f"{baseline.error} on the first model; {baseline.remedy()}")
        trials = baseline.try_model(baseline.seeds.stamped(self._b))
        baseline.record(trials, report)
        error = trials[-1].error if trials else None
        if isinstance(error, CrashError | HangError):
            return report.conclude("inconclusive", f"{error} on the second model; {baseline.remedy(error)}")
        if error and len(trials) == 1 and any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "not a registered")):
            return report.conclude("inconclusive", f"onnxruntime cannot run the second model: {brief(error)}")
        if failing := [trial for trial in trials if not trial.agrees]:
            return self._explain(failing)
        agreement = f"the outputs agree on {counted(report.runs, 'set')} of inputs"
        is_telling = bool(trials) and all(output["telling"] for output in report.outputs)
        if is_telling and not any(node.subgraphs for node in baseline.nodes):
            return report.conclude("passed", agreement)
        if self._is_alike and same_model(self._first, as_it_is, self._second, as_it_is):
            return report.conclude("passed", "the models are the same but for inner names")
        return self._look_inside(agreement, is_telling)

    def _look_inside(self, agreement: str, is_telling: bool) -> Verification:
        """No run showed a difference, but the runs could not have shown every one."""
        baseline, audit, report = self._baseline, self._audit, self._report
        indices = [i for i, claim in enumerate(audit.claims) if not is_telling or claim.old.graph.owner is not None]
        mismatch = audit.settle(indices)
        if not baseline.runs:
            doubt = f"onnxruntime cannot run the first model ({brief(baseline.error)})"
        else:
            doubt = f"{agreement}, but " + ("not every branch may have run" if is_telling else "some are flat or NaN")
        if mismatch:
            return report.conclude("inconclusive", f"{doubt}, and {self._note(mismatch)}; {baseline.remedy()}")
        if self._is_alike and not audit.unconfirmed(indices):
            return report.conclude("passed", f"{doubt}; the tensors that have the same name in both models agree")
        shows_nothing = any(all(is_all_nan(run.outputs[o["name"]]) for run in baseline.runs) for o in report.outputs)
        if baseline.runs and not shows_nothing and (is_telling or not self._is_alike):
            return report.conclude("passed", doubt)
        return report.conclude("inconclusive", f"{doubt}; {baseline.remedy()}")

    def _explain(self, failing: list[Trial]) -> Verification:
        audit, report, settings = self._audit, self._report, self._baseline.settings
        trial, everything = failing[-1] if failing[-1].error else failing[0], range(len(audit.claims))
        mismatch = audit.check(everything, trial.run.probe)
        message = f"the second model {trial}" + (f"; {self._note(mismatch)}" if mismatch else "")
        places = [value for node in self._first.graph.nodes for value in node.outputs]
        may_be_rounding = not (mismatch or trial.error or settings.has_tolerance)
        if may_be_rounding and not first_unexplained(audit, self._first, failing, places):
            remark = "the first model moves as much when it is rounded differently"
            if not self._is_alike or audit.settle(everything, done=trial.run.probe) or audit.unconfirmed(everything):
                return report.conclude("inconclusive", f"{message}, but {remark}; pass --rtol to set a limit")
            report.note_amplification()
            return report.conclude("passed", f"tensors of the same name agree one by one, and {remark}")
        report.failing_inputs = save_feeds(trial.run.probe.feeds, settings.failure_path)
        saved = f". The inputs are saved in {report.failing_inputs}" if report.failing_inputs else ""
        return report.conclude("failed", message + saved)

    def _note(self, mismatch: Mismatch) -> str:
        self._report.culprit = {"tensor": mismatch.claim.old.name, "problem": mismatch.problem}
        return f"the first tensor that does not match is '{mismatch.claim.old.name}', which {mismatch.problem}"


def _claims_by_name(first: Model, second: Model, anchors: Anchors) -> list[Claim]:
    """Pairs of tensors that share a name or leave matching subgraphs, unless the same ops make them."""
    claims: list[Claim] = []

    def pair(old: Value, new: Value) -> None:
        if not same_computation([(old, new)], anchors, anchors):
            claims.append(Claim(old, new))
        if new.const is None:
            anchors.add(new, old)

    def match(before: Graph, after: Graph) -> None:
        by_name = {value.name: value for value in before.values()}
        for new in after.inputs:
            if new.const is None and after.owner is None and new.name in by_name:
                anchors.add(new, by_name[new.name])
        for node in after.nodes:
            for new in node.outputs:
                old = by_name.get(new.name)
                if old is not None and old.producer and new.const is None and _may_be_equal(old, new):
                    if node.subgraphs and old.producer.op == node.op and new is node.output:
                        match_bodies(old.producer.attrs, node.attrs)
                    pair(old, new)
        for old, new in zip(before.outputs, after.outputs, strict=False):
            old = old if after.owner else by_name[new.name]
            if anchors.original(new) is not old:
                pair(old, new)

    def match_bodies(before: dict[str, object], after: dict[str, object]) -> None:
        for name, body in after.items():
            other = before.get(name)
            if isinstance(body, Graph) and isinstance(other, Graph) and _arity(body) == _arity(other):
                for new, old in zip(body.inputs, other.inputs, strict=True):
                    anchors.add(new, old)
                match(other, body)

    match(first.graph, second.graph)
    return claims


def _arity(graph: Graph) -> tuple[int, int]:
    return len(graph.inputs), len(graph.outputs)


def _may_be_equal(old: Value, new: Value) -> bool:
    """A name that another tool gave to another tensor mostly shows in the type or shape."""
    if old.dtype and new.dtype and old.dtype != new.dtype:
        return False
    return old.static_shape is None or new.static_shape is None or old.static_shape == new.static_shape
