"""Checks the example kernels on the GPU, then times each beside its peer.

    pip install . torch matplotlib                    PyTorch with CUDA, which brings Triton
    python benchmarks/run.py                          every row
    python benchmarks/run.py gemm rows-softmax        the rows whose names start so
    python benchmarks/run.py '*causal' 'gemm-4096$'   `*` is any text, `$` the end of a name
    python benchmarks/run.py --skip window compile    all but the rows that wait for a peer's compiler
    python benchmarks/run.py --peers --json results.json
    python benchmarks/plot.py results.json plot.svg   the plot, and the tables in Markdown

A ratio above 1 means that tilec is faster. The exit status is 1 if a row fails or gives a wrong answer.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
import time
from importlib import metadata
from pathlib import Path

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

try:
    import torch
except ImportError:
    sys.exit("error: the benchmarks need PyTorch with CUDA: pip install torch")

from benchmarks import report
from benchmarks.case import Data
from benchmarks.compiling import compile_ahead
from benchmarks.isolation import Result, measure_apart
from benchmarks.measuring import measure
from benchmarks.table import ROWS, rows_matching
from tilec.cli.output import write_output
from tilec.runtime import driver


def _options() -> tuple[argparse.Namespace, list[str]]:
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
    options = parser.parse_args()
    for pattern in (*options.rows, *options.skip):
        if not rows_matching([pattern]):
            parser.error(f"no row starts with {pattern!r}; the rows are {', '.join(ROWS)}")
    skipped = rows_matching(options.skip)
    return options, [name for name in rows_matching(options.rows or [""]) if name not in skipped]


def _machine() -> str:
    triton = "".join(f", Triton {found.version}" for found in metadata.distributions(name="triton"))
    return (
        f"{driver.device().name}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}{triton}"
    )


def main() -> int:
    options, names = _options()
    if options.list:
        print(*names, sep="\n")
        return 0
    if reason := driver.why_no_gpu() or (not torch.cuda.is_available() and "this PyTorch has no CUDA"):
        print(f"error: the benchmarks need a GPU, but {reason}", file=sys.stderr)
        return 1

    start, machine = time.perf_counter(), _machine()
    binaries = compile_ahead(names, Data("cpu", blank=True), driver.default_target(), options.patience)
    print(f"{machine}; compiled {len(binaries)} of {len(names)} rows in {time.perf_counter() - start:.0f} s")
    print(report.heading(options.peers), flush=True)
    results: dict[str, Result] = {}
    measure_row = functools.partial(measure, data=Data(), binaries=binaries, with_others=options.peers)
    for name, result in measure_apart(measure_row, names, options.patience):
        results[name] = result
        print(report.row_line(name, result, options.peers), flush=True)
        if options.json:  # after each row, so that a run which is cut short leaves what it has
            data = {"machine": machine, "groups": report.summaries(results), "rows": results}
            write_output(options.json, json.dumps(data, indent=2).encode() + b"\n")
    print("", report.SUMMARY_HEADING, *map(report.summary_line, report.summaries(results)), sep="\n")
    print(f"{time.perf_counter() - start:.0f} s in all")
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
