"""python -m tests.fuzz --programs 2000 --seed 0 --on sim"""

import os
import statistics
import sys
from collections import Counter
from functools import partial

import click

from tests.fuzz import inexact
from tests.fuzz.checking import check
from tests.fuzz.compositions import compose, decoder
from tests.fuzz.convolutions import convolution
from tests.fuzz.decoded import decode
from tests.fuzz.dice import Dice
from tests.fuzz.hints import hinted
from tests.fuzz.programs import forced, generate
from tests.fuzz.reducing import reduced
from tests.fuzz.rows import rows
from tests.fuzz.scaled import scale
from tests.fuzz.scans import scans
from tests.fuzz.smooth import smooth
from tests.fuzz.sorts import sorts
from tests.fuzz.spreading import spreading
from tests.fuzz.stencils import pixels, short_iterations, stencil
from tests.fuzz.tiles import tiles
from tests.fuzz.units import units
from tests.fuzz.workers import derived, outcomes, retargeted
from tilec.hardware.targets import TARGETS


@click.command()
@click.option("--programs", type=click.IntRange(min=1), default=100, show_default=True)
@click.option("--seed", default=0, show_default=True, help="The first program's; the others count on.")
@click.option(
    "--on",
    "backend",
    type=click.Choice(["sim", "gpu", "fused", "printed", "ref"]),
    default="sim",
    show_default=True,
)
@click.option("--composed", "kind", flag_value="composed", help="Calls of small kernels, for `fuse-stages`.")
@click.option("--decoder", "kind", flag_value="decoder", help="Such calls with norms, slices and masks.")
@click.option("--decoded", "kind", flag_value="decoded", help="Products with packed integer weights.")
@click.option("--scaled", "kind", flag_value="scaled", help="Products of block-scaled fp4 and fp8.")
@click.option("--inexact", "kind", flag_value="inexact", help="Any floats, judged against the exact answer.")
@click.option("--forced", "kind", flag_value="forced", help="GEMMs in random legal configurations.")
@click.option(
    "--units", "kind", flag_value="units", help="GEMMs of f64, split f32, fp8 on sm_89, and Turing."
)
@click.option("--scans", "kind", flag_value="scans", help="Scans, folds and slices, in a block or spread.")
@click.option("--tiles", "kind", flag_value="tiles", help="Updates, bitcasts and tables on one tile.")
@click.option("--rows", "kind", flag_value="rows", help="Maps and reductions along rows of any alignment.")
@click.option("--pixels", "kind", flag_value="pixels", help="Tiles whose last axis is a pixel's channels.")
@click.option("--stencils", "kind", flag_value="stencils", help="Loads of one tensor at nearby positions.")
@click.option("--convolutions", "kind", flag_value="convolutions", help="Products of computed pixels.")
@click.option("--hinted", "kind", flag_value="hinted", help="Programs of several kinds, with random hints.")
@click.option("--short", "kind", flag_value="short", help="Grids of short or ragged iterations.")
@click.option("--sorts", "kind", flag_value="sorts", help="Sorts and top-k of every type and length.")
@click.option("--spreading", "kind", flag_value="spreading", help="Scatters, and chains of long reductions.")
@click.option("--grad", is_flag=True, help="Check gradients, by default of small smooth programs.")
@click.option("--target", type=click.Choice(list(TARGETS)), help="For every program, in place of its own.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Worker processes.")
@click.option("--timeout", default=120.0, show_default=True, help="Seconds for one program.")
@click.option("--brief", is_flag=True, help="One line for each failure, without its program.")
@click.option("--reduce", is_flag=True, help="Cut each failing program down before printing it.")
def main(programs, seed, backend, kind, grad, target, jobs, timeout, brief, reduce):
    """Compare random programs on `ref` with their PTX, or with their fused IR on `ref`."""
    generators = {
        "composed": compose,
        "tiles": tiles,
        "decoder": decoder,
        "scaled": scale,
        "decoded": decode,
        "inexact": inexact.generate,
        "forced": forced,
        "units": units,
        "rows": rows,
        "scans": scans,
        "sorts": sorts,
        "spreading": spreading,
        "stencils": stencil,
        "pixels": pixels,
        "convolutions": convolution,
        "hinted": hinted,
        "short": short_iterations,
    }
    make = partial(retargeted, generators.get(kind, smooth if grad else generate), target)
    make = partial(derived, make) if grad else make
    verdicts, features, decided = Counter(), Counter(), []
    for number, outcome in outcomes(range(seed, seed + programs), backend, jobs, timeout, make):
        verdicts[outcome.verdict] += 1
        features.update(outcome.features)
        decided += [outcome.decided] * (outcome.decided is not None)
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
    if decided:
        vague = sum(share < 0.1 for share in decided)
        print(f"decided: {statistics.mean(decided):.1%} of the results; under a tenth in {vague} programs")
    sys.exit(bool(verdicts["failed"] or verdicts["invalid"]))


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or the BLAS of each worker takes every core
    main()
