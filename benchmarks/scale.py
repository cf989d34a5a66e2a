"""How time grows with nodes, and memory with weights, on generated models. python -m benchmarks.scale"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from benchmarks.measure import OPT, measure, print_table

_node = helper.make_node


def _tensor(name: str, shape: Sequence[int] = (2, 8)) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _model(
    nodes: list[NodeProto],
    inputs: list[onnx.ValueInfoProto],
    output: onnx.ValueInfoProto,
    weights: Sequence[TensorProto] = (),
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "generated", inputs, [output], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def deep_chain(count: int) -> onnx.ModelProto:
    """Three nodes in every five can go."""
    ops = ("Sin", "Identity", "Transpose", "Transpose", "Cos")
    nodes = [_node(ops[i % 5], [f"v{i}"], [f"v{i + 1}"]) for i in range(count)]
    return _model(nodes, [_tensor("v0")], _tensor(f"v{count}"))


def wide_fan_out(count: int) -> onnx.ModelProto:
    """One value with thousands of readers, half of them duplicates, and one node that reads them all."""
    weights = [numpy_helper.from_array(np.array(i // 2 + 2, np.float32), f"w{i}") for i in range(count // 2)]
    nodes = [_node("Mul", ["x", f"w{i}"], [f"m{i}"]) for i in range(count // 2)]
    nodes += [_node("Sin", [f"m{i}"], [f"s{i}"]) for i in range(count // 2)]
    nodes.append(_node("Concat", [f"s{i}" for i in range(count // 2)], ["y"], axis=0))
    return _model(nodes, [_tensor("x")], _tensor("y", (count, 8)), weights)


def many_subgraphs(count: int) -> onnx.ModelProto:
    """A chain of If nodes whose branches capture the previous result."""

    def branch(op: str, i: int) -> onnx.GraphProto:
        nodes = [_node("Identity", [f"v{i}"], [f"{op}{i}_in"]), _node(op, [f"{op}{i}_in"], [f"{op}{i}"])]
        return helper.make_graph(nodes, f"{op}{i}", [], [_tensor(f"{op}{i}")])

    nodes = [
        _node("If", ["c"], [f"v{i + 1}"], then_branch=branch("Sin", i), else_branch=branch("Cos", i))
        for i in range(count // 5)
    ]
    return _model(
        nodes, [_tensor("v0"), helper.make_tensor_value_info("c", TensorProto.BOOL, [])], _tensor(f"v{count // 5}")
    )


def write_heavy_model(path: Path, gigabytes: float) -> None:
    """A Conv and pool that `split-conv-pool` rewrites, before a stack of 64 MiB matrices in external data."""
    rng, width = np.random.default_rng(0), 4096
    weights = [numpy_helper.from_array(rng.standard_normal((256, 16, 3, 3), np.float32), "filters")]
    nodes = [
        _node("Conv", ["x", "filters"], ["conv"], pads=[1] * 4),
        _node("MaxPool", ["conv"], ["pool"], kernel_shape=[14, 14], strides=[14, 14]),
        _node("Flatten", ["pool"], ["v0"]),
    ]
    layers = int(gigabytes * 1e9 / (4 * width**2)) + 1
    matrix = rng.standard_normal((width, width), np.float32) / width**0.5
    with path.with_suffix(".data").open("wb") as data:
        for i in range(layers):
            weights.append(
                TensorProto(
                    name=f"w{i}", data_type=TensorProto.FLOAT, dims=matrix.shape, data_location=TensorProto.EXTERNAL
                )
            )
            for key, value in (
                ("location", path.with_suffix(".data").name),
                ("offset", data.tell()),
                ("length", matrix.nbytes),
            ):
                weights[-1].external_data.add(key=key, value=str(value))
            np.roll(matrix, i, 0).tofile(data)
            nodes.append(_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]))
    onnx.save(_model(nodes, [_tensor("x", (1, 16, 56, 56))], _tensor(f"v{layers}", (1, width)), weights), path)


def _graph_row(build: Callable[[int], onnx.ModelProto], path: Path) -> list[str]:
    seconds = []
    for count in (10_000, 100_000):
        onnx.save(build(count), path)
        run = min(measure([OPT, path, "--no-verify"]) for _ in range(2))
        seconds.append(float("nan") if run.exit_code else run.seconds)
    return [build.__name__.replace("_", " "), *(f"{each:.2f}" for each in seconds), f"{seconds[1] / seconds[0]:.1f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5, help="size of the heavy model; needs twice that on disk")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        rows = (_graph_row(build, path) for build in (deep_chain, wide_fan_out, many_subgraphs))
        print_table(["Seconds with `--no-verify`", "10,000 nodes", "100,000 nodes", "Ratio"], rows)
        write_heavy_model(path, options.gigabytes)
        flag_sets = (["-p", "split-conv-pool", "--no-verify"], ["-p", "split-conv-pool"], ["--no-verify"], [])
        heavy = []
        for flags in flag_sets:
            run = measure([OPT, path, *flags])
            heavy.append(
                [f"`opt {' '.join(['MODEL', *flags])}`", f"{run.seconds:.1f}", f"{run.peak_mib:.0f}", run.exit_code]
            )
            for output in Path(scratch).glob("*.opt.*"):
                output.unlink()
        print_table([f"A model of {options.gigabytes:g} GB", "Seconds", "Peak MiB", "Exit"], heavy)


if __name__ == "__main__":
    main()
