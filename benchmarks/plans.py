"""Measure memory plans on the corpus: `python -m benchmarks.plans COMMAND FOLDER`. `sizes` needs onnxsim."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
import onnx
from onnx import TensorProto, helper

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import count_nodes
from optimizer.edits.interface import set_input_shapes
from optimizer.errors import OptError
from optimizer.graph import Model
from optimizer.graph.proto.write import model_to_skeleton
from optimizer.io.load import build_model, load, load_model
from optimizer.memory.allocator import allocate
from optimizer.memory.plan import Plan
from optimizer.memory.plan_file import plan_to_json
from optimizer.memory.planner import plan_memory
from optimizer.ops.traits import RESHAPES
from optimizer.pipeline import build_pipeline, load_target
from optimizer.rewrite.driver import Rewriter
from optimizer.runtime.child import Runtime
from optimizer.targets import BUILT_IN, Target
from optimizer.verify.plans.execute import verify_plan


def prepare(path: Path, target: Target, runtime: Runtime, optimized: bool) -> Model:
    """The model with the input shapes of its sample inputs."""
    shapes = {name: array.shape for name, array in feeds(path.stem).items()}
    model = build_model(set_input_shapes(load(path).skeleton, shapes))
    if optimized:
        build_pipeline(target, None).run(Rewriter(model, target, runtime))
    return model


def corpus(folder: Path, names: Sequence[str]) -> list[Path]:
    paths = [path for path in sorted(folder.glob("*.onnx")) if not names or path.stem in names]
    if not paths:
        raise click.UsageError(f"{folder} holds no such models")
    return paths


@click.group()
def main() -> None:
    """Measure memory plans."""


def on_corpus(function: Callable[..., None]) -> click.Command:
    function = click.option("--as-is", is_flag=True, help="Plan the models without optimizing them.")(function)
    function = click.argument("names", nargs=-1)(function)
    return main.command()(click.argument("folder", type=click.Path(exists=True, path_type=Path))(function))


@on_corpus
def execute(folder: Path, names: Sequence[str], as_is: bool) -> None:
    """Plan each model under each target, and execute the plan."""
    failures = 0
    with Runtime() as runtime:
        for path in corpus(folder, names):
            cells = []
            for target in map(load_target, BUILT_IN):
                try:
                    model = prepare(path, target, runtime, not as_is)
                    plan = plan_memory(model, target)
                    verify_plan(model, plan, feeds(path.stem), runtime)
                    cells.append(f"{target.name} ok" + (f" ({len(plan.unplanned)} unplanned)" * bool(plan.unplanned)))
                except OptError as error:
                    failures += 1
                    cells.append(f"{target.name} FAILED: {error}")
            click.echo(f"{path.stem:<24}{', '.join(cells)}")
    if failures:
        raise click.ClickException(f"{failures} plans failed")


@on_corpus
def sizes(folder: Path, names: Sequence[str], as_is: bool) -> None:
    """Compare the cpu arena with its lower bound and, inputs and outputs included, with onnxsim's."""
    target = load_target("cpu")
    click.echo(f"{'model':<24}{'arena':>12}{'/ bound':>9}{'with I/O':>12}{'onnxsim':>12}{'ratio':>7}{'CPU s':>7}")
    with Runtime() as runtime:
        for path in corpus(folder, names):
            model = prepare(path, target, runtime, not as_is)
            started = time.process_time()
            plan = plan_memory(model, target)
            seconds = time.process_time() - started
            if plan.unplanned:
                click.echo(f"{path.stem:<24}{len(plan.unplanned)} tensors have no fixed size")
                continue
            ours, theirs = arena_as_onnxsim_counts(model, target), onnxsim_arena(model)
            click.echo(
                f"{path.stem:<24}{plan.peak_bytes:>12}{plan.peak_bytes / plan.lower_bound:>9.4f}"
                f"{ours:>12}{theirs:>12}{ours / theirs:>7.3f}{seconds:>7.2f}"
            )


def arena_as_onnxsim_counts(model: Model, target: Target) -> int:
    """Our buffers, unaligned, in one arena with the inputs and outputs."""
    plan = plan_memory(model, target._replace(memory=target.memory._replace(alignment=1)))
    return allocate([root.as_buffer() for root in plan.roots.values()]).size


