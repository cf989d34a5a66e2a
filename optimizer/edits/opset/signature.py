"""Whether a converted node fits its op's schema."""

from collections.abc import Sequence

from onnx import TensorProto, TypeProto, defs

from optimizer.edits.opset.draft import Draft, known_dtype
from optimizer.graph import Refusal, Value, require
from optimizer.graph.schemas import allowed_types, tensor_type
from optimizer.graph.tensor import dtype_name, onnx_dtype

Formal = defs.OpSchema.FormalParameter


def fit_signature(draft: Draft, schema: defs.OpSchema) -> None:
    """Drop the inputs and outputs that are left out and no longer exist, and refuse whatever else does not fit."""
    for kind, names, formals, fewest, most in (
        ("input", draft.inputs, schema.inputs, schema.min_input, schema.max_input),
        ("output", draft.outputs, schema.outputs, schema.min_output, schema.max_output),
    ):
        if any(names[most:]):
            raise Refusal(f"it has no place for the {kind} '{next(filter(None, names[most:]))}' there")
        del names[most:]
        for index, formal in enumerate(formals):
            is_given = index < len(names) and names[index]
            if not is_given and (formal.option == formal.option.Single or len(names) <= index < fewest):
                raise Refusal(f"it needs the {kind} '{formal.name}' there")
    for name in draft.attributes:
        # Names that start with two underscores are free for a tool's own use.
        require(name in schema.attributes or name.startswith("__"), f"it has no attribute '{name}' there")


def check_types(draft: Draft, old: defs.OpSchema | None, new: defs.OpSchema) -> None:
    """Each type must be allowed, and those that share a type variable must be one."""
    bound: dict[str, tuple[str, str]] = {}
    unknown: list[tuple[Value, Formal]] = []
    for verb, names, formals, old_formals in (
        ("take", draft.inputs, new.inputs, old.inputs if old else []),
        ("give", draft.outputs, new.outputs, old.outputs if old else []),
    ):
        for index, name in enumerate(names):
            if not name:
                continue
            formal, kind = _formal(formals, index), _type_of(draft, name)
            allowed = allowed_types(new, formal.type_str)
            if kind is None:
                before = allowed_types(old, _formal(old_formals, index).type_str) if old and old_formals else None
                if (before is None or before - allowed) and name in draft.values:
                    unknown.append((draft.values[name], formal))
            elif kind not in allowed:
                raise Refusal(f"it does not {verb} {_readable(kind)} there")
            elif formal.is_homogeneous and (first := bound.setdefault(formal.type_str, (name, kind)))[1] != kind:
                raise Refusal(
                    f"'{first[0]}' and '{name}' must have one type there, "
                    f"but are {_readable(first[1])} and {_readable(kind)}"
                )
    for value, formal in unknown:
        if formal.type_str not in bound or not old or len(old.type_constraints) > len(new.type_constraints):
            known_dtype(value)


def _formal(formals: Sequence[Formal], index: int) -> Formal:
    return formals[min(index, len(formals) - 1)]


def _type_of(draft: Draft, name: str) -> str | None:
    """As schemas write it, such as `seq(tensor(float))`."""
    if name in draft.constants:
        return tensor_type(onnx_dtype(draft.constants[name].dtype))
    if (value := draft.values.get(name)) is None:
        return None
    return tensor_type(value.dtype) if value.container is None else _container_type(value.container)


def _container_type(proto: TypeProto) -> str | None:
    kind = proto.WhichOneof("value")
    if kind not in ("sequence_type", "optional_type"):
        return tensor_type(proto.tensor_type.elem_type)
    inner = _container_type(getattr(proto, kind).elem_type)
    return inner and f"{'seq' if kind == 'sequence_type' else 'optional'}({inner})"


def _readable(kind: str) -> str:
    return dtype_name(TensorProto.DataType.Value(kind[7:-1].upper())) if kind.startswith("tensor(") else kind
