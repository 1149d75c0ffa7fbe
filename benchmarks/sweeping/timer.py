"""The one process of a sweep that uses the GPU. It dies of a fault or a hang, and another takes over."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import attention, bandwidth
from benchmarks.ahead import Ahead, describe
from benchmarks.case import Data
from benchmarks.isolation import context_is_lost, dying_after
from benchmarks.sweeping.jobs import Job, Trial
from benchmarks.sweeping.progress import Progress
from benchmarks.timing import COLD_BYTES, captured_lightly
from tilec.abi.plan import Compiled
from tilec.runtime import driver
from tilec.runtime.frameworks import POISON
from tilec.runtime.frameworks.strided import round_up
from tilec.runtime.gpu import enqueuer
from tilec.runtime.launch.schedule import make_schedule

DEVICE = "cuda"
BURST_SECONDS, MOST_CALLS = 0.0003, 40
LONG_SECONDS = 0.001  # a longer call is timed once, and the others twice
HANG_SECONDS, SET_UP_SECONDS = 2, 30
BASELINE_EVERY = 24  # trials
ARENA_BYTES = 1 << 30  # at least, of each type
FLUSH_BYTES = 128 << 20  # over twice an H200's L2
INTEGERS_BELOW = 8  # so that they are valid as labels and as positions
MOST_ERROR, MOST_PEAK_ERROR = 0.01, 0.03  # of the answer's norm, and of its largest element

Inputs = dict[str, torch.Tensor]
Replay = Callable[[], None]


def _sizes_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A row for each: its norm, and its largest element."""
    norms = [
        torch.linalg.vector_norm(x, order, dtype=torch.float32) for x in tensors for order in (2, math.inf)
    ]
    return torch.stack(norms).view(-1, 2)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in (torch.bfloat16, torch.float16, torch.float32) else tensor.float()


