"""Check the default pipeline on random graphs: `python -m tests.fuzz --graphs 20000 --seed 0`."""

import sys

import click
import onnx

from tests import harness
from tests.fuzz.campaign import run_campaign
from tests.fuzz.checks import judge
from tests.fuzz.generator import generate


@click.command(help=__doc__)
@click.option("--graphs", default=1000, help="How many valid graphs to check.")
@click.option("--seed", default=0)
@click.option("--show", metavar="CASE", help="Print one case before and after, and the rules that its fault needs.")
def main(graphs, seed, show):
    if show:
        explain(generate(show))
        return
    tally = run_campaign(graphs, seed)
    print(f"{tally.graphs} graphs, {len(tally.faults)} faults, {len(tally.fired)} rules fired")
    print(
        f"Not counted: {tally.discarded} invalid draws, and {len(tally.unstable)} that rounding alone changes",
        *tally.unstable,
    )
    print("Rules that never fired:", ", ".join(tally.silent_rules) or "none")
    sys.exit(bool(tally.faults))


def explain(case):
    verdict = judge(case)
    print(onnx.printer.to_text(case.model), verdict, sep="\n")
    print("Passes without:", [rule for rule in dict.fromkeys(verdict.fired) if not judge(case, [rule]).fault])
    print(onnx.printer.to_text(harness.rewrite(case.model, None).model))


if __name__ == "__main__":
    main()
