"""Compiles in other processes, since the compiler is Python and threads would only take turns.

They are plain subprocesses: `multiprocessing` would run the user's script again, or fork a CUDA context.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, cast

from xdsl.dialects.builtin import ModuleOp

from tilec.abi.plan import Compiled
from tilec.abi.variant import Variant
from tilec.compiler import compile_kernel
from tilec.dialects import parse_ir, print_ir
from tilec.errors import Error

MOST_WORKERS = 16
Outcome = Compiled | str  # a binary, or why there is none


class Workers:
    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.count = max(1, min(cores - 1, MOST_WORKERS))  # one core is for timing
        self._threads = ThreadPoolExecutor(self.count)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._closed = False

    def submit(self, module: ModuleOp, variant: Variant) -> Future[Outcome]:
        return self._threads.submit(self._ask, pickle.dumps((print_ir(module, locations=True), variant)))

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.kill()  # it may have started since
            with contextlib.suppress(OSError), process:  # closes its pipes, and waits for it
                pass

    def _start(self) -> subprocess.Popen[bytes]:
        same_imports = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only this process, which then ends it.
        process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=same_imports,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def _ask(self, request: bytes) -> Outcome:
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._start()
        if self._closed:
            return "the search is over"
        requests, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
        try:
            requests.write(request)
            requests.flush()
            outcome = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            return "the compiler's process died"
        self._idle.put(process)
        return outcome


def _compiled(text: str, variant: Variant) -> Outcome:
    try:
        return compile_kernel(parse_ir(text), variant)
    except Error as error:
        return error.message
    except Exception as error:  # a fault of the compiler's in one candidate must not end the search
        return f"the compiler failed: {type(error).__name__}: {error}"


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_compiled(*pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
