"""Which opset a job's result gets, and the way there."""

from collections.abc import Iterable

from optimizer.graph import Model
from optimizer.graph.proto.write import Skeleton
from optimizer.rewrite.driver import Miss
from optimizer.runtime.onnxruntime.kernels import require_kernel_at
from optimizer.targets import Limits, Target
from optimizer.targets.objections import lacks


def opset_for(model: Model, target: Target, follows_limits: bool) -> int:
    """A model keeps an opset above the device's newest for as long as the device reads each node rightly."""
    if target.opset is not None:
        return target.opset
    newest = target.limits.max_opset
    is_misread = newest and follows_limits and _breaks(model, target._replace(limits=Limits(max_opset=newest)))
    return newest if newest and is_misread else model.opset


def needs_lowering(model: Model, target: Target, opset: int) -> bool:
    """The ops inside functions show only once those are inlined."""
    goal = target._replace(opset=opset, limits=Limits())
    return 0 < opset < model.opset and (bool(model.header.functions) or _breaks(model, goal))


def converted(skeleton: Skeleton, opset: int, not_lowered: Iterable[Miss] = ()) -> Skeleton:
    from optimizer.edits.opset import convert_opset

    return convert_opset(skeleton, opset, require_kernel_at, {miss.node: miss.reason for miss in not_lowered})


def _breaks(model: Model, target: Target) -> bool:
    return any(lacks(node, target) for node in model.graph.walk())
