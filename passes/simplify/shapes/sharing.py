"""Rules that compute each dynamic size once, in the fewest nodes, from the earliest tensor that has it."""

from collections.abc import Iterator
from typing import Any

from optimizer.graph import Graph, Node, Shape, Value
from optimizer.ops.traits import MEASURES
from optimizer.rewrite import Context, Patch, graph_rule
from optimizer.rewrite.patch import replace_with_copy
from optimizer.shapes.values import DATA_OPS

from .recipes import Cookbook, Ingredient, Key, Recipe, can_be_measured, key_of, run_only_for_shape


def _values_at_entry(graph: Graph) -> list[Value]:
    """What exists before any node of the graph runs, the model's inputs first."""
    outer = [*graph.model.graph.required_inputs, *graph.owner.reads()] if graph.owner else []
    return [value for value in (*outer, *graph.required_inputs) if value.const is None]


def _computes_sizes(node: Node) -> bool:
    """Whether the node's result follows from shapes and from integers that are followed."""
    if node.op not in DATA_OPS or len(node.outputs) != 1 or key_of(node.output) is None or node.mark is not None:
        return False
    return node.op in MEASURES or all(value.const is not None or value.data is not None for value in node.reads())


@graph_rule
def share_equal_sizes(graph: Graph, context: Context[Any]) -> Iterator[Patch]:
    """Shape(y)[1] = Shape(x)[0], or any two computations on sizes, where they are proven equal."""
    first: dict[Key | None, Value] = {}
    for value in _values_at_entry(graph):
        first.setdefault(key_of(value), value)
    patch = Patch(graph)
    for node in graph.nodes:
        for value in node.outputs:
            if value.data is not None and value.const is None and value.uses:
                earlier = first.setdefault(key_of(value), value)
                if earlier is not value and not value.is_output and node.mark is None:
                    patch.replace(value, earlier)
    yield patch


@graph_rule
def measure_earliest_tensor(graph: Graph, context: Context[Any]) -> Iterator[Patch]:
    """Shape(f(x)) = Shape(x), where f keeps the shape."""
    if not any(node.op in MEASURES for node in graph.members):
        return
    first: dict[Shape | None, Value] = {}
    for value in filter(can_be_measured, _values_at_entry(graph)):
        first.setdefault(value.shape, value)
    for node in graph.nodes:
        if node.op in MEASURES and node.alive and node.input().shape is not None:
            source = first.get(node.input().shape, node.input())
            is_there = source.producer is None or source.producer.alive
            if source is not node.input() and node.input().producer is not None and is_there:
                yield replace_with_copy(node, [source])
        for value in node.outputs:
            if value.shape not in first and value.const is None and can_be_measured(value):
                first[value.shape] = value


@graph_rule
def recompute_sizes(graph: Graph, context: Context[Any]) -> Iterator[Patch]:
    """Concat(Unsqueeze(Shape(x)[0]), Unsqueeze(Shape(x)[1])) = Shape(x)[0:2], and so on: the fewest nodes found."""
    old = {node: None for node in graph.nodes if _computes_sizes(node)}
    if not old or graph.model.opset < 7:
        return
    plans = [_plan(graph, old, slices) for slices in ([True, False] if graph.model.opset >= 15 else [False])]
    book, results = min(plans, key=lambda plan: _effort(plan[0].chosen))
    present = [Recipe(node.op, tuple(node.inputs), {}, Key(0, (), ())) for node in old]
    # An output of the graph may need an Identity to keep its name.
    renamed = sum(value.is_output and not isinstance(recipe, Recipe) for value, recipe in results.items())
    renamed += sum(value.is_output for value in results) - len({r for v, r in results.items() if v.is_output})
    nodes, late = _effort(book.chosen)
    if (nodes + renamed, late) < _effort(present):
        yield _patch(graph, book, results).remove_unused(*old)


def _effort(recipes: list[Recipe]) -> tuple[int, int]:
    """The nodes, and then those that measure an inner tensor."""
    inner = [value for recipe in recipes if (value := recipe.measured_inner_tensor) is not None]
    return len(recipes) + len({node for value in inner for node in run_only_for_shape(value)}), len(inner)


def _plan(graph: Graph, old: dict[Node, None], slices_shapes: bool) -> tuple[Cookbook, dict[Value, Ingredient]]:
    """A recipe for each value that the old nodes hand to the rest of the graph."""
    book = Cookbook(graph, slices_shapes)
    for value in _values_at_entry(graph):
        book.offer(value)
    recipes: dict[Value | None, Recipe | Value] = {}
    results: dict[Value, Ingredient] = {}
    for node in graph.nodes:
        if node not in old:
            for value in node.outputs:
                book.offer(value)
            continue
        value = node.output
        recipe = recipes[value] = book.best(node, tuple(recipes.get(each, each) for each in node.inputs))
        if any(reader not in old for reader, _ in value.uses):
            results[value] = book.choose(recipe)
    return book, results


def _patch(graph: Graph, book: Cookbook, results: dict[Value, Ingredient]) -> Patch:
    patch = Patch(graph)
    made: dict[Recipe, Value] = {}
    for recipe in book.chosen:
        inputs = [made[each] if isinstance(each, Recipe) else each for each in recipe.inputs]
        if recipe.original is None:
            made[recipe] = patch.op(recipe.op, *inputs, **recipe.attributes)
        else:
            made[recipe] = patch.copy(recipe.original, inputs).output
        made[recipe].data = recipe.key.data
        patch.claim_shape(made[recipe], recipe.key.shape)
    for value, result in results.items():
        assert isinstance(result, Recipe | Value)
        patch.replace(value, made[result] if isinstance(result, Recipe) else result)
    return patch
