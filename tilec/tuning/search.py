"""The search: try the neighbours of the best setting so far, until none is better or the time is up."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilec.abi.plan import Compiled
from tilec.comparing import coarsest_type
from tilec.errors import ArgumentError, CompileError, DeviceError
from tilec.tuning.call import TunableCall
from tilec.tuning.candidates import candidates_near
from tilec.tuning.checking import difference
from tilec.tuning.records import Records, Setting
from tilec.tuning.rig import Rig
from tilec.tuning.workers import Outcome, Workers

Progress = Callable[[str, int, int], None]  # told the kernel's name, the candidates done, and those known

ROUND_CANDIDATES = 32
_GAIN = 1.01  # less than this is noise
_FINALISTS = 3
_QUICK_ROUNDS, _FINAL_ROUNDS = 3, 9


@dataclass(frozen=True)
class Trial:
    """Public. One setting's time for a call, or why it was rejected."""

    setting: Setting
    seconds: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Tuned:
    """Public. What `Kernel.tune` found."""

    setting: Setting
    seconds: float
    untuned_seconds: float
    trials: tuple[Trial, ...]  # in the order tried, with their quick times
    path: Path | None = None  # of the record; None if it is only in memory

    def __str__(self) -> str:
        time, untuned = (f"{seconds * 1e6:.1f} µs" for seconds in (self.seconds, self.untuned_seconds))
        if self.setting == Setting():
            return f"{time}; nothing beat the untuned kernel"
        return f"{time}, from {untuned} ({self.untuned_seconds / self.seconds:.2f}x), with {self.setting}"


def tune(
    call: TunableCall,
    rig: Rig,
    records: Records,
    numbers: dict[str, int],
    time_limit: float,
    progress: Progress,
) -> Tuned:
    """Searches, and saves the result. `numbers` are the call's sizes, for the record's readers."""
    deadline, key = time.monotonic() + time_limit, call.key(rig.device.name)
    if not rig.device.has_room_for_clusters(call.classify({}).compiled()):
        call = call.with_portable_clusters()
    with contextlib.closing(Workers()) as workers:
        search = _Search(call, rig, workers, deadline, progress)
        search.climb(records.find(key))
    tuned = search.final()
    measured = {
        "sizes": numbers,
        "microseconds": round(tuned.seconds * 1e6, 1),
        "untuned_microseconds": round(tuned.untuned_seconds * 1e6, 1),
    }
    records.save(key, tuned.setting, measured, call.source_digest())
    return replace(tuned, path=records.path)


class _Search:
    def __init__(
        self, call: TunableCall, rig: Rig, workers: Workers, deadline: float, progress: Progress
    ) -> None:
        self._call, self._rig, self._workers = call, rig, workers
        self._deadline, self._progress = deadline, progress
        instance, variant = call.under(Setting())
        untuned = instance.compiled(variant, None)
        self._precision, self._expected = coarsest_type(instance.module), rig.answer(untuned)
        self._binaries = {Setting(): untuned}
        self._seconds = {Setting(): rig.seconds([untuned], _QUICK_ROUNDS)[0]}
        self._trials = [Trial(Setting(), self._seconds[Setting()])]
        self._seen = {Setting()}
        self._done = 1

    def _ranked(self) -> list[Setting]:
        return sorted(self._seconds, key=self._seconds.__getitem__)

    def climb(self, recorded: Setting | None) -> None:
        """An earlier record goes first, so that a short search does not lose what a long one found."""
        centre, first = Setting(), [recorded] if recorded else []
        while time.monotonic() < self._deadline:
            unseen = [
                s
                for s in dict.fromkeys([*first, *candidates_near(self._call, centre)])
                if s not in self._seen
            ]
            self._try_all(unseen[:ROUND_CANDIDATES])
            best = self._ranked()[0]
            if self._seconds[best] * _GAIN > self._seconds[centre]:
                return
            centre, first = best, [self._merged(centre, best)]

    def _merged(self, centre: Setting, best: Setting) -> Setting:
        """Stages run one after another, so the gains of several add up: each gets its own best choice."""
        gains = [s for s in self._ranked() if s.constants == best.constants == centre.constants]
        gains = [s for s in gains if self._seconds[s] * _GAIN <= self._seconds[centre]]
        choices = dict(best.choices)
        for setting in reversed(gains):
            choices |= dict(set(setting.choices) - set(centre.choices))
        return Setting(best.constants, tuple(sorted(choices.items())))

    def _try_all(self, settings: Sequence[Setting]) -> None:
        self._seen.update(settings)
        pending: dict[concurrent.futures.Future[Outcome], Setting] = {}
        for setting in settings:
            try:
                instance, variant = self._call.under(setting)
                pending[self._workers.submit(instance.module, variant)] = setting
            except (CompileError, ArgumentError) as error:
                self._judge(setting, error.message)
        with contextlib.suppress(TimeoutError):
            for future in concurrent.futures.as_completed(pending, self._deadline - time.monotonic()):
                self._judge(pending[future], future.result())
                if time.monotonic() > self._deadline:
                    return

    def _judge(self, setting: Setting, outcome: Outcome) -> None:
        if isinstance(outcome, str):
            self._trials.append(Trial(setting, problem=outcome))
        elif all((outcome.cubin, outcome.steps) != (b.cubin, b.steps) for b in self._binaries.values()):
            self._trials.append(self._run(setting, outcome))
        self._done += 1
        self._progress(self._call.declaration.name, self._done, len(self._seen))

    def _run(self, setting: Setting, compiled: Compiled) -> Trial:
        self._binaries[setting] = compiled
        if (
            needed := max(launch.shared_bytes for launch in compiled.launches)
        ) > self._rig.device.shared_bytes:
            return Trial(setting, problem=f"it needs {needed} bytes of shared memory")
        if not self._rig.device.has_room_for_clusters(compiled):
            return Trial(setting, problem="the card has no room for its clusters")
        try:
            if problem := self._difference(compiled, whole=False):
                return Trial(setting, problem=problem)
            self._seconds[setting] = self._rig.seconds([compiled], _QUICK_ROUNDS)[0]
        except ArgumentError as error:  # a `require` that these constants fail
            return Trial(setting, problem=error.message)
        except DeviceError as error:  # a fault spoils the context, so the search cannot go on
            error.message += f", with {setting}"
            raise
        return Trial(setting, self._seconds[setting])

    def _difference(self, compiled: Compiled, whole: bool) -> str | None:
        return difference(self._rig.answer(compiled), self._expected, self._precision, whole)

    def final(self) -> Tuned:
        """The least of many quick times is partly luck, so the best few race the untuned kernel again."""
        finalists = [setting for setting in self._ranked() if setting != Setting()][:_FINALISTS]
        binaries = [self._binaries[setting] for setting in (Setting(), *finalists)]
        untuned, *times = self._rig.seconds(binaries, _FINAL_ROUNDS)
        for seconds, setting in sorted(zip(times, finalists), key=lambda pair: pair[0]):
            if seconds * _GAIN > untuned:
                break
            # Built as later calls will build it, so that what is checked is what they run.
            instance, variant = self._call.under(setting)
            problem = self._difference(instance.compiled(variant, None), whole=True)
            if problem is None:
                return Tuned(setting, seconds, untuned, tuple(self._trials))
            self._trials = [
                Trial(setting, None, problem) if t.setting == setting else t for t in self._trials
            ]
        return Tuned(Setting(), untuned, untuned, tuple(self._trials))
