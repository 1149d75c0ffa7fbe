"""Fits the constants of `tilec/cost/row_timing.py` to a sweep of row kernels. Needs no GPU.

    python -m benchmarks.fit_rows sweep.jsonl

The sweep must be of this checkout's code. Only the ratios among one job's configurations count.
The regret is what the estimate's favourite loses against the fastest of them.
"""

from __future__ import annotations

import collections
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.sweeping.jobs import Job
from tilec.cost import tunables
from tilec.cost.row_timing import RowModel
from tilec.cost.stage_model import Config

FITTED = (
    *("BLOCK_START_CYCLES", "BLOCK_RATE_CYCLES", "MEMORY_LATENCY", "L2_LATENCY", "ROW_BYTES_A_CYCLE"),
    *("BLOCK_EXCHANGE_CYCLES", "CLUSTER_EXCHANGE_CYCLES", "CYCLES_FOR_EACH_PEER", "SOFT_MAXIMUM"),
    *("CLUSTER_LOSS", "LARGE_CLUSTER_AWKWARDNESS", "PACKING_LOSS", "TURNOVER_LOSS"),
)
_STIFFNESS = 5e-4  # holds a constant that the timings say little about near its present value

Timed = tuple[RowModel, list[Config], np.ndarray]  # with the logarithms of their seconds


class _Found(BaseException):
    """Ends a compile at its model."""


def _model(line: dict[str, Any]) -> RowModel | None:
    def stop(model: RowModel) -> None:
        raise _Found(model)

    job = Job(**{name: line[name] for name in ("target", "kernel", "file", "sizes", "constants")})
    try:
        with mock.patch.object(RowModel, "best_first", stop):
            job.compile(None)
    except _Found as found:
        return found.args[0]
    return None


def _config(model: RowModel, line: dict[str, Any]) -> Config | None:
    """A default's is known by its launch."""
    for config in model.candidates():
        clusters = -(-line["sizes"]["M"] // min(config.sizes.values()))
        launch = [clusters * config.cluster], [32 * config.warps // config.cluster]
        if launch == (line["blocks"], line["threads"]):
            return config
    return None


def read(path: Path) -> list[Timed]:
    """The jobs that hold their rows, and time several configurations."""
    jobs, timed = collections.defaultdict[int, list[dict[str, Any]]](list), list[Timed]()
    for line in map(json.loads, path.read_text().splitlines()):
        if line.get("peer") == "copy" and {"seconds", "blocks", "file", "constants"} <= line.keys():
            jobs[line["job"]] += [] if line["spill_bytes"] or "tunables" in line else [line]
    for lines in (lines for lines in jobs.values() if len(lines) > 1):
        if (model := _model(lines[0])) and not model.has_loops:
            known = [(config, line["seconds"]) for line in lines if (config := _config(model, line))]
            if len(known) > 1:
                timed.append((model, [config for config, _ in known], np.log([time for _, time in known])))
    return timed


def _estimates(timed: list[Timed], values: np.ndarray) -> list[np.ndarray]:
    with mock.patch.multiple(tunables, **dict(zip(FITTED, values))):
        return [np.log([model.cycles(config) for config in configs]) for model, configs, _ in timed]


def fit(timed: list[Timed], start: np.ndarray) -> np.ndarray:
    """By coordinate descent, on an error that grows slowly for outliers."""

    def error(values: np.ndarray) -> float:
        misses = [estimate - times for estimate, (*_, times) in zip(_estimates(timed, values), timed)]
        spread = sum(np.hypot(miss - miss.mean(), 0.01).sum() for miss in misses) / len(timed)
        return spread + _STIFFNESS * np.square(np.log(values / start)).sum()

    best, least = start, error(start)
    for step in (2, 2, 1.4, 1.4, 1.15):
        for unit in (*np.eye(len(start)), *-np.eye(len(start))):
            if (tried := error(values := best * step**unit)) < least:
                best, least = values, tried
    return best


def main(path: Path) -> None:
    timed, start = read(path), np.array([getattr(tunables, name) for name in FITTED], float)
    print(f"{len(timed)} jobs")
    for title, values in (("now", start), ("fitted", fit(timed, start))):
        pairs = zip(_estimates(timed, values), timed)
        regrets = np.expm1([times[estimate.argmin()] - times.min() for estimate, (*_, times) in pairs])
        print(f"{title}: regret {regrets.mean():.2%} on average and {regrets.max():.1%} at most")
        print(*(f"  {name} = {value:.3g}" for name, value in zip(FITTED, values)), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
