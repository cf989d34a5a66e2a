"""From a stored model and the settings to the model and target that the work starts from."""

from optimizer.edits.shape_syntax import parse_dims, parse_shapes
from optimizer.errors import UsageError
from optimizer.graph import Model
from optimizer.graph.to_proto import Skeleton
from optimizer.io.load import build_model
from optimizer.settings import Settings
from optimizer.shapes import find_contradiction
from optimizer.targets import Target


def edit_interface(skeleton: Skeleton, settings: Settings) -> Skeleton:
    """Apply the edits that change what the model is. Their result is what verification compares with."""
    if settings.inputs or settings.outputs:
        from optimizer.edits.cut import cut

        skeleton = cut(skeleton, settings.inputs, settings.outputs)
    if settings.freeze_initializers:
        from optimizer.edits.interface import freeze_initializers

        skeleton = freeze_initializers(skeleton)
    if settings.input_shapes or settings.dims:
        from optimizer.edits.interface import refuse_false_freedom, required_input_names, set_input_shapes

        shapes = parse_shapes(settings.input_shapes, required_input_names(skeleton.proto.graph), "--input-shape")
        original, skeleton = skeleton, set_input_shapes(skeleton, shapes, parse_dims(settings.dims))
        refuse_false_freedom(original, shapes)
    return skeleton


def edit_both(first: Skeleton, second: Skeleton, settings: Settings) -> tuple[Skeleton, Skeleton]:
    """Edit two models that are to be compared. A dimension need only be dynamic in one of them."""
    from optimizer.edits.interface import input_dimension_names

    dims = parse_dims(settings.dims)
    a, b = (input_dimension_names(skeleton.proto.graph) for skeleton in (first, second))

    def edit(skeleton: Skeleton, only_in_other: set[str]) -> Skeleton:
        own = {name: size for name, size in dims.items() if name not in only_in_other}
        return edit_interface(skeleton, settings._replace(dims=own))

    return edit(first, b - a), edit(second, a - b)


def build_checked(skeleton: Skeleton, settings: Settings) -> Model:
    """The IR of an edited skeleton, unless the shapes that the user gave cannot work."""
    model = build_model(skeleton)
    if (settings.input_shapes or settings.dims) and (contradiction := find_contradiction(model)):
        raise UsageError(f"the model cannot run at the input shapes given: {contradiction}")
    return model


def with_declared_state(target: Target, model: Model, settings: Settings) -> Target:
    if pairs := settings.state_pairs():
        from optimizer.targets.state import with_state

        return with_state(target, model, pairs)
    return target
