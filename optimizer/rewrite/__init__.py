"""What a pass is made of. Built-in and third-party passes import everything they need from here."""

from optimizer.graph import Refusal, require
from optimizer.ops.analyses.rounding import require_no_step_after
from optimizer.rewrite.declare import Context, Pass, Rule, graph_rule, rule
from optimizer.rewrite.options import Size, option
from optimizer.rewrite.patch import ANY_FEATURE, QUANTIZED_UNITS, Patch
from optimizer.rewrite.registry import find_rule

__all__ = [
    "ANY_FEATURE",
    "QUANTIZED_UNITS",
    "Context",
    "Pass",
    "Patch",
    "Refusal",
    "Rule",
    "Size",
    "find_rule",
    "graph_rule",
    "option",
    "require",
    "require_no_step_after",
    "rule",
]