class Card:
    """What all jobs share: random numbers to cut operands from, and the clock."""

    def __init__(self) -> None:
        self._arenas: dict[torch.dtype, torch.Tensor] = {}
        self._flush = torch.zeros(FLUSH_BYTES // 4, device=DEVICE)
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(2)]
        self.device = driver.opened_device()
        self.busy_seconds = 0.0
        self._flush.sum()  # PyTorch loads a kernel at its first use, which must not pass for a hang
        self.seconds(captured_lightly(self._flush.sum), 1)

    def arena(self, dtype: torch.dtype, length: int) -> torch.Tensor:
        if len(self._arenas.get(dtype, ())) < length:
            length = max(length + length // 2, ARENA_BYTES // dtype.itemsize)
            if dtype.is_floating_point:
                numbers = torch.randn(
                    length, dtype=dtype if dtype.itemsize > 1 else torch.half, device=DEVICE
                )
            else:
                numbers = torch.randint(INTEGERS_BELOW, (length,), dtype=torch.uint8, device=DEVICE)
            self._arenas[dtype] = numbers.to(dtype)
        return self._arenas[dtype]

    def seconds(self, replay: Replay, rounds: int) -> float:
        """The quickest replay. Before each, a long read empties L2, and lets the host get ahead."""
        for start, end in self._events[:rounds]:
            self._flush.sum()
            start.record()
            replay()
            end.record()
        torch.cuda.synchronize()
        least = min(start.elapsed_time(end) for start, end in self._events[:rounds]) / 1000
        self.busy_seconds += least * (rounds + 1)
        return least

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        gigabytes, ways = bandwidth.copies(Data(DEVICE))
        for way in ways:
            way()
        replays = [captured_lightly(lambda way=way: [way() for _ in range(8)]) for way in ways]
        return 8e9 * gigabytes / min(self.seconds(replay, 2) for replay in replays)


class Visit:
    """One job's tensors. All that are timed on them make as many calls, on the same inputs in turn."""

    def __init__(self, job: Job, card: Card) -> None:
        self._job, self._card, self._binding = job, card, job.binding()
        self._layouts = {name: array.strided for name, array in self._binding.arrays.items()}
        self._types = {name: getattr(torch, layout.dtype.name) for name, layout in self._layouts.items()}
        access = {parameter.name: parameter.access for parameter in job.loaded.declaration.parameters}
        read = [name for name in self._layouts if access[name] != "out"]
        self._memory = {
            name: torch.empty(self._layouts[name].span[1], dtype=torch.uint8, device=DEVICE)
            for name in self._binding.written
        }
        self._outputs = {
            name: self._view(name, x.view(self._types[name]), 0) for name, x in self._memory.items()
        }
        self._inputs = self._cut(read)
        self.calls, self._rounds = 0, 2
        # A rehearsal of the check, since loading PyTorch's kernels during a trial could pass for a hang.
        self._expect(list(self._outputs.values()), "")
        self._errors().tolist()
        self._reset()
        self._expected = []
        self.checked_against: str | None = None
        self.baseline: Callable[[], float] | None = None
        self._kept: list[object] = []  # they own memory that the baseline's graph uses

    def _view(self, name: str, memory: torch.Tensor, offset: int) -> torch.Tensor:
        layout = self._layouts[name]
        return memory.as_strided(
            layout.shape, [step // layout.dtype.itemsize for step in layout.strides], offset
        )

    def _cut(self, names: Sequence[str]) -> list[Inputs]:
        lengths = {name: round_up(math.prod(self._layouts[name].shape), 512) for name in names}
        size = sum(lengths[name] * self._types[name].itemsize for name in names)
        count = min(MOST_CALLS, math.ceil(COLD_BYTES / max(size, 1)))
        copies: list[Inputs] = [{} for _ in range(count)]
        for dtype in {self._types[name] for name in names}:
            alike, offset = [name for name in names if self._types[name] == dtype], 0
            arena = self._card.arena(dtype, count * sum(lengths[name] for name in alike))
            for copy in copies:
                for name in alike:
                    copy[name] = self._view(name, arena, offset)
                    offset += lengths[name]
        return [{name: copy[name] for name in names} for copy in copies]

    def _reset(self) -> None:
        for name, memory in self._memory.items():
            if name in self._inputs[0]:
                self._outputs[name].copy_(self._inputs[0][name])
            else:
                memory.fill_(POISON)

    def _burst(self, call: Callable[[int], object]) -> Replay:
        """`call` takes the number of a copy. The first to come here sets the length of all bursts."""
        if not self.calls:
            once = self._card.seconds(captured_lightly(lambda: call(0)), 2)
            self.calls = min(MOST_CALLS, math.ceil(BURST_SECONDS / once))
            self._rounds = 1 if once > LONG_SECONDS else 2

        def burst() -> None:
            for turn in reversed(range(self.calls)):  # the answer that stays is for the first copy
                call(turn % len(self._inputs))

        return captured_lightly(burst)

    def _seconds(self, replay: Replay) -> float:
        return self._card.seconds(replay, self._rounds) / self.calls

    def _expect(self, answers: Sequence[torch.Tensor], origin: str) -> None:
        self._expected = [_comparable(answer).clone() for answer in answers]
        self._expected_sizes, self.checked_against = _sizes_of(self._expected).clamp_min(1e-30), origin

    def _errors(self) -> torch.Tensor:
        differences = [_comparable(x) - right for x, right in zip(self._outputs.values(), self._expected)]
        return _sizes_of(differences) / self._expected_sizes

    def set_up_peer(self) -> None:
        if self._job.peer == "copy":
            seconds = sum(layout.span[1] for layout in self._layouts.values()) / self._card.copy_bandwidth
            self.baseline = lambda: seconds
        elif self._job.peer:
            peer = self._cublas() if self._job.peer == "cublas" else self._cudnn()
            answer = peer(0)
            if self._job.peer_answers:
                self._expect([answer], "peer")
            replay = self._burst(peer)
            replay()
            self.baseline = functools.partial(self._seconds, replay)
            self._kept.append(peer)

    def _cublas(self) -> Callable[[int], torch.Tensor]:
        pairs = [list(copy.values())[:2] for copy in self._inputs]
        pairs = [(a, b if a.shape[-1] == b.shape[-2] else b.mT) for a, b in pairs]
        return lambda copy: torch.matmul(*pairs[copy])

    def _cudnn(self) -> Callable[[int], torch.Tensor]:
        triples = [list(copy.values())[:3] for copy in self._inputs]
        triples = [(q, k.to(q.dtype), v.to(q.dtype)) for q, k, v in triples]
        causal = bool(self._binding.signature.constants.get("causal"))
        return lambda copy: attention.library("cuDNN", causal, *triples[copy])

    def launcher(
        self, compiled: Compiled, entries: driver.Entries
    ) -> tuple[Callable[[int], None], dict[str, Any]]:
        """A function that makes one call on a copy, and what is known of its launches."""
        device = self._card.device
        schedule = make_schedule(compiled, self._binding, device.multiprocessors)
        if schedule.report or not schedule.launches:
            raise ValueError("a kernel that prints, or launches nothing, cannot be timed")
        enqueue = enqueuer(schedule, self._binding, device, entries)
        workspace = torch.full((max(schedule.workspace_bytes, 1),), POISON, dtype=torch.uint8, device=DEVICE)
        addresses, stream = self._addresses, torch.cuda.current_stream
        launches = [ready.launch for ready in schedule.launches]
        facts = {
            "blocks": [ready.blocks for ready in schedule.launches],
            "threads": [launch.threads for launch in launches],
            "registers": max(launch.registers for launch in launches),
            "spill_bytes": sum(launch.spill_bytes for launch in launches),
            "shared_bytes": max(launch.shared_bytes for launch in launches),
            "notes": len(compiled.assembler_notes),
        }
        return lambda copy: enqueue(addresses[copy], workspace.data_ptr(), stream().cuda_stream), facts

    @functools.cached_property
    def _addresses(self) -> list[tuple[int, ...]]:
        return [
            tuple((copy | self._outputs)[name].data_ptr() for name in self._layouts) for copy in self._inputs
        ]

    def measure(self, call: Callable[[int], None], origin: str) -> dict[str, Any]:
        """The first to come here gives the answer, and is the baseline, unless the peer has and is."""
        replay = self._burst(call)
        self._reset()
        replay()
        if not self._expected:
            self._expect(list(self._outputs.values()), origin)
        errors = self._errors()
        figures: dict[str, Any] = {"seconds": self._seconds(replay), "calls": self.calls}
        if not self.baseline:
            self.baseline = functools.partial(self._seconds, replay)
            self._kept.append(call)
        for error, peak in errors.tolist():
            if not (error <= MOST_ERROR and peak <= MOST_PEAK_ERROR):  # NaN is wrong too
                figures["problem"] = f"wrong: the error is {error:.2g} of the norm, {peak:.2g} of the peak"
        return figures | {"checked_against": self.checked_against}


class Timer:
    def __init__(self, progress: Progress, ahead: Ahead, rest: float) -> None:
        self._progress, self._ahead, self._rest = progress, ahead, rest
        self._card = Card()
        self._loaded: dict[int, tuple[Compiled, driver.Entries]] = {}

    def run(self) -> None:
        while not all(self._progress.done):
            if found := self._progress.next_visit(self._ahead.finished()):
                self._visit(*found)
            else:
                time.sleep(0.02)

    def _visit(self, first: Trial, trials: list[Trial]) -> None:
        progress = self._progress
        progress.preparing.value = first.number
        with dying_after(SET_UP_SECONDS):
            visit = Visit(first.job, self._card)
            try:
                visit.set_up_peer()
            except Exception as error:
                if context_is_lost():
                    raise
                progress.record_peer(first, problem=describe(error))
        # On a later visit the first trial runs again, for its answer.
        if not visit.checked_against and first not in trials and not progress.is_condemned(first):
            trials = [first, *trials]
        baseline = None
        for position, trial in enumerate(trials):
            if visit.baseline and (baseline is None or position % BASELINE_EVERY == 0):
                baseline = self._time_baseline(first, visit.baseline)
            progress.running.value = trial.number
            figures = self._try(trial, visit)
            progress.record(trial, **figures, peer_seconds=baseline or figures.get("seconds"))
            progress.running.value = -1
            if self._card.busy_seconds > 0.003:  # a card that works without pause lowers its clock
                time.sleep(self._rest * self._card.busy_seconds)
                self._card.busy_seconds = 0
        if visit.baseline:
            self._time_baseline(first, visit.baseline)
        progress.preparing.value = -1

    def _time_baseline(self, first: Trial, baseline: Callable[[], float]) -> float:
        with dying_after(HANG_SECONDS):
            seconds = baseline()
        self._progress.record_peer(first, seconds=seconds)
        return seconds

    def _try(self, trial: Trial, visit: Visit) -> dict[str, Any]:
        is_new = trial.binary not in self._loaded
        try:
            if is_new:
                if isinstance(compiled := self._ahead.result(trial.binary), str):
                    return {"problem": compiled}
                self._loaded[trial.binary] = compiled, self._card.device.load(compiled)
            call, facts = visit.launcher(*self._loaded[trial.binary])
            if is_new:  # a launch that the driver refuses would spoil a capture, and here spoils nothing
                call(0)
        except Exception as error:
            self._loaded.pop(trial.binary, None)
            if context_is_lost():
                raise
            return {"problem": describe(error)}
        with dying_after(HANG_SECONDS):
            return facts | visit.measure(call, "default" if trial.choice is None else "a choice")
