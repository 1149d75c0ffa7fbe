"""Checks the example kernels on the GPU, then times each beside its peer.

    pip install . torch matplotlib                    PyTorch with CUDA, which brings Triton
    python benchmarks/run.py                          every row but those of `tuned`
    python benchmarks/run.py gemm rows-softmax        the rows whose names start so
    python benchmarks/run.py '*causal' 'gemm-4096$'   `*` is any text, `$` the end of a name
    python benchmarks/run.py --skip window compile    all but the rows that wait for a peer's compiler
    python benchmarks/run.py drawn --seed 7 --quick   shapes drawn from that seed, in short bursts
    python benchmarks/run.py tuned --seed 7 --quick   20 drawn GEMMs, each beside what the tuner finds
    python benchmarks/run.py --against ../release     beside what another checkout compiles, not the peers
    python benchmarks/run.py --peers --json results.json
    python benchmarks/plot.py results.json plot.svg   the plot, and the tables in Markdown

A ratio above 1 means that tilec is faster. The exit status is 1 if a row fails or gives a wrong answer.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

try:
    import torch
except ImportError:
    sys.exit("error: the benchmarks need PyTorch with CUDA: pip install torch")

from benchmarks import report, table
from benchmarks.attention import WINDOW
from benchmarks.case import Data, Rows
from benchmarks.compiling import Binaries
from benchmarks.isolation import Result, measure_apart
from benchmarks.measuring import measure
from benchmarks.timing import FULL, QUICK
from tilec.cli.output import write_output
from tilec.runtime import driver

NOTABLE_LOSS = 0.98  # against another checkout


def _options() -> tuple[argparse.Namespace, Sequence[table.Group], Rows]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help="how the names of the rows to run start")
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROWS", help="leave these rows out")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--peers", action="store_true", help="also time Triton and torch.compile")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results there")
    parser.add_argument(
        "--patience", type=float, default=90, metavar="SECONDS", help="for one row (default 90)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the drawn shapes (default 0)")
    parser.add_argument("--count", type=int, help="shapes in each drawn suite (default 20, 100 and 60)")
    parser.add_argument("--quick", action="store_true", help="short bursts, and no peer that must compile")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="another checkout, as the peer")
    parser.add_argument("--estimates", action="store_true", help="also ask `explain` how long each takes")
    options = parser.parse_args()
    if options.peers and (options.quick or options.against):
        parser.error("--peers goes with neither --quick nor --against")
    if options.against and not (options.against / "tilec").is_dir():
        parser.error(f"{options.against} is no checkout of tilec")
    groups = (*table.drawn_groups(options.seed, options.count), *table.GROUPS)
    rows = {name: row for group in groups for name, row in group.rows.items()}
    for pattern in (*options.rows, *options.skip):
        if not table.rows_matching([pattern], rows):
            parser.error(f"no row starts with {pattern!r}; --list names them")
    skipped = table.rows_matching(options.skip, rows)
    skipped += table.COMPILE if options.against else table.COMPILE | WINDOW if options.quick else ()
    if options.against or not options.rows:  # each takes a whole search
        skipped += table.rows_matching([table.TUNED], rows)
    names = table.rows_matching(options.rows or [""], rows)
    return options, groups, {name: rows[name] for name in names if name not in skipped}


def _machine() -> str:
    """Without starting CUDA, as asking PyTorch could, so that this process can still fork."""
    wheels = {"nvidia-cudnn-cu12": "cuDNN", "nvidia-cudnn-cu13": "cuDNN", "triton": "Triton"}
    found = [
        f"{wheels[name]} {wheel.version}" for name in wheels for wheel in metadata.distributions(name=name)
    ]
    return ", ".join([driver.device().name, f"PyTorch {torch.__version__}", *found])


def _measure_all(
    options: argparse.Namespace, groups: Sequence[table.Group], rows: Rows, binaries: Binaries
) -> dict[str, Result]:
    machine, pace = _machine(), QUICK if options.quick else FULL
    print(f"{machine}; seed {options.seed}", report.heading(options.peers), sep="\n", flush=True)
    results: dict[str, Result] = {}
    measure_row = functools.partial(
        measure, rows=rows, data=Data(), binaries=binaries, with_others=options.peers, pace=pace
    )
    for name, result in measure_apart(measure_row, list(rows), options.patience, "fork"):
        results[name] = result
        print(report.row_line(name, result, options.peers), flush=True)
        if options.json:  # after each row, so that a run which is cut short leaves what it has
            data = {"machine": machine, "seed": options.seed, "quick": options.quick}
            data |= {"groups": report.summaries(results, groups), "rows": results}
            write_output(options.json, json.dumps(data, indent=2).encode() + b"\n")
    return results


def main() -> int:
    options, groups, rows = _options()
    if options.list:
        print(*rows, sep="\n")
        return 0
    if reason := driver.why_no_gpu() or (not torch.version.cuda and "this PyTorch has no CUDA"):
        print(f"error: the benchmarks need a GPU, but {reason}", file=sys.stderr)
        return 1

    start, blank, target = time.perf_counter(), Data("cpu", blank=True), driver.default_target()
    if options.against:  # the targets are for the peers
        groups = [table.Group(group.title, group.rows, NOTABLE_LOSS) for group in groups]
    elif options.quick:
        groups = [table.Group(group.title, group.rows) if group.compiles else group for group in groups]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        binaries = Binaries(
            rows, blank, target, Path(folder), options.patience, options.against, options.estimates
        )
        results = _measure_all(options, groups, rows, binaries)
    summaries = report.summaries(results, groups)
    print("", report.SUMMARY_HEADING, *map(report.summary_line, summaries), sep="\n")
    if options.estimates:
        print(report.estimates_line(results))
    print(f"{time.perf_counter() - start:.0f} s in all")
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
