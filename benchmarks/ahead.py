"""Compiles in other processes, since the compiler is Python, while one process times what is ready."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

MOST_WORKERS = 14


class Ahead:
    """Runs the tasks in their order. Results wait in `folder`, where any process can find them by number.

    The result of a task that fails, or takes more than `patience` seconds, is a string that says why.
    """

    def __init__(self, tasks: Sequence[Callable[[], Any]], folder: Path, patience: float) -> None:
        self._folder, self._patience = folder, patience
        context = multiprocessing.get_context("fork")  # which spares each the imports
        self._taken = context.Value("i", 0)
        count = max(1, min(len(tasks), len(os.sched_getaffinity(0)) - 2, MOST_WORKERS))
        for _ in range(count):  # as daemons, they end with this process
            context.Process(target=_work, args=(tasks, self._taken, folder, patience), daemon=True).start()

    def finished(self) -> set[int]:
        return {int(name) for name in os.listdir(self._folder) if name.isdigit()}

    def result(self, number: int) -> Any:
        path, deadline = self._folder / str(number), time.monotonic() + 2 * self._patience
        while not path.exists():
            if time.monotonic() > deadline:
                return "the compiler's process died"
            time.sleep(0.005)
        return pickle.loads(path.read_bytes())


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _give_up(*_: object) -> None:
    raise TimeoutError("the compiler takes too long")


def _work(tasks: Sequence[Callable[[], Any]], taken: Any, folder: Path, patience: float) -> None:
    gc.freeze()  # or each collection would go through all of PyTorch
    warnings.simplefilter("ignore")  # the results show spills
    signal.signal(signal.SIGALRM, _give_up)
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(tasks):
            return
        signal.setitimer(signal.ITIMER_REAL, patience)
        try:
            result = tasks[number]()
        except Exception as error:
            result = describe(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        partial = folder / f"{number}.partial"
        partial.write_bytes(pickle.dumps(result))
        partial.rename(folder / str(number))
