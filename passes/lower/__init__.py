"""Spelling out what a target or an older opset lacks."""

from optimizer.rewrite import Pass

# These fill RULES.
from . import activations, arithmetic, attention, bodies, indexing, loops, normalizations, products, windows  # noqa: F401
from .ranks import merge_axes
from .speller import RULES, Options

LOWER_OPS = Pass(
    name="lower-ops",
    summary="Spell out each op that the target or the opset lacks, in ops that it has.",
    rules=[*RULES, merge_axes],
    options=Options,
    helps=(
        "For a compiler with a short list of ops, or an old opset. It runs by itself for a target that limits ops or "
        "ranks, and when `--opset` goes down. It leaves alone whatever the target has."
    ),
    example=("y = HardSwish(x)", "y = x * (Clip(x + 3, 0, 6) / 6)"),
)

PASSES = [LOWER_OPS]
