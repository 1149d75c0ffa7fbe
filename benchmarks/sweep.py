"""Times kernels in many forced configurations, to calibrate the cost model. Needs a GPU and PyTorch.

    python -m benchmarks.sweep jobs.py --out timings.jsonl --time-limit 60
    python -m benchmarks.sweep jobs.py --plan        counts the timings and the binaries; needs no GPU
    python -m benchmarks.sweep jobs.py --compile     and compiles them, to show what is refused

A file of jobs defines JOBS, a list of dicts with the fields of `Job` in sweeping/jobs.py:

    from benchmarks.drawn import gemms
    TILES = [{0: {"@m": 128, "@n": n, "@k": 64, "warps": 8}} for n in (128, 256)]
    JOBS = [shape.job(choices=[None, *TILES], any_size=True) for shape in gemms(seed=1)]

Each line of the results is JSON, for one job and choice: `seconds` for a call, `peer_seconds` (the latest of
the peer, or else of the default configuration), `registers` and the like, and any `problem`. A wrong answer
has both seconds and a problem. Lines whose choice is "peer" hold each timing of the peer.
"""

from __future__ import annotations

import argparse
import collections
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.ahead import Ahead, describe
from benchmarks.sweeping.jobs import Plan
from benchmarks.sweeping.progress import Progress
from tilec.runtime import driver

COMPILE_SECONDS = 30  # for one binary


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="+", help="Python files that define JOBS; earlier jobs go first")
    parser.add_argument("--out", type=Path, default=Path("sweep.jsonl"), metavar="PATH")
    parser.add_argument("--time-limit", type=float, default=600, metavar="SECONDS", help="for all of it")
    parser.add_argument("--rest", type=float, default=0.3, help="pauses, over the GPU's time (default 0.3)")
    parser.add_argument("--plan", action="store_true", help="only count what there is to do")
    parser.add_argument("--compile", action="store_true", help="only compile")
    return parser.parse_args()


def supervise(progress: Progress, ahead: Ahead, rest: float, deadline: float) -> None:
    """Each process that times is a fork of this one, which has imported PyTorch but never starts CUDA."""
    from benchmarks.sweeping.timer import Timer

    def work(last_words: Connection) -> None:
        try:
            Timer(progress, ahead, rest).run()
        except Exception as error:
            last_words.send(describe(error))
            if progress.running.value < 0:
                traceback.print_exc()
            os._exit(1)  # the destructors of a lost context would only fail again

    context = multiprocessing.get_context("fork")
    while not all(progress.done) and time.monotonic() < deadline:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(sender,), daemon=True)
        child.start()
        child.join(deadline - time.monotonic())
        if child.exitcode in (None, 0):
            child.kill()
            return
        problem = "it hangs" if child.exitcode == -signal.SIGALRM else f"the process died ({child.exitcode})"
        if not progress.blame(receiver.recv() if receiver.poll() else problem):
            return


def summary(path: Path, progress: Progress) -> str:
    lines = [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
    timed = sum("seconds" in line and "problem" not in line and line["choice"] != "peer" for line in lines)
    examples = {}
    counts = collections.Counter[str]()
    for line in lines:
        if problem := line.get("problem"):
            kind = "wrong" if problem.startswith("wrong") else "FATAL " * line.get("fatal", 0) + problem[:100]
            counts[kind] += 1
            examples.setdefault(kind, f"job {line['job']}, {line['kernel']}, {line.get('choice')}")
    report = [f"{count:>6} {kind} (first: {examples[kind]})" for kind, count in counts.most_common(20)]
    left = len(progress.done) - sum(progress.done)
    return "\n".join([*report, f"{timed} timed, {counts.total()} problems, {left} not reached"])


def main() -> int:
    start, options = time.monotonic(), _options()
    if not (options.plan or options.compile) and (reason := driver.why_no_gpu()):
        sys.exit(f"error: a sweep needs a GPU, but {reason}")
    warnings.simplefilter("ignore")
    plan = Plan(
        [job for file in options.jobs for job in runpy.run_path(file)["JOBS"]], driver.default_target()
    )
    print(f"{len(plan.by_job)} jobs, {len(plan.trials)} timings, {len(plan.compiles)} binaries", flush=True)
    for refused in plan.refused:
        print(f"job {refused['job']}, {refused['kernel']}: {refused['problem']}")
    if options.plan:
        return int(bool(plan.refused))
    progress = Progress(plan, options.out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ahead = Ahead(plan.compiles, Path(folder), COMPILE_SECONDS)
        if options.compile:
            for trial in plan.trials:
                result = ahead.result(trial.binary)
                progress.record(trial, **{"problem": result} if isinstance(result, str) else {})
        else:
            supervise(progress, ahead, options.rest, start + options.time_limit)
        compiled = len(ahead.finished())
    print(f"{summary(options.out, progress)}; {compiled} compiles; {time.monotonic() - start:.0f} s in all")
    return int(not all(progress.done))


if __name__ == "__main__":
    sys.exit(main())
