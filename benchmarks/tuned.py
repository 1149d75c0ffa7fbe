"""The rows whose peer is the same kernel after `tune`: they show what the cost model's pick leaves."""

from __future__ import annotations

import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.case import Case
from benchmarks.isolation import Result
from benchmarks.timing import Pace
from tilec.tuning import rig


def beside_the_tuner(case: Case, pace: Pace) -> Result:
    """Both times are from the tuner's final race, in which it also checks the winner's answer."""
    bursts = mock.patch.multiple(rig, BURST_SECONDS=pace.burst_seconds, REST_SECONDS=pace.rest_seconds)
    with tempfile.TemporaryDirectory() as folder, bursts:
        kernel = case.kernel.using(tuning=Path(folder, "records.json"))
        tuned = kernel.tune(*case.arguments, time_limit=pace.tuning_seconds, **case.keywords)
    timed = sum(trial.seconds is not None for trial in tuned.trials)
    if timed < 2:
        return {"error": f"the tuner timed no other setting in {pace.tuning_seconds:g} s"}
    return {
        "unit": case.unit,
        "tilec": case.work / tuned.untuned_seconds,
        "peer": case.work / tuned.seconds,
        "peer_name": f"the best of {timed} settings, {tuned.setting}",
        "ratio": tuned.seconds / tuned.untuned_seconds,
    }
