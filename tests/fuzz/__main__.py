"""python -m tests.fuzz --programs 2000 --seed 0 --on sim"""

import sys
from collections import Counter
from functools import partial

import click

from tests.fuzz.checking import check
from tests.fuzz.compositions import compose
from tests.fuzz.dice import Dice
from tests.fuzz.programs import generate
from tests.fuzz.reducing import reduced
from tests.fuzz.scaled import scale
from tests.fuzz.workers import outcomes, retargeted
from tilec.targets import TARGETS


@click.command()
@click.option("--programs", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--seed", default=0, show_default=True, help="The first program's; the others count on.")
@click.option("--on", "backend", type=click.Choice(["sim", "gpu", "fused"]), default="sim", show_default=True)
@click.option("--composed", "kind", flag_value="composed", help="Calls of small kernels, for `fuse-stages`.")
@click.option("--scaled", "kind", flag_value="scaled", help="Products of block-scaled fp4 and fp8.")
@click.option("--target", type=click.Choice(list(TARGETS)), help="For every program, in place of its own.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Worker processes.")
@click.option("--timeout", default=120.0, show_default=True, help="Seconds for one program.")
@click.option("--brief", is_flag=True, help="One line for each failure, without its program.")
@click.option("--reduce", is_flag=True, help="Cut each failing program down before printing it.")
def main(programs, seed, backend, kind, target, jobs, timeout, brief, reduce):
    """Compare random programs on `ref` with their PTX, or with their fused IR on `ref`."""
    make = partial(retargeted, {"composed": compose, "scaled": scale}.get(kind, generate), target)
    verdicts, features = Counter(), Counter()
    for number, outcome in outcomes(range(seed, seed + programs), backend, jobs, timeout, make):
        verdicts[outcome.verdict] += 1
        features.update(outcome.features)
        if verdicts.total() % 100 == 0:
            print(f"{verdicts.total()} of {programs} done", file=sys.stderr, flush=True)
        for remark in outcome.remarks:
            print(f"seed {number}: note: {remark}", flush=True)
        if outcome.verdict == "agreed":
            continue
        if brief or outcome.verdict == "refused":
            print(f"seed {number}: {outcome.verdict}: {outcome.detail.splitlines()[0]}", flush=True)
            continue
        case = make(Dice.seeded(number))
        if reduce and outcome.detail not in ("timed out", "the process died"):
            case = reduced(case, backend)
            outcome = check(case, backend)
        print(f"seed {number}: {outcome.verdict}: {outcome.detail}\n{case}", flush=True)
    counts = ", ".join(
        f"{verdicts[verdict]} {verdict}" for verdict in ("agreed", "refused", "invalid", "failed")
    )
    print(f"{programs} programs on {backend}: {counts}")
    print("agreed, and used: " + ", ".join(f"{word} {count}" for word, count in sorted(features.items())))
    sys.exit(bool(verdicts["failed"] or verdicts["invalid"]))


if __name__ == "__main__":
    main()
