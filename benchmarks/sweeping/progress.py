"""How far a sweep has come, in memory that outlives each process that times."""

from __future__ import annotations

import dataclasses
import json
import multiprocessing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from benchmarks.sweeping.jobs import Plan, Trial
from tilec.cost.stage_model import Config

LEAST_READY = 12  # trials that make it worth visiting a job whose others are still being compiled
_USUAL = {field.name: field.default for field in dataclasses.fields(Config)}


def unusual_settings(trial: Trial) -> frozenset[str]:
    """Those beyond tile sizes and warps that differ from their defaults."""
    tables = [*(trial.choice or {}).values(), trial.job.tunables]
    return frozenset(
        f"{key}={value}"
        for table in tables
        for key, value in table.items()
        if key != "warps" and not key.startswith("@") and value != _USUAL.get(key)
    )


class Progress:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self._path = plan, path
        self.done = multiprocessing.RawArray("b", len(plan.trials))
        self.running = multiprocessing.RawValue("i", -1)  # the trial that is on the GPU
        self.preparing = multiprocessing.RawValue("i", -1)  # a trial of the job whose tensors or peer are
        self._culprits: list[Trial] = []
        self._left = list(plan.by_job)
        path.write_text("")
        for line in plan.refused:
            self._write(line)

    def _write(self, line: Mapping[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(line, separators=(",", ":"), default=str) + "\n")

    def record(self, trial: Trial, **figures: Any) -> None:
        if not self.done[trial.number]:
            self._write(trial.line() | figures)
            self.done[trial.number] = 1

    def record_peer(self, trial: Trial, **figures: Any) -> None:
        self._write(trial.line() | {"choice": "peer"} | figures)

    def is_condemned(self, trial: Trial) -> bool:
        return any(trial.binary == culprit.binary for culprit in self._culprits)

    def next_visit(self, compiled: Collection[int]) -> tuple[Trial, list[Trial]] | None:
        """A job's first trial, and those to time now. Whole jobs go first. None if too little is ready."""
        self._left = [trials for trials in self._left if not all(self.done[t.number] for t in trials)]
        partly: list[tuple[Trial, list[Trial]]] = []
        for trials in self._left:
            if trials[0].binary in compiled:
                left = [trial for trial in trials if not self.done[trial.number]]
                ready = [trial for trial in left if trial.binary in compiled]
                if len(ready) == len(left):
                    return trials[0], ready
                if len(ready) >= LEAST_READY:
                    partly.append((trials[0], ready))
        return max(partly, key=lambda visit: len(visit[1]), default=None)

    def blame(self, problem: str) -> bool:
        """After the timing process has died: gives up what it was doing. False if that was nothing.

        Two binaries that fail with an unusual setting in common take along all that have what they share.
        """
        running, preparing = self.running.value, self.preparing.value
        self.running.value = self.preparing.value = -1
        if running < 0:
            job_number = self.plan.trials[preparing].job_number if preparing >= 0 else None
            for trial in self.plan.trials:
                if trial.job_number == job_number:
                    self.record(trial, problem=f"its tensors or its peer: {problem}")
            return preparing >= 0
        culprit = self.plan.trials[running]
        self.record(culprit, problem=problem, fatal=True)
        shared = [unusual_settings(culprit) & unusual_settings(earlier) for earlier in self._culprits]
        shared = [settings for settings in shared if settings]
        self._culprits.append(culprit)
        for trial in self.plan.trials:
            if trial.binary == culprit.binary:
                self.record(trial, problem=f"left out: its binary failed in job {culprit.job_number}")
            for settings in shared:
                if settings <= unusual_settings(trial):
                    self.record(trial, problem=f"left out: two with {', '.join(sorted(settings))} failed")
        return True
