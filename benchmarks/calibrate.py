"""Fits the constants of `tilec/cost/rates.py` to timings of drawn shapes in many configurations.

    python -m benchmarks.sweep benchmarks/calibrate.py --out timings.jsonl      on a GPU, about a minute
    python -m benchmarks.calibrate timings.jsonl --card H200                    prints the fitted rates

It fits on two in three of the shapes. For the others it reports how much slower the model's choice is than
the best that was timed.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import drawn
from benchmarks.sweeping.jobs import Job
from tilec import Pipeline
from tilec.abi.menu import Workload
from tilec.analysis.bounds import Bounds
from tilec.compiler import lower
from tilec.cost import timing
from tilec.cost.rates import RATES, Rates
from tilec.cost.search_space import choice_of
from tilec.cost.stage_model import StageModel
from tilec.cost.tiling import Candidates
from tilec.dialects import tile
from tilec.hardware import cards
from tilec.hardware.targets import DEFAULT_TARGET, target_named

SEED = 1  # the benchmarks report on another
DOUBTS, DOUBT = 6, 0.35  # each shape's best under so many sets of rates, each off by about this in its log
SHARPNESS, PULL = 40, 0.2
FITTED = [field.name for field in dataclasses.fields(Rates) if field.name != "novelty"]


def candidates_of(job: Mapping[str, Any]) -> Candidates:
    """For any sizes, of the job's first stage."""
    fields = {
        name: job[name] for name in ("file", "kernel", "sizes", "constants", "transposed") if name in job
    }
    call = (loaded := Job(job.get("target", DEFAULT_TARGET), **fields, any_size=True)).loaded.classify(
        (), loaded.arguments()
    )
    return _candidates(call.instance, loaded.variant(call.instance, call.variant, {}))


@functools.cache
def _candidates(instance: Any, variant: Any) -> Candidates:
    stage = tile.stages_in(lower(instance.module, variant, Pipeline.default().up_to("stream-long-axes")))[0]
    return Candidates(StageModel(stage, Bounds(tile.kernel_of(stage))))


def jobs_for(shapes: Iterable[Mapping[str, Any]], each: int, most_binaries: int) -> list[dict[str, Any]]:
    """Each shape in the configurations that may be its best, as far as they are among the most wanted."""
    dice, wanted, found = np.random.default_rng(SEED), collections.Counter[Any](), []
    for job in shapes:
        candidates, orders = candidates_of(job), []
        for doubt in (0, *[DOUBT] * DOUBTS):
            factors = {name: getattr(RATES, name) * np.exp(dice.normal(0, doubt)) for name in FITTED}
            rates = dataclasses.replace(RATES, **factors, novelty=1 + doubt / 10 * dice.random())
            orders.append(candidates.in_order(job["sizes"], cards.H200, rates))
        choices: dict[Any, None] = {}
        for turn in zip(*orders):
            choices |= dict.fromkeys(tuple(({"split_k": 1} | choice_of(x)).items()) for x in turn)
            if len(choices) >= 3 * each:
                break
        wanted.update({(candidates, choice): 1 / (3 + place) for place, choice in enumerate(choices)})
        found.append((job, candidates, choices))
    kept = {key for key, _ in wanted.most_common(most_binaries)}
    return [
        {
            **job,
            "any_size": True,
            "choices": [{0: dict(x)} for x in choices if (candidates, x) in kept][:each],
        }
        for job, candidates, choices in found
    ]


@dataclass
class Timings:
    """Of one kernel, at several shapes."""

    workload: Workload
    target: str
    table: Mapping[str, np.ndarray]
    sizes: Mapping[str, np.ndarray]
    shapes: np.ndarray  # the same number for timings of one shape
    seconds: np.ndarray

    def errors(self, rates: Rates, card: cards.DataSheet) -> np.ndarray:
        estimate = timing.seconds(
            self.workload, self.table, self.sizes, target_named(self.target), card, rates
        )
        return np.log(estimate / self.seconds)


def read(lines: Iterable[Mapping[str, Any]]) -> list[Timings]:
    """Those of kernels with one stage, in forced configurations that did not spill."""
    groups, shapes = collections.defaultdict(list), dict[str, int]()
    jobs: dict[str, Candidates] = {}
    for line in lines:
        is_sound = "seconds" in line and "problem" not in line and not line.get("spill_bytes")
        if is_sound and line.get("any_size") and isinstance(line["choice"], dict) and "file" in line:
            shape = json.dumps([line.get(x) for x in ("file", "target", "sizes", "constants", "transposed")])
            jobs[shape] = jobs[shape] if shape in jobs else candidates_of(line)
            if jobs[shape] and list(line["choice"]) == ["0"]:
                groups[jobs[shape]].append((shapes.setdefault(shape, len(shapes)), line))
    return [
        Timings(
            candidates.workload,
            candidates.model.target.name,
            timing.table_of([line["choice"]["0"] for _, line in found]),
            timing.table_of([line["sizes"] for _, line in found]),
            np.array([shape for shape, _ in found]),
            np.array([line["seconds"] for _, line in found]),
        )
        for candidates, found in groups.items()
    ]


