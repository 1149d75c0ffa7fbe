"""Times the models of `models.py` under `torch.compile`, with tilec and with Inductor.

    pip install . torch transformers
    python benchmarks/torch_backend.py                      all models, both backends
    python benchmarks/torch_backend.py bert --kernels       one model, with the time of each kernel
    python benchmarks/torch_backend.py --backends tilec     without waiting for Inductor

`transformers` gives a compiled model's attention a mask tensor. The unmasked models get a causal flag or
nothing, which is the best case for PyTorch's attention.

Each pair of a model and a backend has a process of its own. They compile at once, and are timed in turn.
A ratio above 1 means that tilec is faster. The exit status is 1 if an answer is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import json
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Measure this checkout, whatever is installed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

import tilec.torch_backend  # noqa: F401 (registers the name)
from benchmarks.models import WORKLOADS
from tilec.runtime.launch.stopwatch import device_seconds, samples_in_turn

BACKENDS = ("tilec", "inductor")
ROUNDS, CALLS = 7, 4
REST_SECONDS = 0.06  # before each sample
ERROR_MARGIN = 1.5  # times the error of eager PyTorch in bf16, both against f32


class Subject:
    """One model under one backend."""

    def __init__(self, name: str, backend: str) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model, self.start = WORKLOADS[name]()
        for parameter in self.model.bfloat16().parameters():
            if parameter.ndim == 1:  # biases start as zeros and gains as ones, which would hide mistakes
                parameter.data += 0.05 * torch.randn_like(parameter)
        self.step = self.start(self.model, functools.partial(torch.compile, backend=backend, fullgraph=True))

    def check(self) -> dict[str, float]:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        got = self.step()
        torch.cuda.synchronize()
        figures = {
            "compile_seconds": time.perf_counter() - start,
            "peak_bytes": torch.cuda.max_memory_allocated(),
        }
        exact, eager = (
            self.start(model, lambda plain: plain)()
            for model in (copy.deepcopy(self.model).float(), self.model)
        )
        errors = [float((x - exact).norm() / exact.norm()) for x in (got, eager)]
        del got, exact, eager
        torch.cuda.empty_cache()  # the other processes need room too
        return figures | {"error": errors[0], "eager_error": errors[1]}

    def capture(self) -> None:
        self.step()  # a model that sets its own configuration in its first call is now compiled again
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def sample(self, captured: bool) -> tuple[float, float]:
        """Milliseconds for one of several calls in a row: on the GPU's clock, and until the call returns."""
        call = self.graph.replay if captured else self.step
        stream, on_host = torch.cuda.current_stream().cuda_stream, 0.0

        def burst() -> None:
            nonlocal on_host
            begun = time.perf_counter()
            for _ in range(CALLS):
                call()
            on_host = time.perf_counter() - begun

        call()  # keeps the GPU busy while the host gets ahead
        on_device = device_seconds(stream, burst)
        return 1000 * on_device / CALLS, 1000 * on_host / CALLS

    def profile(self) -> dict[str, tuple[int, float]]:
        """How often each kernel runs in one call, and its milliseconds in all."""
        profiler = torch.profiler
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            for _ in range(CALLS):
                self.step()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == profiler.DeviceType.CUDA]
        counts, totals, busy_until = Counter(event.name for event in events), Counter(), 0.0
        # A launch may start while the one before it ends, and then waits. That time is the earlier one's.
        for event in sorted(events, key=lambda event: event.time_range.start):
            totals[event.name] += max(0.0, event.time_range.end - max(event.time_range.start, busy_until))
            busy_until = max(busy_until, event.time_range.end)
        return {name: (counts[name] // CALLS, total / 1000 / CALLS) for name, total in totals.most_common()}


def _serve(name: str, backend: str, connection: Connection) -> None:
    subject = Subject(name, backend)
    connection.send(subject.check())
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(subject, method)(*arguments))


def _start(name: str, backend: str) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(name, backend, theirs)).start()
    theirs.close()  # so that a process which dies ends the wait for it
    return ours


def _ask(connection: Connection, *request: Any) -> Any:
    connection.send(request)
    return connection.recv()


def _time(connections: dict[str, Connection], results: dict[str, dict[str, Any]]) -> None:
    for connection in connections.values():
        _ask(connection, "capture")
    for captured, label in ((True, "graph"), (False, "call")):
        backends = sorted(connections)
        samplers = [functools.partial(_ask, connections[x], "sample", captured) for x in backends]
        for backend, pairs in zip(backends, samples_in_turn(samplers, ROUNDS, REST_SECONDS)):
            medians = map(statistics.median, zip(*pairs))
            results[backend] |= dict(zip((f"{label}_ms", f"{label}_host_ms"), medians))
    for backend, connection in connections.items():
        results[backend]["kernels"] = _ask(connection, "profile")


def _print(name: str, results: dict[str, dict[str, Any]], with_kernels: bool) -> None:
    print(f"\n{name}, bf16")
    print(f"{'':10}  calls ms  host ms  graph ms  launches  peak GB  first call s    error  eager's")
    for backend, result in results.items():
        launches = sum(count for count, _ in result["kernels"].values())
        print(
            f"{backend:10}{result['call_ms']:10.3f}{result['call_host_ms']:9.3f}{result['graph_ms']:10.3f}"
            f"{launches:10}{result['peak_bytes'] / 1e9:9.2f}{result['compile_seconds']:14.1f}"
            f"{result['error']:9.4f}{result['eager_error']:9.4f}"
        )
    if len(results) == len(BACKENDS):
        calls, graph = (results["inductor"][key] / results["tilec"][key] for key in ("call_ms", "graph_ms"))
        print(f"{'ratio':10}{calls:10.3f}{'':9}{graph:10.3f}")
    if "tilec" in results:
        times = {kernel: ms for kernel, (_, ms) in results["tilec"]["kernels"].items()}
        ours = sum(ms for kernel, ms in times.items() if kernel.startswith("tile_"))
        print(f"{ours / sum(times.values()):.1%} of the GPU's time under tilec is in tilec's kernels")
    for backend, result in results.items() if with_kernels else ():
        print(f"  {backend}")
        for kernel, (count, ms) in result["kernels"].items():
            print(f"  {ms:8.3f} ms {count:4} x {1000 * ms / max(count, 1):8.1f} us  {kernel[:70]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--kernels", action="store_true", help="list each kernel's time")
    parser.add_argument("--json", type=Path, help="write all figures here")
    options = parser.parse_args()
    if unknown := set(options.models) - WORKLOADS.keys():
        parser.error(f"there is no model {min(unknown)!r}")

    backends = dict.fromkeys(options.backends)
    models = {
        name: {b: _start(name, b) for b in backends} for name in dict.fromkeys(options.models or WORKLOADS)
    }
    try:
        results = {name: {b: pipe.recv() for b, pipe in pipes.items()} for name, pipes in models.items()}
        wrong = [
            f"{name} under {backend} is off by {result['error']:.3g}; eager, by {result['eager_error']:.3g}"
            for name in results
            for backend, result in results[name].items()
            if not result["error"] <= ERROR_MARGIN * result["eager_error"]
        ]
        if wrong:
            print("\n".join(f"error: {line}" for line in wrong), file=sys.stderr)
            return 1
        for name, pipes in models.items():
            _time(pipes, results[name])
            _print(name, results[name], options.kernels)
    except EOFError:
        print("error: a process failed, and has said why above", file=sys.stderr)
        return 1
    finally:
        for pipes in models.values():
            for pipe in pipes.values():
                pipe.close()
    if options.json:
        options.json.write_text(json.dumps({"version": 1, "models": results}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
