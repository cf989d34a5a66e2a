"""What a pass is made of. Built-in and third-party passes import everything they need from here."""

from optimizer.graph import Refusal, require
from optimizer.rewrite.declare import Context, Pass, Rule, graph_rule, rule
from optimizer.rewrite.options import Size, option
from optimizer.rewrite.patch import ANY_FEATURE, QUANTIZED_UNITS, Patch

__all__ = [
    "ANY_FEATURE",
    "QUANTIZED_UNITS",
    "Context",
    "Pass",
    "Patch",
    "Refusal",
    "Rule",
    "Size",
    "graph_rule",
    "option",
    "require",
    "rule",
]
