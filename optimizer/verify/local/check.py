"""Local verification: each claim on its own, with the original's real values going into both sides."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Model, Node, Value
from optimizer.graph.order import in_dependency_order
from optimizer.graph.tensor import holds_floats, onnx_dtype
from optimizer.graph.wiring import Wiring, reads
from optimizer.inputs.probes import Probe
from optimizer.runtime.errors import MissingKernelError, brief
from optimizer.runtime.fragment import Header
from optimizer.verify.local.history import Anchors, Claim
from optimizer.verify.runs.baseline import Baseline
from optimizer.verify.runs.interpreter import Environment, Failure, Interpreter
from optimizer.verify.tolerance import (
    END_TO_END,
    LOCAL,
    Difference,
    Tolerance,
    agree_in_the_small,
    are_informative,
    is_all_nan,
    measure,
    peak,
    sample_of,
)

_ROUNDING: dict[int, float] = {TensorProto.FLOAT16: 2**-11, TensorProto.BFLOAT16: 2**-8, TensorProto.DOUBLE: 2**-52}
_LEEWAY = END_TO_END.float32 / LOCAL.float32
"""A difference that rounding is shown to cause may be as large as is allowed at the outputs."""
_ELEMENTS_TO_SHOW_ROUNDING = 16
_MAX_CHANGED_NODES = 64
_FURTHER_PROBES = 12
_PROBES_AT_ONCE = 8
"""They share the work of loading, but each holds its own live tensors."""
_LARGEST_ROUNDING_EFFECT = 0.01


def rounding_error(dtype: int) -> float:
    return _ROUNDING.get(dtype, 2**-23)


def draws_for(content: Any) -> int:
    """How often to try noise: a single element often rounds as it did before."""
    return max(_ELEMENTS_TO_SHOW_ROUNDING // max(getattr(content, "size", 1), 1), 1)


class Mismatch(NamedTuple):
    claim: Claim
    probe: Probe
    problem: str


class LocalCheck:
    """Claims are known by their index in `claims`, which is in the order of the rewrites."""

    def __init__(
        self, baseline: Baseline, model: Model, wiring: Anchors, claims: list[Claim], is_new: Callable[[Node], bool]
    ) -> None:
        """`model` holds the new nodes, for which `is_new` is true. The baseline must have finished."""
        self.claims = claims
        self.errors: dict[int, float] = {}
        """The largest relative error of each claim that has been confirmed."""
        self.obstacles: dict[int, str] = {}
        """Why a claim could not be compared."""
        self.cancelling: list[Value] = []
        """Values within rewrites whose rounding is all that was left of a result."""
        self.baseline = baseline
        header = Header(model, baseline.original)
        self._environment = Environment(baseline.runtime, header, baseline.seeds, is_new, not baseline.loads, set())
        self._wiring = wiring
        self._samples: dict[int, list[tuple[Any, Any]]] = {}

    def check(self, indices: Sequence[int], *probes: Probe, strict: bool = False) -> Mismatch | None:
        """The first of these claims that is wrong. With `strict`, a dropped op must not matter to tiny elements."""
        for start in range(0, len(probes), _PROBES_AT_ONCE):
            some = probes[start : start + _PROBES_AT_ONCE]
            for probe, suspects in zip(some, self._compare(indices, *some, strict=strict), strict=True):
                if mismatch := self._first_wrong(suspects, probe, strict):
                    return mismatch
        return None

    def _first_wrong(self, suspects: dict[int, Difference], probe: Probe, strict: bool) -> Mismatch | None:
        if in_parts := [index for index in suspects if (rewrite := self.claims[index].rewrite) and rewrite.parts]:
            suspects = {index: difference for index, difference in suspects.items() if index not in in_parts}
            suspects |= self._compare(in_parts, probe, strict=strict, pins=self.pins(probe))[0]
        for index, difference in sorted(suspects.items()):
            if not self._is_ill_conditioned(self.claims[index], probe, difference):
                return Mismatch(self.claims[index], probe, str(difference))
            if difference.absolute <= difference.tolerance * _LEEWAY and difference.relative <= END_TO_END.float32:
                self.errors[index] = max(self.errors.get(index, 0.0), difference.relative)
            else:
                self.obstacles[index] = "rounding its inputs moves it as much as the rewrite does"
        return None

    def settle(self, indices: Sequence[int], done: Probe | None = None, edges: bool = True) -> Mismatch | None:
        """Check claims on the inputs of every run, then search for inputs that reach those still unconfirmed."""
        probes = [probe for probe in self.baseline.probes if edges or not probe.is_edge]
        # A branch that is not taken may demand other sizes, and its rewrites may rely on that.
        outermost = [index for index in indices if self.claims[index].old.graph.owner is None]
        for is_edge, chosen in ((False, indices), (True, outermost)):
            alike = [probe for probe in probes if probe.is_edge == is_edge and probe is not done]
            if mismatch := self.check(chosen, *alike):
                return mismatch
        if not self.unconfirmed(indices):
            return None
        further = self.baseline.prober.attempts(0, "plain", [probe.sizes for probe in probes])
        positive = self.baseline.prober.attempts(1, "positive", [])
        # Signed values go first, since positive ones would confirm a fault of sign.
        turns = ((further, 1), (positive, 1), (further, _FURTHER_PROBES))
        for probe in itertools.chain.from_iterable(itertools.starmap(itertools.islice, turns)):
            if (mismatch := self.check(self.unconfirmed(indices), probe)) or not self.unconfirmed(indices):
                return mismatch
        for probe in probes[:2]:
            # Made-up values may break what the rewrite rightly relied on, so a difference here convicts nothing.
            for index, difference in self._compare(self.unconfirmed(indices), probe, improvise=True)[0].items():
                self.obstacles[index] = f"on made-up values it {difference}"
                indices = [other for other in indices if other != index]
        return None

    def unconfirmed(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index not in self.errors]

    def has_varied(self, index: int) -> bool:
        """Whether the values that confirmed a claim without a rewrite were informative."""
        samples = self._samples.get(index, [])
        return are_informative([old for old, _ in samples]) or any(agree_in_the_small(*pair) for pair in samples)

    def interpreter(self, probe: Probe, wiring: Wiring | None = None, **options: Any) -> Interpreter:
        source = self.baseline.prober.source(probe.sizes, probe.style, probe.turn)
        return Interpreter(self._environment, wiring or self._wiring, probe.feeds, source, **options)

    def pins(self, probe: Probe) -> dict[Value, Any]:
        """What the original has in the place of each tile that a rounding step follows.

        A tile that agrees with it can go on from there, and then lands on the same side of each of the step's edges.
        """
        rewrites = {claim.rewrite.number: claim.rewrite for claim in self.claims if claim.rewrite}
        parts = [part for rewrite in rewrites.values() for part in rewrite.parts]
        wholes = self.interpreter(probe).compute([[self._wiring.original(part.old)] for part in parts])
        return {parts[at].new: whole[parts[at].place] for at, [whole] in wholes if holds_floats(whole)}

    def _compare(
        self, indices: Sequence[int], *probes: Probe, strict: bool = False, **options: Any
    ) -> list[dict[int, Difference]]:
        """Records what agrees and what cannot be compared, and returns what differs on each of the probes."""
        team = {self.interpreter(probe, **options): (probe, dict[int, Difference]()) for probe in probes}
        first, *others = team
        for interpreter, position, (old, new) in first.compute_beside(others, [self.claims[i][:2] for i in indices]):
            (probe, suspects), index = team[interpreter], indices[position]
            claim = self.claims[index]
            if isinstance(old, Failure):
                self.obstacles.setdefault(index, _cannot_run(old))
            elif claim.old in interpreter.made_up:
                self.obstacles.setdefault(index, f"onnxruntime cannot compute '{claim.old.name}'")
            elif isinstance(new, Failure):
                is_excused = isinstance(new.error.__cause__, MissingKernelError) and self._environment.lacks_kernels
                if claim.rewrite and new.node in claim.rewrite.added and not (is_excused or probe.excuses(new.error)):
                    suspects[index] = Difference(False, unlike=f"cannot be computed any more ({brief(new.error)})")
                self.obstacles.setdefault(index, _cannot_run(new))
            elif not (difference := measure(old, new, self._tolerance(claim, old, interpreter, strict))).agrees:
                if probe.style != "wide" or "NaN" not in difference.unlike:
                    suspects[index] = difference
            elif probe.is_edge:
                pass  # such sizes can show a fault, but an empty tensor confirms nothing
            elif is_all_nan(old) and claim.new.const is None:
                self.obstacles.setdefault(index, f"'{claim.old.name}' is all NaN on the inputs tried")
            else:
                self.errors[index] = max(self.errors.get(index, 0.0), difference.relative)
            if claim.rewrite is None:
                self._samples.setdefault(index, []).append((sample_of(old), sample_of(new)))
        return [suspects for _, suspects in team.values()]

    def _tolerance(self, claim: Claim, old: Any, interpreter: Interpreter, strict: bool) -> Tolerance:
        """That of the coarsest type that goes into the changed nodes.

        The user's has no say in a rewrite. Between two models, a tensor stands in for outputs that tell too little.
        """
        limit = LOCAL if claim.rewrite else self.baseline.tolerance
        if not holds_floats(old):
            return limit
        dtypes = [onnx_dtype(old.dtype), *([TensorProto.FLOAT] if interpreter.lost_precision else [])]
        rtol = max(LOCAL.relative(dtype) for dtype in dtypes + [value.dtype for value in self._boundary(claim)])
        drops_an_op = claim.rewrite is not None and not claim.rewrite.added and claim.new.const is None
        if strict and drops_an_op and old.itemsize >= 4:
            return LOCAL._replace(rtol=rtol, atol=0.0)
        return LOCAL._replace(rtol=max(rtol, limit.rtol or 0.0), atol=limit.atol or None)

    def _boundary(self, claim: Claim) -> list[Value]:
        """The values that go into the changed nodes from outside."""
        if claim.rewrite is None:
            return self._span(claim)
        producers = [value.producer for value in (claim.old, claim.new) if value.producer]
        is_small = len(claim.rewrite.removed) + len(claim.rewrite.added) <= _MAX_CHANGED_NODES
        nodes = [*claim.rewrite.removed, *claim.rewrite.added] if is_small else producers
        return [v for node in nodes for v in reads(node, self._wiring) if v.const is None and v.producer not in nodes]

    def _span(self, claim: Claim) -> list[Value]:
        """Without a rewrite to say what changed: the old values since the last ones that both sides share."""

        def sources(value: Value) -> list[Value]:
            return [v for v in reads(value.producer, self._wiring) if v.const is None] if value.producer else []

        def is_new(value: Value) -> bool:
            return value.producer is not None and self._environment.is_new(value.producer)

        shared = set(in_dependency_order([claim.new], lambda value: sources(value) if is_new(value) else []))
        span = [claim.old]
        for value in span:
            if value not in shared and len(span) < _MAX_CHANGED_NODES:
                span += [source for source in dict.fromkeys(sources(value)) if source not in span]
        return span[1:]

    def _is_ill_conditioned(self, claim: Claim, probe: Probe, difference: Difference) -> bool:
        """Whether rounding what goes into the changed nodes moves the old value about as far as the new one is off."""
        if difference.unlike or not difference.tolerance:
            return False
        boundary = self._boundary(claim)
        removed = claim.rewrite.removed if claim.rewrite and len(claim.rewrite.removed) <= _MAX_CHANGED_NODES else ()
        inner = [value for node in removed for value in reads(node, self._wiring) if value.const is None]
        plain, *operands = next(self.interpreter(probe).compute([[claim.old, *boundary, *inner]]))[1]
        # Where the operands cancel, as in x - log(exp(x)), the whole result is rounding.
        roundings = (peak(each) * rounding_error(onnx_dtype(each.dtype)) for each in operands if holds_floats(each))
        largest = max(roundings, default=0)
        is_gross = difference.relative > _LARGEST_ROUNDING_EFFECT and difference.absolute > 4 * largest
        if (claim.rewrite and is_gross) or not isinstance(plain, np.ndarray):
            return False
        cancelling = inner if difference.relative > _LARGEST_ROUNDING_EFFECT else []
        self.cancelling += cancelling
        noise = {value: 2 * rounding_error(value.dtype) for value in (*boundary, *cancelling)}
        for draw in range(draws_for(plain)):
            [moved] = next(self.interpreter(probe, noise=noise, draw=draw).compute([[claim.old]]))[1]
            if measure(plain, moved, LOCAL).absolute * 4 >= difference.absolute:
                return True
        return False


def _cannot_run(failure: Failure) -> str:
    return f"onnxruntime cannot run node '{failure.node.label}': {brief(failure.error)}"