def residuals(timings: Timings, rates: Rates, card: cards.DataSheet) -> np.ndarray:
    """The order within a shape matters most, and most of all among its quickest configurations."""
    errors, (_, shapes) = timings.errors(rates, card), np.unique(timings.shapes, return_inverse=True)
    best = np.full(shapes.max() + 1, np.inf)
    np.minimum.at(best, shapes, timings.seconds)
    weights = (best[shapes] / timings.seconds) ** 3 * (timings.shapes % 3 != 2)
    means = np.bincount(shapes, errors * weights) / np.maximum(np.bincount(shapes, weights), 1e-9)
    # A slow configuration that looks quick does harm, however slow it is. Outliers count less.
    relative = errors - 0.7 * means[shapes]
    relative *= np.sqrt(np.where((relative < 0) & (weights > 0), np.maximum(weights, 0.25), weights))
    # And each shape's loss to its best, if it picked by chance among those that look about the quickest.
    chances = (np.exp(errors) * timings.seconds / best[shapes]).astype(float) ** -SHARPNESS + 1e-300
    lost = np.log(timings.seconds / best[shapes]) * (weights > 0)
    expected = np.bincount(shapes, chances * lost) / np.bincount(shapes, chances)
    return np.concatenate([relative / (1 + (relative / 0.15) ** 2) ** 0.25, 1.5 * expected])


def fit(all_timings: Sequence[Timings], card: cards.DataSheet) -> Rates:
    """Levenberg-Marquardt on the rates' logarithms, with a pull to their present values."""

    def rates_at(x: np.ndarray) -> Rates:
        return dataclasses.replace(
            RATES, **{n: getattr(RATES, n) * float(np.exp(v)) for n, v in zip(FITTED, x)}
        )

    def losses(x: np.ndarray) -> np.ndarray:
        return np.concatenate([*(residuals(each, rates_at(x), card) for each in all_timings), PULL * x])

    x, damping = np.zeros(len(FITTED)), 1.0
    for _ in range(12):
        now = losses(x)
        slopes = np.stack([(losses(x + 0.02 * unit) - now) / 0.02 for unit in np.eye(len(x))], axis=1)
        while damping < 1e4:
            step = np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(x)), -slopes.T @ now)
            if (after := losses(x + step)) @ after < now @ now:
                x, damping = x + step, damping / 3
                break
            damping *= 4
    return rates_at(x)


def regrets(timings: Timings, rates: Rates, card: cards.DataSheet) -> dict[int, float]:
    """By shape, the time of the model's choice over the best."""
    ranks = timing.ranks(
        timings.workload, timings.table, timings.sizes, target_named(timings.target), card, rates
    )
    alike = {shape: timings.shapes == shape for shape in set(timings.shapes.tolist())}
    return {n: timings.seconds[x][np.argmin(ranks[x])] / timings.seconds[x].min() for n, x in alike.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("timings", nargs="+", type=Path)
    parser.add_argument("--card", choices=("H100", "H200"), required=True, help="that they were taken on")
    options = parser.parse_args()
    all_timings = read(json.loads(line) for path in options.timings for line in path.read_text().splitlines())
    rates = fit(all_timings, card := getattr(cards, options.card))
    for name in FITTED:
        print(f"{name} = {float(f'{getattr(rates, name):.3g}'):g}")
    for label, each in (("present", RATES), ("fitted", rates)):
        found = {n: x for timings in all_timings for n, x in regrets(timings, each, card).items()}
        left_out = np.array([x for n, x in found.items() if n % 3 == 2])
        error = np.median(np.abs(np.concatenate([timings.errors(each, card) for timings in all_timings])))
        print(
            f"{label} rates: a median error of {error:.1%}; on {len(left_out)} other shapes the choice takes "
            f"{left_out.mean():.3f} of the best, and is within 5% on {(left_out <= 1.05).sum()}"
        )


if __name__ == "__main__":
    main()
elif __name__ == "<run_path>":  # as `sweep.py` reads it
    JOBS = [
        *jobs_for((shape.job() for shape in drawn.gemms(SEED)), each=60, most_binaries=600),
        *jobs_for((shape.job() for shape in drawn.attentions(SEED)), each=8, most_binaries=60),
    ]
