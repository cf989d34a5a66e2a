"""From a stored model and the settings to the model and target that the work starts from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from optimizer.edits.shape_syntax import parse_dims, parse_shapes
from optimizer.errors import UsageError
from optimizer.graph import Model
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.settings import Settings
from optimizer.shapes import find_contradiction
from optimizer.targets import Target

if TYPE_CHECKING:
    from optimizer.edits.shape_edit import ShapeEdit


def edit_interface(skeleton: Skeleton, settings: Settings) -> tuple[Skeleton, ShapeEdit | None]:
    """Apply the edits that change what the model is. The rewritten model is compared with their result.

    Cutting and freezing leave every remaining node and weight as it is. An edit of shapes is for `check_shapes`.
    """
    if settings.inputs or settings.outputs:
        from optimizer.edits.extract import extract

        skeleton = extract(skeleton, settings.inputs, settings.outputs)
    if settings.freeze_initializers:
        from optimizer.edits.interface import freeze_initializers

        skeleton = freeze_initializers(skeleton)
    if not (settings.input_shapes or settings.dims):
        return skeleton, None
    from optimizer.edits.interface import required_input_names, set_input_shapes
    from optimizer.edits.shape_edit import ShapeEdit, refuse_false_freedom

    shapes = parse_shapes(settings.input_shapes, required_input_names(skeleton.proto.graph), "--input-shape")
    edit = ShapeEdit(skeleton, set_input_shapes(skeleton, shapes, parse_dims(settings.dims)), shapes)
    refuse_false_freedom(edit)
    return edit.edited, edit


def check_shapes(edit: ShapeEdit | None, settings: Settings) -> str:
    """Hold an edit of shapes against the original, by inference alone without verification. Says what runs showed."""
    if edit is None:
        return ""
    from optimizer.edits.batches import refuse_mixed_batches, refuse_split_samples

    refuse_split_samples(edit)
    if not settings.verify:
        refuse_mixed_batches(edit)
        return ""
    from optimizer.verify.edits import check_shape_edit

    if settings.progress:
        settings.progress("checking the input shapes")
    return check_shape_edit(edit, settings.for_verification(edit.edited.proto.graph))


def edit_both(first: Skeleton, second: Skeleton, settings: Settings) -> tuple[Skeleton, Skeleton]:
    """Edit two models that are to be compared. A dimension need only be dynamic in one of them."""
    from optimizer.edits.interface import input_dimension_names

    dims = parse_dims(settings.dims)
    a, b = (input_dimension_names(skeleton.proto.graph) for skeleton in (first, second))

    def edit(skeleton: Skeleton, only_in_other: set[str]) -> Skeleton:
        own = {name: size for name, size in dims.items() if name not in only_in_other}
        edited, shapes = edit_interface(skeleton, settings._replace(dims=own))
        if shapes and shapes.opened:  # or else two models that are scrambled alike would be called equivalent
            check_shapes(shapes, settings)
        return edited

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
