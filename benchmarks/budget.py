"""Measure `--memory-budget`: `python -m benchmarks.budget FOLDER [MODEL]... [--plot docs/memory-budget.svg]`."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import click
from onnx import ModelProto

from benchmarks.budget_models import mobilenet_v2, pyramid_detector
from benchmarks.budget_plot import Point, draw
from benchmarks.budget_runtime import measure_costs
from benchmarks.measure import MIB, print_table
from optimizer import optimize
from optimizer.io.load import load_model
from optimizer.pipeline import build_pipeline, load_target
from optimizer.rewrite.driver import Rewriter
from optimizer.runtime.child import Runtime

_IMAGE = "1x3x1024x1024"
_CASES = {
    "fsrcnn_x2": ("1x1x1080x1920", 16),
    "vgg16_features": (_IMAGE, 8),
    "resnet50_ts": (_IMAGE, 8),
    "mobilenet_v2": (_IMAGE, 8),
    "unet": (_IMAGE, 4),
    "tiny_yolov2": (_IMAGE, 4),
    "inception_dense": (_IMAGE, 4),
    "pyramid_detector": (_IMAGE, 4),
    "whisper_enc_ts": ("1x80x3000", 4),
    "ppocr4_det": ("1x3x1280x1280", 0),
}
"""The input's shape, and by what factor the budget is below the untiled arena; 0 asks for the least."""
_BUILT_HERE = {"mobilenet_v2": mobilenet_v2, "pyramid_detector": pyramid_detector}
_PLOTTED = ("mobilenet_v2", "tiny_yolov2", "inception_dense", "whisper_enc_ts")


class Variant(NamedTuple):
    path: Path
    report: dict[str, Any]
    arena: int

    def figure(self, name: str) -> int:
        return int(self.report["after"][name])


def write_variant(source: Path | ModelProto, path: Path, **settings: Any) -> Variant:
    result = optimize(source, plan=True, **settings)
    result.save(path)
    assert result.plan is not None
    return Variant(path, result.report, result.plan["peak_bytes"])


def budget_for(untiled: Variant, factor: int) -> str:
    return str(untiled.arena // factor) if factor else "min"


def search_seconds(path: Path, budget: str) -> float:
    """The CPU time of the whole pass: reordering, search, trials with the planner, and the rewrite."""
    target = load_target("cpu")
    pipeline = build_pipeline(target, [f"fit-memory:budget={budget}"])
    rewriter = Rewriter(load_model(path), target, Runtime())
    start = time.process_time()
    pipeline.run(rewriter)
    return time.process_time() - start


def change(before: int, after: int) -> str:
    return f"{before / MIB:.0f} → {after / MIB:.1f} ({before / max(after, 1):.1f}x)"


def plan_row(untiled: Variant, tiled: Variant, factor: int) -> list[str]:
    return [
        f"1/{factor}" if factor else "min",
        change(untiled.arena, tiled.arena),
        f"{tiled.figure('macs') / untiled.figure('macs') - 1:+.1%}",
        f"{untiled.figure('nodes')} → {tiled.figure('nodes')}",
        tiled.report["verification"]["verdict"],
        f"{search_seconds(untiled.path, budget_for(untiled, factor)):.1f}",
    ]


def runtime_row(untiled: Variant, tiled: Variant, rounds: int, one_thread: bool) -> list[str]:
    (memory_before, before), (memory_after, after) = measure_costs([untiled.path, tiled.path], rounds, one_thread)
    memory = zip(memory_before, memory_after, strict=True)
    return [*(change(*pair) for pair in memory), f"{before * 1000:.0f} → {after * 1000:.0f} ({after / before:.2f})"]


def curve(untiled: Variant, scratch: Path, rounds: int, one_thread: bool) -> list[Point]:
    least = write_variant(untiled.path, scratch / "least.onnx", memory_budget="min", verify=False)
    factors = [factor for factor in (2, 4, 8, 16) if untiled.arena // factor > least.arena]
    between = [
        write_variant(untiled.path, scratch / f"{factor}.onnx", memory_budget=budget_for(untiled, factor), verify=False)
        for factor in factors
    ]
    variants = sorted([untiled, *between, least], key=lambda variant: -variant.arena)
    seconds = [cost.seconds for cost in measure_costs([variant.path for variant in variants], rounds, one_thread)]
    return [Point(each.arena / MIB, own / seconds[0]) for each, own in zip(variants, seconds, strict=True)]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(_CASES)))
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True, help="Most timed runs of a model.")
@click.option("--one-thread", is_flag=True, help="Compare CPU time on one thread, for a busy machine.")
@click.option("--verify/--no-verify", default=True, show_default=True, help="Compare each tiled model's outputs.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw memory against latency, as SVG.")
def main(folder: Path, names: tuple[str, ...], rounds: int, one_thread: bool, verify: bool, plot: Path | None) -> None:
    plans, runs, curves = [], [], {}
    for name in names or _CASES:
        click.echo(name, err=True)
        shape, factor = _CASES[name]
        source = _BUILT_HERE[name]() if name in _BUILT_HERE else folder / f"{name}.onnx"
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            untiled = write_variant(source, scratch / "untiled.onnx", input_shapes=shape, verify=False)
            budget = budget_for(untiled, factor)
            tiled = write_variant(untiled.path, scratch / "tiled.onnx", memory_budget=budget, verify=verify)
            plans.append([name, shape, *plan_row(untiled, tiled, factor)])
            runs.append([name, *runtime_row(untiled, tiled, rounds, one_thread)])
            if plot and (names or name in _PLOTTED):
                curves[name] = curve(untiled, scratch, rounds, one_thread)
    print_table(["Model", "Input", "Budget", "Arena, MiB", "MACs", "Nodes", "Verification", "Search, s"], plans)
    print_table(["Model", "Session, MiB", "First run, MiB", "Three runs, MiB", "Latency, ms"], runs)
    if plot:
        plot.write_text(draw(curves))


if __name__ == "__main__":
    main()
