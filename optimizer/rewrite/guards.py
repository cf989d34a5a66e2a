"""What no rule may do, whatever it matched. Each check raises `Refusal` before the graph changes."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from optimizer.graph import Node, Refusal, Value
from optimizer.ops.analyses.effect import Effect
from optimizer.ops.analyses.quantization import DEQUANTIZE, QUANTIZATION, QUANTIZE, is_in_unit, is_inside_unit
from optimizer.ops.features import rare_features, require_familiar
from optimizer.ops.traits import LAYOUT_OPS, MEASURES
from optimizer.rewrite.patch import ANY_FEATURE, QUANTIZED_UNITS, Patch
from optimizer.runtime.onnxruntime.traps import require_no_new_trap
from optimizer.targets import Target
from optimizer.targets.objections import RANK, described, lacks, unwanted

_OUTSIDE_KERNELS = LAYOUT_OPS | MEASURES
_MAY_BE_NO_OPS = LAYOUT_OPS | {"Cast", "Dropout", "Expand", "Identity", "Slice"}


class Wishes(NamedTuple):
    """What a patch may not bring in."""

    target: Target
    avoid: Collection[str]
    """Ops and forms, besides those that the target lacks."""

    def objections(self, node: Node) -> dict[str, str]:
        found = {name: f"the target avoids {described(name)}" for name in unwanted(node, self.avoid)}
        return found | lacks(node, self.target) if self.target.restricts_ops or self.target.opset else found


def check_effect(patch: Patch, effect: Effect, lowers: bool, wishes: Wishes | None) -> None:
    model = effect.model
    if wishes:
        _bring_in_nothing_unwanted(patch, effect, wishes)
    if model.has_marks and not lowers:
        for node in effect.dead:
            if node.mark is not None and node not in patch.copied:
                raise Refusal(f"'{node.label}' is marked to be kept ({node.mark})")
    if model.has_unfamiliar and ANY_FEATURE not in patch.allowed:
        copied = () if patch.inlined else patch.copied  # an inlined node stays as it is
        for node in (*model.matched, *effect.bypassed, *copied):
            if node.unfamiliar:
                require_familiar(node, patch.allowed | (rare_features(node) & patch.rule_names))
    may_break_units = QUANTIZED_UNITS in patch.allowed or patch.inlined or not QUANTIZATION.isdisjoint(patch.rule_names)
    if model.is_quantized and not may_break_units:
        _keep_units(effect)
    require_no_new_trap(effect)


def _bring_in_nothing_unwanted(patch: Patch, effect: Effect, wishes: Wishes) -> None:
    """A node may have a fault only if one that it replaces or copies has the same."""
    if not (new := {key: reason for node in effect.added for key, reason in wishes.objections(node).items()}):
        return
    inherited = {key for node in (*effect.dead, *patch.copied) for key in wishes.objections(node)}
    if any(key.startswith(RANK) for key in inherited):  # a reshape to such a rank is the least that can stay of it
        inherited.add(RANK)
    for key, reason in new.items():
        if key not in inherited:
            raise Refusal(reason).about(key)


def _keep_pairs_apart(effect: Effect) -> None:
    """Runtimes merge two quantizations that meet, which is inexact unless they are the same."""
    for old, new, uses in effect.redirections:
        if new.producer is not None and new.producer.op in DEQUANTIZE and not old.made_by(*DEQUANTIZE):
            for reader, index in uses:
                if reader.op in QUANTIZE and not index and reader.inputs[1:] != new.producer.inputs[1:]:
                    raise Refusal(f"'{old.name}' parts two different quantized patterns")


def _drops_a_no_op(effect: Effect) -> bool:
    """One that has no integer kernel to lose."""
    if len(effect.redirections) != 1 or effect.added:
        return False
    [(old, new, _)] = effect.redirections
    return (node := old.made_by(*_MAY_BE_NO_OPS)) is not None and node.inputs[0] is new


def _keep_units(effect: Effect) -> None:
    """A node of a unit may only give way to the same op on the same data, and nothing else may come inside."""
    _keep_pairs_apart(effect)
    if _drops_a_no_op(effect):
        return
    replacements = {old: new for old, new, _ in effect.redirections}
    successors = set()
    for node in effect.bypassed:
        if node in effect.dead and node.op not in _OUTSIDE_KERNELS and not node.subgraphs and is_in_unit(node):
            new = next((replacements[value].producer for value in node.outputs if value in replacements), None)
            if new is None or new.alive or node.op in QUANTIZATION or _role(new) != _role(node):
                raise Refusal(f"the {node.op} '{node.label}' is part of a quantized pattern, which runtimes need whole")
            successors.add(new)
    readers: Counter[tuple[Value, str]] = Counter()
    for nodes, count in ((effect.added, 1), (effect.dead, -1)):
        for node in nodes:
            for value in node.reads() if node.op not in LAYOUT_OPS and node not in successors else ():
                readers[value, node.op] += count
    gained = [value for value, change in effect.use_changes.items() if change > 0]
    for value in (*gained, *(value for (value, _), change in readers.items() if change > 0)):
        if value.uses and is_inside_unit(value):
            raise Refusal(f"'{value.name}' is inside a quantized pattern, which another reader would break")


def _role(node: Node) -> tuple[str, list[tuple[int, Value]]]:
    return node.op, [(index, value) for index, value in enumerate(node.inputs) if value and is_inside_unit(value)]
