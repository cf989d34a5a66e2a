"""Advice on the options that would allow more rewrites."""

import math
from collections.abc import Sequence

from optimizer.rewrite.driver import Miss, Step
from optimizer.runtime.launch import REFERENCE
from optimizer.targets import Target, read_target
from optimizer.targets.forms import FORMS
from optimizer.units import counted


def hints(steps: Sequence[Step], target: Target) -> list[str]:
    """The flags that would unlock near misses, unless they lead to an op that the target lacks or runs slowly."""
    misses = [miss for step in steps for miss in step.missed]
    gains = {} if target.newest_opset else _opset_gains(misses, target)
    freezing = "--freeze-initializers"
    gains[f"some weights are also graph inputs; {freezing}"] = sum(miss.flag == freezing for miss in misses)
    return [f"{advice} would allow {counted(count, 'more rewrite')}" for advice, count in gains.items() if count]


def _opset_gains(misses: list[Miss], target: Target) -> dict[str, int]:
    """Where no runtime is named, --opset unlocks the ops that some run slowly. The advice then names one as well."""
    unlocked = [(miss.opset or 0, miss.op) for miss in misses if miss.opset or (miss.op and miss.op not in FORMS)]
    risky = [opset for opset, op in unlocked if op in target.avoid and target.runtime is None]
    wished = read_target(REFERENCE) if risky and target.name == "cpu" else target
    limits = wished.limits
    shunned = {*wished.avoid, *wished.lower, *limits.forbidden_ops}
    opsets = [opset for opset, op in unlocked if opset and op not in shunned and op in (limits.allowed_ops or [op])]
    gains = {}
    for opset in sorted(set(opsets))[-2:]:
        if not (is_risky := opset >= min(risky, default=math.inf)) or wished is not target:
            gains[f"--target {wished.name} " * is_risky + f"--opset {opset}"] = sum(each <= opset for each in opsets)
    return gains
