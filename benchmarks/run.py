"""Checks the example kernels on the GPU, then times each beside its peer. Needs PyTorch with CUDA.

python benchmarks/run.py                          every row
python benchmarks/run.py matmul softmax-f32       the rows whose names start so
python benchmarks/run.py --json results.json
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

sys.path.insert(
    0, str(Path(__file__).resolve().parent.parent)
)  # measure this checkout, whatever is installed

try:
    import torch
except ImportError:
    sys.exit("error: the benchmarks need PyTorch with CUDA: ./dev pip install torch")

from benchmarks.rows import ROWS, Data, wrong_elements
from benchmarks.timing import median_seconds
from tilec.cli.output import write_output
from tilec.runtime import driver

Result = dict[str, Any]  # figures, or an "error"


def measure(name: str) -> Result:
    torch.manual_seed(0)
    case = ROWS[name](Data())
    if problem := wrong_elements(case):
        return {"error": problem}
    built = case.kernel.compile(*case.arguments, **case.keywords)
    our_seconds, peer_seconds = median_seconds([case.ours, case.peer])
    return {
        "unit": case.unit,
        "tilec": case.work / our_seconds,
        "peer": case.work / peer_seconds,
        "peer_name": case.peer_name,
        "ratio": peer_seconds / our_seconds,
        "microseconds": our_seconds * 1e6,
        "launches": len(built.launches),
        "registers": max(launch.registers for launch in built.launches),
        "spill_bytes": sum(launch.spill_bytes for launch in built.launches),
        "assembler_notes": list(built.assembler_notes),
    }


def _work(measure_row: Callable[[str], Result], names: Sequence[str], results: Connection) -> None:
    for name in names:
        try:
            result = measure_row(name)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        if "error" in result and _context_is_lost():
            results.send(result | {"fatal": True})
            return
        results.send(result)


def _context_is_lost() -> bool:
    try:
        torch.cuda.synchronize()
    except Exception:
        return True
    return False


def measure_apart(
    measure_row: Callable[[str], Result], names: Sequence[str], patience: float
) -> Iterator[tuple[str, Result]]:
    """Rows run in a child process. A new one takes over after a fault or a hang, which spoil a process."""
    context = multiprocessing.get_context("spawn")
    left = list(names)
    while left:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(measure_row, tuple(left), sender))
        child.start()
        sender.close()
        try:
            fatal = False
            while left and not fatal:
                result = _receive(receiver, patience)
                fatal = result.pop("fatal", False)
                yield left.pop(0), result
        finally:
            child.kill()
            child.join()


def _receive(receiver: Connection, patience: float) -> Result:
    try:
        return (
            receiver.recv()
            if receiver.poll(patience)
            else {"error": f"no end in {patience:g} s", "fatal": True}
        )
    except EOFError:
        return {"error": "the process died", "fatal": True}


HEADING = f"{'row':<23}{'tilec':>7}{'peer':>7}  {'unit':<9}{'ratio':>5}{'µs':>8}{'regs':>6}  against"


def table_line(name: str, result: Result) -> str:
    if "error" in result:
        return f"{name:<23}FAILED: {result['error']}"
    remarks = [result["peer_name"], *result["assembler_notes"]]
    remarks += [f"{result['launches']} launches"] * (result["launches"] > 1)
    remarks += [f"spills {result['spill_bytes']} bytes"] * (result["spill_bytes"] > 0)
    return (
        f"{name:<23}{result['tilec']:>7.0f}{result['peer']:>7.0f}  {result['unit']:<9}{result['ratio']:>5.2f}"
        f"{result['microseconds']:>8.0f}{result['registers']:>6}  {'; '.join(remarks)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results there")
    parser.add_argument(
        "--patience", type=float, default=60, metavar="SECONDS", help="for one row (default 60)"
    )
    options = parser.parse_args()
    for prefix in options.rows:
        if not any(name.startswith(prefix) for name in ROWS):
            parser.error(f"no row starts with {prefix!r}; the rows are {', '.join(ROWS)}")
    if reason := driver.why_no_gpu() or (not torch.cuda.is_available() and "this PyTorch has no CUDA"):
        print(f"error: the benchmarks need a GPU, but {reason}", file=sys.stderr)
        return 1
    machine = f"{driver.device().name}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(machine, HEADING, sep="\n", flush=True)
    names = [name for name in ROWS if name.startswith(tuple(options.rows) or "")]
    results = {}
    for name, result in measure_apart(measure, names, options.patience):
        results[name] = result
        print(table_line(name, result), flush=True)
    if options.json:
        write_output(
            options.json, json.dumps({"machine": machine, "rows": results}, indent=2).encode() + b"\n"
        )
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
