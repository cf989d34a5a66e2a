"""Why a model has no static plan. Quick to import, so that a dynamic model never loads the planner."""

from optimizer.graph import Model
from optimizer.graph.dims import UNNAMED


def dynamic_inputs(model: Model) -> str | None:
    """What is open about the inputs' shapes, and the options that would fix it."""
    names: dict[str, None] = {}
    unnamed = []
    for value in model.graph.required_inputs:
        if value.container is not None or value.static_shape is not None:
            continue
        if value.shape is None:
            unnamed.append((f"the shape of input '{value.name}'", f"--input-shape {value.name}:SIZE,SIZE,..."))
            continue
        declared = model.graph.inputs[value].type.tensor_type.shape.dim
        axes = []
        for axis, (dim, info) in enumerate(zip(value.shape, declared, strict=False)):
            if not isinstance(dim, int):
                if info.dim_param in UNNAMED:
                    axes.append(str(axis))
                else:
                    names[info.dim_param] = None
        if axes:
            sizes = ",".join(str(dim) if isinstance(dim, int) else "SIZE" for dim in value.shape)
            unnamed.append((f"axis {', '.join(axes)} of input '{value.name}'", f"--input-shape {value.name}:{sizes}"))
    fixes = [(f"dimension '{name}'", f"--dim {name}=SIZE") for name in names] + unnamed
    if not fixes:
        return None
    subjects, options = zip(*fixes, strict=True)
    return f"{' and '.join(subjects)} {'is' if len(fixes) == 1 else 'are'} dynamic; pass {' '.join(options)}"
