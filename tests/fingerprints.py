"""Hashes the PTX and the plan of many compiles, to show which of them a change touches.

    python -m tests.fingerprints --jobs 2 > before.txt
    python -m tests.fingerprints --jobs 2 --against before.txt

It compiles every example for every target, the benchmarks' rows if PyTorch is installed, and fixed seeds of
each of the fuzzer's generators.
"""

import hashlib
import importlib.util
import multiprocessing
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path

import click

import tilec
from tests.fuzz import compositions, inexact, programs, scaled
from tests.fuzz.dice import Dice
from tilec.hardware.targets import TARGETS

ROOT = Path(__file__).resolve().parent.parent
SEEDS = {programs.generate: 60, compositions.compose: 40, inexact.generate: 40, scaled.scale: 10}


def _example(path, name, target):
    return tilec.load(path)[name].using(tuning=False).compile(target=target)


def _benchmark(name):
    from benchmarks.case import Data
    from benchmarks.table import ROWS

    case = ROWS[name](Data("cpu", blank=True))
    kernel = case.kernel.using(target=case.kernel.options.target or "sm_90a")
    return kernel.compile(*case.arguments, **case.keywords)


def _fuzzed(generate, seed):
    case = generate(Dice.seeded(seed))
    kernel = tilec.loads(case.source, "fuzzed.tile").fuzzed.using(
        target=case.target, pipeline=case.pipeline()
    )
    return kernel.compile(**case.numbers, **{x.name: x.allocate(case.seed)[1] for x in case.tensors})


def compiles():
    """By name, a function that makes each."""
    found = {}
    for path in sorted((ROOT / "examples").rglob("*.tile")):
        for name in tilec.load(path):
            for target in TARGETS:
                found[f"{path.relative_to(ROOT)}:{name}:{target}"] = partial(_example, path, name, target)
    if importlib.util.find_spec("torch"):
        from benchmarks.table import COMPILE, ROWS

        found |= {f"benchmarks:{name}": partial(_benchmark, name) for name in ROWS if name not in COMPILE}
    for generate, count in SEEDS.items():
        kind = generate.__module__.split(".")[2]
        found |= {f"fuzz:{kind}:{seed}": partial(_fuzzed, generate, seed) for seed in range(count)}
    return found


def fingerprint(compile):
    """Of the PTX and of the plan, or of the refusal. Where the checkout lies does not count."""
    with warnings.catch_warnings(action="ignore", category=tilec.TileWarning):
        try:
            built = compile()
            parts = built.ptx, repr(built.steps)
        except tilec.Error as error:
            parts = error.kind, error.message
    return " ".join(hashlib.sha256(x.replace(str(ROOT), "").encode()).hexdigest()[:16] for x in parts)


@click.command()
@click.argument("pattern", default="")
@click.option("--against", type=click.File(), help="An earlier output; print only what differs from it.")
@click.option("--every", type=click.IntRange(min=1), default=1, help="Take one in so many, for a quick look.")
@click.option("--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Worker processes.")
def main(pattern, against, every, jobs):
    """Hash the compiles whose names match the regular expression PATTERN."""
    os.environ["TILEC_CACHE_BYTES"] = "0"
    chosen = [item for item in compiles().items() if re.search(pattern, item[0])][::every]
    before, changed = set(against.read().splitlines()) if against else set(), 0
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for (name, _), hashes in zip(chosen, pool.imap(fingerprint, [compile for _, compile in chosen])):
            if (line := f"{name} {hashes}") not in before:
                print(line, flush=True)
                changed += 1
    if against:
        print(f"{changed} of {len(chosen)} differ")
        sys.exit(bool(changed))


if __name__ == "__main__":
    main()
