"""Times a forward and a backward pass together: plain calls under autograd, beside each row's peer.

    python benchmarks/gradients.py                     every row
    python benchmarks/gradients.py attention rows      the rows whose names start so
    python benchmarks/gradients.py --quick             short bursts, and no peer that must compile
    python benchmarks/gradients.py --launches matmul   also the time of each launch

The gated delta rule's peer is the package `fla-core`. Each row's gradients are first checked against its
peer's. A ratio above 1 means that tilec is faster. "Kept" is the MB that autograd holds between the passes,
inputs aside.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.ahead import Ahead
from benchmarks.case import Data, Function, wrong_elements
from benchmarks.isolation import Result, measure_apart
from benchmarks.table import rows_matching
from benchmarks.timing import FULL, QUICK, median_seconds
from benchmarks.training import Step, steps
from tilec.api.derived import Request, derived_kernels
from tilec.api.kernel import Kernel
from tilec.runtime import driver

_TOLERANCE = 0.03  # of a whole gradient's relative error: both sides round to 16 bits


def _compile(row: Callable[[Data], Step]) -> None:
    """Fills the disk cache with what a call under autograd runs."""
    torch.set_num_threads(1)
    step = row(Data("cpu", blank=True))
    call = step.kernel.classify(step.arguments, step.keywords)
    floats = [p for p in call.instance.signature.parameters if hasattr(p, "access") and p.dtype.is_float]
    wrt, outputs = (tuple(p.name for p in floats if getattr(p, "access", "") == way) for way in ("in", "out"))
    sizes = {name: call.sizes[name] for name in call.instance.signature.sizes}
    for of, side in ((None, 0), (outputs[:1] if len(outputs) > 1 else None, 1)):
        request = Request(call.instance.constants, wrt, of, step.kernel.options.unordered, is_generic=False)
        Kernel(derived_kernels(step.kernel.kernel_cache, request)[side], step.kernel.options).compile(**sizes)
    step.kernel.compile(*step.arguments, **step.keywords)


def _recorded(
    function: Function, arguments: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The first result, and the leaves."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
    results = function(*leaves)
    return results[0] if isinstance(results, tuple) else results, [x for x in leaves if x.requires_grad]


def gradients(function: Function, dy: torch.Tensor, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y, leaves = _recorded(function, arguments)
    return torch.autograd.grad(y, leaves, dy.to(y.dtype))


def _kept_megabytes(function: Function, arguments: Sequence[torch.Tensor]) -> float:
    kept: dict[int, int] = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        _recorded(function, arguments)
    return sum(size for at, size in kept.items() if at not in {x.data_ptr() for x in arguments}) / 1e6


def _launches(run: Callable[[], object]) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    return ", ".join(f"{event.name[:40]} {event.device_time:.0f}" for event in events)


def _measure(
    name: str, rows: dict[str, Callable[[Data], Step]], ahead: Ahead, options: argparse.Namespace
) -> Result:
    step = rows[name](Data())
    if isinstance(problem := ahead.result(list(rows).index(name)), str):
        return {"error": problem}
    has_peer = not (options.quick and step.compiles)
    peer = step.make_peer() if has_peer else step.plain
    dy = torch.randn_like(_recorded(step.ours, step.arguments)[0])
    got, expected = (gradients(function, dy, *step.arguments) for function in (step.ours, peer))
    if problem := wrong_elements(got, expected, _TOLERANCE):
        return {"error": problem}
    del got, expected
    timed = [step.ours, peer] if has_peer or step.is_plain_a_peer else [step.ours]
    if step.backward_alone:
        graphs = [_recorded(function, step.arguments) for function in timed]
        runs = [functools.partial(torch.autograd.grad, *graph, dy, retain_graph=True) for graph in graphs]
    else:
        runs = [functools.partial(gradients, function, dy, *step.arguments) for function in timed]
    seconds = median_seconds(runs, [()], not step.backward_alone, True, QUICK if options.quick else FULL)
    return {
        "microseconds": [x * 1e6 for x in seconds],
        "kept": [_kept_megabytes(function, step.arguments) for function in timed],
        "peer": step.peer_name if has_peer else "eager PyTorch" * step.is_plain_a_peer,
        "launches": _launches(runs[0]) if options.launches else "",
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help="how the names of the rows to run start")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn widths (default 0)")
    parser.add_argument("--count", type=int, default=24, help="of the drawn widths (default 24)")
    parser.add_argument("--quick", action="store_true", help="short bursts, and no peer that must compile")
    parser.add_argument("--launches", action="store_true", help="name our launches, with their microseconds")
    options = parser.parse_args()
    known = steps(options.seed, options.count)
    if not (rows := {name: known[name] for name in rows_matching(options.rows or [""], known)}):
        parser.error(f"the rows are {', '.join(known)}")
    if reason := driver.why_no_gpu():
        parser.error(f"the benchmarks need a GPU, but {reason}")
    print(
        f"{driver.device().name}\n{'row':40}{'µs':>9}{'peer':>9}{'ratio':>7}{'kept':>8}{'peer':>8}",
        flush=True,
    )
    ratios: dict[str, list[float]] = {}
    failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ahead = Ahead([functools.partial(_compile, row) for row in rows.values()], Path(folder), 90)
        measure = functools.partial(_measure, rows=rows, ahead=ahead, options=options)
        for name, result in measure_apart(measure, list(rows), 300, "fork"):
            if failure := result.get("error"):
                print(f"{name:40}{failure}", flush=True)
                failed = True
                continue
            (ours, theirs), kept = (
                [*result["microseconds"], float("nan")][:2],
                [*result["kept"], float("nan")],
            )
            ratios.setdefault(name.partition("-")[0], []).append(theirs / ours)
            figures = f"{ours:9.0f}{theirs:9.0f}{theirs / ours:7.2f}{kept[0]:8.1f}{kept[1]:8.1f}"
            print(
                f"{name:40}{figures}  {result['peer']}",
                *[f"\n    {result['launches']}"] * options.launches,
                flush=True,
            )
    for group, found in ratios.items():
        if len(found) > 1 and min(found) > 0:
            mean = statistics.geometric_mean(found)
            print(f"{group}: a geometric mean of {mean:.2f}, at worst {min(found):.2f}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