def onnxsim_arena(model: Model) -> int:
    """onnxsim is told every shape, with one axis for scalars, which it would skip. Constants stay out, as in ours."""
    from onnxsim import plan_activation_memory  # type: ignore[import-not-found, unused-ignore]

    proto = model_to_skeleton(model).proto
    graph = proto.graph
    values = {value.name: value for value in model.graph.values()}
    for index in reversed(range(len(graph.node))):
        if graph.node[index].op_type == "Constant":
            constant = values[graph.node.pop(index).output[0]]
            graph.initializer.add(name=constant.name, data_type=constant.dtype, dims=constant.static_shape)
    infos = {v: helper.make_tensor_value_info(v.name, v.dtype, v.static_shape or [1]) for v in values.values()}
    del graph.value_info[:], graph.output[:], graph.input[:]
    graph.input.extend(infos[value] for value in model.graph.required_inputs)
    graph.value_info.extend(info for value, info in infos.items() if value.producer and not value.is_output)
    graph.output.extend(infos[value] for value in model.graph.outputs)
    plan = plan_activation_memory(proto, run_shape_inference=False)
    if plan.unplanned:
        raise click.ClickException(f"onnxsim left out '{plan.unplanned[0]}', so the arenas cannot be compared")
    return int(plan.arena_bytes)


@on_corpus
def copies(folder: Path, names: Sequence[str], as_is: bool) -> None:
    """Print the share of Concat, Slice and Reshape bytes that cldnn no longer copies, and why the rest is copied."""
    target = load_target("cldnn")
    with Runtime() as runtime:
        for path in corpus(folder, names or ("inception_dense", "light_densenet121", "unet")):
            plan = plan_memory(prepare(path, target, runtime, not as_is), target)
            click.echo(f"{path.stem:<24}{', '.join(shares(plan))}")
            for copy in plan.copies:
                click.echo(f"    {copy.node}: {copy.bytes} bytes, {copy.reason}")


def shares(plan: Plan) -> Iterator[str]:
    moved: Counter[str] = Counter()
    saved: Counter[str] = Counter()
    for edge in plan.views.all_edges():
        kind = "Reshape" if edge.node.op in RESHAPES else edge.node.op.replace("Split", "Slice")
        if kind in ("Concat", "Slice", "Reshape"):
            for key in ("all", kind):
                moved[key] += plan.views.copy_size(edge)
                saved[key] += 0 if edge in plan.views.copies else plan.views.copy_size(edge)
    return (f"{kind} {saved[kind] / size:.1%} of {size} bytes" for kind, size in moved.items())


@main.command()
@click.option("--nodes", type=click.IntRange(min=10), default=5000, show_default=True)
def speed(nodes: int) -> None:
    """Time the planning of a synthetic model of branching blocks."""
    model = load_model(branching_blocks(nodes // 10))
    for target in map(load_target, BUILT_IN):
        started = time.process_time()
        plan_to_json(plan_memory(model, target))
        click.echo(f"{target.name:<8}{count_nodes(model)} nodes{time.process_time() - started:>7.2f} CPU s")


def branching_blocks(count: int) -> onnx.ModelProto:
    nodes = []
    for block in range(count):
        x, y = f"x{block}", f"x{block + 1}"
        a, b, c, d, e, f, g, h, i, j = (f"{letter}{block}" for letter in "abcdefghij")
        nodes += [
            helper.make_node("Split", [x], [a, b], axis=1),
            helper.make_node("MaxPool", [a], [c], kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
            helper.make_node("Relu", [c], [d]),
            helper.make_node("Concat", [b] * (1 + block % 3), [e], axis=2),
            helper.make_node("ReduceMax", [e], [f], axes=[2]),
            helper.make_node("Mul", [b, f], [g]),
            helper.make_node("Concat", [d, g], [h], axis=1),
            helper.make_node("Softmax", [h], [i]),
            helper.make_node("Transpose", [i], [j], perm=[0, 1, 3, 2]),
            helper.make_node("Add", [j, x], [y]),
        ]
    ends = [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, (1, 32, 16, 16)) for index in (0, count)]
    graph = helper.make_graph(nodes, "blocks", ends[:1], ends[1:])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    main()
