"""Comparing any two models. With no log to go by, tensors of the same name are expected to match."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from optimizer.errors import OptError
from optimizer.graph import Model, Value
from optimizer.graph.proto.functions import function_key
from optimizer.graph.proto.write import Skeleton
from optimizer.graph.tensor import holds_floats
from optimizer.graph.wiring import as_it_is
from optimizer.io.load import build_model
from optimizer.runtime.errors import HangError, KilledError, MissingKernelError, brief
from optimizer.runtime.onnxruntime.kernels import require_kernel_at
from optimizer.units import counted
from optimizer.verify.interface import interface_changes
from optimizer.verify.local.amplification import first_unexplained
from optimizer.verify.local.check import LocalCheck, Mismatch
from optimizer.verify.local.history import Claim
from optimizer.verify.local.pairing import Pairing, rounds, varying_values
from optimizer.verify.local.structure import same_model
from optimizer.verify.runs.baseline import Baseline
from optimizer.verify.runs.records import Rerun
from optimizer.verify.settings import VerifySettings
from optimizer.verify.tolerance import are_informative
from optimizer.verify.verdict import Verification


def compare_models(
    a: Skeleton, b: Skeleton, settings: VerifySettings, progress: Callable[[str], None] | None = None
) -> Verification:
    report = Verification()
    changes = interface_changes(a.proto, b.proto)
    report.interface = [change.text for change in changes]
    is_pinned = bool(settings.inputs.shapes or settings.inputs.data)
    if breaking := [each.text for each in changes if each.breaks_callers and not (each.is_size and is_pinned)]:
        return report.conclude("failed", f"the interfaces differ: {'; '.join(breaking[:5])}")
    if progress:
        progress("comparing")
    first, second = build_model(a), build_model(b)
    baseline = Baseline(a, first, settings, rival=second)
    try:
        return _Comparison(baseline, a, first, b, second).decide(report).note_ignored(baseline.prober.ignored)
    except HangError as error:
        return report.conclude("inconclusive", f"{error} on the second model; {baseline.remedy(error)}")
    finally:
        baseline.close()


class _Comparison:
    def __init__(self, baseline: Baseline, a: Skeleton, first: Model, b: Skeleton, second: Model) -> None:
        self._baseline = baseline
        self._a, self._b = a, b
        self._as_given = first, second

    @cached_property
    def _first(self) -> Model:
        return self._aligned(self._a, *self._as_given)

    @cached_property
    def _second(self) -> Model:
        return self._aligned(self._b, *reversed(self._as_given))

    def _aligned(self, skeleton: Skeleton, model: Model, other: Model) -> Model:
        """If possible in the newer opset of the two, so that nodes of both can run side by side."""
        if model.opset < other.opset:
            from optimizer.edits.opset import convert_opset

            with suppress(OptError):
                converted = convert_opset(skeleton, other.opset, require_kernel_at)
                self._baseline.seeds.adopt(converted.proto)
                return build_model(converted)
        return model

    @cached_property
    def _is_alike(self) -> bool:
        """Whether nodes of both mean the same in one model."""
        known = {function_key(each): each for each in self._a.proto.functions}
        has_no_others = all(known.get(function_key(each)) == each for each in self._b.proto.functions)
        return self._first.opset == self._second.opset and has_no_others

    @cached_property
    def _pairing(self) -> Pairing:
        pairing = Pairing()
        if self._is_alike:
            pairing.match(self._first.graph, self._second.graph)
        return pairing

    @cached_property
    def _local(self) -> LocalCheck:
        pairing, second = self._pairing, self._second
        opsets = second if self._is_alike else self._first  # unless they are alike, only the first is run in pieces
        return LocalCheck(self._baseline, opsets, pairing.anchors, pairing.claims, lambda node: node.model is second)

    @cached_property
    def _varying(self) -> set[Value]:
        return {value for model in (self._first, self._second) for value in varying_values(model)}

    @cached_property
    def _varying_outputs(self) -> set[str]:
        outputs = (value for model in (self._first, self._second) for value in model.graph.outputs)
        return {value.name for value in outputs if value in self._varying}

    def decide(self, report: Verification) -> Verification:
        baseline = self._baseline
        baseline.refuse_invalid()
        baseline.wait()
        if baseline.is_fatal or not baseline.probes:
            return report.conclude("inconclusive", baseline.obstacle("the first model"))
        baseline.seeds.adopt(self._b.proto)
        second = baseline.seeds.stamped(self._b)
        baseline.forgo_empty_attention(self._as_given[1])
        reruns = baseline.try_model(second)
        baseline.record(reruns, report)
        error = reruns[-1].error if reruns else baseline.try_rest(second)
        if isinstance(error, KilledError | HangError):
            return report.conclude("inconclusive", f"{error} on the second model; {baseline.remedy(error)}")
        if error and (not reruns or isinstance(error.__cause__ or error, MissingKernelError)):
            return report.conclude("inconclusive", f"onnxruntime cannot run the second model: {brief(error)}")
        if failing := [rerun for rerun in reruns if not rerun.agrees]:
            return self._explain(failing, report)
        agreement = f"the outputs agree on {counted(report.runs, 'set')} of inputs"
        doubt = self._doubt(report)
        has_bodies = any(node.subgraphs for node in (*baseline.nodes, *self._as_given[1].graph.nodes))
        if not doubt and not has_bodies:
            return report.conclude("passed", agreement)
        if self._is_alike and same_model(self._first, as_it_is, self._second, as_it_is):
            caveat = "" if reruns else f"; {doubt}"
            return report.conclude("passed", f"the models are the same but for inner names{caveat}")
        remark = f"{agreement}, but {doubt or 'not every branch may have run'}" if reruns else doubt
        if obstacle := self._look_inside(bool(doubt), report):
            return report.conclude("inconclusive", f"{remark}, and {obstacle}; {baseline.remedy()}")
        return report.conclude("passed", f"{agreement if reruns else doubt}; the inner tensors that correspond agree")

    def _doubt(self, report: Verification) -> str:
        """Why outputs that agree could hide a difference, if they could."""
        baseline = self._baseline
        if not baseline.runs:
            return baseline.excuse()
        doubts = []
        for output in report.outputs:
            name = output["name"]
            contents = [run.outputs[name] for run in baseline.runs]
            output["telling"] = output["telling"] or are_informative(contents)
            if output["telling"] and holds_floats(contents[0]):
                continue
            if name in self._varying_outputs:
                if not output["telling"]:
                    doubts.append(f"'{name}' is flat, saturated or NaN")
                elif isinstance(contents[0], np.ndarray):
                    doubts.append(f"'{name}' is discrete")
        return doubts[0] if doubts else ""

    def _look_inside(self, everywhere: bool, report: Verification) -> str:
        """What keeps the inner tensors from settling it, if anything. Unless `everywhere`, only branches need that."""
        if not self._is_alike:
            return "the models differ in opset or functions, so their inner tensors cannot be compared"
        local, claims = self._local, self._local.claims
        conditions = {index for index, claim in enumerate(claims) if any(n.op == "If" for n, _ in claim.old.uses)}
        for condition in self._pairing.unmatched_conditions():
            if condition in self._varying:
                conditions.add(len(claims))
                claims.append(Claim(condition, condition))
        indices = [i for i, claim in enumerate(claims) if everywhere or claim.old.graph.owner or i in conditions]
        while indices:
            if mismatch := local.settle(indices):
                return self._note(mismatch, report)
            if unconfirmed := local.unconfirmed(indices):
                return local.obstacles.get(unconfirmed[0], f"no inputs reach '{claims[unconfirmed[0]].old.name}'")
            # Where the last op hides differences, what goes into it has to agree.
            behind = []
            for index in indices if everywhere else filter(conditions.__contains__, indices):
                claim, is_flat = claims[index], not local.has_varied(index)
                if self._varying.isdisjoint(claim[:2]) or not (is_flat or rounds(claim.old)):
                    continue
                if earlier := self._pairing.step_back(claim):
                    behind.append(earlier)
                elif is_flat:
                    return f"'{claim.old.name}' hardly changes on the inputs tried"
            indices = list(range(len(claims), len(claims) + len(behind)))
            claims += behind
            conditions.update(indices)
        return ""

    def _explain(self, failing: list[Rerun], report: Verification) -> Verification:
        local, settings = self._local, self._baseline.settings
        rerun, everything = failing[-1] if failing[-1].error else failing[0], range(len(local.claims))
        mismatch = local.check(everything, rerun.run.probe)
        message = f"the second model {rerun}" + (f"; {self._note(mismatch, report)}" if mismatch else "")
        places = [value for node in self._first.graph.nodes for value in node.outputs]
        may_be_rounding = not (mismatch or rerun.error or settings.has_tolerance)
        if may_be_rounding and not first_unexplained(local, self._first, failing, places):
            remark = "the first model moves as much when it is rounded differently"
            if not self._is_alike or local.settle(everything, done=rerun.run.probe) or local.unconfirmed(everything):
                return report.conclude("inconclusive", f"{message}, but {remark}; pass --rtol to set a limit")
            report.note_amplification()
            return report.conclude("passed", f"tensors of the same name agree one by one, and {remark}")
        return report.fail_on(rerun.run.probe.feeds, settings.failure_path, message)

    def _note(self, mismatch: Mismatch, report: Verification) -> str:
        report.culprit = {"tensor": mismatch.claim.old.name, "problem": mismatch.problem}
        return f"the first tensor that does not match is '{mismatch.claim.old.name}', which {mismatch.problem}"
