"""Measure the static allocator on a folder of CSV instances with the columns `lower`, `upper` and `size`."""

import csv
import time
from pathlib import Path
from statistics import fmean

import click

from optimizer.memory.allocator import DEFAULT_STEPS, Buffer, allocate, find_overlap


def read_instance(path: Path) -> list[Buffer]:
    """Read one buffer per row; it is live over [lower, upper)."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [Buffer(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(min=0), default=DEFAULT_STEPS, show_default=True, help="Search budget.")
def main(folder: Path, steps: int) -> None:
    """Print the arena over the lower bound, and the CPU seconds taken, for each CSV instance in FOLDER."""
    paths = sorted(folder.glob("*.csv"))
    if not paths:
        raise click.UsageError(f"{folder} holds no .csv files")
    click.echo(f"{'instance':<12}{'buffers':>8}{'arena':>12}{'lower bound':>13}{'ratio':>8}{'CPU s':>8}")
    ratios, times = [], []
    for path in paths:
        try:
            buffers = read_instance(path)
            started = time.process_time()
            offsets, arena, bound = allocate(buffers, steps=steps)
        except KeyError as error:
            raise click.ClickException(f"{path} has no column {error}") from error
        except (TypeError, ValueError) as error:
            raise click.ClickException(f"{path} is not a valid instance: {error}") from error
        times.append(time.process_time() - started)
        if overlap := find_overlap(buffers, offsets):
            raise click.ClickException(f"{path}: buffers {overlap} overlap")
        ratios.append(arena / bound if bound else 1.0)
        click.echo(f"{path.stem:<12}{len(buffers):>8}{arena:>12}{bound:>13}{ratios[-1]:>8.3f}{times[-1]:>8.2f}")
    click.echo(f"{'mean':<45}{fmean(ratios):>8.3f}{fmean(times):>8.2f}")


if __name__ == "__main__":
    main()
